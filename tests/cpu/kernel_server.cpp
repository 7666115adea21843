// Serves calls of the CPU kernels over stdin and stdout, so that Python can test them under an emulator.
//
// It prints its instruction sets on one line, and uses the one that its argument names. A request is a
// Header, the attributes, then for each tensor the size of its storage and, unless that is 0, the tensor
// (whose `data` is an offset) and the storage. The reply is every storage.
#include <cstdio>
#include <cstring>
#include <vector>

#include "../../op_cpu/normkit_cpu.h"

namespace {

constexpr int64_t kThreads = 2;

struct Header {
    char opType[32];
    size_t attributes, tensors;
};

template <class T>
bool Read(T* to, size_t count = 1) {
    return std::fread(to, sizeof(T), count, stdin) == count;
}

bool Serve() {
    Header header{};
    if (!Read(&header)) {
        return false;
    }
    std::vector<double> attributes(header.attributes);
    std::vector<NkCpuTensor> tensors(header.tensors);
    std::vector<std::vector<char>> storages(header.tensors);
    if (!Read(attributes.data(), attributes.size())) {
        return false;
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
        size_t bytes = 0;
        if (!Read(&bytes) || bytes == 0) {
            continue;
        }
        storages[i].resize(bytes);
        if (!Read(&tensors[i]) || !Read(storages[i].data(), bytes)) {
            return false;
        }
        tensors[i].data = storages[i].data() + reinterpret_cast<uintptr_t>(tensors[i].data);
    }
    const int failed = NkCpuFindKernel(header.opType)(tensors.data(), attributes.data(), kThreads);
    for (const auto& storage : storages) {
        std::fwrite(storage.data(), 1, storage.size(), stdout);
    }
    return failed == 0 && std::fflush(stdout) == 0;
}

}  // namespace

int main(int /*count*/, char** arguments) {
    for (int index = 0; NkCpuInstructionSet(index) != nullptr; ++index) {
        std::printf("%s ", NkCpuInstructionSet(index));
        if (std::strcmp(NkCpuInstructionSet(index), arguments[1]) == 0) {
            NkCpuUseInstructionSet(index);
        }
    }
    std::puts("");
    std::fflush(stdout);
    while (Serve()) {
    }
}
