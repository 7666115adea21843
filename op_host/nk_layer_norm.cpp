// NkLayerNorm, NkLayerNormV3 and their gradients: tiling and OpDefs.
#include "../op_graph/layer_norm_rules.h"
#include "operator.h"
#include "row_problem.h"

namespace nk {
namespace {

// x as the two axis attributes divide it.
struct LayerNormAxes {
    explicit LayerNormAxes(const Call& call)
        : x(call.Shape("x")),
          norm(WrapAxis("begin_norm_axis", call.Int("begin_norm_axis"), x.size())),
          parameters(WrapAxis("begin_params_axis", call.Int("begin_params_axis"), x.size())) {}

    const Dims& x;
    size_t norm;
    size_t parameters;
};

// Parameters that start after the normalised axes repeat along each row. Those that start before them differ
// from row to row, and act as a scale and a shift.
class LayerNormRows {
public:
    LayerNormRows(const Call& call, bool v3)
        : axes_(call),
          firstParameterAxis_(std::min(axes_.parameters, axes_.norm)),
          rows_{axes_.x.Elements(0, firstParameterAxis_), axes_.x.Elements(firstParameterAxis_, axes_.norm)},
          problem(Dims{rows_[0], rows_[1], axes_.x.Elements(axes_.norm, axes_.x.size())}, 1) {
        problem.Add(kX, call["x"], rows_);
        problem.AddDense(kMean, call["mean"]);
        problem.AddDense(kSpread, call[v3 ? "rstd" : "variance"]);
        problem.spreadIsVariance = !v3;
    }

    void AddParameter(const Operand& parameter, Role ifShared, Role ifPerRow) {
        if (rows_[1] != 1) {
            problem.Add(ifPerRow, parameter, Dims{1, rows_[1]});
            return;
        }
        problem.AddDense(ifShared, parameter);
        if (parameter.Present() && parameter.sizes.Elements() != problem.width) {
            problem.period = parameter.sizes.Elements();
        }
    }

private:
    LayerNormAxes axes_;
    size_t firstParameterAxis_;
    Dims rows_;

public:
    RowProblem problem;
};

Plan<RowTiling> ForwardPlan(const Call& call, const Chip& chip) {
    LayerNormRows rows(call, call.op == &kLayerNormV3);
    rows.AddParameter(call["gamma"], kWeight, kScale);
    rows.AddParameter(call["beta"], kBias, kShift);
    rows.problem.AddDense(kOut, call["y"]);
    rows.problem.epsilon = call.Float("epsilon");
    return WithTwoKeys(PlanRows(rows.problem, chip));
}

Plan<RowGradTiling> BackwardPlan(const Call& call, const Chip& chip) {
    const bool v3 = call.op == &kLayerNormGradV3;
    LayerNormRows rows(call, v3);
    rows.problem.AddLike(kX, kGrad, call["dy"]);
    rows.AddParameter(call["gamma"], kWeight, kScale);
    rows.problem.AddDense(kGradX, call["pd_x"]);
    rows.AddParameter(call["pd_gamma"], kGradWeight, kGradScale);
    rows.AddParameter(call["pd_beta"], kGradBias, kGradShift);
    rows.problem.epsilon = v3 ? 0 : call.Float("epsilon");
    return WithTwoKeys(PlanRowGrads(rows.problem, chip));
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
