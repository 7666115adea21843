// Plans NkTokenLogProbs and its gradient.
#pragma once

#include "../op_kernel/loss/loss_tiling.h"
#include "planning.h"

namespace nk {

// The findings of one row's slices must fit the Unified Buffer together.
constexpr int64_t kMaxClasses = int64_t{1} << 24;

// Each completes a tiling that has the call's own fields: the tokens, the classes, the types and attributes.
Plan<LossTiling> PlanLoss(const LossTiling& problem, bool withEntropy, const Chip& chip);
Plan<LossTiling> PlanLossGrad(const LossTiling& problem, bool withEntropy, const Chip& chip);

}  // namespace nk
