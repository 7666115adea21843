// NkAdaLayerNorm and NkAdaLayerNormGrad: tiling and OpDefs.
#include "../op_graph/ada_layer_norm_rules.h"
#include "operator.h"
#include "row_norm_plan.h"

namespace nk {
namespace {

RowNormProblem ModulatedRows(const Call& call) {
    const Dims& x = call.Shape("x");
    Require(x.back() <= kMaxRowWidth, "the last axis of x may have at most 2^26 elements, got ", x);
    const size_t firstSharedAxis = call.Shape("scale") == x ? x.size() - 1 : x.size() - 2;
    RowNormProblem problem{};
    problem.geometry = RowGeometry{x.Elements(0, firstSharedAxis), x.Elements(firstSharedAxis, x.size() - 1),
                                   x.back(), x.back(), false};
    problem.modulated = true;
    problem.x = TypeOf(call["x"]);
    problem.scaleOffset = call.Float("scale_offset");
    return problem;
}

Plan<RowNormTiling> ForwardPlan(const Call& call, const Chip& chip) {
    RowNormProblem problem = ModulatedRows(call);
    problem.out = TypeOf(call["out"]);
    problem.parameters = ParameterTypes{TypeOf(call["scale"]), TypeOf(call["shift"]), TypeOf(call["weight"]),
                                        TypeOf(call["bias"])};
    problem.centred = call.String("norm") == "layer";
    problem.epsilon = call.Float("epsilon");
    return PlanRowNorm(problem, chip);
}

Plan<RowNormGradTiling> BackwardPlan(const Call& call, const Chip& chip) {
    RowNormProblem problem = ModulatedRows(call);
    problem.out = TypeOf(call["dy"]);
    problem.parameters = ParameterTypes{TypeOf(call["scale"]), ElementType::kAbsent, TypeOf(call["gamma"]),
                                        TypeOf(call["beta"])};
    problem.centred = call.Has("mean");
    const ParameterTypes gradients{TypeOf(call["pd_scale"]), TypeOf(call["pd_shift"]),
                                   TypeOf(call["pd_gamma"]), TypeOf(call["pd_beta"])};
    return PlanRowNormGrad(problem, TypeOf(call["pd_x"]), gradients, chip);
}

}  // namespace
}  // namespace nk

namespace ops {

using NkAdaLayerNorm = nk::OpDefOf<nk::kAdaLayerNorm, nk::ForwardPlan>;
OP_ADD(NkAdaLayerNorm);

using NkAdaLayerNormGrad = nk::OpDefOf<nk::kAdaLayerNormGrad, nk::BackwardPlan>;
OP_ADD(NkAdaLayerNormGrad);

}  // namespace ops
