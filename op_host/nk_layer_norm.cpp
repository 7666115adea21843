// NkLayerNorm, NkLayerNormV3 and their gradients: tiling and OpDefs.
#include "../op_graph/layer_norm_rules.h"
#include "operator.h"
#include "row_norm_plan.h"

namespace nk {
namespace {

// Parameters that start after the normalised axes repeat along each row. Those that start before
// them differ from row to row, as the scale and shift of interleaved batches do.
RowNormProblem Rows(const Call& call, bool hasParameters) {
    const LayerNormAxes axes(call);
    const Dims& x = axes.x;
    const int64_t width = x.Elements(axes.norm, x.size());
    Require(width <= kMaxRowWidth, "the normalised axes of x may have at most 2^26 elements, got ",
            x.Axes(axes.norm, x.size()));
    const size_t parameters = hasParameters ? axes.parameters : axes.norm;
    const int64_t parameterRows = x.Elements(parameters, axes.norm);
    Require(parameterRows <= kMaxRowWidth, "gamma and beta may span at most 2^26 rows of x, got ",
            axes.Parameters());
    RowNormProblem problem{};
    problem.modulated = parameterRows != 1;
    problem.geometry =
        problem.modulated
            ? RowGeometry{parameterRows, x.Elements(0, parameters), width, width, true}
            : RowGeometry{1, x.Elements(0, axes.norm), width, x.Elements(parameters, x.size()), false};
    problem.centred = true;
    problem.x = TypeOf(call["x"]);
    problem.out = problem.x;
    return problem;
}

ParameterTypes InRole(const RowNormProblem& problem, ElementType gamma, ElementType beta) {
    constexpr ElementType kNone = ElementType::kAbsent;
    return problem.modulated ? ParameterTypes{gamma, beta, kNone, kNone}
                             : ParameterTypes{kNone, kNone, gamma, beta};
}

Plan<RowNormTiling> ForwardPlan(const Call& call, const Chip& chip) {
    RowNormProblem problem = Rows(call, call.Has("gamma") || call.Has("beta"));
    problem.parameters = InRole(problem, TypeOf(call["gamma"]), TypeOf(call["beta"]));
    problem.spreadIsVariance = call.op == &kLayerNorm;
    problem.epsilon = call.Float("epsilon");
    return PlanRowNorm(problem, chip);
}

Plan<RowNormGradTiling> BackwardPlan(const Call& call, const Chip& chip) {
    RowNormProblem problem = Rows(call, call.Has("gamma") || call["pd_beta"].Present());
    problem.parameters = InRole(problem, TypeOf(call["gamma"]), ElementType::kAbsent);
    if (call.op == &kLayerNormGrad) {
        problem.spreadIsVariance = true;
        problem.epsilon = call.Float("epsilon");
    }
    return PlanRowNormGrad(problem, TypeOf(call["pd_x"]),
                           InRole(problem, TypeOf(call["pd_gamma"]), TypeOf(call["pd_beta"])), chip);
}

}  // namespace
}  // namespace nk

namespace ops {

using NkLayerNorm = nk::OpDefOf<nk::kLayerNorm, nk::ForwardPlan>;
OP_ADD(NkLayerNorm);

using NkLayerNormV3 = nk::OpDefOf<nk::kLayerNormV3, nk::ForwardPlan>;
OP_ADD(NkLayerNormV3);

using NkLayerNormGrad = nk::OpDefOf<nk::kLayerNormGrad, nk::BackwardPlan>;
OP_ADD(NkLayerNormGrad);

using NkLayerNormGradV3 = nk::OpDefOf<nk::kLayerNormGradV3, nk::BackwardPlan>;
OP_ADD(NkLayerNormGradV3);

}  // namespace ops
