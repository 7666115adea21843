#include "batch_norm/backward_reduce.h"

extern "C" __global__ __aicore__ void nk_sync_batch_norm_backward_reduce(GM_ADDR sumDy, GM_ADDR sumDyDxPad,
                                                                         GM_ADDR mean, GM_ADDR invertStd,
                                                                         GM_ADDR sumDyXmu, GM_ADDR y,
                                                                         GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(nk::BackwardReduceTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::BackwardReduceAddresses at{sumDy, sumDyDxPad, mean, invertStd, sumDyXmu, y};
    if (TILING_KEY_IS(NK_KEY_BATCH_NORM)) {
        nk::RunBackwardReduce(at, plan);
    }
}
