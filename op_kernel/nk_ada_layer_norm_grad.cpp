#include "row_norm/backward.h"

extern "C" __global__ __aicore__ void nk_ada_layer_norm_grad(GM_ADDR dy, GM_ADDR x, GM_ADDR rstd,
                                                             GM_ADDR mean, GM_ADDR scale, GM_ADDR gamma,
                                                             GM_ADDR beta, GM_ADDR pdX, GM_ADDR pdScale,
                                                             GM_ADDR pdShift, GM_ADDR pdGamma, GM_ADDR pdBeta,
                                                             GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowGradTiling);
    GET_TILING_DATA(plan, tiling);
    nk::Operands operands(plan.rows, workspace);
    operands.Bind(nk::kGrad, dy);
    operands.Bind(nk::kX, x);
    operands.Bind(nk::kSpread, rstd);
    operands.Bind(nk::kMean, mean);
    operands.Bind(nk::kScale, scale);
    operands.Bind(nk::kWeight, gamma);
    operands.Bind(nk::kBias, beta);
    operands.Bind(nk::kGradX, pdX);
    operands.Bind(nk::kGradScale, pdScale);
    operands.Bind(nk::kGradShift, pdShift);
    operands.Bind(nk::kGradWeight, pdGamma);
    operands.Bind(nk::kGradBias, pdBeta);
    AscendC::TPipe pipe;
    const nk::UnifiedBuffer ub(pipe, plan.rows.totalBytes);
    if (TILING_KEY_IS(2)) {
        nk::RunBackward<2>(plan, operands, ub);
    } else if (TILING_KEY_IS(3)) {
        nk::RunBackward<3>(plan, operands, ub);
    }
}
