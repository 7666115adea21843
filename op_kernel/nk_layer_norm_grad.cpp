#include "row_norm/backward.h"
#include "row_norm/repeated_parameters.h"

extern "C" __global__ __aicore__ void nk_layer_norm_grad(GM_ADDR dy, GM_ADDR x, GM_ADDR variance,
                                                         GM_ADDR mean, GM_ADDR gamma, GM_ADDR pdX,
                                                         GM_ADDR pdGamma, GM_ADDR pdBeta, GM_ADDR workspace,
                                                         GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowGradTiling);
    GET_TILING_DATA(plan, tiling);
    nk::Operands operands(plan.rows, workspace);
    operands.Bind(nk::kGrad, dy);
    operands.Bind(nk::kX, x);
    operands.Bind(nk::kSpread, variance);
    operands.Bind(nk::kMean, mean);
    operands.Bind(nk::kWeight, gamma);
    operands.Bind(nk::kScale, gamma);
    operands.Bind(nk::kGradX, pdX);
    operands.Bind(nk::kGradWeight, pdGamma);
    operands.Bind(nk::kGradScale, pdGamma);
    operands.Bind(nk::kGradBias, pdBeta);
    operands.Bind(nk::kGradShift, pdBeta);
    AscendC::TPipe pipe;
    const nk::UnifiedBuffer ub(pipe, plan.rows.totalBytes);
    nk::RepeatParameters(plan.rows, operands, ub);
    if (TILING_KEY_IS(2)) {
        nk::RunBackward<2>(plan, operands, ub);
    } else if (TILING_KEY_IS(3)) {
        nk::RunBackward<3>(plan, operands, ub);
    }
}
