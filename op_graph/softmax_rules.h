// The descriptions of the softmax family: one dtype throughout, but for SoftmaxV2's half_to_float.
#pragma once

#include "backward.h"

namespace nk {

// The axis to reduce. It is the first attribute, and an operator with none takes the last axis.
inline size_t SoftmaxAxis(const Call& call, const Dims& shape) {
    if (call.attributes.empty()) {
        return shape.size() - 1;
    }
    const std::string_view name = call.op->attributes.front().name;
    const std::vector<int64_t>& axes = call.Ints(name);
    if (axes.size() > 1) {
        Refuse(name, " must hold one axis, got ", Dims(axes.begin(), axes.end()));
    }
    return shape.RankKnown() ? WrapAxis(name, axes.empty() ? -1 : axes.front(), shape.size()) : 0;
}

// The size along the axis that is `fromEnd` before the last, as broadcasting sees it.
inline int64_t SizeFromEnd(const Dims& dims, size_t fromEnd) {
    return fromEnd < dims.size() ? dims[dims.size() - 1 - fromEnd] : 1;
}

// All that the two shapes, which can match, tell between them.
inline Dims Common(Dims a, const Dims& b) {
    if (!a.RankKnown()) {
        return b;
    }
    for (size_t axis = 0; b.RankKnown() && axis < a.size(); ++axis) {
        a[axis] = std::max(a[axis], b[axis]);
    }
    return a;
}

inline Dims BroadcastShape(const Dims& grad, const Dims& x) {
    if (!grad.RankKnown() || !x.RankKnown()) {
        return Dims{kUnknownRank};
    }
    Dims shape(std::max(grad.size(), x.size()));
    for (size_t fromEnd = 0; fromEnd < shape.size(); ++fromEnd) {
        const int64_t a = SizeFromEnd(grad, fromEnd);
        const int64_t b = SizeFromEnd(x, fromEnd);
        Require(a == b || a == 1 || b == 1 || a == kUnknownSize || b == kUnknownSize,
                "x must broadcast with grad ", grad, ", got ", x);
        shape[shape.size() - 1 - fromEnd] = a == 1 ? b : b == 1 ? a : std::max(a, b);
    }
    return shape;
}

inline void SoftmaxShapes(Call& call) {
    const std::string_view first = call.op->inputs.front().name;
    call.RequireShape(call.op->inputs.back().name, call.RequireRank(first, 1), first);
    Dims& shape = call.outputs.front().sizes;
    shape = Common(call.inputs.front().sizes, call.inputs.back().sizes);
    SoftmaxAxis(call, shape);
}

inline void ConfusionSoftmaxGradShapes(Call& call) {
    const Dims& grad = call.RequireRank("grad", 1);
    call.SetShape("y", BroadcastShape(grad, call.RequireRank("x", 1)));
}

inline void SoftmaxBackward(Backward& backward) {
    backward.PassOutput("softmax", "y");
    backward.PassGradient("grad_softmax", "y");
    backward.PassAttributes({"axes"});
    backward.Take("x", "grad_x");
}

inline void LogSoftmaxBackward(Backward& backward) {
    backward.PassGradient("grad", "logsoftmax");
    backward.PassOutput("x", "logsoftmax");
    backward.gradient.Set("axis", backward.forward.Ints("axes"));
    backward.Take("logits", "y");
}

inline const Operator kSoftmaxV2 = Description("NkSoftmaxV2")
                                       .Input("x", kAnyFloat)
                                       .Output("y", WidenedBy("half_to_float", "x"))
                                       .Ints("axes", {-1})
                                       .Bool("half_to_float", false)
                                       .Shapes(SoftmaxShapes)
                                       .Gradient("NkSoftmaxGrad", SoftmaxBackward);

inline const Operator kLogSoftmaxV2 = Description("NkLogSoftmaxV2")
                                          .Input("logits", kAnyFloat)
                                          .Output("logsoftmax", Like("logits"))
                                          .Ints("axes", {-1})
                                          .Shapes(SoftmaxShapes)
                                          .Gradient("NkLogSoftmaxGrad", LogSoftmaxBackward);

inline const Operator kSoftmaxGrad = Description("NkSoftmaxGrad")
                                         .Input("softmax", kAnyFloat)
                                         .Input("grad_softmax", Like("softmax"))
                                         .Output("grad_x", Like("softmax"))
                                         .Ints("axes", {-1})
                                         .Shapes(SoftmaxShapes);

inline const Operator kLogSoftmaxGrad = Description("NkLogSoftmaxGrad")
                                            .Input("grad", kAnyFloat)
                                            .Input("x", Like("grad"))
                                            .Output("y", Like("grad"))
                                            .Ints("axis", {-1})
                                            .Shapes(SoftmaxShapes);

inline const Operator kConfusionSoftmaxGrad = Description("NkConfusionSoftmaxGrad")
                                                  .Input("grad", kAnyFloat)
                                                  .Input("x", Like("grad"))
                                                  .Output("y", Like("grad"))
                                                  .Shapes(ConfusionSoftmaxGradShapes);

}  // namespace nk
