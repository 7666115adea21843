// The two passes of a norm: one measures the rows, and one writes them.
#pragma once

#include <cfloat>

#include "row.h"

namespace normkit::NK_TARGET {

// A float32 lane adds this few steps before its sum moves to a double, so wide rows are no less accurate.
constexpr int64_t kChunkSteps = 64;
constexpr int64_t kChunk = kChunkSteps * kStep;

// Two means along each row of a tile, padded with zeros to whole vectors.
struct RowMeans {
    float first[kMostTileRows], second[kMostTileRows];
};

struct RowSums {
    Floats first[kMostTileRows], second[kMostTileRows];
};

// add(begin, end, sums) writes each row's two sums over those columns, lane by lane. RMS has no first.
template <bool kCentred, class Add>
NK_INLINE void FindSums(Extent extent, RowMeans& means, Add add) {
    const int64_t padded = (extent.rows + kLanes - 1) & -kLanes;
    Write(means.first + padded - kLanes, Floats{});
    Write(means.second + padded - kLanes, Floats{});
    RowSums sums;
    for (int64_t row = extent.rows; row % 4 != 0; ++row) {
        sums.first[row] = sums.second[row] = Floats{};
    }
    double first[kMostTileRows];
    double second[kMostTileRows];
    for (int64_t begin = 0; begin < extent.width; begin += kChunk) {
        add(begin, begin + kChunk < extent.width ? begin + kChunk : extent.width, sums);
        for (int64_t row = 0; row < extent.rows; row += 4) {
            Write(means.first + row, kCentred ? SumLanesOfFour(sums.first + row) : Vector<float, 4>{});
            Write(means.second + row, SumLanesOfFour(sums.second + row));
        }
        for (int64_t row = 0; extent.width > kChunk && row < extent.rows; ++row) {
            first[row] = (begin == 0 ? 0 : first[row]) + means.first[row];
            second[row] = (begin == 0 ? 0 : second[row]) + means.second[row];
            means.first[row] = static_cast<float>(first[row]);
            means.second[row] = static_cast<float>(second[row]);
        }
    }
}

template <bool kCentred, class Add>
NK_INLINE void FindMeans(Extent extent, RowMeans& means, Add add) {
    FindSums<kCentred>(extent, means, add);
    const auto width = static_cast<float>(extent.width);  // Dividing keeps the mean of equal terms exact.
    for (int64_t row = 0; row < extent.rows; row += kLanes) {
        if constexpr (kCentred) {
            Write(means.first + row, Widen(means.first + row) / width);
        }
        Write(means.second + row, Widen(means.second + row) / width);
    }
}

// The means of each row's terms and of their squares, where term(values, part) makes a step of terms.
// RMS takes the first as zero.
template <class X, bool kCentred, class Term>
NK_INLINE void FindMoments(const Rows& rows, Extent extent, RowMeans& means, Term term) {
    FindMeans<kCentred>(extent, means, [&](int64_t begin, int64_t end, RowSums& sums) NK_INLINE_LAMBDA {
        for (int64_t row = 0; row < extent.rows; ++row) {
            const Row<X> x(rows, row);
            // Two sets of sums take turns, since one alone would wait for its own last addition.
            Step values[2] = {};
            Step squares[2] = {};
            ForEachStep<X>(begin, end, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
                if constexpr (!kIsEvenOdd<X>) {
                    x.FetchLine(column >> 1, part);  // The next pass fetches the other half.
                }
                const Step terms = term(x.Read(column, part), part);
                constexpr int kSet = kIsSecond<decltype(part)> ? 1 : 0;
                values[kSet] = values[kSet] + terms;
                squares[kSet] = squares[kSet] + terms * terms;
            });
            if constexpr (kStride > kStep) {
                values[0] = values[0] + values[1];
                squares[0] = squares[0] + squares[1];
            }
            sums.first[row] = kCentred ? values[0].low + values[0].high : Floats{};
            sums.second[row] = squares[0].low + squares[0].high;
        }
    });
}

struct Moments {
    double mean, variance;
};

// Below this, squares lose bits to underflow.
constexpr float kLeastSquare = 0x1p-100F;

// For a row far from zero, or whose squares leave float32's range. It is measured about its mean, which
// leaves only a rounding error to take off, and scaled by a power of two, which is exact.
template <class X, bool kCentred>
__attribute__((noinline)) Moments MeasureWithCare(Rows x, int64_t width, Moments rough, double epsilon) {
    const auto about = [&](double centre, float scale) __attribute__((noinline)) {
        const auto pivot = static_cast<float>(centre * scale);
        RowMeans means;
        FindMoments<X, kCentred>(x, {1, width}, means, [&](Step values, auto part) NK_INLINE_LAMBDA {
            return Inside(values * scale - pivot, part);
        });
        const double mean = means.first[0];
        const double variance = means.second[0] - (mean * mean);
        return Moments{(pivot + mean) / scale, variance < 0 ? 0 : variance / scale / scale};
    };
    if (!(__builtin_fabs(rough.variance) <= FLT_MAX)) {
        return about(about(0, 0x1p-72F).mean, 0x1p-72F);
    }
    const bool tiny = rough.variance + (rough.mean * rough.mean) + epsilon < kLeastSquare;
    return about(rough.mean, tiny ? 0x1p72F : 1);
}

