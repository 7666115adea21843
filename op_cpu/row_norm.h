// The threaded forward and backward over a whole problem. Both may throw std::bad_alloc.
#pragma once

#include "kernel_table.h"

namespace normkit {

struct ForwardOperands {
    const NkOperand *x, *scale, *shift, *weight, *bias;
    const NkOperand *out, *mean, *rstd, *variance;
};

struct BackwardOperands {
    const NkOperand *dy, *x, *rstd, *mean, *scale, *weight, *bias;
    const NkOperand *gradX, *gradScale, *gradShift, *gradWeight, *gradBias;
};

void RunForward(const KernelTable& kernels, const NkRowProblem& problem, const ForwardOperands& operands);
void RunBackward(const KernelTable& kernels, const NkRowProblem& problem, const BackwardOperands& operands);

}  // namespace normkit
