// The C interface of the CPU kernels. It trusts its caller: python/normkit validates the arguments.
#pragma once

#include <cstdint>

#define NK_CPU_API extern "C" __attribute__((visibility("default")))

constexpr int kNkMaxAxes = 8;

enum NkDtype : uint8_t { kNkFloat32, kNkFloat16, kNkBfloat16, kNkDtypeCount };

// A tensor whose last axis is contiguous. Strides count elements. An absent operand is a null pointer.
struct NkOperand {
    void* data;
    int64_t dtype;
    int64_t strides[kNkMaxAxes];
};

// x has `shape`, none of it zero, and is normalised over the last axis. The first `groupAxes` axes pick a
// group of rows, which share one row of scale and shift. Row statistics are float32.
struct NkRowProblem {
    int64_t instructionSet;  // An index for NkCpuInstructionSet.
    int64_t threads;
    int64_t rank;
    int64_t groupAxes;
    double epsilon;
    double scaleOffset;
    int64_t shape[kNkMaxAxes];
};

// The instruction sets that this processor can run, the fastest first; null past the last.
NK_CPU_API const char* NkCpuInstructionSet(int index);

// out = (x_hat * weight + bias) * (scaleOffset + scale) + shift. Only x and out are required. Without
// `mean` the rows are not centred (RMS). Returns 0, or 1 if memory ran out.
NK_CPU_API int NkCpuRowNorm(const NkRowProblem* problem, const NkOperand* x, const NkOperand* scale,
                            const NkOperand* shift, const NkOperand* weight, const NkOperand* bias,
                            const NkOperand* out, const NkOperand* mean, const NkOperand* rstd,
                            const NkOperand* variance);

// The gradients of NkCpuRowNorm. Only dy, x and rstd are required. Returns 0, or 1 if memory ran out.
NK_CPU_API int NkCpuRowNormGrad(const NkRowProblem* problem, const NkOperand* dy, const NkOperand* x,
                                const NkOperand* rstd, const NkOperand* mean, const NkOperand* scale,
                                const NkOperand* weight, const NkOperand* bias, const NkOperand* gradX,
                                const NkOperand* gradScale, const NkOperand* gradShift,
                                const NkOperand* gradWeight, const NkOperand* gradBias);

// Asks Linux to back the range with huge pages when it is first written. Best effort.
NK_CPU_API void NkCpuAdviseHugePages(void* data, int64_t bytes);
