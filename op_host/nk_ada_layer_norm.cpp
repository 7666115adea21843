// NkAdaLayerNorm and NkAdaLayerNormGrad: tiling and OpDefs.
#include "../op_graph/ada_layer_norm_rules.h"
#include "operator.h"
#include "row_problem.h"

namespace nk {
namespace {

RowProblem ModulatedRows(const Call& call) {
    const Dims& x = call.Shape("x");
    const int64_t batches = x.Elements(0, x.size() - 2);
    const int64_t tokens = x[x.size() - 2];
    RowProblem problem(Dims{batches, tokens, x.back()}, 1);
    problem.Add(kX, call["x"], Dims{batches, tokens});
    problem.Add(kScale, call["scale"], Dims{batches, call.Shape("scale") == x ? tokens : 1});
    problem.AddDense(kMean, call["mean"]);
    problem.AddDense(kSpread, call["rstd"]);
    problem.scaleOffset = call.Float("scale_offset");
    return problem;
}

Plan<RowTiling> ForwardPlan(const Call& call, const Chip& chip) {
    RowProblem problem = ModulatedRows(call);
    problem.AddLike(kScale, kShift, call["shift"]);
    problem.AddDense(kWeight, call["weight"]);
    problem.AddDense(kBias, call["bias"]);
    problem.AddDense(kOut, call["out"]);
    problem.epsilon = call.Float("epsilon");
    return WithTwoKeys(PlanRows(problem, chip));
}

Plan<RowGradTiling> BackwardPlan(const Call& call, const Chip& chip) {
    RowProblem problem = ModulatedRows(call);
    problem.AddLike(kX, kGrad, call["dy"]);
    problem.AddDense(kWeight, call["gamma"]);
    problem.AddDense(kBias, call["beta"]);
    problem.AddDense(kGradX, call["pd_x"]);
    problem.AddLike(kScale, kGradScale, call["pd_scale"]);
    problem.AddLike(kScale, kGradShift, call["pd_shift"]);
    problem.AddDense(kGradWeight, call["pd_gamma"]);
    problem.AddDense(kGradBias, call["pd_beta"]);
    return WithTwoKeys(PlanRowGrads(problem, chip));
}

}  // namespace
}  // namespace nk

namespace ops {

using NkAdaLayerNorm = nk::OpDefOf<nk::kAdaLayerNorm, nk::ForwardPlan>;
OP_ADD(NkAdaLayerNorm);

using NkAdaLayerNormGrad = nk::OpDefOf<nk::kAdaLayerNormGrad, nk::BackwardPlan>;
OP_ADD(NkAdaLayerNormGrad);

}  // namespace ops
