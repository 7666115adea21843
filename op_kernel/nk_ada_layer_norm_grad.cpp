#include "row_norm/backward.h"

extern "C" __global__ __aicore__ void nk_ada_layer_norm_grad(GM_ADDR dy, GM_ADDR x, GM_ADDR rstd,
                                                             GM_ADDR mean, GM_ADDR scale, GM_ADDR gamma,
                                                             GM_ADDR beta, GM_ADDR pdX, GM_ADDR pdScale,
                                                             GM_ADDR pdShift, GM_ADDR pdGamma, GM_ADDR pdBeta,
                                                             GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowNormGradTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::RowNormGradAddresses at{dy,
                                      x,
                                      rstd,
                                      mean,
                                      {scale, nullptr, gamma, beta},
                                      pdX,
                                      {pdScale, pdShift, pdGamma, pdBeta},
                                      AscendC::GetUserWorkspace(workspace)};
    if (TILING_KEY_IS(NK_KEY_WHOLE_ROWS)) {
        nk::RunRowNormGrad<false>(at, plan);
    } else if (TILING_KEY_IS(NK_KEY_SLICED_ROWS)) {
        nk::RunRowNormGrad<true>(at, plan);
    }
}
