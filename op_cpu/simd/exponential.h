// Exponentials, as powers of two, and what goes with them in softmax, the loss and the gates.
#pragma once

#include "convert.h"

namespace normkit::NK_TARGET {

constexpr float kLog2OfE = 1.44269504F;
constexpr float kLnOf2 = 0.693147181F;

constexpr Floats kMinusInfinity = Floats{} - __builtin_inff();

NK_INLINE Step Larger(Step a, Step b) {
    return {Larger(a.low, b.low), Larger(a.high, b.high)};
}

NK_INLINE Step Smaller(Step a, Step b) {
    return {Smaller(a.low, b.low), Smaller(a.high, b.high)};
}

NK_INLINE float LargestLane(Step values) {
    return CombineLanes(Larger(values.low, values.high),
                        [](auto a, auto b) NK_INLINE_LAMBDA { return a > b ? a : b; });
}

// For exponents from -127, which gives 0, to 128, which gives infinity. The polynomial is a minimax fit on
// [-0.5, 0.5] that is exact at 0, and its relative error is below 1e-7.
NK_INLINE Step PowerOfTwo(Step exponents) {
    // The sum rounds to an integer, whose low bits are the result's biased exponent.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Step rounded = exponents + kRounder;
    const Step rest = exponents - (rounded - kRounder);
    Step power = rest * 1.32647272e-3F + 9.67151265e-3F;
    power = power * rest + 5.55073374e-2F;
    power = power * rest + 2.40222421e-1F;
    power = power * rest + 6.93146978e-1F;
    power = power * rest + 1.0F;
    return power * Step{BitCast<Floats>(BitCast<Bits>(rounded.low) << 23),
                        BitCast<Floats>(BitCast<Bits>(rounded.high) << 23)};
}

// log2(exp(values * scale)). It is at least -127, whose power is 0, so that -inf gives no NaN in a product.
NK_INLINE Step Exponents(Step values, float scale = 1) {
    return Larger(Filled(-127), values * (scale * kLog2OfE));
}

// For values that may be large, too.
NK_INLINE Step Exponential(Step values, float scale = 1) {
    return PowerOfTwo(Smaller(Filled(128), Exponents(values, scale)));
}

// For positive normal values, and NaN. With m from sqrt(1/2) to sqrt(2), log(m) = 2 * atanh((m - 1) / (m +
// 1)).
NK_INLINE Floats Logarithm(Floats values) {
    using Ints = Vector<int32_t>;
    const auto exponent = BitCast<Ints>(BitCast<Bits>(values) - BitCast<uint32_t>(0.707106781F)) >> 23;
    const auto m = BitCast<Floats>(BitCast<Bits>(values) - (BitCast<Bits>(exponent) << 23));
    const Floats ratio = (m - 1) / (m + 1);
    const Floats square = ratio * ratio;
    Floats series = (square * (2.0F / 9)) + (2.0F / 7);
    series = (series * square) + (2.0F / 5);
    series = (series * square) + (2.0F / 3);
    series = (series * square) + 2;
    const Floats nanOrZero = values * 0;
    return (series * ratio) + ((__builtin_convertvector(exponent, Floats) * kLnOf2) + nanOrZero);
}

}  // namespace normkit::NK_TARGET
