// What the forward and backward row kernels share.
//
// Each takes two passes over a block of rows: the first reads the rows from memory and reduces them, the
// second reads them from the cache and writes the result. Left alone, memory would be idle in one
// direction at a time, so the first pass prefetches the result's lines and the second the next block.
#pragma once

#include "../kernel_table.h"
#include "convert.h"

namespace normkit::NK_TARGET {

static_assert(kBufferStep % kStep == 0);

// A float32 lane adds this few terms before its sum moves to a double, so accuracy does not fall with width.
constexpr int64_t kChunk = 64 * kStep;

NK_INLINE int64_t ChunkEnd(int64_t begin, int64_t width) {
    return begin + kChunk < width ? begin + kChunk : width;
}

template <class T>
NK_INLINE T* RowAt(Rows rows, int64_t row) {
    return reinterpret_cast<T*>(rows.data + (row * rows.pitchBytes));
}

// Prefetching an address past the tensor is harmless.
template <class T>
NK_INLINE void PrefetchStep(const T* step) {
    constexpr int64_t kPerLine = 64 / sizeof(T);
    for (int64_t offset = 0; offset < kStep; offset += kPerLine) {
        __builtin_prefetch(step + offset, 0, 2);
    }
}

}  // namespace normkit::NK_TARGET
