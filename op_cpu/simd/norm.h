// The two passes of a norm: one measures the rows, and one writes them.
#pragma once

#include <cfloat>

#include "convert.h"

namespace normkit::NK_TARGET {

// A float32 lane adds this few steps before its sum moves to a double, so wide rows are no less accurate.
constexpr int64_t kChunk = 64 * kStep;

NK_INLINE int64_t ChunkEnd(int64_t begin, int64_t width) {
    return begin + kChunk < width ? begin + kChunk : width;
}

struct Sums {
    double values, squares;
};

// The sums of a row's terms and of their squares, where term(values, part) makes a step of terms.
template <bool kCentred, class X, class Term>
NK_INLINE Sums SumRow(const X* x, const Extent& extent, Term term) {
    Sums total{};
    for (int64_t begin = 0; begin < extent.width; begin += kChunk) {
        Step sums{};
        Step squares{};
        const auto add = [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            const Step terms = term(Load(x + column, part), part);
            sums = sums + terms;
            squares = squares + terms * terms;
        };
        ForEachStep(begin, ChunkEnd(begin, extent.width), *extent.lookahead, add);
        total.values += kCentred ? SumLanes(sums.low + sums.high) : 0;
        total.squares += SumLanes(squares.low + squares.high);
    }
    return total;
}

// RMS takes the mean as zero.
struct Moments {
    double mean, variance;
};

// Below this, squares lose bits to underflow.
constexpr double kLeastSquare = 0x1p-100;

// For a row far from zero, or whose squares leave float32's range. It is measured about its mean, which
// leaves only a rounding error to take off, and scaled by a power of two, which is exact.
template <bool kCentred, class X>
__attribute__((noinline)) Moments MeasureWithCare(const X* x, const Extent& extent, Moments rough,
                                                  double epsilon) {
    const auto about = [&](double centre, float scale) {
        const auto pivot = static_cast<float>(centre * scale);
        const Sums sums = SumRow<kCentred>(x, extent, [&](Step values, auto part) NK_INLINE_LAMBDA {
            return Inside(values * scale - pivot, part);
        });
        const double mean = sums.values / static_cast<double>(extent.width);
        const double variance = (sums.squares / static_cast<double>(extent.width)) - (mean * mean);
        return Moments{(pivot + mean) / scale, variance < 0 ? 0 : variance / scale / scale};
    };
    if (!(__builtin_fabs(rough.variance) <= FLT_MAX)) {
        return about(about(0, 0x1p-72F).mean, 0x1p-72F);
    }
    const bool tiny = rough.variance + (rough.mean * rough.mean) + epsilon < kLeastSquare;
    return about(rough.mean, tiny ? 0x1p72F : 1);
}

NK_INLINE void WriteStatistic(const Rows& rows, int64_t row, float value) {
    if (rows.data != nullptr) {
        *RowAt<float>(rows, row) = value;
    }
}

template <class X, bool kCentred>
void Measure(const MeasurePass& shared, const Extent& sharedExtent) {
    const MeasurePass pass = shared;  // A copy that no store can alias stays in registers.
    const Extent extent = sharedExtent;
    const double perColumn = 1 / static_cast<double>(extent.width);
    for (int64_t row = 0; row < extent.rows; ++row) {
        const X* x = RowAt<X>(pass.x, row);
        const Sums sums =
            SumRow<kCentred>(x, extent, [](Step values, auto /*part*/) NK_INLINE_LAMBDA { return values; });
        Moments moments{sums.values * perColumn, sums.squares * perColumn};
        moments.variance -= moments.mean * moments.mean;
        const double spread = moments.variance + pass.epsilon;
        float rstd = 0;
        // While the mean lies within one deviation of zero, taking off its square has cost at most one bit.
        if (moments.mean * moments.mean <= moments.variance && spread >= kLeastSquare && spread <= FLT_MAX) {
            rstd = 1 / __builtin_sqrtf(static_cast<float>(spread));
        } else {
            moments = MeasureWithCare<kCentred>(x, sharedExtent, moments, pass.epsilon);
            rstd = static_cast<float>(1 / __builtin_sqrt(moments.variance + pass.epsilon));
        }
        const auto pivot = static_cast<float>(moments.mean);
        pass.normalisers[row] = {pivot, rstd, kCentred ? static_cast<float>(pivot - moments.mean) * rstd : 0};
        WriteStatistic(pass.mean, row, pivot);
        WriteStatistic(pass.rstd, row, rstd);
        WriteStatistic(pass.variance, row, static_cast<float>(moments.variance));
    }
}

template <class X, class Out>
void Normalise(const NormalisePass& shared, const Extent& extent) {
    const NormalisePass pass = shared;
    for (int64_t row = 0; row < extent.rows; ++row) {
        const X* x = RowAt<X>(pass.x, row);
        Out* out = RowAt<Out>(pass.out, row);
        const Normaliser normaliser = pass.normalisers[row];
        ForEachStep(0, extent.width, *extent.lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            const Step xHat =
                (Load(x + column, part) - normaliser.pivot) * normaliser.rstd + normaliser.remainder;
            const Step addend = pass.addend == nullptr ? Step{} : Load(pass.addend + column);
            Store(out + column, xHat * Load(pass.multiplier + column) + addend, part, pass.out.streamed);
        });
    }
}

}  // namespace normkit::NK_TARGET
