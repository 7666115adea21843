// Powers of two, for the loss and the gates.
#pragma once

#include "convert.h"

namespace normkit::NK_TARGET {

constexpr float kLog2OfE = 1.44269504F;
constexpr float kLnOf2 = 0.693147181F;

// b if either is NaN, as one x86 instruction gives it.
NK_INLINE Floats Larger(Floats a, Floats b) {
    return a > b ? a : b;
}

NK_INLINE Floats Smaller(Floats a, Floats b) {
    return a < b ? a : b;
}

// For exponents from -127, which gives 0, to 128, which gives infinity. The polynomial is a minimax fit on
// [-0.5, 0.5] that is exact at 0, and its relative error is below 1e-7.
NK_INLINE Floats PowerOfTwo(Floats exponent) {
    // The sum rounds to an integer, whose low bits are the result's biased exponent.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Floats rounded = exponent + kRounder;
    const Floats rest = exponent - (rounded - kRounder);
    Floats power = (rest * 1.32647272e-3F) + 9.67151265e-3F;
    power = (power * rest) + 5.55073374e-2F;
    power = (power * rest) + 2.40222421e-1F;
    power = (power * rest) + 6.93146978e-1F;
    power = (power * rest) + 1.0F;
    return power * BitCast<Floats>(BitCast<Bits>(rounded) << 23);
}

NK_INLINE Step PowerOfTwo(Step exponents) {
    return {PowerOfTwo(exponents.low), PowerOfTwo(exponents.high)};
}

}  // namespace normkit::NK_TARGET
