#include "row_norm/forward.h"

extern "C" __global__ __aicore__ void nk_layer_norm_v3(GM_ADDR x, GM_ADDR gamma, GM_ADDR beta, GM_ADDR y,
                                                       GM_ADDR mean, GM_ADDR rstd, GM_ADDR workspace,
                                                       GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowNormTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::RowNormAddresses at{x,    nk::InEitherRole(gamma, beta),       y, mean,
                                  rstd, AscendC::GetUserWorkspace(workspace)};
    if (TILING_KEY_IS(NK_KEY_WHOLE_ROWS)) {
        nk::RunRowNorm<false>(at, plan);
    } else if (TILING_KEY_IS(NK_KEY_SLICED_ROWS)) {
        nk::RunRowNorm<true>(at, plan);
    }
}
