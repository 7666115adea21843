// The plan of the softmax family's kernel.
#pragma once

#include "../op_kernel/softmax/softmax_tiling.h"
#include "planning.h"

namespace nk {

// A copy steps over one row of the axis, or over one of the inner elements, with a 32-bit count of bytes.
constexpr int64_t kMaxSoftmaxStride = int64_t{1} << 29;

// What a formula asks of the kernel.
struct SoftmaxNeeds {
    int64_t inputs;
    bool usesTemporary;
    int64_t totalArrays;  // each takes a reduction and a broadcast
    double plainPasses;   // element-wise, in cycles for 64 lanes; it only ranks plans
};

struct SoftmaxProblem {
    int64_t runs;
    int64_t slabs;  // of each run
    int64_t axis;
    int64_t inner;
    Broadcasting values;
    Broadcasting other;
    ElementType in;
    ElementType out;
    SoftmaxNeeds needs;
};

Plan<SoftmaxTiling> PlanSoftmax(const SoftmaxProblem& problem, const Chip& chip);

}  // namespace nk
