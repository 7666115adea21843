// NkNormRope and NkNormRopeGrad: tiling and OpDefs.
#include "../op_graph/norm_rope_rules.h"
#include "operator.h"
#include "row_problem.h"

namespace nk {
namespace {

int64_t HeadStride(const Operand& table) {
    const size_t axis = table.sizes.size() - 2;
    return table.sizes[axis] == 1 ? 0 : table.strides[axis];
}

// What the two operators both take. `data` names an input of x's shape.
RowProblem Heads(const Call& call, std::string_view data) {
    const Dims& shape = call.Shape(data);
    const Operand& cos = call["cos"];
    RowProblem problem(shape, call.Bool("across_heads") ? 2 : 1);
    problem.Add(kX, call["x"]);
    problem.Add(kCos, cos);
    problem.Add(kSin, call["sin"]);
    problem.AddDense(kWeight, call["weight"]);
    problem.AddDense(kMean, call["mean"]);
    problem.AddDense(kSpread, call["rstd"]);
    RotationProblem rotation{};
    rotation.headWidth = shape.back();
    rotation.turned = rule::TurnedChannels(shape, call.Int("rotary_dim"));
    rotation.entries = cos.sizes.back();
    rotation.entryStride = rotation.entries == 1 ? 1 : cos.strides.back();
    rotation.interleaved = call.Bool("interleaved");
    rotation.acrossHeads = call.Bool("across_heads");
    if (rotation.acrossHeads) {
        rotation.headStrides = {HeadStride(cos), HeadStride(call["sin"])};
    }
    problem.rotation = rotation;
    return problem;
}

Plan<RowTiling> ForwardPlan(const Call& call, const Chip& chip) {
    RowProblem problem = Heads(call, "x");
    problem.AddDense(kBias, call["bias"]);
    problem.AddDense(kOut, call["out"]);
    problem.epsilon = call.Float("epsilon");
    return PlanRows(problem, chip);
}

Plan<RowGradTiling> BackwardPlan(const Call& call, const Chip& chip) {
    RowProblem problem = Heads(call, "grad");
    problem.Add(kGrad, call["grad"]);
    problem.AddDense(kGradX, call["pd_x"]);
    problem.AddDense(kGradWeight, call["pd_weight"]);
    problem.AddDense(kGradBias, call["pd_bias"]);
    return PlanRowGrads(problem, chip);
}

}  // namespace
}  // namespace nk

namespace ops {

using NkNormRope = nk::OpDefOf<nk::kNormRope, nk::ForwardPlan>;
OP_ADD(NkNormRope);

using NkNormRopeGrad = nk::OpDefOf<nk::kNormRopeGrad, nk::BackwardPlan>;
OP_ADD(NkNormRopeGrad);

}  // namespace ops
