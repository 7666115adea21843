// The functions that the declarations' rules call, for shapes that may be unknown in part.
// python/normkit/ops/rules.py has the same, and says what each means.
#pragma once

#include "call.h"

namespace nk::rule {

inline int64_t LastSize(const Dims& dims) {
    return dims.RankKnown() ? dims.back() : kUnknownSize;
}

// The size along the axis that is `fromEnd` before the last, as broadcasting sees it.
inline int64_t SizeFromEnd(const Dims& dims, size_t fromEnd) {
    return fromEnd < dims.size() ? dims[dims.size() - 1 - fromEnd] : 1;
}

// Whether `shared` has the rank of `full`, and on each axis but the last its size or 1.
inline bool HasSharedRows(const Dims& shared, const Dims& full) {
    if (!shared.RankKnown() || !full.RankKnown()) {
        return true;
    }
    bool fits = shared.size() == full.size();
    for (size_t axis = 0; fits && axis + 1 < full.size(); ++axis) {
        fits = shared[axis] == 1 || CanMatch(shared[axis], full[axis]);
    }
    return fits;
}

// ---- Shapes

inline const Dims& Like(const Operand& x) {
    return x.sizes;
}

// All that two shapes, which can match, tell between them.
inline Dims Common(const Operand& a, const Operand& b) {
    Dims shape = a.sizes.RankKnown() ? a.sizes : b.sizes;
    for (size_t axis = 0; b.sizes.RankKnown() && axis < shape.size(); ++axis) {
        shape[axis] = std::max(shape[axis], b.sizes[axis]);
    }
    return shape;
}

inline Dims Width(const Operand& x, size_t axes = 1) {
    const Dims& dims = x.sizes;
    const bool known = dims.RankKnown() && std::find(dims.end() - static_cast<ptrdiff_t>(axes), dims.end(),
                                                     kUnknownSize) == dims.end();
    return Dims{known ? dims.Elements(dims.size() - axes, dims.size()) : kUnknownSize};
}

inline Dims Tokens(const Operand& x) {
    return x.sizes.RankKnown() ? x.sizes.Axes(0, x.sizes.size() - 1) : x.sizes;
}

inline Dims ReducedFrom(const Operand& x, int64_t axis) {
    Dims dims = x.sizes;
    if (dims.RankKnown()) {
        std::fill(axis < 0 ? dims.end() + axis : dims.begin() + axis, dims.end(), 1);
    }
    return dims;
}

inline Dims Statistics(const Operand& x, int64_t axes = 1) {
    return ReducedFrom(x, -axes);
}

inline Dims SizesFrom(const Operand& x, int64_t axis) {
    const Dims& dims = x.sizes;
    return dims.RankKnown() ? Dims(axis < 0 ? dims.end() + axis : dims.begin() + axis, dims.end()) : dims;
}

inline Dims SizeOfAxis(const Operand& x, size_t axis) {
    return Dims{x.sizes.RankKnown() ? x.sizes[axis] : kUnknownSize};
}

inline Dims SharedAlong(const Operand& x, const std::vector<int64_t>& axes) {
    Dims dims = x.sizes;
    for (size_t index = 0; dims.RankKnown() && index < axes.size(); ++index) {
        dims[static_cast<size_t>(axes[index])] = 1;
    }
    return dims;
}

inline Dims Gated(const Operand& x, const Operand& gate) {
    Dims dims = x.sizes;
    if (!gate.Present() && LastSize(dims) != kUnknownSize) {
        Require(dims.back() % 2 == 0, x.name, " must have an even last size to hold its gate too, got ",
                dims);
        dims.back() /= 2;
    }
    return dims;
}

inline Dims Broadcast(const Operand& first, const Operand& second) {
    if (!first.sizes.RankKnown() || !second.sizes.RankKnown()) {
        return Dims{kUnknownRank};
    }
    Dims shape(std::max(first.sizes.size(), second.sizes.size()));
    for (size_t fromEnd = 0; fromEnd < shape.size(); ++fromEnd) {
        const int64_t a = SizeFromEnd(first.sizes, fromEnd);
        const int64_t b = SizeFromEnd(second.sizes, fromEnd);
        Require(CanMatch(a, b) || a == 1 || b == 1, second.name, " must broadcast with ", first.name, " ",
                first.sizes, ", got ", second.sizes);
        shape[shape.size() - 1 - fromEnd] = a == 1 ? b : b == 1 ? a : std::max(a, b);
    }
    return shape;
}

// ---- Checks of an input

inline void HasAxes(const Operand& x, size_t least, size_t most = kMaxRank) {
    Require(!x.sizes.RankKnown() || (least <= x.sizes.size() && x.sizes.size() <= most), x.name,
            " must have ", least, " to ", most, " axes, got ", x.sizes);
}

inline void SharesRows(const Operand& operand, const Operand& x) {
    Require(!operand.sizes.empty() && HasSharedRows(operand.sizes, x.sizes) &&
                CanMatch(LastSize(operand.sizes), LastSize(x.sizes)),
            operand.name, " must be ", x.sizes, " with 1 on any axis but the last to match ", x.name,
            ", got ", operand.sizes);
}

inline void BroadcastsTo(const Operand& operand, const Operand& x) {
    Require(!operand.sizes.empty() && HasSharedRows(operand.sizes, x.sizes) &&
                (LastSize(operand.sizes) == 1 || CanMatch(LastSize(operand.sizes), LastSize(x.sizes))),
            operand.name, " must be ", x.sizes, " with 1 on any axis to match ", x.name, ", got ",
            operand.sizes);
}

inline void BroadcastsWith(const Operand& operand, const Operand& other) {
    HasAxes(operand, 1);
    Broadcast(other, operand);
}

inline void Modulates(const Operand& scale, const Operand& x) {
    if (x.sizes.RankKnown()) {
        const Dims perBatch = SharedAlong(x, {static_cast<int64_t>(x.sizes.size()) - 2});
        Dims squeezed = x.sizes;
        squeezed.erase(squeezed.end() - 2);
        Require(CanMatch(scale.sizes, squeezed) || CanMatch(scale.sizes, perBatch) ||
                    CanMatch(scale.sizes, x.sizes),
                scale.name, " must be ", squeezed, ", ", perBatch, " or ", x.sizes, " to match ", x.name,
                ", got ", scale.sizes);
    }
}

inline int64_t TurnedChannels(const Dims& x, int64_t rotaryDim) {
    return rotaryDim == -1 ? LastSize(x) : rotaryDim;
}

inline void Rotates(const Operand& table, const Operand& x, int64_t rotaryDim) {
    HasAxes(table, 1);
    const int64_t head = LastSize(x.sizes);
    const int64_t turned = TurnedChannels(x.sizes, rotaryDim);
    const int64_t entries = LastSize(table.sizes);
    Require(turned == kUnknownSize ||
                (turned >= 2 && turned % 2 == 0 && (turned <= head || head == kUnknownSize)),
            "rotary_dim must be even and from 2 to the last size of ", x.name, " ", x.sizes, ", got ",
            turned);
    Require(HasSharedRows(table.sizes, x.sizes) && (CanMatch(entries, turned) || entries == turned / 2),
            table.name, " must have the size of ", x.name, " ", x.sizes,
            " or 1 on each axis but the last, and there ", turned, " or ", turned / 2, ", got ", table.sizes);
}

inline void RanksByChannels(const Operand& x) {
    Require(!x.sizes.RankKnown() || x.sizes.size() == 2, x.name, " must be [ranks, channels], got ", x.sizes);
}

// The axes [first, last) of the data along which a vector varies.
struct ChannelAxes {
    size_t first;
    size_t last;
};

inline ChannelAxes PerChannel(const Operand& operand, const Operand& data) {
    const Dims& vector = operand.sizes;
    ChannelAxes axes{1, 2};
    if (!vector.RankKnown() || !data.sizes.RankKnown()) {
        return axes;
    }
    Dims channels = vector;
    if (vector.size() == data.sizes.size()) {
        // A size that is not known yet may be 1, so it cannot extend the run.
        const auto varies = [](int64_t size) { return size != 1 && size != kUnknownSize; };
        axes.last = static_cast<size_t>(vector.rend() - std::find_if(vector.rbegin(), vector.rend(), varies));
        axes.first = static_cast<size_t>(std::find_if(vector.begin(), vector.end(), varies) - vector.begin());
        axes.first = std::min(axes.first, axes.last);
        channels = vector.Axes(axes.first, axes.last);
    }
    Require(axes.last <= data.sizes.size() && CanMatch(channels, data.sizes.Axes(axes.first, axes.last)),
            operand.name, " must be as long as axis 1 of ", data.name, " ", data.sizes,
            ", or have that shape with 1 on the axes before and after the channels, got ", vector);
    return axes;
}

// ---- Other checks

inline void NarrowHeads(const Operand& x, int64_t most) {
    Require(LastSize(x.sizes) <= most, x.name, " may have at most ", most, " channels in a head, got ",
            x.sizes);
}

inline void AnAxis(std::string_view name, int64_t axis, const Operand& x) {
    if (x.sizes.RankKnown()) {
        WrapAxis(name, axis, x.sizes.size());
    }
}

inline void OneAxis(std::string_view name, const std::vector<int64_t>& axes, const Operand& x) {
    Require(axes.size() <= 1, name, " must hold one axis, got ", Dims(axes.begin(), axes.end()));
    AnAxis(name, axes.empty() ? -1 : axes.front(), x);
}

inline void LeadingAxes(std::string_view name, const std::vector<int64_t>& axes, const Operand& x) {
    for (const int64_t axis : axes) {
        Require(!x.sizes.RankKnown() || (0 <= axis && axis < static_cast<int64_t>(x.sizes.size()) - 1), name,
                " must count from 0 and leave out the last axis of ", x.name, " ", x.sizes, ", got ", axis);
    }
}

// ---- For a backward

inline int64_t Dtype(const Operand& x) {
    return x.Present() ? static_cast<int64_t>(x.dtype) : kNoDtype;
}

inline std::vector<int64_t> SharedAxes(const Operand& operand, const Operand& /*x*/) {
    std::vector<int64_t> axes;
    for (size_t axis = 0; axis + 1 < operand.sizes.size(); ++axis) {
        if (operand.sizes[axis] == 1) {
            axes.push_back(static_cast<int64_t>(axis));
        }
    }
    return axes;
}

inline bool IsUnshared(const Operand& operand, const Operand& x) {
    return operand.sizes == x.sizes;
}

// ---- For views

inline int64_t LastStride(const Operand& x) {
    return x.strides.empty() || x.sizes.back() == 1 ? 1 : x.strides.back();
}

inline bool DenseRows(const Operand& x) {
    return LastStride(x) == 1;
}

inline bool DenseHeads(const Operand& x, bool acrossHeads) {
    const size_t rank = x.sizes.size();
    return DenseRows(x) &&
           (!acrossHeads || rank < 2 || x.sizes[rank - 2] == 1 || x.strides[rank - 2] == x.sizes[rank - 1]);
}

inline bool ComplexParts(const Operand& cos, const Operand& sin) {
    return LastStride(cos) == 2 && LastStride(sin) == 2;
}

}  // namespace nk::rule
