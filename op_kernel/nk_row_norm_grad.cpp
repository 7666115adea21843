#include "row_norm/backward.h"

extern "C" __global__ __aicore__ void nk_row_norm_grad(GM_ADDR grad, GM_ADDR gradTotal, GM_ADDR x,
                                                       GM_ADDR rstd, GM_ADDR mean, GM_ADDR y, GM_ADDR gate,
                                                       GM_ADDR scale, GM_ADDR weight, GM_ADDR bias,
                                                       GM_ADDR pdX, GM_ADDR pdY, GM_ADDR pdGate,
                                                       GM_ADDR pdScale, GM_ADDR pdShift, GM_ADDR pdWeight,
                                                       GM_ADDR pdBias, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowGradTiling);
    GET_TILING_DATA(plan, tiling);
    nk::Operands operands(plan.rows, workspace);
    operands.Bind(nk::kGrad, grad);
    operands.Bind(nk::kGradTotal, gradTotal);
    operands.Bind(nk::kX, x);
    operands.Bind(nk::kSpread, rstd);
    operands.Bind(nk::kMean, mean);
    operands.Bind(nk::kY, y);
    operands.Bind(nk::kGate, gate);
    operands.Bind(nk::kScale, scale);
    operands.Bind(nk::kWeight, weight);
    operands.Bind(nk::kBias, bias);
    operands.Bind(nk::kGradX, pdX);
    operands.Bind(nk::kGradY, pdY);
    operands.Bind(nk::kGradGate, pdGate);
    operands.Bind(nk::kGradScale, pdScale);
    operands.Bind(nk::kGradShift, pdShift);
    operands.Bind(nk::kGradWeight, pdWeight);
    operands.Bind(nk::kGradBias, pdBias);
    AscendC::TPipe pipe;
    const nk::UnifiedBuffer ub(pipe, plan.rows.totalBytes);
    if (TILING_KEY_IS(0)) {
        nk::RunBackward<0>(plan, operands, ub);
    } else if (TILING_KEY_IS(2)) {
        nk::RunBackward<2>(plan, operands, ub);
    } else if (TILING_KEY_IS(3)) {
        nk::RunBackward<3>(plan, operands, ub);
    } else if (TILING_KEY_IS(6)) {
        nk::RunBackward<6>(plan, operands, ub);
    } else if (TILING_KEY_IS(7)) {
        nk::RunBackward<7>(plan, operands, ub);
    } else if (TILING_KEY_IS(21)) {
        nk::RunBackward<21>(plan, operands, ub);
    }
}
