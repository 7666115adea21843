// Plans of the three SyncBatchNorm kernels.
#pragma once

#include "../op_kernel/batch_norm/batch_norm_tiling.h"
#include "planning.h"

namespace nk {

struct GatherStatsProblem {
    int64_t ranks;
    int64_t channels;
    ElementType type;
    float momentum;
    float epsilon;
};

// The data as [rows, channels, plane]. With channels last, a plane is one element.
struct BackwardElemtProblem {
    int64_t rows;
    int64_t channels;
    int64_t plane;
    ElementType dataType;
    ElementType vectorType;
};

Plan<GatherStatsTiling> PlanGatherStats(const GatherStatsProblem& problem, const Chip& chip);
Plan<BackwardReduceTiling> PlanBackwardReduce(int64_t elements, ElementType type, const Chip& chip);
Plan<BackwardElemtTiling> PlanBackwardElemt(const BackwardElemtProblem& problem, const Chip& chip);

}  // namespace nk
