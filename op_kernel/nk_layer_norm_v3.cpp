#include "row_norm/forward.h"
#include "row_norm/repeated_parameters.h"

extern "C" __global__ __aicore__ void nk_layer_norm_v3(GM_ADDR x, GM_ADDR gamma, GM_ADDR beta, GM_ADDR y,
                                                       GM_ADDR mean, GM_ADDR rstd, GM_ADDR workspace,
                                                       GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowTiling);
    GET_TILING_DATA(plan, tiling);
    nk::Operands operands(plan, workspace);
    operands.Bind(nk::kX, x);
    operands.Bind(nk::kWeight, gamma);
    operands.Bind(nk::kScale, gamma);
    operands.Bind(nk::kBias, beta);
    operands.Bind(nk::kShift, beta);
    operands.Bind(nk::kOut, y);
    operands.Bind(nk::kMean, mean);
    operands.Bind(nk::kSpread, rstd);
    AscendC::TPipe pipe;
    const nk::UnifiedBuffer ub(pipe, plan.totalBytes);
    nk::RepeatParameters(plan, operands, ub);
    if (TILING_KEY_IS(2)) {
        nk::RunForward<2>(plan, operands, ub);
    } else if (TILING_KEY_IS(3)) {
        nk::RunForward<3>(plan, operands, ub);
    }
}
