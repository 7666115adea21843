// One row of a tile, and the loop over its columns.
//
// A tile goes through several passes, and only the first has to wait for memory. So that memory does not idle
// during the others, each pass prefetches its part of a later tile, at the column that it has reached.
#pragma once

#include "convert.h"

namespace normkit::NK_TARGET {

// A whole step that the step before it has prefetched for.
struct Second : Whole {};
template <class Portion>
constexpr bool kIsSecond = std::is_same_v<Portion, Second>;

// Where a step of 16-bit values is less than a cache line, loops take two at a time.
#if defined(__AVX512F__) || defined(NK_PORTABLE)
constexpr int64_t kStride = kStep;
#else
constexpr int64_t kStride = 2 * kStep;
#endif

// Calls body(column, part) for each whole step of [begin, end).
template <class Body>
NK_INLINE void ForEachWholeStep(int64_t begin, int64_t end, Body body) {
    for (int64_t column = begin; column < end - kStep + 1; column += kStride) {
        body(column, Whole{});
        if constexpr (kStride > kStep) {
            if (column >= end - kStride + 1) {
                break;
            }
            body(column + kStep, Second{});
        }
    }
}

// And for the rest, unless rows of T have none.
template <class T, class Body>
NK_INLINE void ForEachStep(int64_t begin, int64_t end, Body body) {
    ForEachWholeStep(begin, end, body);
    if constexpr (!kIsEvenOdd<T>) {
        const int64_t rest = (end - begin) & (kStep - 1);
        if (__builtin_expect(rest, 0) != 0) {
            body(end - rest, Part{rest});
        }
    }
}

template <class T>
class Row {
public:
    using Source = Rows;
    using Stored = T;

    Row() = default;
    NK_INLINE Row(const Rows& rows, int64_t row, int64_t /*width*/ = 0)
        : values_(reinterpret_cast<T*>(rows.data + (row * rows.pitchBytes))),
          aheadBytes_(rows.aheadBytes),
          streamed_(rows.streamed) {}

    [[nodiscard]] NK_INLINE const T* Values() const { return values_; }

    template <class Portion>
    [[nodiscard]] NK_INLINE Step Read(int64_t column, Portion part) const {
        return Load(values_ + column, part);
    }

    template <class Portion>
    NK_INLINE void Write(int64_t column, Step values, Portion part) const {
        if (streamed_) {
            Store(values_ + column, values, part, true);
        } else {
            Fetch(column, part);
            Store(values_ + column, values, part, false);
        }
    }

    // Prefetches the later tile's row at the pace of the loop. Going past the tensor is harmless.
    template <class Portion>
    NK_INLINE void Fetch(int64_t column, Portion part) const {
        FetchLine(column, part);
        if constexpr (kStride * sizeof(T) > kLineBytes) {
            FetchLine(column + (kStride / 2), part);
        }
    }

    // Into L2. Lines bound for L1 hold its few miss buffers, and took 1.5 times as long on Zen 4.
    template <class Portion>
    NK_INLINE void FetchLine(int64_t column, Portion /*part*/) const {
        if constexpr (!kIsSecond<Portion>) {
            __builtin_prefetch(reinterpret_cast<const char*>(values_ + column) + aheadBytes_, 0, 2);
        }
    }

private:
    T* values_;
    int64_t aheadBytes_;
    bool streamed_;
};

// The float32 rows that one step leaves for the next. They are in the cache already.
struct Scratch;
template <>
class Row<Scratch> {
public:
    Row() = default;
    NK_INLINE Row(const Rows& rows, int64_t row)
        : values_(reinterpret_cast<float*>(rows.data + (row * rows.pitchBytes))) {}

    template <class Portion>
    [[nodiscard]] NK_INLINE Step Read(int64_t column, Portion part) const {
        return Load(values_ + column, part);
    }

    template <class Portion>
    NK_INLINE void Write(int64_t column, Step values, Portion part) const {
        Store(values_ + column, values, part);
    }

    template <class Portion>
    NK_INLINE void Fetch(int64_t /*column*/, Portion /*part*/) const {}

private:
    float* values_;
};

NK_INLINE float& StatisticOf(const Rows& rows, int64_t row) {
    return *reinterpret_cast<float*>(rows.data + (row * rows.pitchBytes));
}

}  // namespace normkit::NK_TARGET
