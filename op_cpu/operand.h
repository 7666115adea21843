// A tensor seen as rows: its leading axes pick a row, and the others are that row's dense columns.
#pragma once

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

// The tensor in place, or a copy if its columns are not dense. The copy holds each shared row once.
Operand AsRows(Context& context, const NkCpuTensor& tensor, int rowAxes);

}  // namespace normkit
