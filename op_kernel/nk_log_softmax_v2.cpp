#include "softmax/kernel.h"

extern "C" __global__ __aicore__ void nk_log_softmax_v2(GM_ADDR logits, GM_ADDR logsoftmax, GM_ADDR workspace,
                                                        GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::SoftmaxTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::SoftmaxAddresses at{logits, nullptr, logsoftmax, AscendC::GetUserWorkspace(workspace)};
    if (TILING_KEY_IS(NK_KEY_WHOLE_AXIS)) {
        nk::RunSoftmax<nk::SoftmaxFormula<true>, false>(at, plan);
    } else if (TILING_KEY_IS(NK_KEY_SLICED_AXIS)) {
        nk::RunSoftmax<nk::SoftmaxFormula<true>, true>(at, plan);
    }
}
