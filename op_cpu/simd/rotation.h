// Rotary embedding. A pair (a, b), with table entries of its own for each of the two, becomes
//     (a * cos_a - b * sin_a,  b * cos_b + a * sin_b),
// and the gradient of a pair is
//     (a * cos_a + b * sin_b,  b * cos_b - a * sin_a).
#pragma once

#include "convert.h"

namespace normkit::NK_TARGET {

// Each pair of neighbouring lanes (a, b) becomes (-b, a).
NK_INLINE Floats Turned(Floats values) {
    Floats swapped{};
    Bits signs{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
        swapped[lane] = values[lane ^ 1];
        signs[lane] = lane % 2 == 0 ? 0x80000000 : 0;
    }
    return BitCast<Floats>(BitCast<Bits>(swapped) ^ signs);
}

NK_INLINE Step Turned(Step values) {
    return {Turned(values.low), Turned(values.high)};
}

template <class From, class To, bool kGradient>
void Rotate(const RotatePass& shared, const Extent& extent) {
    const RotatePass pass = shared;  // A copy that no store can alias stays in registers.
    Lookahead& lookahead = *extent.lookahead;
    const bool streamed = pass.to.streamed;
    const int64_t half = pass.turned / 2;
    for (int64_t row = 0; row < extent.rows; ++row) {
        const From* from = RowAt<From>(pass.from, row);
        const float* cos = RowAt<float>(pass.cos, row);
        const float* sin = RowAt<float>(pass.sin, row);
        To* to = RowAt<To>(pass.to, row);
        if (pass.interleaved) {
            ForEachStep(0, pass.turned, lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
                const Step values = Load(from + column, part);
                const Step straight = values * Load(cos + column, part);
                const Step sines = Load(sin + column, part);
                Store(to + column,
                      kGradient ? straight - Turned(values * sines) : straight + Turned(values) * sines, part,
                      streamed);
            });
        } else {
            ForEachStep(0, half, lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
                const Step a = Load(from + column, part);
                const Step b = Load(from + half + column, part);
                const Step straightA = a * Load(cos + column, part);
                const Step straightB = b * Load(cos + pass.secondHalf + column, part);
                const Step sinA = Load(sin + column, part);
                const Step sinB = Load(sin + pass.secondHalf + column, part);
                Store(to + column, kGradient ? straightA + b * sinB : straightA - b * sinA, part, streamed);
                Store(to + half + column, kGradient ? straightB - a * sinA : straightB + a * sinB, part,
                      streamed);
            });
        }
        ForEachStep(pass.turned, extent.width, lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            Store(to + column, Load(from + column, part), part, streamed);
        });
    }
}

}  // namespace normkit::NK_TARGET
