// The three SyncBatchNorm operators: tiling and OpDefs.
#include "../op_graph/batch_norm_rules.h"
#include "batch_norm_plan.h"
#include "operator.h"

namespace nk {
namespace {

Plan<GatherStatsTiling> GatherStatsPlan(const Call& call, const Chip& chip) {
    const Operand& sums = call["total_sum"];
    return PlanGatherStats(
        {sums.sizes[0], sums.sizes[1], TypeOf(sums), call.Float("momentum"), call.Float("eps")}, chip);
}

Plan<BackwardReduceTiling> BackwardReducePlan(const Call& call, const Chip& chip) {
    return PlanBackwardReduce(call.Shape("sum_dy").Elements(), TypeOf(call["sum_dy"]), chip);
}

Plan<BackwardElemtTiling> BackwardElemtPlan(const Call& call, const Chip& chip) {
    const Dims& data = call.Shape("grad_output");
    const rule::ChannelAxes axes = rule::PerChannel(call["mean"], call["grad_output"]);
    return PlanBackwardElemt(
        {data.Elements(0, axes.first), data.Elements(axes.first, axes.last),
         data.Elements(axes.last, data.size()), TypeOf(call["grad_output"]), TypeOf(call["mean"])},
        chip);
}

}  // namespace
}  // namespace nk

namespace ops {

using NkSyncBatchNormGatherStats = nk::OpDefOf<nk::kSyncBatchNormGatherStats, nk::GatherStatsPlan>;
OP_ADD(NkSyncBatchNormGatherStats);

using NkSyncBatchNormBackwardReduce = nk::OpDefOf<nk::kSyncBatchNormBackwardReduce, nk::BackwardReducePlan>;
OP_ADD(NkSyncBatchNormBackwardReduce);

using NkSyncBatchNormBackwardElemt = nk::OpDefOf<nk::kSyncBatchNormBackwardElemt, nk::BackwardElemtPlan>;
OP_ADD(NkSyncBatchNormBackwardElemt);

}  // namespace ops
