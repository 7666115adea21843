// The descriptions of the four LayerNorm operators. V3 differs from the plain form only in keeping rstd where
// that keeps the variance.
#pragma once

#include "backward.h"

namespace nk {

// x as the two axis attributes divide it.
struct LayerNormAxes {
    explicit LayerNormAxes(const Call& call) : x(call.RequireRank("x", 1)) {
        if (x.RankKnown()) {
            norm = WrapAxis("begin_norm_axis", call.Int("begin_norm_axis"), x.size());
            parameters = WrapAxis("begin_params_axis", call.Int("begin_params_axis"), x.size());
        }
    }

    Dims Statistics() const { return ReducedFrom(x, norm); }
    Dims Parameters() const { return x.Axes(parameters, x.size()); }

    const Dims& x;
    size_t norm = 0;
    size_t parameters = 0;
};

constexpr const char* SpreadName(bool v3) {
    return v3 ? "rstd" : "variance";
}

template <bool kV3>
void LayerNormShapes(Call& call) {
    const LayerNormAxes axes(call);
    call.RequireShape("gamma", axes.Parameters(), "x");
    call.RequireShape("beta", axes.Parameters(), "x");
    call.SetShape("y", axes.x);
    call.SetShape("mean", axes.Statistics());
    call.SetShape(SpreadName(kV3), axes.Statistics());
}

template <bool kV3>
Description LayerNormOperands(const char* type) {
    return Description(type)
        .Input("x", kAnyFloat)
        .OptionalInput("gamma", LikeOrFloat32("x"))
        .OptionalInput("beta", LikeOrFloat32("x"))
        .Output("y", Like("x"))
        .Output("mean", kFloat32)
        .Output(SpreadName(kV3), kFloat32)
        .Int("begin_norm_axis", 0)
        .Int("begin_params_axis", 0)
        .Shapes(LayerNormShapes<kV3>);
}

// "implementation" and not "impl_mode": the Python that CANN generates for each operator has an argument of
// that name.
inline const Operator kLayerNorm =
    LayerNormOperands<false>("NkLayerNorm")
        .Epsilon("epsilon", 1e-7)
        .Choice("implementation", {"high_performance", "high_precision", "keep_fp16"});

inline void LayerNormV3Backward(Backward& backward) {
    const Call& call = backward.forward;
    backward.PassGradient("dy", "y");
    backward.PassInputs({"x", "gamma"});
    backward.PassStatistics(call.Shape("x").size() - LayerNormAxes(call).norm, true);
    backward.PassAttributes({"begin_norm_axis", "begin_params_axis"});
    backward.Take("x", "pd_x");
    backward.Take("gamma", "pd_gamma");
    // pd_beta comes in gamma's dtype. Any other needs a cast of gamma, which is left to the Python path.
    if (!call.Has("gamma") || call["gamma"].dtype == call["beta"].dtype) {
        backward.Take("beta", "pd_beta");
    }
}

inline const Operator kLayerNormV3 = LayerNormOperands<true>("NkLayerNormV3")
                                         .Epsilon("epsilon", 1e-5)
                                         .Gradient("NkLayerNormGradV3", LayerNormV3Backward);

template <bool kV3>
void LayerNormGradShapes(Call& call) {
    const LayerNormAxes axes(call);
    call.RequireShape("dy", axes.x, "x");
    call.RequireShape(SpreadName(kV3), axes.Statistics(), "x");
    call.RequireShape("mean", axes.Statistics(), "x");
    call.RequireShape("gamma", axes.Parameters(), "x");
    call.SetShapeLike("pd_x", "x");
    call.SetShapeLike("pd_gamma", "gamma");
    call.SetShape("pd_beta", call.Has("gamma") ? call.Shape("gamma") : axes.Parameters());
}

template <bool kV3>
Description LayerNormGradOperands(const char* type) {
    return Description(type)
        .Input("dy", Like("x"))
        .Input("x", kAnyFloat)
        .Input(SpreadName(kV3), kFloat32)
        .Input("mean", kFloat32)
        .OptionalInput("gamma", LikeOrFloat32("x"))
        .Output("pd_x", Like("x"))
        .Output("pd_gamma", Like("gamma"))
        .Output("pd_beta", Like("gamma"))
        .Int("begin_norm_axis", 0)
        .Int("begin_params_axis", 0)
        .Shapes(LayerNormGradShapes<kV3>);
}

inline const Operator kLayerNormGrad =
    LayerNormGradOperands<false>("NkLayerNormGrad").Epsilon("epsilon", 1e-7).OutputMask();

inline const Operator kLayerNormGradV3 = LayerNormGradOperands<true>("NkLayerNormGradV3").OutputMask();

}  // namespace nk
