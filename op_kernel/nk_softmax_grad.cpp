#include "softmax/kernel.h"

extern "C" __global__ __aicore__ void nk_softmax_grad(GM_ADDR softmax, GM_ADDR gradSoftmax, GM_ADDR gradX,
                                                      GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::SoftmaxTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::SoftmaxAddresses at{gradSoftmax, softmax, gradX, AscendC::GetUserWorkspace(workspace)};
    if (TILING_KEY_IS(NK_KEY_WHOLE_AXIS)) {
        nk::RunSoftmax<nk::SoftmaxGradFormula, false>(at, plan);
    } else if (TILING_KEY_IS(NK_KEY_SLICED_AXIS)) {
        nk::RunSoftmax<nk::SoftmaxGradFormula, true>(at, plan);
    }
}
