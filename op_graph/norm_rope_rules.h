// The descriptions of NkNormRope and NkNormRopeGrad. norm_rope_proto.h says what they compute.
#pragma once

#include "row_norm_rules.h"

namespace nk {

constexpr int64_t kMaxHeadChannels = 1024;

// How many of the last axes a row of the norm spans.
inline size_t NormedAxes(const Call& call) {
    return call.Bool("across_heads") ? 2 : 1;
}

// How many of a head's channels turn.
inline int64_t RotaryChannels(const Call& call, const Dims& x) {
    return call.Int("rotary_dim") == -1 ? LastSize(x) : call.Int("rotary_dim");
}

// Checks the heads, which `data` names, the tables that turn them, and the weight.
inline const Dims& RequireRotation(const Call& call, std::string_view data) {
    const Dims& x = call.RequireRank(data, NormedAxes(call), kMaxRowAxes);
    const Dims& cos = call.RequireRank("cos", 1);
    const int64_t head = LastSize(x);
    const int64_t turned = RotaryChannels(call, x);
    Require(head <= kMaxHeadChannels, "the last axis of ", data, " may have at most ", kMaxHeadChannels,
            " channels, got ", x);
    Require(turned == kUnknownSize ||
                (turned >= 2 && turned % 2 == 0 && (turned <= head || head == kUnknownSize)),
            "rotary_dim must be even and from 2 to the last size of ", data, " ", x, ", got ", turned);
    Require(SharesRows(cos, x) && (CanMatch(LastSize(cos), turned) || LastSize(cos) == turned / 2),
            "cos must have the size of ", data, " ", x, " or 1 on each axis but the last, and there ", turned,
            " or ", turned / 2, ", got ", cos);
    call.RequireShape("sin", cos, "cos");
    call.RequireShape("weight", WidthOf(x, NormedAxes(call)), data);
    return x;
}

// The tables may both take every other element, as the parts of a complex table do.
inline bool CanTurnInPlace(const Call& call, std::string_view input) {
    if ((input == "cos" || input == "sin") && LastStride(call["cos"]) == 2 && LastStride(call["sin"]) == 2) {
        return true;
    }
    const Operand& view = call[input];
    const size_t rank = view.sizes.size();
    const bool spansHeads = (input == "x" || input == "grad") && call.Bool("across_heads") && rank >= 2;
    return HasDenseRows(call, input) &&
           (!spansHeads || view.sizes[rank - 2] == 1 || view.strides[rank - 2] == view.sizes[rank - 1]);
}

inline void NormRopeShapes(Call& call) {
    const Dims& x = RequireRotation(call, "x");
    const std::string_view norm = call.String("norm");
    call.RequireShape("bias", WidthOf(x, NormedAxes(call)), "x");
    call.SetShape("out", x);
    if (norm == "none") {
        call.RequireAbsent({"weight", "bias"}, "when norm is \"none\"");
        Require(!call.Bool("across_heads"), "across_heads must be false when norm is \"none\"");
        return;
    }
    call.SetShape("rstd", StatisticsOf(x, NormedAxes(call)));
    call.SetShape("mean", norm == "layer" ? call.Shape("rstd") : NoOutput());
}

// The tables get no gradient. A call whose tables need one is left to the Python path.
inline void NormRopeBackward(Backward& backward) {
    const Call& call = backward.forward;
    backward.PassGradient("grad", "out");
    backward.PassInputs({"cos", "sin", "weight"});
    if (call.String("norm") != "none") {
        backward.PassInputs({"x"});
        backward.PassStatistics(NormedAxes(call), call.String("norm") == "layer");
    }
    backward.PassAttributes({"interleaved", "rotary_dim", "across_heads"});
    backward.PassDtype("bias_dtype", "bias");
    backward.Take("x", "pd_x");
    backward.Take("weight", "pd_weight");
    backward.Take("bias", "pd_bias");
}

inline const Operator kNormRope = Description("NkNormRope")
                                      .Input("x", kAnyFloat)
                                      .Input("cos", kAnyFloat)
                                      .Input("sin", Like("cos"))
                                      .OptionalInput("weight", kAnyFloat)
                                      .OptionalInput("bias", kAnyFloat)
                                      .Output("out", Like("x"))
                                      .Output("mean", kFloat32)
                                      .Output("rstd", kFloat32)
                                      .Epsilon("epsilon", 1e-6)
                                      .Choice("norm", {"rms", "layer", "none"})
                                      .Bool("interleaved", true)
                                      .Int("rotary_dim", -1)
                                      .Bool("across_heads", false)
                                      .Views(CanTurnInPlace)
                                      .Shapes(NormRopeShapes)
                                      .Gradient("NkNormRopeGrad", NormRopeBackward);

inline void NormRopeGradShapes(Call& call) {
    const Dims& grad = RequireRotation(call, "grad");
    const bool hasBias = call.Int("bias_dtype") != kNoDtype;
    RequireSavedNorm(call, NormedAxes(call));
    if (!call.Has("x")) {
        call.RequireAbsent({"weight"}, "without x");
        Require(!hasBias, "bias_dtype must be -1 without x");
        Require(!call.Bool("across_heads"), "across_heads must be false without x");
    }
    call.SetShape("pd_x", grad);
    call.SetShapeLike("pd_weight", "weight");
    call.SetShape("pd_bias", hasBias ? WidthOf(grad, NormedAxes(call)) : NoOutput());
}

inline const Operator kNormRopeGrad = Description("NkNormRopeGrad")
                                          .Input("grad", kAnyFloat)
                                          .Input("cos", kAnyFloat)
                                          .Input("sin", Like("cos"))
                                          .OptionalInput("x", Like("grad"))
                                          .OptionalInput("rstd", kFloat32)
                                          .OptionalInput("mean", kFloat32)
                                          .OptionalInput("weight", kAnyFloat)
                                          .Output("pd_x", Like("grad"))
                                          .OptionalOutput("pd_weight", Like("weight"))
                                          .OptionalOutput("pd_bias", ChosenBy("bias_dtype"))
                                          .Bool("interleaved", true)
                                          .Int("rotary_dim", -1)
                                          .Bool("across_heads", false)
                                          .DtypeAttribute("bias_dtype")
                                          .OutputMask()
                                          .Views(CanTurnInPlace)
                                          .Shapes(NormRopeGradShapes);

}  // namespace nk
