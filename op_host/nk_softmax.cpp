// The softmax family: tiling and OpDefs.
#include "../op_graph/softmax_rules.h"
#include "operator.h"
#include "softmax_plan.h"

namespace nk {
namespace {

// clang-format off
// Each must match its formula in op_kernel/softmax/formulas.h.
//                                          inputs, temporary, total arrays, plain passes
constexpr SoftmaxNeeds kSoftmaxNeeds       {1, false, kForwardTotalArrays,  2};
constexpr SoftmaxNeeds kLogSoftmaxNeeds    {1, true,  kForwardTotalArrays,  2};
constexpr SoftmaxNeeds kGradNeeds          {2, true,  kGradientTotalArrays, 2};
constexpr SoftmaxNeeds kLogGradNeeds       {2, false, kGradientTotalArrays, 3};
constexpr SoftmaxNeeds kConfusionGradNeeds {2, false, kGradientTotalArrays, 1};
// clang-format on

// Neighbouring axes that each input treats alike count as one. The innermost of them lies along the runs.
void PlaceBroadcast(const Dims& grad, const Dims& x, const Dims& shape, SoftmaxProblem& problem) {
    struct Merged {
        int64_t size;
        bool inGrad;
        bool inX;
    };
    std::vector<Merged> axes;
    for (size_t fromEnd = 1; fromEnd < shape.size(); ++fromEnd) {
        const Merged axis{rule::SizeFromEnd(shape, fromEnd), rule::SizeFromEnd(grad, fromEnd) > 1,
                          rule::SizeFromEnd(x, fromEnd) > 1};
        if (!axes.empty() && axes.back().inGrad == axis.inGrad && axes.back().inX == axis.inX) {
            axes.back().size *= axis.size;
        } else if (axis.size > 1) {
            axes.push_back(axis);
        }
    }
    const auto place = [&](const Dims& dims, bool Merged::* isIn) {
        Broadcasting input{};
        input.isBroadcast = dims.Elements() < shape.Elements();
        input.spansAxis = dims.back() == shape.back();
        int64_t inside = dims.back();
        for (size_t index = 0; index < axes.size(); ++index) {
            const int64_t stride = axes[index].*isIn ? inside : 0;
            inside *= axes[index].*isIn ? axes[index].size : 1;
            if (index == 0) {
                input.slabStride = stride;
            } else {
                input.runAxes[input.runAxisCount++] = RunAxis{axes[index].size, stride};
            }
        }
        return input;
    };
    problem.values = place(grad, &Merged::inGrad);
    problem.other = place(x, &Merged::inX);
    if (!axes.empty()) {
        problem.runs = problem.slabs / axes.front().size;
        problem.slabs = axes.front().size;
    }
}

template <const SoftmaxNeeds& kNeeds>
Plan<SoftmaxTiling> MakePlan(const Call& call, const Chip& chip) {
    const Dims& shape = call.outputs.front().sizes;
    // The axis is the first attribute, and an operator with none takes the last.
    const std::vector<int64_t> axes =
        call.attributes.empty() ? std::vector<int64_t>{} : call.Ints(call.op->attributes.front().name);
    const size_t axis = WrapAxis("the axis", axes.empty() ? -1 : axes.front(), shape.size());
    SoftmaxProblem problem{};
    problem.in = TypeOf(call.inputs.front());
    problem.out = TypeOf(call.outputs.front());
    problem.needs = kNeeds;
    if (shape.Elements() > 0) {
        problem.runs = 1;
        problem.slabs = shape.Elements(0, axis);
        problem.axis = shape[axis];
        problem.inner = shape.Elements(axis + 1, shape.size());
        Require(problem.axis <= kMaxSoftmaxStride && problem.inner <= kMaxSoftmaxStride,
                "the reduced axis, and the axes after it together, may each have at most 2^29 elements, got "
                "axis ",
                axis, " of ", shape);
        if (call.op == &kConfusionSoftmaxGrad) {
            PlaceBroadcast(call.Shape("grad"), call.Shape("x"), shape, problem);
        }
    }
    return PlanSoftmax(problem, chip);
}

}  // namespace
}  // namespace nk

namespace ops {

using NkSoftmaxV2 = nk::OpDefOf<nk::kSoftmaxV2, nk::MakePlan<nk::kSoftmaxNeeds>>;
OP_ADD(NkSoftmaxV2);

using NkLogSoftmaxV2 = nk::OpDefOf<nk::kLogSoftmaxV2, nk::MakePlan<nk::kLogSoftmaxNeeds>>;
OP_ADD(NkLogSoftmaxV2);

using NkSoftmaxGrad = nk::OpDefOf<nk::kSoftmaxGrad, nk::MakePlan<nk::kGradNeeds>>;
OP_ADD(NkSoftmaxGrad);

using NkLogSoftmaxGrad = nk::OpDefOf<nk::kLogSoftmaxGrad, nk::MakePlan<nk::kLogGradNeeds>>;
OP_ADD(NkLogSoftmaxGrad);

using NkConfusionSoftmaxGrad = nk::OpDefOf<nk::kConfusionSoftmaxGrad, nk::MakePlan<nk::kConfusionGradNeeds>>;
OP_ADD(NkConfusionSoftmaxGrad);

}  // namespace ops
