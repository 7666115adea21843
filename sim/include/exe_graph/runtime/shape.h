#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace gert {

struct Shape {
    static constexpr size_t kMaxDimNum = 25;
    static constexpr int64_t kInvalidDimValue = INT64_MIN;

    Shape() = default;
    Shape(const std::initializer_list<int64_t>& dims) {
        for (const int64_t dim : dims) {
            AppendDim(dim);
        }
    }

    bool operator==(const Shape& other) const {
        bool same = rank_ == other.rank_;
        for (size_t axis = 0; same && axis < rank_; ++axis) {
            same = dims_[axis] == other.dims_[axis];
        }
        return same;
    }
    bool operator!=(const Shape& other) const { return !(*this == other); }

    int64_t GetShapeSize() const {
        int64_t elements = 1;
        for (size_t axis = 0; axis < rank_; ++axis) {
            if (__builtin_mul_overflow(elements, dims_[axis], &elements)) {
                return kInvalidDimValue;
            }
        }
        return elements;
    }

    bool IsScalar() const { return rank_ == 0; }
    void SetScalar() { rank_ = 0; }
    size_t GetDimNum() const { return rank_; }
    void SetDimNum(const size_t rank) { rank_ = rank; }

    // Past the rank CANN returns whatever was there before.
    int64_t GetDim(const size_t axis) const { return axis < rank_ ? dims_[axis] : kInvalidDimValue; }
    const int64_t& operator[](const size_t axis) const { return dims_[axis]; }
    int64_t& operator[](const size_t axis) { return dims_[axis]; }

    // As in CANN, this does not bring `axis` itself within the rank: call SetDimNum first.
    void SetDim(size_t axis, const int64_t dim) {
        if (axis < kMaxDimNum) {
            dims_[axis] = dim;
            rank_ = axis > rank_ ? axis : rank_;
        }
    }
    Shape& AppendDim(const int64_t dim) {
        if (rank_ < kMaxDimNum) {
            dims_[rank_++] = dim;
        }
        return *this;
    }

private:
    size_t rank_ = 0;
    int64_t dims_[kMaxDimNum] = {};
};

}  // namespace gert
