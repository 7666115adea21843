// The C interface of the CPU kernels. It trusts its caller to have checked the operator's rules.
#pragma once

#include <cstdint>

#define NK_CPU_API extern "C" __attribute__((visibility("default")))

constexpr int kNkMaxRank = 8;

enum NkDtype : uint8_t { kNkFloat32, kNkFloat16, kNkBfloat16, kNkInt32, kNkInt64 };

// Strides count elements. An input may have any that are not negative; an output is dense.
// `data` is null for an absent input and for an empty output.
struct NkCpuTensor {
    void* data;
    int32_t dtype;
    int32_t rank;
    int64_t sizes[kNkMaxRank];
    int64_t strides[kNkMaxRank];
};

// `tensors` has the operator's inputs and then its outputs, and `attributes` its other arguments, all in the
// order of its torch schema. The first input is not empty. A string is the index of its choice. A list of
// axes is its first, or -1 if it is empty. A mask or a dtype is not read: the outputs already show what it
// says. Returns 0, or 1 if memory or threads ran out.
using NkCpuKernel = int (*)(const NkCpuTensor* tensors, const double* attributes, int64_t threads);

// The kernel of an operator type such as "NkRowNorm", or null if it has none.
NK_CPU_API NkCpuKernel NkCpuFindKernel(const char* opType);

// The instruction sets that this processor can run, the fastest first; null past the last.
NK_CPU_API const char* NkCpuInstructionSet(int index);

// Makes every later call use the instruction set with this index, which starts as 0.
NK_CPU_API void NkCpuUseInstructionSet(int index);
