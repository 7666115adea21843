// The descriptions of NkAdaLayerNorm and NkAdaLayerNormGrad.
#pragma once

#include "backward.h"

namespace nk {

// Checks x, and that scale is [B..., H], [B..., 1, H] or x's own shape.
inline const Dims& RequireModulated(const Call& call) {
    const Dims& x = call.RequireRank("x", 2);
    if (x.RankKnown()) {
        const Dims& scale = call.Shape("scale");
        Dims perBatch = x;
        perBatch[x.size() - 2] = 1;
        Dims squeezed = x;
        squeezed.erase(squeezed.end() - 2);
        Require(CanMatch(scale, squeezed) || CanMatch(scale, perBatch) || CanMatch(scale, x),
                "scale must be ", squeezed, ", ", perBatch, " or ", x, " to match x, got ", scale);
    }
    return x;
}

inline void AdaLayerNormShapes(Call& call) {
    const Dims& x = RequireModulated(call);
    call.RequireShape("shift", call.Shape("scale"), "scale");
    call.RequireShape("weight", WidthOf(x), "x");
    call.RequireShape("bias", WidthOf(x), "x");
    call.SetShape("out", x);
    call.SetShape("mean", call.String("norm") == "layer" ? StatisticsOf(x) : NoOutput());
    call.SetShape("rstd", StatisticsOf(x));
}

inline void AdaLayerNormBackward(Backward& backward) {
    backward.PassGradient("dy", "out");
    backward.PassInputs({"x", "scale"});
    backward.PassStatistics(1, backward.forward.String("norm") == "layer");
    backward.PassInput("gamma", "weight");
    backward.PassInput("beta", "bias");
    backward.PassAttributes({"scale_offset"});
    backward.Take("x", "pd_x");
    backward.Take("scale", "pd_scale");
    backward.Take("shift", "pd_shift");
    backward.Take("weight", "pd_gamma");
    backward.Take("bias", "pd_beta");
}

inline const Operator kAdaLayerNorm = Description("NkAdaLayerNorm")
                                          .Input("x", kAnyFloat)
                                          .Input("scale", kAnyFloat)
                                          .OptionalInput("shift", Like("scale"))
                                          .OptionalInput("weight", kAnyFloat)
                                          .OptionalInput("bias", kAnyFloat)
                                          .Output("out", ChosenBy("out_dtype", "x"))
                                          .Output("mean", kFloat32)
                                          .Output("rstd", kFloat32)
                                          .Epsilon("epsilon", 1e-5)
                                          .Choice("norm", {"layer", "rms"})
                                          .Float("scale_offset", 1.0)
                                          .DtypeAttribute("out_dtype")
                                          .Shapes(AdaLayerNormShapes)
                                          .Gradient("NkAdaLayerNormGrad", AdaLayerNormBackward);

inline void AdaLayerNormGradShapes(Call& call) {
    const Dims& x = RequireModulated(call);
    call.RequireShape("dy", x, "x");
    call.RequireShape("rstd", StatisticsOf(x), "x");
    call.RequireShape("mean", StatisticsOf(x), "x");
    call.RequireShape("gamma", WidthOf(x), "x");
    call.RequireShape("beta", WidthOf(x), "x");
    call.SetShapeLike("pd_x", "x");
    call.SetShapeLike("pd_scale", "scale");
    call.SetShapeLike("pd_shift", "scale");
    call.SetShapeLike("pd_gamma", "gamma");
    call.SetShapeLike("pd_beta", "beta");
}

inline const Operator kAdaLayerNormGrad = Description("NkAdaLayerNormGrad")
                                              .Input("dy", kAnyFloat)
                                              .Input("x", kAnyFloat)
                                              .Input("rstd", kFloat32)
                                              .OptionalInput("mean", kFloat32)
                                              .Input("scale", kAnyFloat)
                                              .OptionalInput("gamma", kAnyFloat)
                                              .OptionalInput("beta", kAnyFloat)
                                              .Output("pd_x", Like("x"))
                                              .Output("pd_scale", Like("scale"))
                                              .Output("pd_shift", Like("scale"))
                                              .OptionalOutput("pd_gamma", Like("gamma"))
                                              .OptionalOutput("pd_beta", Like("beta"))
                                              .Float("scale_offset", 1.0)
                                              .OutputMask()
                                              .Shapes(AdaLayerNormGradShapes);

}  // namespace nk
