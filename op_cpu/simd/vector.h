// Vectors of the target's width, on the compiler's vector extensions.
//
// The headers of this folder are compiled once for each instruction set. So that the linker cannot swap
// one set's copy of a function for another's, their code lives in a namespace named after the set and
// calls no inline function of the standard library.
#pragma once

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

template <int64_t kCount = kLanes>
NK_INLINE float SumLanes(Vector<float, kCount> values) {
    if constexpr (kCount == 4) {
        const Vector<float, 4> pairs = values + Vector<float, 4>{values[2], values[3], values[0], values[1]};
        return (pairs + Vector<float, 4>{pairs[1], pairs[0], pairs[3], pairs[2]})[0];
    } else {
        struct Halves {
            Vector<float, kCount / 2> low, high;
        };
        const auto halves = BitCast<Halves>(values);
        return SumLanes<kCount / 2>(halves.low + halves.high);
    }
}

// Loops advance two vectors at a time, which narrow to one whole vector of 16-bit values.
struct Step {
    Floats low, high;
};
constexpr int64_t kStep = 2 * kLanes;
static_assert(kBufferStep % kStep == 0);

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

// Replaces the lanes that lie past the end of the row.
NK_INLINE Step Inside(Step values, Whole /*part*/, Floats /*outside*/ = Floats{}) {
    return values;
}
NK_INLINE Step Inside(Step values, Part part, Floats outside = Floats{}) {
    Vector<int32_t> lane{};
    for (int32_t i = 0; i < kLanes; ++i) {
        lane[i] = i;
    }
    const auto count = static_cast<int32_t>(part.count);
    return {lane < count ? values.low : outside,
            lane + static_cast<int32_t>(kLanes) < count ? values.high : outside};
}

}  // namespace normkit::NK_TARGET
