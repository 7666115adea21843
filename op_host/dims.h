// Shapes as plain values, in which a graph may leave sizes (-1) or the rank ([-2]) unknown.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <vector>

#include "../op_graph/refusal.h"

namespace nk {

constexpr int64_t kUnknownSize = -1;
constexpr int64_t kUnknownRank = -2;
constexpr size_t kMaxRank = 8;

struct Dims : std::vector<int64_t> {
    using std::vector<int64_t>::vector;

    // Test this first: an unknown rank has one entry, and so looks like rank 1.
    bool RankKnown() const { return size() != 1 || front() != kUnknownRank; }

    Dims Axes(size_t first, size_t last) const { return Dims(data() + first, data() + last); }

    // The product of the known sizes of axes [first, last).
    int64_t Elements(size_t first, size_t last) const {
        // Far above any device's memory, and far enough below 2^63 for the kernels' offset arithmetic.
        constexpr int64_t kMaxElements = int64_t{1} << 48;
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

// Operands in OpDef order; an absent optional one has no value.
using InputDims = std::vector<std::optional<Dims>>;
using OutputDims = std::vector<Dims>;

// The shape of an output that is masked off or has no meaning.
inline Dims NoOutput() {
    return Dims{0};
}

// Whether the two can be one shape, once all is known.
inline bool CanMatch(const Dims& a, const Dims& b) {
    if (!a.RankKnown() || !b.RankKnown()) {
        return true;
    }
    if (a.size() != b.size()) {
        return false;
    }
    for (size_t axis = 0; axis < a.size(); ++axis) {
        if (a[axis] != b[axis] && a[axis] != kUnknownSize && b[axis] != kUnknownSize) {
            return false;
        }
    }
    return true;
}

inline const Dims& Required(const char* name, const std::optional<Dims>& dims) {
    if (!dims.has_value()) {
        Refuse(name, " is missing");
    }
    return *dims;
}

// An absent operand passes. `source` names the operand that implies the shape.
inline void RequireShape(const char* name, const std::optional<Dims>& dims, const Dims& expected,
                         const char* source) {
    if (dims.has_value()) {
        Require(CanMatch(*dims, expected), name, " must be ", expected, " to match ", source, ", got ",
                *dims);
    }
}

inline void RequireRank(const char* name, const Dims& dims, size_t least) {
    Require(!dims.RankKnown() || (least <= dims.size() && dims.size() <= kMaxRank), name, " must have ",
            least, " to ", kMaxRank, " axes, got ", dims);
}

// The axis as a number from 0; negative ones count from the end.
inline size_t WrapAxis(const char* name, int64_t axis, size_t rank) {
    const auto axes = static_cast<int64_t>(rank);
    Require(-axes <= axis && axis < axes, name, " must be from ", -axes, " to ", axes - 1, " for ", axes,
            " axes, got ", axis);
    return static_cast<size_t>(axis < 0 ? axis + axes : axis);
}

// The shape of row statistics: 1 on each axis from `first` on.
inline Dims ReducedFrom(Dims dims, size_t first) {
    for (size_t axis = first; dims.RankKnown() && axis < dims.size(); ++axis) {
        dims[axis] = 1;
    }
    return dims;
}

}  // namespace nk
