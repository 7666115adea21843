// The loss's passes over a slice of one token's logits. They work in powers of two, which saves a product.
#pragma once

#include "exponential.h"
#include "row.h"

namespace normkit::NK_TARGET {

// log2(exp(d)). It is at least -127, whose power is 0 below, so that -inf gives no NaN in a product.
NK_INLINE Step Exponents(Step logits, float maximum, float inverseTemperature) {
    const Step exponents = (logits - maximum) * (inverseTemperature * kLog2OfE);
    const Floats least = Floats{} - 127.0F;
    return {Larger(least, exponents.low), Larger(least, exponents.high)};
}

template <class T>
float ReadOne(const Rows& row, int64_t column) {
    return Row<T>(row, 0).Read(column, Part{1}).low[0];
}

// The first pass finds the slice in L2, where the second pass of the slice before has fetched it.
template <class T, bool kWithEntropy>
LogitSums SumLogits(const LogitSlice& slice) {
    const Row<T> logits(slice.logits, 0);
    const Floats minusInfinity = Floats{} - __builtin_inff();
    // A slice of nothing but -inf then sums to 0. Its true maximum would give NaN, and spoil its row.
    float maximum = -__FLT_MAX__;
    Step maxima{minusInfinity, minusInfinity};
    ForEachStep(0, slice.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        const Step values = Inside(logits.Read(column, part), part, minusInfinity);
        maxima = {Larger(values.low, maxima.low), Larger(values.high, maxima.high)};
    });
    const Floats lanes = Larger(maxima.low, maxima.high);
    for (int lane = 0; lane < kLanes; ++lane) {
        maximum = lanes[lane] > maximum ? lanes[lane] : maximum;
    }

    const float inverseTemperature = slice.inverseTemperature;
    Step totals{};
    Step moments{};
    ForEachStep(0, slice.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        logits.Fetch(column, part);
        const Step values = Inside(logits.Read(column, part), part, minusInfinity);
        const Step exponents = Exponents(values, maximum, inverseTemperature);
        const Step powers = PowerOfTwo(exponents);
        totals = totals + powers;
        if constexpr (kWithEntropy) {
            moments = moments + powers * exponents;
        }
    });
    return {maximum, SumLanes(totals.low + totals.high), SumLanes(moments.low + moments.high) * kLnOf2};
}

template <class T, bool kWithEntropy>
void LogitGrad(const LogitGradPass& pass) {
    const Row<T> logits(pass.slice.logits, 0);
    const Row<T> grad(pass.grad, 0);
    const float maximum = pass.maximum;
    const float inverseTemperature = pass.slice.inverseTemperature;
    const float slope = pass.slope * kLnOf2;
    const float offset = pass.offset;
    const auto gradientOf = [&](Step values) NK_INLINE_LAMBDA {
        const Step exponents = Exponents(values, maximum, inverseTemperature);
        if constexpr (kWithEntropy) {
            return PowerOfTwo(exponents) * (exponents * slope + offset);
        } else {
            return PowerOfTwo(exponents) * offset;
        }
    };
    ForEachStep(0, pass.slice.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        logits.Fetch(column, part);
        grad.Write(column, gradientOf(logits.Read(column, part)), part);
    });
    if (pass.target >= 0 && pass.target < pass.slice.width) {
        grad.Write(pass.target, gradientOf(logits.Read(pass.target, Part{1})) + pass.atTarget, Part{1});
    }
}

}  // namespace normkit::NK_TARGET
