// Vectors of the target's width, on the compiler's vector extensions.
//
// The headers of this folder are compiled once for each instruction set. So that the linker cannot swap
// one set's copy of a function for another's, their code lives in a namespace named after the set and
// calls no inline function of the standard library.
#pragma once

#include <utility>

#include "../kernel_table.h"

#define NK_PASTE_EXPANDED(a, b) a##b
#define NK_PASTE(a, b) NK_PASTE_EXPANDED(a, b)
#define NK_TARGET NK_PASTE(target_, NK_KERNEL_TABLE)
#define NK_INLINE inline __attribute__((always_inline))
#define NK_INLINE_LAMBDA __attribute__((always_inline))

namespace normkit::NK_TARGET {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

template <class T, int64_t kCount>
struct VectorOf {
    using Type __attribute__((vector_size(kCount * sizeof(T)))) = T;
};
template <class T, int64_t kCount = kLanes>
using Vector = typename VectorOf<T, kCount>::Type;
using Floats = Vector<float>;

template <class To>
NK_INLINE To ReadAs(const void* from) {
    To value;
    __builtin_memcpy(&value, from, sizeof(To));
    return value;
}

template <class To, class From>
NK_INLINE To BitCast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    return ReadAs<To>(&from);
}

template <class From>
NK_INLINE void Write(void* to, From value) {
    __builtin_memcpy(to, &value, sizeof(From));
}

// Each run of four lanes gets the even lanes of a's run and then those of b's, or the odd ones.
template <int kOdd, int... kLane>
NK_INLINE Floats EveryOther(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
#define NK_PICKS (kLane / 4 * 4) + (kLane % 2 * 2) + kOdd + (kLane % 4 / 2 * static_cast<int>(kLanes))...
#if defined(__clang__)
    return __builtin_shufflevector(a, b, NK_PICKS);
#else
    return __builtin_shuffle(a, b, Vector<int32_t>{NK_PICKS});
#endif
#undef NK_PICKS
}

template <int kOdd>
NK_INLINE Floats EveryOther(Floats a, Floats b) {
    return EveryOther<kOdd>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Combines the runs of four lanes into one run.
template <int64_t kCount = kLanes, class Combine>
NK_INLINE Vector<float, 4> CombineRuns(Vector<float, kCount> values, Combine combine) {
    if constexpr (kCount == 4) {
        return values;
    } else {
        struct Halves {
            Vector<float, kCount / 2> low, high;
        };
        const auto halves = BitCast<Halves>(values);
        return CombineRuns<kCount / 2>(combine(halves.low, halves.high), combine);
    }
}

template <class Combine>
NK_INLINE float CombineLanes(Floats values, Combine combine) {
    const Vector<float, 4> four = CombineRuns(values, combine);
    const Vector<float, 4> pairs = combine(four, Vector<float, 4>{four[2], four[3], four[0], four[1]});
    return combine(pairs, Vector<float, 4>{pairs[1], pairs[0], pairs[3], pairs[2]})[0];
}

constexpr auto kAdd = [](auto a, auto b) NK_INLINE_LAMBDA { return a + b; };

// The sums of the lanes of four vectors, in half the instructions of four separate sums.
NK_INLINE Vector<float, 4> SumLanesOfFour(const Floats* four) {
    const auto fold = [](Floats a, Floats b)
                          NK_INLINE_LAMBDA { return EveryOther<0>(a, b) + EveryOther<1>(a, b); };
    return CombineRuns(fold(fold(four[0], four[1]), fold(four[2], four[3])), kAdd);
}

// Loops advance two vectors at a time, which narrow to one whole vector of 16-bit values.
struct Step {
    Floats low, high;
};
constexpr int64_t kStep = 2 * kLanes;
static_assert(kBufferStep % kStep == 0);

NK_INLINE Step Filled(float value) {
    return {value - Floats{}, value - Floats{}};
}

NK_INLINE Step operator+(Step a, Step b) {
    return {a.low + b.low, a.high + b.high};
}
NK_INLINE Step operator-(Step a, Step b) {
    return {a.low - b.low, a.high - b.high};
}
NK_INLINE Step operator*(Step a, Step b) {
    return {a.low * b.low, a.high * b.high};
}
NK_INLINE Step operator+(Step a, float b) {
    return {a.low + b, a.high + b};
}
NK_INLINE Step operator-(Step a, float b) {
    return {a.low - b, a.high - b};
}
NK_INLINE Step operator*(Step a, float b) {
    return {a.low * b, a.high * b};
}

// How much of a step lies inside the row.
struct Whole {};
struct Part {
    int64_t count;
};

NK_INLINE Vector<int32_t> LaneNumbers() {
    Vector<int32_t> lane{};
    for (int32_t i = 0; i < kLanes; ++i) {
        lane[i] = i;
    }
    return lane;
}

// A step of zeros, but for one column if it has that column.
NK_INLINE Step OnlyAt(int32_t column, float value) {
    const Floats values = Filled(value).low;
    return {LaneNumbers() == column ? values : Floats{},
            LaneNumbers() + static_cast<int32_t>(kLanes) == column ? values : Floats{}};
}

// Replaces the lanes that lie past the end of the row.
NK_INLINE Step Inside(Step values, Whole /*part*/, Floats /*outside*/ = Floats{}) {
    return values;
}
NK_INLINE Step Inside(Step values, Part part, Floats outside = Floats{}) {
    const Vector<int32_t> lane = LaneNumbers();
    const auto count = static_cast<int32_t>(part.count);
    return {lane < count ? values.low : outside,
            lane + static_cast<int32_t>(kLanes) < count ? values.high : outside};
}

}  // namespace normkit::NK_TARGET
