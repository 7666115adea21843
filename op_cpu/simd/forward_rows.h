// The forward of a run of rows.
#pragma once

#include <cfloat>

#include "row_passes.h"

namespace normkit::NK_TARGET {

struct Moments {
    double mean, meanSquare;
};

// The first two moments of a row about `pivot`, or about zero without kPivoted. RMS takes the mean as zero.
template <bool kPivoted, class X, class OnStride>
NK_INLINE Moments RowMoments(const ForwardRun& run, const X* x, float pivot, OnStride&& onStride) {
    double sum = 0;
    double sumSquares = 0;
    for (int64_t begin = 0; begin < run.width; begin += kChunk) {
        Step sums{};
        Step squares{};
        Step otherSums{};
        Step otherSquares{};
        const auto add = [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
            const Step loaded = Load(x + column, extent);
            const Step values = kPivoted ? Inside(loaded - pivot, extent) : loaded;
            // Two sets of sums take turns, since one alone would wait for its own last addition.
            const Step newSums = otherSums + values;
            const Step newSquares = otherSquares + values * values;
            otherSums = sums;
            otherSquares = squares;
            sums = newSums;
            squares = newSquares;
        };
        ForEachStep(begin, ChunkEnd(begin, run.width), add, onStride);
        sums = sums + otherSums;
        squares = squares + otherSquares;
        sum += SumLanes(sums.low + sums.high);
        sumSquares += SumLanes(squares.low + squares.high);
    }
    return {run.mean.data == nullptr ? 0 : sum * run.perColumn, sumSquares * run.perColumn};
}

NK_INLINE void WriteStatistic(Rows rows, int64_t row, double value) {
    if (rows.data != nullptr) {
        *RowAt<float>(rows, row) = static_cast<float>(value);
    }
}

template <class X, class Out>
NK_INLINE void ForwardRow(const ForwardRun& run, int64_t row) {
    const X* x = RowAt<X>(run.x, row);
    Out* out = RowAt<Out>(run.out, row);
    Lookahead<X> nextX(run.x, row, run.width);
    Lookahead<Out> nextOut(run.out, row, run.width);
    const auto prefetch = [&]() NK_INLINE_LAMBDA {
        nextX.Advance();
        nextOut.Advance();
    };

    // While the mean lies within one deviation of zero, taking off its square costs at most one bit.
    // Otherwise measure again about the mean, which leaves only a rounding error to take off.
    Moments moments = RowMoments<false>(run, x, 0, prefetch);
    float pivot = 0;
    if (2 * moments.mean * moments.mean >= moments.meanSquare || moments.meanSquare > FLT_MAX) {
        pivot = static_cast<float>(moments.mean);
        moments = RowMoments<true>(run, x, pivot, Nothing{});
    }
    const double difference = moments.meanSquare - (moments.mean * moments.mean);
    const double variance = difference < 0 ? 0 : difference;
    const double mean = pivot + moments.mean;
    const float rstd = 1 / __builtin_sqrtf(static_cast<float>(variance + run.epsilon));
    WriteStatistic(run.mean, row, mean);
    WriteStatistic(run.rstd, row, rstd);
    WriteStatistic(run.variance, row, variance);

    // x_hat = (x - pivot) * rstd + remainder. The nearest pivot makes a constant row exactly zero.
    pivot = pivot == 0 ? 0 : static_cast<float>(mean);
    const float remainder = static_cast<float>(pivot - mean) * rstd;
    const auto write = [&](auto shifted) NK_INLINE_LAMBDA {
        const auto writeStep = [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
            const Step xHat = shifted(Load(x + column, extent)) * rstd + remainder;
            Store(out + column, xHat * Load(run.multiplier + column) + Load(run.addend + column), extent);
        };
        ForEachStep(0, run.width, writeStep, prefetch);
    };
    if (pivot == 0) {
        write([](Step values) NK_INLINE_LAMBDA { return values; });
    } else {
        write([&](Step values) NK_INLINE_LAMBDA { return values - pivot; });
    }
}

template <class X, class Out>
void ForwardRows(const ForwardRun& shared) {
    const ForwardRun run = shared;  // A copy that no store can alias stays in registers.
    for (int64_t row = 0; row < run.count; ++row) {
        ForwardRow<X, Out>(run, row);
    }
}

}  // namespace normkit::NK_TARGET
