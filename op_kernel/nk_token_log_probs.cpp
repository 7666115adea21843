#include "loss/forward.h"

extern "C" __global__ __aicore__ void nk_token_log_probs(GM_ADDR logits, GM_ADDR targets, GM_ADDR log_probs,
                                                         GM_ADDR entropy, GM_ADDR maximum, GM_ADDR total,
                                                         GM_ADDR moment, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    REGISTER_TILING_DEFAULT(nk::LossTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::loss::Addresses at{
        logits, targets, {log_probs, entropy, maximum, total, moment}, AscendC::GetUserWorkspace(workspace)};
    if (TILING_KEY_IS(NK_KEY_LOG_PROBS)) {
        nk::loss::RunForward<false>(at, plan);
    } else if (TILING_KEY_IS(NK_KEY_WITH_ENTROPY)) {
        nk::loss::RunForward<true>(at, plan);
    }
}
