// Serves calls of the CPU kernels over stdin and stdout, so that Python can test them under an emulator.
//
// It first prints its instruction sets on one line. A request is the kernel (0 forward, 1 backward), the
// problem, then for each operand the size of its storage and, unless that is 0, the operand (whose `data`
// is an offset) and the storage. The reply is every storage.
#include <cstdio>
#include <vector>

#include "../../op_cpu/normkit_cpu.h"

namespace {

template <class T>
bool Read(T* to, size_t count = 1) {
    return std::fread(to, sizeof(T), count, stdin) == count;
}

bool Serve() {
    int64_t backward = 0;
    NkRowProblem problem{};
    if (!Read(&backward) || !Read(&problem)) {
        return false;
    }
    const size_t count = backward != 0 ? 12 : 9;
    std::vector<NkOperand> operands(count);
    std::vector<const NkOperand*> at(count);
    std::vector<std::vector<char>> storages(count);
    for (size_t i = 0; i < count; ++i) {
        size_t bytes = 0;
        if (!Read(&bytes) || bytes == 0) {
            continue;
        }
        storages[i].resize(bytes);
        if (!Read(&operands[i]) || !Read(storages[i].data(), bytes)) {
            return false;
        }
        operands[i].data = storages[i].data() + reinterpret_cast<uintptr_t>(operands[i].data);
        at[i] = &operands[i];
    }
    const int failed =
        backward != 0 ? NkCpuRowNormGrad(&problem, at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7],
                                         at[8], at[9], at[10], at[11])
                      : NkCpuRowNorm(&problem, at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8]);
    for (const auto& storage : storages) {
        std::fwrite(storage.data(), 1, storage.size(), stdout);
    }
    return failed == 0 && std::fflush(stdout) == 0;
}

}  // namespace

int main() {
    for (int index = 0; NkCpuInstructionSet(index) != nullptr; ++index) {
        std::printf("%s ", NkCpuInstructionSet(index));
    }
    std::puts("");
    std::fflush(stdout);
    while (Serve()) {
    }
}
