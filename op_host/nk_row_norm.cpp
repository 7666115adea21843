// NkRowNorm and NkRowNormGrad: tiling and OpDefs.
#include "../op_graph/row_norm_rules.h"
#include "operator.h"
#include "row_problem.h"

namespace nk {
namespace {

// What the two operators both take. `data` names an input of x's shape.
RowProblem Rows(const Call& call, std::string_view data) {
    RowProblem problem(call.Shape(data), 1);
    problem.Add(kX, call["x"]);
    problem.Add(kY, call["y"]);
    problem.Add(kGate, call["gate"]);
    problem.Add(kScale, call["scale"]);
    problem.AddDense(kWeight, call["weight"]);
    problem.AddDense(kBias, call["bias"]);
    problem.AddDense(kMean, call["mean"]);
    problem.AddDense(kSpread, call["rstd"]);
    problem.gatePerRow = call.Has("gate") && call.Shape("gate").back() != problem.width;
    problem.scaleOffset = call.Float("scale_offset");
    return problem;
}

Plan<RowTiling> ForwardPlan(const Call& call, const Chip& chip) {
    RowProblem problem = Rows(call, "x");
    problem.Add(kShift, call["shift"]);
    problem.AddDense(kOut, call["out"]);
    problem.AddDense(kTotal, call["total"]);
    problem.epsilon = call.Float("epsilon");
    return PlanRows(problem, chip);
}

Plan<RowGradTiling> BackwardPlan(const Call& call, const Chip& chip) {
    RowProblem problem = Rows(call, "grad");
    problem.Add(kGrad, call["grad"]);
    problem.Add(kGradTotal, call["grad_total"]);
    problem.AddDense(kGradX, call["pd_x"]);
    problem.AddDense(kGradY, call["pd_y"]);
    problem.Add(kGradGate, call["pd_gate"]);
    problem.Add(kGradScale, call["pd_scale"]);
    problem.Add(kGradShift, call["pd_shift"]);
    problem.shifts = call.Given("shift_dtype");
    problem.AddDense(kGradWeight, call["pd_weight"]);
    problem.AddDense(kGradBias, call["pd_bias"]);
    return PlanRowGrads(problem, chip);
}

}  // namespace
}  // namespace nk

namespace ops {

using NkRowNorm = nk::OpDefOf<nk::kRowNorm, nk::ForwardPlan>;
OP_ADD(NkRowNorm);

using NkRowNormGrad = nk::OpDefOf<nk::kRowNormGrad, nk::BackwardPlan>;
OP_ADD(NkRowNormGrad);

}  // namespace ops
