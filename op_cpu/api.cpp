// The C entry points, and the choice of an instruction set.
#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <vector>

#include "row_norm.h"

namespace normkit {
namespace {

struct InstructionSet {
    const char* name;
    const KernelTable* kernels;
};

std::vector<InstructionSet> DetectInstructionSets() {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        sets.push_back({"avx512", &kAvx512Kernels});
    }
    if (avx2) {
        sets.push_back({"avx2", &kAvx2Kernels});
    }
#elif defined(__aarch64__)
    sets.push_back({"neon", &kNeonKernels});
#endif
    sets.push_back({"baseline", &kBaselineKernels});
    return sets;
}

const std::vector<InstructionSet>& InstructionSets() {
    static const std::vector<InstructionSet> kSets = DetectInstructionSets();
    return kSets;
}

template <class Operands>
int Launch(void (*run)(const KernelTable&, const NkRowProblem&, const Operands&), const NkRowProblem& problem,
           const Operands& operands) {
    try {
        run(*InstructionSets()[problem.instructionSet].kernels, problem, operands);
    } catch (const std::bad_alloc&) {
        return 1;
    }
    return 0;
}

}  // namespace
}  // namespace normkit

const char* NkCpuInstructionSet(int index) {
    const auto& sets = normkit::InstructionSets();
    return static_cast<size_t>(index) < sets.size() ? sets[index].name : nullptr;
}

int NkCpuRowNorm(const NkRowProblem* problem, const NkOperand* x, const NkOperand* scale,
                 const NkOperand* shift, const NkOperand* weight, const NkOperand* bias, const NkOperand* out,
                 const NkOperand* mean, const NkOperand* rstd, const NkOperand* variance) {
    return normkit::Launch(normkit::RunForward, *problem,
                           {x, scale, shift, weight, bias, out, mean, rstd, variance});
}

int NkCpuRowNormGrad(const NkRowProblem* problem, const NkOperand* dy, const NkOperand* x,
                     const NkOperand* rstd, const NkOperand* mean, const NkOperand* scale,
                     const NkOperand* weight, const NkOperand* bias, const NkOperand* gradX,
                     const NkOperand* gradScale, const NkOperand* gradShift, const NkOperand* gradWeight,
                     const NkOperand* gradBias) {
    if (gradX == nullptr && gradScale == nullptr && gradShift == nullptr && gradWeight == nullptr &&
        gradBias == nullptr) {
        return 0;
    }
    return normkit::Launch(
        normkit::RunBackward, *problem,
        {dy, x, rstd, mean, scale, weight, bias, gradX, gradScale, gradShift, gradWeight, gradBias});
}

void NkCpuAdviseHugePages(void* data, int64_t bytes) {
    const auto page = static_cast<int64_t>(sysconf(_SC_PAGESIZE));
    const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % page);
    if (bytes > skipped) {
        madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
    }
}
