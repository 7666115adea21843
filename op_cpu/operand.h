// A tensor seen as rows: its leading axes pick a row, and the others are that row's dense columns.
#pragma once

#include <numeric>

#include "context.h"

namespace normkit {

constexpr int kMostRowAxes = kNkMaxRank - 1;

struct Operand {
    char* data = nullptr;  // Null if the operand is absent.
    int32_t dtype = kNkFloat32;
    int64_t columns = 0;
    int64_t strideBytes[kMostRowAxes] = {};  // 0 along an axis that shares one row.

    // A RowGrid sets these two, and reorders the strides to suit its walk.
    int sharedAxes = 0;  // How many of the innermost axes share one row.
    bool streamed = false;

    explicit operator bool() const { return data != nullptr; }
    [[nodiscard]] int64_t RowBytes() const { return columns * ElementBytes(dtype); }
};

inline int WrappedAxis(double axis, const NkCpuTensor& x) {
    return (static_cast<int>(axis) + x.rank) % x.rank;
}

inline int64_t ElementsOf(const NkCpuTensor& tensor) {
    return std::accumulate(tensor.sizes, tensor.sizes + tensor.rank, int64_t{1}, std::multiplies<>());
}

// The offset of element `index` of the first `axes` axes.
inline int64_t OffsetOf(const NkCpuTensor& tensor, int axes, int64_t index) {
    int64_t offset = 0;
    for (int axis = axes - 1; axis > 0; --axis) {
        offset += index % tensor.sizes[axis] * tensor.strides[axis];
        index /= tensor.sizes[axis];
    }
    return axes > 0 ? offset + (index * tensor.strides[0]) : 0;
}

// It holds each shared row once.
NkCpuTensor DenseCopy(Context& context, NkCpuTensor tensor, int rowAxes);

// The tensor in place, or a copy if its columns are not dense.
Operand AsRows(Context& context, const NkCpuTensor& tensor, int rowAxes);

}  // namespace normkit
