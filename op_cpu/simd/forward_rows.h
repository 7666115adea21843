// The forward of a run of rows.
#pragma once

#include "row_passes.h"

namespace normkit::NK_TARGET {

struct Moments {
    double mean, meanSquare;
};

// The first two moments of the row about `pivot`, or about zero without kPivoted.
template <bool kPivoted, class X, class Out>
NK_INLINE Moments RowMoments(const X* x, float pivot, int64_t width, const Out* out) {
    double sum = 0;
    double sumSquares = 0;
    for (int64_t begin = 0; begin < width; begin += kChunk) {
        Step sums{};
        Step squares{};
        ForEachStep(begin, ChunkEnd(begin, width), [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
            Step values = Load(x + column, extent);
            if constexpr (kPivoted) {
                values = Inside(values - pivot, extent);
            } else {
                PrefetchStep(out + column);
            }
            sums = sums + values;
            squares = squares + values * values;
        });
        sum += SumLanes(sums.low + sums.high);
        sumSquares += SumLanes(squares.low + squares.high);
    }
    const double share = 1.0 / static_cast<double>(width);
    return {sum * share, sumSquares * share};
}

// x_hat = (x - mean) * rstd + correction, where the correction makes up for the rounding of the mean.
struct RowStatistics {
    float mean, variance, rstd, correction;
};

template <class X, class Out>
NK_INLINE RowStatistics MeasureRow(const X* x, const Out* out, const ForwardRun& run) {
    Moments moments = RowMoments<false>(x, 0, run.width, out);
    if (run.mean.data == nullptr) {
        moments.mean = 0;
    }
    // While the mean lies within one deviation of the pivot, taking off its square costs at most one bit.
    // Otherwise measure again about the mean, which leaves only a rounding error to take off.
    float pivot = 0;
    if (2 * moments.mean * moments.mean > moments.meanSquare || moments.meanSquare > __FLT_MAX__) {
        pivot = static_cast<float>(moments.mean);
        if (run.mean.data != nullptr) {
            moments = RowMoments<true>(x, pivot, run.width, out);
        }
    }
    const double difference = moments.meanSquare - (moments.mean * moments.mean);
    const double variance = difference < 0 ? 0 : difference;
    const double mean = pivot + moments.mean;
    const auto roundedMean = static_cast<float>(mean);
    const float rstd = 1 / __builtin_sqrtf(static_cast<float>(variance + run.epsilon));
    return {roundedMean, static_cast<float>(variance), rstd, static_cast<float>(roundedMean - mean) * rstd};
}

NK_INLINE void WriteStatistic(Rows rows, int64_t row, float value) {
    if (rows.data != nullptr) {
        *RowAt<float>(rows, row) = value;
    }
}

template <class X, class Out, int kRows>
NK_INLINE void ForwardBlock(const ForwardRun& run, int64_t first) {
    RowStatistics statistics[kRows];
    for (int i = 0; i < kRows; ++i) {
        statistics[i] = MeasureRow(RowAt<X>(run.x, first + i), RowAt<Out>(run.out, first + i), run);
        WriteStatistic(run.mean, first + i, statistics[i].mean);
        WriteStatistic(run.rstd, first + i, statistics[i].rstd);
        WriteStatistic(run.variance, first + i, statistics[i].variance);
    }
    ForEachStep(0, run.width, [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
        const Step multiplier = Load(run.multiplier + column);
        const Step addend = Load(run.addend + column);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
            const RowStatistics& row = statistics[i];
            PrefetchStep(RowAt<X>(run.x, first + i + kRows) + column);
            const Step xHat =
                (Load(RowAt<X>(run.x, first + i) + column, extent) - row.mean) * row.rstd + row.correction;
            Store(RowAt<Out>(run.out, first + i) + column, xHat * multiplier + addend, extent);
        }
    });
}

template <class X, class Out>
void ForwardRows(const ForwardRun& shared) {
    constexpr int kBlockRows = 2;
    const ForwardRun run = shared;  // A copy that no store can alias stays in registers.
    int64_t row = 0;
    for (; row + kBlockRows <= run.count; row += kBlockRows) {
        ForwardBlock<X, Out, kBlockRows>(run, row);
    }
    for (; row < run.count; ++row) {
        ForwardBlock<X, Out, 1>(run, row);
    }
}

}  // namespace normkit::NK_TARGET
