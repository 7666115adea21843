// NkTokenLogProbs and NkTokenLogProbsGrad: tiling and OpDefs.
#include "../op_graph/loss_rules.h"
#include "loss_plan.h"
#include "operator.h"

namespace nk {
namespace {

// Neighbouring axes that every input steps over evenly count as one, which spares the kernel a division.
void PlaceTokens(const Call& call, LossTiling& tiling) {
    const Dims& tokens = call.Shape("targets");
    tiling.rows = tokens.Elements();
    tiling.axes[0].size = 1;
    tiling.axisCount = 1;
    for (size_t index = tokens.size(); index-- > 0;) {
        TokenAxis& inner = tiling.axes[tiling.axisCount - 1];
        TokenAxis axis{tokens[index], {}};
        bool continuesInner = true;
        for (size_t input = 0; input < call.inputs.size(); ++input) {
            axis.strides[input] = call.inputs[input].Present() ? call.inputs[input].strides[index] : 0;
            continuesInner = continuesInner && axis.strides[input] == inner.size * inner.strides[input];
        }
        if (inner.size == 1) {
            inner = axis;
        } else if (continuesInner || axis.size == 1) {
            inner.size *= axis.size;
        } else {
            tiling.axes[tiling.axisCount++] = axis;
        }
    }
}

LossTiling LossProblem(const Call& call) {
    LossTiling tiling{};
    PlaceTokens(call, tiling);
    const int64_t classes = call.Shape("logits").back();
    Require(tiling.rows == 0 || (1 <= classes && classes <= kMaxClasses),
            "logits must have 1 to 2^24 classes, got ", call.Shape("logits"));
    tiling.classes = static_cast<uint32_t>(std::min(classes, kMaxClasses));
    tiling.ignoreIndex = call.Int("ignore_index");
    tiling.inverseTemperature = 1 / call.Float("temperature");
    tiling.type = TypeOf(call["logits"]);
    tiling.wideTargets = call["targets"].dtype == Dtype::kInt64;
    return tiling;
}

Plan<LossTiling> TokenLogProbsPlan(const Call& call, const Chip& chip) {
    return PlanLoss(LossProblem(call), call.Bool("with_entropy"), chip);
}

Plan<LossTiling> TokenLogProbsGradPlan(const Call& call, const Chip& chip) {
    LossTiling problem = LossProblem(call);
    problem.hasGradLogProbs = call.Has("grad_log_probs");
    return PlanLossGrad(problem, call.Has("grad_entropy"), chip);
}

}  // namespace
}  // namespace nk

namespace ops {

using NkTokenLogProbs = nk::OpDefOf<nk::kTokenLogProbs, nk::TokenLogProbsPlan>;
OP_ADD(NkTokenLogProbs);

using NkTokenLogProbsGrad = nk::OpDefOf<nk::kTokenLogProbsGrad, nk::TokenLogProbsGradPlan>;
OP_ADD(NkTokenLogProbsGrad);

}  // namespace ops
