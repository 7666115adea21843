// NkGatedNorm and NkGatedNormGrad: tiling and OpDefs.
#include "../op_graph/gated_norm_rules.h"
#include "operator.h"
#include "row_problem.h"

namespace nk {
namespace {

// What the two operators both take.
RowProblem GatedRows(const Call& call) {
    RowProblem problem(rule::Gated(call["x"], call["gate"]), 1);
    problem.Add(kX, call["x"]);
    problem.Add(kGate, call[call.Has("gate") ? "gate" : "x"]);
    problem.AddDense(kWeight, call["weight"]);
    problem.AddDense(kSpread, call["rstd"]);
    const std::string_view activation = call.String("activation");
    problem.activation = activation == "silu"      ? Activation::kSilu
                         : activation == "sigmoid" ? Activation::kSigmoid
                                                   : Activation::kGeluTanh;
    if (!call.Has("gate")) {
        problem.halves = call.Bool("gate_first") ? Halves::kGateFirst : Halves::kGateSecond;
    }
    return problem;
}

Plan<RowTiling> ForwardPlan(const Call& call, const Chip& chip) {
    RowProblem problem = GatedRows(call);
    problem.AddDense(kOut, call["out"]);
    problem.epsilon = call.Float("epsilon");
    return PlanRows(problem, chip);
}

Plan<RowGradTiling> BackwardPlan(const Call& call, const Chip& chip) {
    RowProblem problem = GatedRows(call);
    problem.Add(kGrad, call["grad"]);
    problem.AddDense(kGradX, call["pd_x"]);
    problem.AddDense(kGradGate, call[call.Has("gate") ? "pd_gate" : "pd_x"]);
    problem.AddDense(kGradWeight, call["pd_weight"]);
    return PlanRowGrads(problem, chip);
}

}  // namespace
}  // namespace nk

namespace ops {

using NkGatedNorm = nk::OpDefOf<nk::kGatedNorm, nk::ForwardPlan>;
OP_ADD(NkGatedNorm);

using NkGatedNormGrad = nk::OpDefOf<nk::kGatedNormGrad, nk::BackwardPlan>;
OP_ADD(NkGatedNormGrad);

}  // namespace ops
