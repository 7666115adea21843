#include "row_norm/forward.h"

extern "C" __global__ __aicore__ void nk_norm_rope(GM_ADDR x, GM_ADDR cos, GM_ADDR sin, GM_ADDR weight,
                                                   GM_ADDR bias, GM_ADDR out, GM_ADDR mean, GM_ADDR rstd,
                                                   GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::RowTiling);
    GET_TILING_DATA(plan, tiling);
    nk::Operands operands(plan, workspace);
    operands.Bind(nk::kX, x);
    operands.Bind(nk::kCos, cos);
    operands.Bind(nk::kSin, sin);
    operands.Bind(nk::kWeight, weight);
    operands.Bind(nk::kBias, bias);
    operands.Bind(nk::kOut, out);
    operands.Bind(nk::kMean, mean);
    operands.Bind(nk::kSpread, rstd);
    AscendC::TPipe pipe;
    const nk::UnifiedBuffer ub(pipe, plan.totalBytes);
    if (TILING_KEY_IS(8)) {
        nk::RunForward<8>(plan, operands, ub);
    } else if (TILING_KEY_IS(9)) {
        nk::RunForward<9>(plan, operands, ub);
    } else if (TILING_KEY_IS(24)) {
        nk::RunForward<24>(plan, operands, ub);
    }
}
