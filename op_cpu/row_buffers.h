// Row-sized working memory, and the float32 copies of the small operands that live in it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>

#include "row_grid.h"

namespace normkit {

inline int64_t PaddedWidth(int64_t width) {
    return (width + kBufferStep - 1) / kBufferStep * kBufferStep;
}

// One uninitialised row, aligned to a cache line and padded to whole steps.
template <class T>
class RowBuffer {
public:
    explicit RowBuffer(int64_t width)
        : data_(static_cast<T*>(::operator new(PaddedWidth(width) * sizeof(T), kAlignment))) {}

    [[nodiscard]] T* Data() const { return data_.get(); }

private:
    static constexpr std::align_val_t kAlignment{64};
    struct Free {
        void operator()(T* data) const { ::operator delete(data, kAlignment); }
    };
    std::unique_ptr<T, Free> data_;
};

// weight or bias as float32; Data() is null if the operand is absent.
class WideParameter {
public:
    WideParameter(const KernelTable& kernels, const NkOperand* operand, int64_t width)
        : present_(operand != nullptr), values_(present_ ? width : 0) {
        if (operand != nullptr) {
            kernels.widen[operand->dtype]({static_cast<char*>(operand->data), 0}, 0, values_.Data(), width);
        }
    }

    [[nodiscard]] const float* Data() const { return present_ ? values_.Data() : nullptr; }

private:
    bool present_;
    RowBuffer<float> values_;
};

// to = offset + the group's row of `operand`, which counts as zero if it is absent.
inline void WidenGroupRow(const KernelTable& kernels, const RowGrid& grid, const NkOperand* operand,
                          const RowGrid::Index& index, double offset, float* to) {
    if (operand == nullptr) {
        std::fill_n(to, PaddedWidth(grid.Width()), static_cast<float>(offset));
    } else {
        kernels.widen[operand->dtype](grid.GroupRowsFrom(*operand, index), static_cast<float>(offset), to,
                                      grid.Width());
    }
}

}  // namespace normkit
