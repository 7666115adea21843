// The `views` attribute, through which a kernel reads a strided input where it lies.
//
// It has an entry for every declared input, in order: 0 for "absent, or the tensor as it is", or
// else the view's rank, its sizes and its strides in elements. The tensor that is passed for a view is the
// contiguous span of memory that the view lies in, starting at the view's first element.
//
// CANN tells tiling an aclTensor's own strides only from version 9.1, so an operator that relied on those
// would silently misread its input on older ones. Here a strided aclTensor is simply copied by CANN, on every
// version.
#pragma once

#include "call.h"

namespace nk {

// How many elements lie from the view's first to its last. More than kMaxElements stands for too many.
inline int64_t SpanOf(const Operand& view) {
    if (view.sizes.Elements() == 0) {
        return 0;
    }
    int64_t span = 1;
    for (size_t axis = 0; axis < view.sizes.size(); ++axis) {
        int64_t reach = 0;
        if (__builtin_mul_overflow(view.sizes[axis] - 1, view.strides[axis], &reach) ||
            __builtin_add_overflow(span, reach, &span)) {
            return kMaxElements + 1;
        }
    }
    return span;
}

// Replaces the span's shape by the view's, whose entry starts at `entry`.
inline void ReadView(const int64_t* entry, Operand& input) {
    const std::string_view name = input.name;
    const int64_t rank = *entry++;
    Operand view{input.dtype, Dims(entry, entry + rank), Dims(entry + rank, entry + 2 * rank), input.name};
    Require(input.Present(), "views must have 0 for ", name, ", which is absent");
    RequireCountable(name, view.sizes);
    Require(*std::min_element(view.strides.begin(), view.strides.end()) >= 0, "the view of ", name,
            " must have no negative stride, got ", view.strides);
    const bool spanKnown =
        std::all_of(input.sizes.begin(), input.sizes.end(), [](int64_t size) { return size >= 0; });
    Require(SpanOf(view) <= (spanKnown ? input.sizes.Elements() : kMaxElements), "the view of ", name,
            " must lie inside the tensor ", input.sizes, ", got the sizes ", view.sizes, " and the strides ",
            view.strides);
    // No check bounds a stride that is never taken, so a planner must not see it.
    const Dims dense = DenseStrides(view.sizes);
    for (size_t axis = 0; axis < dense.size(); ++axis) {
        if (view.sizes[axis] == 1 || view.sizes.Elements() == 0) {
            view.strides[axis] = dense[axis];
        }
    }
    input = std::move(view);
}

// Gives each input that `views` describes the view's sizes and strides.
inline void ResolveViews(Call& call) {
    if (call.op->viewRule == nullptr || call.Ints("views").empty()) {
        return;
    }
    const std::vector<int64_t>& views = call.Ints("views");
    std::vector<std::string_view> viewed;
    size_t next = 0;
    for (size_t index = 0; index < call.inputs.size(); ++index) {
        const std::string_view name = call.op->inputs[index].name;
        Require(next < views.size(), "views must have an entry for each input, and has none for ", name);
        const int64_t rank = views[next];
        Require(0 <= rank && rank <= static_cast<int64_t>(kMaxRank), "the view of ", name, " must have 0 to ",
                kMaxRank, " axes, got ", rank);
        const size_t length = 1 + 2 * static_cast<size_t>(rank);
        Require(length <= views.size() - next, "views ends within the entry for ", name);
        if (rank > 0) {
            ReadView(&views[next], call.inputs[index]);
            viewed.push_back(name);
        }
        next += length;
    }
    Require(next == views.size(), "views must end after the last input's entry, at ", next, " numbers, got ",
            views.size());
    for (const std::string_view name : viewed) {
        Require(call.op->viewRule(call, name), name, " cannot be read in place with the sizes ",
                call[name].sizes, " and the strides ", call[name].strides,
                ": pass the strided tensor itself, with 0 in views");
    }
}

}  // namespace nk
