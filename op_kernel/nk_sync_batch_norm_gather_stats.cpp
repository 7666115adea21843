#include "batch_norm/gather_stats.h"

extern "C" __global__ __aicore__ void nk_sync_batch_norm_gather_stats(
    GM_ADDR totalSum, GM_ADDR totalSquareSum, GM_ADDR sampleCount, GM_ADDR mean, GM_ADDR variance,
    GM_ADDR batchMean, GM_ADDR batchInvstd, GM_ADDR newMean, GM_ADDR newVariance, GM_ADDR workspace,
    GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(nk::GatherStatsTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::GatherStatsAddresses at{totalSum,  totalSquareSum, sampleCount, mean,       variance,
                                      batchMean, batchInvstd,    newMean,     newVariance};
    if (TILING_KEY_IS(NK_KEY_BATCH_NORM)) {
        nk::RunGatherStats(at, plan);
    }
}
