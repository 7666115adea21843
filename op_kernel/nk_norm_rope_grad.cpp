#include "row_norm/backward.h"

extern "C" __global__ __aicore__ void nk_norm_rope_grad(GM_ADDR grad, GM_ADDR cos, GM_ADDR sin, GM_ADDR x,
                                                        GM_ADDR rstd, GM_ADDR mean, GM_ADDR weight,
                                                        GM_ADDR pdX, GM_ADDR pdWeight, GM_ADDR pdBias,
                                                        GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowGradTiling);
    GET_TILING_DATA(plan, tiling);
    nk::Operands operands(plan.rows, workspace);
    operands.Bind(nk::kGrad, grad);
    operands.Bind(nk::kCos, cos);
    operands.Bind(nk::kSin, sin);
    operands.Bind(nk::kX, x);
    operands.Bind(nk::kSpread, rstd);
    operands.Bind(nk::kMean, mean);
    operands.Bind(nk::kWeight, weight);
    operands.Bind(nk::kGradX, pdX);
    operands.Bind(nk::kGradWeight, pdWeight);
    operands.Bind(nk::kGradBias, pdBias);
    AscendC::TPipe pipe;
    const nk::UnifiedBuffer ub(pipe, plan.rows.totalBytes);
    if (TILING_KEY_IS(8)) {
        nk::RunBackward<8>(plan, operands, ub);
    } else if (TILING_KEY_IS(9)) {
        nk::RunBackward<9>(plan, operands, ub);
    } else if (TILING_KEY_IS(24)) {
        nk::RunBackward<24>(plan, operands, ub);
    }
}
