// The gradient of a norm. With g = dy * multiplier,
//     grad_x = rstd * (g - mean(g) - x_hat * mean(g * x_hat)).
// One pass finds the two means and the column sums, and one writes grad_x.
#pragma once

#include "norm.h"

namespace normkit::NK_TARGET {

// grad_x = rstd * (g + x * ofX + constant). Leaving x uncentred errs no more than the saved mean's rounding.
struct RowFactors {
    float rstd, ofX, constant;
};

// The kRows rows from `first` share each load and store of the float32 buffers.
template <class X, class Dy, int kRows>
NK_INLINE void ReduceRows(const NormGradPass& pass, const Extent& extent, int64_t first,
                          RowFactors* factors) {
    const bool centred = pass.mean.data != nullptr;
    const X* x[kRows];
    const Dy* dy[kRows];
    float mean[kRows];
    float rstd[kRows];
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
        x[i] = RowAt<X>(pass.x, first + i);
        dy[i] = RowAt<Dy>(pass.dy, first + i);
        mean[i] = centred ? *RowAt<float>(pass.mean, first + i) : 0;
        rstd[i] = *RowAt<float>(pass.rstd, first + i);
    }
    double sumG[kRows] = {};
    double sumGXHat[kRows] = {};
    for (int64_t begin = 0; begin < extent.width; begin += kChunk) {
        Floats lanesG[kRows] = {};
        Floats lanesGXHat[kRows] = {};
        const auto add = [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            const Step multiplier = Load(pass.multiplier + column);
            Step sumDy{};
            Step sumDyXHat{};
#pragma GCC unroll 4
            for (int i = 0; i < kRows; ++i) {
                const Step grad = Load(dy[i] + column, part);
                const Step gradXHat = grad * (Inside(Load(x[i] + column, part) - mean[i], part) * rstd[i]);
                sumDy = i == 0 ? grad : sumDy + grad;
                sumDyXHat = i == 0 ? gradXHat : sumDyXHat + gradXHat;
                lanesG[i] = lanesG[i] + grad.low * multiplier.low + grad.high * multiplier.high;
                lanesGXHat[i] =
                    lanesGXHat[i] + gradXHat.low * multiplier.low + gradXHat.high * multiplier.high;
            }
            if (pass.sumDy != nullptr) {
                Store(pass.sumDy + column, Load(pass.sumDy + column) + sumDy);
            }
            if (pass.sumDyXHat != nullptr) {
                Store(pass.sumDyXHat + column, Load(pass.sumDyXHat + column) + sumDyXHat);
            }
        };
        ForEachStep(begin, ChunkEnd(begin, extent.width), *extent.lookahead, add);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
            sumG[i] += centred ? SumLanes(lanesG[i]) : 0;
            sumGXHat[i] += SumLanes(lanesGXHat[i]);
        }
    }
    const double perColumn = 1 / static_cast<double>(extent.width);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
        const auto ofX = static_cast<float>(-sumGXHat[i] * perColumn * rstd[i]);
        const auto constant = static_cast<float>(-(sumG[i] * perColumn) - (double{ofX} * mean[i]));
        // A lone centred element has no gradient, but the sum would leave rounding errors.
        factors[first + i] = {extent.width == 1 && centred ? 0 : rstd[i], ofX, centred ? constant : 0};
    }
}

template <class X, class Dy>
NK_INLINE void WriteGradX(const NormGradPass& pass, const Extent& extent, int64_t row, RowFactors factors) {
    const X* x = RowAt<X>(pass.x, row);
    const Dy* dy = RowAt<Dy>(pass.dy, row);
    const X* gradTotal = RowAt<X>(pass.gradTotal, row);
    X* gradX = RowAt<X>(pass.gradX, row);
    float* unrounded = RowAt<float>(pass.unrounded, row);
    ForEachStep(0, extent.width, *extent.lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        const Step rest = Load(x + column, part) * factors.ofX + factors.constant;
        const Step inner = Load(dy + column, part) * Load(pass.multiplier + column) + rest;
        const Step values =
            inner * factors.rstd + (gradTotal == nullptr ? Step{} : Load(gradTotal + column, part));
        if (gradX != nullptr) {
            Store(gradX + column, values, part, pass.gradX.streamed);
        }
        if (unrounded != nullptr) {
            Store(unrounded + column, values);
        }
    });
}

template <class X, class Dy>
void NormGrad(const NormGradPass& shared, const Extent& sharedExtent) {
    const NormGradPass pass = shared;  // A copy that no store can alias stays in registers.
    const Extent extent = sharedExtent;
    RowFactors factors[kMostTileRows];
    int64_t row = 0;
    for (; row + 2 <= extent.rows; row += 2) {
        ReduceRows<X, Dy, 2>(pass, extent, row, factors);
    }
    if (row < extent.rows) {
        ReduceRows<X, Dy, 1>(pass, extent, row, factors);
    }
    for (row = 0; row < extent.rows && (pass.gradX.data != nullptr || pass.unrounded.data != nullptr);
         ++row) {
        WriteGradX<X, Dy>(pass, extent, row, factors[row]);
    }
}

}  // namespace normkit::NK_TARGET
