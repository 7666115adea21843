#include "loss/backward.h"

extern "C" __global__ __aicore__ void nk_token_log_probs_grad(GM_ADDR logits, GM_ADDR targets,
                                                              GM_ADDR maximum, GM_ADDR total, GM_ADDR moment,
                                                              GM_ADDR grad_log_probs, GM_ADDR grad_entropy,
                                                              GM_ADDR grad_logits, GM_ADDR workspace,
                                                              GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(nk::LossTiling);
    GET_TILING_DATA(plan, tiling);
    const nk::loss::GradAddresses at{{logits, targets, maximum, total, moment, grad_log_probs, grad_entropy},
                                     grad_logits};
    if (TILING_KEY_IS(NK_KEY_LOG_PROBS)) {
        nk::loss::RunBackward<false>(at, plan);
    } else if (TILING_KEY_IS(NK_KEY_WITH_ENTROPY)) {
        nk::loss::RunBackward<true>(at, plan);
    }
}
