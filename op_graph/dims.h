// Shapes as plain values, in which a graph may leave sizes (-1) or the rank ([-2]) unknown.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string_view>
#include <vector>

#include "refusal.h"

namespace nk {

constexpr int64_t kUnknownSize = -1;
constexpr int64_t kUnknownRank = -2;
constexpr size_t kMaxRank = 8;
// Far above any device's memory, and far enough below 2^63 for the kernels' offset arithmetic.
constexpr int64_t kMaxElements = int64_t{1} << 48;

struct Dims : std::vector<int64_t> {
    using std::vector<int64_t>::vector;

    // Test this first: an unknown rank has one entry, and so looks like rank 1.
    bool RankKnown() const { return size() != 1 || front() != kUnknownRank; }

    Dims Axes(size_t first, size_t last) const { return Dims(data() + first, data() + last); }

    // The product of the known sizes of axes [first, last).
    int64_t Elements(size_t first, size_t last) const {
        int64_t product = 1;
        for (size_t axis = first; axis < last; ++axis) {
            Require(!__builtin_mul_overflow(product, at(axis), &product) && product <= kMaxElements,
                    "a tensor may have at most 2^48 elements, got ", *this);
        }
        return product;
    }

    int64_t Elements() const { return Elements(0, size()); }

    friend std::ostream& operator<<(std::ostream& text, const Dims& dims) {
        text << '[';
        for (size_t axis = 0; axis < dims.size(); ++axis) {
            text << (axis > 0 ? ", " : "") << dims[axis];
        }
        return text << ']';
    }
};

// The shape of an output that is masked off or has no meaning.
inline Dims NoOutput() {
    return Dims{0};
}

// Whether the two can be the same, once all is known.
inline bool CanMatch(int64_t a, int64_t b) {
    return a == b || a == kUnknownSize || b == kUnknownSize;
}

inline bool CanMatch(const Dims& a, const Dims& b) {
    if (!a.RankKnown() || !b.RankKnown()) {
        return true;
    }
    if (a.size() != b.size()) {
        return false;
    }
    for (size_t axis = 0; axis < a.size(); ++axis) {
        if (!CanMatch(a[axis], b[axis])) {
            return false;
        }
    }
    return true;
}

// The axis as a number from 0; negative ones count from the end.
inline size_t WrapAxis(std::string_view name, int64_t axis, size_t rank) {
    const auto axes = static_cast<int64_t>(rank);
    Require(-axes <= axis && axis < axes, name, " must be from ", -axes, " to ", axes - 1, " for ", axes,
            " axes, got ", axis);
    return static_cast<size_t>(axis < 0 ? axis + axes : axis);
}

inline Dims DenseStrides(const Dims& sizes) {
    Dims strides(sizes.size(), 1);
    for (size_t axis = sizes.size(); axis > 1; --axis) {
        strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(sizes[axis - 1], 1);
    }
    return strides;
}

// Counts without the empty axes, so that no product of some of the sizes can overflow later.
inline void RequireCountable(std::string_view name, Dims sizes) {
    for (const int64_t size : sizes) {
        Require(size >= 0, name, " must have no negative size, got ", sizes);
    }
    std::replace(sizes.begin(), sizes.end(), int64_t{0}, int64_t{1});
    static_cast<void>(sizes.Elements());
}

}  // namespace nk
