// What the forward and backward row kernels share.
//
// Each takes two passes over a row: the first reads it from memory and reduces it, the second reads it
// from the cache and writes the result. Left alone, memory would idle while the arithmetic runs, so each
// pass prefetches half of the next row, of the inputs and of the result alike.
#pragma once

#include "../kernel_table.h"
#include "paired.h"

namespace normkit::NK_TARGET {

static_assert(kBufferStep % kStep == 0);

// A float32 lane adds this few steps before its sum moves to a double, so wide rows are no less accurate.
constexpr int64_t kChunk = 64 * kStep;

NK_INLINE int64_t ChunkEnd(int64_t begin, int64_t width) {
    return begin + kChunk < width ? begin + kChunk : width;
}

template <class T>
NK_INLINE T* RowAt(Rows rows, int64_t row) {
    return reinterpret_cast<T*>(rows.data + (row * rows.pitchBytes));
}

// Walks over a later row of a tensor at half the pace of a pass. Prefetching past the tensor is harmless.
template <class T>
class Lookahead {
public:
    // Narrow rows must look several rows ahead to cover the latency of memory.
    NK_INLINE Lookahead(Rows rows, int64_t row, int64_t width, int64_t column = 0)
        : next_(RowAt<T>(rows, row + (width < 512 ? 16 : 1)) + column) {}

    NK_INLINE void Advance() {
        constexpr int64_t kPerLine = 64 / sizeof(T);
#pragma GCC unroll 2
        for (int64_t line = 0; line < kStride / 2 / kPerLine; ++line) {
            __builtin_prefetch(next_);
            next_ += kPerLine;
        }
    }

private:
    const T* next_;
};

}  // namespace normkit::NK_TARGET
