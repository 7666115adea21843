// The C entry points, and the choice of an instruction set.
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <atomic>
#include <cstring>
#include <exception>
#include <utility>
#include <vector>

#include "operators.h"

namespace normkit {

#if defined(__x86_64__)
const bool kRoundsToBfloat16 = [] {
    unsigned features = 0;
    unsigned unused = 0;
    return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) != 0 &&
           (features & bit_AVX512BF16) != 0;
}();
#endif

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

std::atomic<int> chosenSet{0};

template <class Tensors, class Attributes, void kOperator(Context&, const Tensors&, const Attributes&)>
int Launch(const NkCpuTensor* tensors, const double* attributes, int64_t threads) {
    try {
        Context context(*InstructionSets()[chosenSet].kernels, threads);
        kOperator(context, *reinterpret_cast<const Tensors*>(tensors),
                  *reinterpret_cast<const Attributes*>(attributes));
    } catch (const std::exception&) {
        return 1;
    }
    return 0;
}

#define NK_KERNEL(name) {"Nk" #name, Launch<name##Tensors, name##Attributes, name>},
constexpr std::pair<const char*, NkCpuKernel> kOperators[] = {NK_CPU_OPERATORS(NK_KERNEL)};

}  // namespace
}  // namespace normkit

const char* NkCpuInstructionSet(int index) {
    const auto& sets = normkit::InstructionSets();
    return static_cast<size_t>(index) < sets.size() ? sets[index].name : nullptr;
}

void NkCpuUseInstructionSet(int index) {
    normkit::chosenSet = index;
}

NkCpuKernel NkCpuFindKernel(const char* opType) {
    for (const auto& [name, kernel] : normkit::kOperators) {
        if (std::strcmp(name, opType) == 0) {
            return kernel;
        }
    }
    return nullptr;
}
