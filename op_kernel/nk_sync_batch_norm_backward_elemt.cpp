#include "batch_norm/backward_elemt.h"

extern "C" __global__ __aicore__ void nk_sync_batch_norm_backward_elemt(GM_ADDR gradOutput, GM_ADDR saveInput,
                                                                        GM_ADDR mean, GM_ADDR invstd,
                                                                        GM_ADDR weight, GM_ADDR meanDy,
                                                                        GM_ADDR meanDyXmu, GM_ADDR gradInput,
                                                                        GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(nk::BackwardElemtTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::BackwardElemtAddresses at{gradOutput,
                                        saveInput,
                                        {mean, invstd, weight, meanDy, meanDyXmu},
                                        gradInput,
                                        AscendC::GetUserWorkspace(workspace)};
    if (TILING_KEY_IS(NK_KEY_BATCH_NORM)) {
        nk::RunBackwardElemt(at, plan);
    }
}
