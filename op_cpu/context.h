// What one call has to work with: the kernels, threads, and memory that lasts until it returns.
#pragma once

#include <cstddef>
#include <functional>
#include <memory_resource>

#include "kernel_table.h"

namespace normkit {

inline int64_t ElementBytes(int32_t dtype) {
    return dtype == kNkFloat32 ? 4 : 2;
}

inline int64_t RoundUp(int64_t count, int64_t multiple) {
    return (count + multiple - 1) / multiple * multiple;
}

// For an output that is about to be written whole. It does nothing for a small one.
void AdviseHugePages(void* data, int64_t bytes);

class Context {
public:
    Context(const KernelTable& kernels, int64_t threads) : kernels_(kernels), threads_(threads) {}

    [[nodiscard]] const KernelTable& Kernels() const { return kernels_; }
    [[nodiscard]] std::pmr::memory_resource* Memory() { return &memory_; }

    // Uninitialised, and padded to whole steps. It may throw, so it must not be called inside ForEachPart.
    template <class T>
    T* Allocate(int64_t count) {
        return static_cast<T*>(memory_.allocate(RoundUp(count, kBufferStep) * sizeof(T), kLineBytes));
    }

    // How many threads are worth using for `items` pieces of work, of `size` elements each.
    [[nodiscard]] int64_t PartsFor(int64_t items, int64_t size) const;

    // Calls body(part) for each part, in parallel.
    template <class Body>
    void ForEachPart(int64_t parts, const Body& body) const {
        if (parts == 1) {
            body(0);
        } else {
            RunInParallel(parts, std::cref(body));
        }
    }

private:
    void RunInParallel(int64_t parts, const std::function<void(int64_t)>& body) const;

    const KernelTable& kernels_;
    int64_t threads_;
    std::byte firstBlock_[32 << 10];  // A small call needs no more.
    std::pmr::monotonic_buffer_resource memory_{firstBlock_, sizeof(firstBlock_)};
};

}  // namespace normkit