NK_INLINE void WriteStatistics(const Rows& to, const float* values, int64_t rows) {
    int64_t row = 0;
    for (; to.data != nullptr && to.pitchBytes == sizeof(float) && row + kLanes <= rows; row += kLanes) {
        Write(&StatisticOf(to, row), Widen(values + row));
    }
    for (; to.data != nullptr && row < rows; ++row) {
        StatisticOf(to, row) = values[row];
    }
}

template <class X, bool kCentred>
void Measure(const MeasurePass& shared, Extent extent) {
    const MeasurePass pass = shared;  // A copy that no store can alias stays in registers.
    RowMeans means;
    FindMoments<X, kCentred>(pass.x, extent, means,
                             [](Step values, auto /*part*/) NK_INLINE_LAMBDA { return values; });
    Normalisers& found = *pass.normalisers;
    float variances[kMostTileRows];
    int32_t doubtful[kMostTileRows];
    for (int64_t row = 0; row < extent.rows; row += kLanes) {
        const Floats mean = Widen(means.first + row);
        const Floats variance = Widen(means.second + row) - (mean * mean);
        const Floats spread = variance + static_cast<float>(pass.epsilon);
        const Floats rstd = 1 / SquareRoot(spread);
        Write(found.pivot + row, Floats{});
        Write(found.rstd + row, rstd);
        Write(found.remainder + row, kCentred ? -mean * rstd : Floats{});
        Write(variances + row, variance);
        // While the mean lies within one deviation of zero, taking off its square has cost at most one bit.
        Write(doubtful + row, ~((mean * mean <= variance) & (spread >= kLeastSquare) & (spread <= FLT_MAX)));
    }
    for (int64_t row = 0; row < extent.rows; ++row) {
        if (__builtin_expect(doubtful[row], 0) != 0) {
            const Rows x = {pass.x.data + (row * pass.x.pitchBytes), 0, 0, pass.x.dtype, false};
            const Moments moments = MeasureWithCare<X, kCentred>(
                x, extent.width, {means.first[row], variances[row]}, pass.epsilon);
            found.pivot[row] = means.first[row] = static_cast<float>(moments.mean);
            found.rstd[row] = static_cast<float>(1 / __builtin_sqrt(moments.variance + pass.epsilon));
            found.remainder[row] =
                kCentred ? static_cast<float>(found.pivot[row] - moments.mean) * found.rstd[row] : 0;
            variances[row] = static_cast<float>(moments.variance);
        }
    }
    WriteStatistics(pass.mean, means.first, extent.rows);
    WriteStatistics(pass.rstd, found.rstd, extent.rows);
    WriteStatistics(pass.variance, variances, extent.rows);
}

// Reads like a Row.
template <class X>
class NormalisedRow {
public:
    using Source = NormalisedRows;
    using Stored = X;

    NK_INLINE NormalisedRow(const NormalisedRows& rows, int64_t row, int64_t width)
        : x_(rows.x, row),
          width_(width),
          multiplier_(rows.multiplier),
          addend_(rows.addend),
          pivotBits_(BitCast<uint32_t>(rows.normalisers->pivot[row])),
          rstd_(rows.normalisers->rstd[row]),
          remainder_(rows.normalisers->remainder[row]) {}

    template <class Portion>
    [[nodiscard]] NK_INLINE Step Read(int64_t column, Portion part) const {
        Step values = x_.Read(column, part);
        if (__builtin_expect(pivotBits_, 0) != 0) {
            values = values - BitCast<float>(pivotBits_);
        }
        const Step addend = addend_ == nullptr ? Step{} : Load(addend_ + column);
        return (values * rstd_ + remainder_) * Load(multiplier_ + column) + addend;
    }

    // Measuring has fetched the first half, unless it is as brief as it is for EvenOdd.
    template <class Portion>
    NK_INLINE void Fetch(int64_t column, Portion part) const {
        x_.FetchLine(kIsEvenOdd<X> ? column : (width_ + column) >> 1, part);
    }

private:
    Row<X> x_;
    int64_t width_;
    const float* multiplier_;
    const float* addend_;
    uint32_t pivotBits_;  // Testing a float would take a turn of the vector units.
    float rstd_, remainder_;
};

template <class X, class Out>
void StoreNormalised(const StorePass& shared, Extent extent) {
    const StorePass pass = shared;
    for (int64_t row = 0; row < extent.rows; ++row) {
        const NormalisedRow<X> from(pass.from, row, extent.width);
        const Row<Out> to(pass.to, row);
        ForEachStep<X>(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            from.Fetch(column, part);
            to.Write(column, from.Read(column, part), part);
        });
    }
}

}  // namespace normkit::NK_TARGET
