// What each instruction set provides. Everything that is not in this table is compiled once.
#pragma once

#include <cstdint>

#include "normkit_cpu.h"

namespace normkit {

// The kernels read and write float buffers in whole steps, so buffers are padded to a multiple of this.
// A run may reorder its buffers while it lasts, so no two threads may share one.
constexpr int64_t kBufferStep = 32;

// Evenly spaced rows of one tensor; `data` is null if the tensor is absent.
struct Rows {
    char* data;
    int64_t pitchBytes;
};

// out = x_hat * multiplier + addend, for `count` rows.
struct ForwardRun {
    int64_t count, width;
    double perColumn;  // 1 / width.
    double epsilon;
    Rows x, out, mean, rstd, variance;
    float* multiplier;
    float* addend;
};

// The gradient of a ForwardRun. Each row is also added to the two column sums, unless they are null.
struct BackwardRun {
    int64_t count, width;
    double perColumn;  // 1 / width.
    Rows dy, x, mean, rstd, gradX;
    float* multiplier;
    float* sumDy;
    float* sumDyXHat;
};

struct KernelTable {
    void (*forward[kNkDtypeCount][kNkDtypeCount])(const ForwardRun&);    // By the dtypes of x and out.
    void (*backward[kNkDtypeCount][kNkDtypeCount])(const BackwardRun&);  // By the dtypes of x and dy.
    // These two convert the first of the rows, and prefetch the second.
    void (*widen[kNkDtypeCount])(Rows from, float offset, float* to, int64_t width);
    void (*narrow[kNkDtypeCount])(const float* from, Rows to, int64_t width);
    // to = a * b + c, where c may be null and `to` may be any of the three.
    void (*multiplyAdd)(const float* a, const float* b, const float* c, float* to, int64_t width);
};

extern const KernelTable kBaselineKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kNeonKernels;

}  // namespace normkit
