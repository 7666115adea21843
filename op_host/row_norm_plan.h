// Plans of the row norms' two kernels, which AdaLayerNorm and LayerNorm share.
#pragma once

#include "row_partition.h"

namespace nk {

struct RowNormProblem {
    RowGeometry geometry;
    ElementType x;
    ElementType out;  // in the backward, dy
    ParameterTypes parameters;
    bool centred;
    bool modulated;  // each batch has a row of scale and shift, or of their gradients
    bool spreadIsVariance;
    float epsilon;
    float scaleOffset;
};

// A batch of one row would leave partial sums the size of x. All rows are then one batch, and the kernel
// streams scale and shift beside x.
inline bool IsPerToken(const RowNormProblem& problem) {
    return problem.modulated && problem.geometry.rowsPerBatch == 1;
}

inline RowGeometry KernelGeometry(const RowNormProblem& problem) {
    const RowGeometry& geometry = problem.geometry;
    return IsPerToken(problem) ? RowGeometry{1, geometry.batches, geometry.width, geometry.period, false}
                               : geometry;
}

inline float InverseWidth(const RowGeometry& geometry) {
    return geometry.width == 0 ? 0.0F : static_cast<float>(1.0 / static_cast<double>(geometry.width));
}

Plan<RowNormTiling> PlanRowNorm(const RowNormProblem& problem, const Chip& chip);

// A gradient that is not wanted has type kAbsent.
Plan<RowNormGradTiling> PlanRowNormGrad(RowNormProblem problem, ElementType dx,
                                        const ParameterTypes& gradients, const Chip& chip);

}  // namespace nk
