#include "softmax/kernel.h"

extern "C" __global__ __aicore__ void nk_softmax_v2(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::SoftmaxTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::SoftmaxAddresses at{x, nullptr, y, AscendC::GetUserWorkspace(workspace)};
    if (TILING_KEY_IS(NK_KEY_WHOLE_AXIS)) {
        nk::RunSoftmax<nk::SoftmaxFormula<false>, false>(at, plan);
    } else if (TILING_KEY_IS(NK_KEY_SLICED_AXIS)) {
        nk::RunSoftmax<nk::SoftmaxFormula<false>, true>(at, plan);
    }
}
