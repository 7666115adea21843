// The gradient of a norm. With g = dy * multiplier,
//     grad_x = rstd * (g - mean(g) - x_hat * mean(g * x_hat)).
// One pass finds the two means and the column sums, and one writes grad_x.
#pragma once

#include "norm.h"

namespace normkit::NK_TARGET {

// As many rows as the registers hold.
#if defined(__AVX512F__) || (defined(__aarch64__) && !defined(NK_PORTABLE))
constexpr int kRowsAtOnce = 4;
#else
constexpr int kRowsAtOnce = 2;
#endif
static_assert(kRowGroup % kRowsAtOnce == 0);

// Sums g and g * x_hat along the kRows rows from `first`, which share each load and store of the buffers.
template <class X, class Dy, bool kCentred, int kRows>
NK_INLINE void ReduceRows(const NormGradPass& pass, int64_t first, int64_t begin, int64_t end,
                          RowSums& sums) {
    Row<X> x[kRows];
    Row<Dy> dy[kRows];
    // Making scratch rows is too short a pass to fetch their source as well.
    Row<std::conditional_t<std::is_same_v<Dy, Scratch>, X, Dy>> source[kRows];
    float mean[kRows];
    float rstd[kRows];
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
        x[i] = {pass.x, first + i};
        dy[i] = {pass.dy, first + i};
        source[i] = {std::is_same_v<Dy, Scratch> ? pass.source : pass.dy, first + i};
        mean[i] = kCentred && pass.mean.data != nullptr ? StatisticOf(pass.mean, first + i) : 0;
        rstd[i] = StatisticOf(pass.rstd, first + i);
    }
    Floats sumG[kRows] = {};
    Floats sumGXHat[kRows] = {};
    ForEachStep<X>(begin, end, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        const Step multiplier = Load(pass.multiplier + column);
        Step sumDy{};
        Step sumDyXHat{};
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
            source[i].Fetch(column, part);
            const Step grad = dy[i].Read(column, part);
            // rstd comes first: for a row of huge values, the sum without it would overflow.
            const Step gradXHat = grad * ((x[i].Read(column, part) - mean[i]) * rstd[i]);
            sumDy = i == 0 ? grad : sumDy + grad;
            sumDyXHat = i == 0 ? gradXHat : sumDyXHat + gradXHat;
            sumG[i] = sumG[i] + grad.low * multiplier.low + grad.high * multiplier.high;
            sumGXHat[i] = sumGXHat[i] + gradXHat.low * multiplier.low + gradXHat.high * multiplier.high;
        }
        if (kCentred && pass.sumDy != nullptr) {
            Store(pass.sumDy + column, Load(pass.sumDy + column) + sumDy);
        }
        if (pass.sumDyXHat != nullptr) {
            Store(pass.sumDyXHat + column, Load(pass.sumDyXHat + column) + sumDyXHat);
        }
    });
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
        sums.first[first + i] = kCentred ? sumG[i] : Floats{};
        sums.second[first + i] = sumGXHat[i];
    }
}

// As rstd * (g + x * ofX + constant). Leaving x uncentred errs no more than the saved mean's rounding.
// With kPlain there is only gradX to write, and nothing to add to it.
template <class X, class Dy, bool kPlain>
NK_INLINE void WriteGradX(const NormGradPass& pass, int64_t row, int64_t width, const RowMeans& means) {
    const Row<X> x(pass.x, row);
    const Row<Dy> dy(pass.dy, row);
    const Row<X> gradTotal(pass.gradTotal, row);
    const Row<X> gradX(pass.gradX, row);
    auto* unrounded = reinterpret_cast<float*>(pass.unrounded.data + (row * pass.unrounded.pitchBytes));
    float rstd = StatisticOf(pass.rstd, row);
    const float ofX = -means.second[row] * rstd;
    float constant = 0;
    if (pass.mean.data != nullptr) {
        constant = -means.first[row] - (ofX * StatisticOf(pass.mean, row));
        rstd = width == 1 ? 0
                          : rstd;  // A lone element has no gradient, but the sum would leave rounding errors.
    }
    ForEachStep<X>(0, width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        x.Fetch(column, part);
        const Step rest = x.Read(column, part) * ofX + constant;
        Step values = (dy.Read(column, part) * Load(pass.multiplier + column) + rest) * rstd;
        if (!kPlain && pass.gradTotal.data != nullptr) {
            gradTotal.Fetch(column, part);
            values = values + gradTotal.Read(column, part);
        }
        if (kPlain || pass.gradX.data != nullptr) {
            gradX.Write(column, values, part);
        }
        if (!kPlain && unrounded != nullptr) {
            Store(unrounded + column, values);
        }
    });
}

template <class X, class Dy, bool kCentred>
void NormGrad(const NormGradPass& shared, Extent extent) {
    const NormGradPass pass = shared;  // A copy that no store can alias stays in registers.
    RowMeans means;
    FindMeans<kCentred>(extent, means, [&](int64_t begin, int64_t end, RowSums& sums) NK_INLINE_LAMBDA {
        int64_t row = 0;
        for (; row + kRowsAtOnce <= extent.rows; row += kRowsAtOnce) {
            ReduceRows<X, Dy, kCentred, kRowsAtOnce>(pass, row, begin, end, sums);
        }
        for (; row < extent.rows; ++row) {
            ReduceRows<X, Dy, kCentred, 1>(pass, row, begin, end, sums);
        }
    });
    if (pass.gradX.data == nullptr && pass.unrounded.data == nullptr) {
        return;
    }
    if (kIsEvenOdd<X> && pass.gradTotal.data == nullptr && pass.unrounded.data == nullptr) {
        for (int64_t row = 0; row < extent.rows; ++row) {
            WriteGradX<X, Dy, kIsEvenOdd<X>>(pass, row, extent.width, means);
        }
    } else {
        for (int64_t row = 0; row < extent.rows; ++row) {
            WriteGradX<X, Dy, false>(pass, row, extent.width, means);
        }
    }
}

}  // namespace normkit::NK_TARGET
