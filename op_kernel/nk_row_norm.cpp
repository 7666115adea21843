#include "row_norm/forward.h"

extern "C" __global__ __aicore__ void nk_row_norm(GM_ADDR x, GM_ADDR y, GM_ADDR gate, GM_ADDR scale,
                                                  GM_ADDR shift, GM_ADDR weight, GM_ADDR bias, GM_ADDR out,
                                                  GM_ADDR total, GM_ADDR mean, GM_ADDR rstd,
                                                  GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowTiling);
    GET_TILING_DATA(plan, tiling);
    nk::Operands operands(plan, workspace);
    operands.Bind(nk::kX, x);
    operands.Bind(nk::kY, y);
    operands.Bind(nk::kGate, gate);
    operands.Bind(nk::kScale, scale);
    operands.Bind(nk::kShift, shift);
    operands.Bind(nk::kWeight, weight);
    operands.Bind(nk::kBias, bias);
    operands.Bind(nk::kOut, out);
    operands.Bind(nk::kTotal, total);
    operands.Bind(nk::kMean, mean);
    operands.Bind(nk::kSpread, rstd);
    AscendC::TPipe pipe;
    const nk::UnifiedBuffer ub(pipe, plan.totalBytes);
    if (TILING_KEY_IS(0)) {
        nk::RunForward<0>(plan, operands, ub);
    } else if (TILING_KEY_IS(2)) {
        nk::RunForward<2>(plan, operands, ub);
    } else if (TILING_KEY_IS(3)) {
        nk::RunForward<3>(plan, operands, ub);
    } else if (TILING_KEY_IS(6)) {
        nk::RunForward<6>(plan, operands, ub);
    } else if (TILING_KEY_IS(7)) {
        nk::RunForward<7>(plan, operands, ub);
    } else if (TILING_KEY_IS(21)) {
        nk::RunForward<21>(plan, operands, ub);
    }
}
