// The loss's passes over a slice of one token's logits. They work in powers of two, which saves a product.
#pragma once

#include "exponential.h"
#include "row.h"

namespace normkit::NK_TARGET {

template <class T>
float ReadOne(const Rows& row, int64_t column) {
    return Row<T>(row, 0).Read(column, Part{1}).low[0];
}

// The first pass finds the slice in L2, where the second pass of the slice before has fetched it.
template <class T, bool kWithEntropy>
LogitSums SumLogits(const LogitSlice& slice) {
    const Row<T> logits(slice.logits, 0);
    // A slice of nothing but -inf then sums to 0. Its true maximum would give NaN, and spoil its row.
    Step maxima = Filled(-__FLT_MAX__);
    ForEachStep<T>(0, slice.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        maxima = Larger(Inside(logits.Read(column, part), part, kMinusInfinity), maxima);
    });
    const float maximum = LargestLane(maxima);

    const float inverseTemperature = slice.inverseTemperature;
    Step totals{};
    Step moments{};
    ForEachStep<T>(0, slice.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        logits.Fetch(column, part);
        const Step values = Inside(logits.Read(column, part), part, kMinusInfinity);
        const Step exponents = Exponents(values - maximum, inverseTemperature);
        const Step powers = PowerOfTwo(exponents);
        totals = totals + powers;
        if constexpr (kWithEntropy) {
            moments = moments + powers * exponents;
        }
    });
    return {maximum, CombineLanes(totals.low + totals.high, kAdd),
            CombineLanes(moments.low + moments.high, kAdd) * kLnOf2};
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
        const Step exponents = Exponents(values - maximum, inverseTemperature);
        if constexpr (kWithEntropy) {
            return PowerOfTwo(exponents) * (exponents * slope + offset);
        } else {
            return PowerOfTwo(exponents) * offset;
        }
    };
    ForEachStep<T>(0, pass.slice.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        logits.Fetch(column, part);
        Step values = gradientOf(logits.Read(column, part));
        if constexpr (std::is_same_v<decltype(part), Part>) {
            values = values + OnlyAt(static_cast<int32_t>(pass.target - column), pass.atTarget);
        }
        grad.Write(column, values, part);
    });
    if (pass.target >= 0 && pass.target < (pass.slice.width & -kStep)) {
        grad.Write(pass.target, gradientOf(logits.Read(pass.target, Part{1})) + pass.atTarget, Part{1});
    }
}

}  // namespace normkit::NK_TARGET
