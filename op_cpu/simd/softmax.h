// softmax, log_softmax and their gradients. Each takes a total along the axis, and then applies it:
//     softmax        exp(x - maximum) / total         total = sum(exp(x - maximum))
//     log_softmax    x - maximum - log(total)
//     their gradients, from the result y
//                    y * (grad - total)               total = sum(grad * y)
//                    grad - exp(y) * total            total = sum(grad)
#pragma once

#include "exponential.h"
#include "norm.h"

namespace normkit::NK_TARGET {

// One row of each operand, whichever way the axis runs.
template <class T, bool kGradient>
class SoftmaxRow {
public:
    NK_INLINE SoftmaxRow(const SoftmaxPass& pass, int64_t row)
        : pass_(pass), row_(row), values_(pass.values, row), grad_(pass.grad, row) {}

    template <class Portion>
    [[nodiscard]] NK_INLINE Step Raise(Step maxima, int64_t column, Portion part) const {
        return Larger(Inside(values_.Read(column, part), part, kMinusInfinity), maxima);
    }

    template <class Portion>
    [[nodiscard]] NK_INLINE Step Term(int64_t column, Portion part, Step maxima) const {
        const Step values = values_.Read(column, part);
        if constexpr (kGradient) {
            grad_.Fetch(column, part);
            return pass_.logarithmic ? grad_.Read(column, part) : grad_.Read(column, part) * values;
        } else {
            values_.Fetch(column, part);
            return Inside(PowerOfTwo(Exponents(values - maxima)), part);
        }
    }

    // What Write needs of the totals.
    static NK_INLINE void Prepare(const SoftmaxPass& pass, float* totals, int64_t count) {
        for (int64_t at = 0; !kGradient && at < count; at += kLanes) {
            NK_TARGET::Write(totals + at,
                             pass.logarithmic ? Logarithm(Widen(totals + at)) : 1 / Widen(totals + at));
        }
    }

    template <class Portion>
    NK_INLINE void Write(int64_t column, Portion part, Step maxima, Step totals) const {
        Step values = values_.Read(column, part);
        if constexpr (kGradient) {
            values_.Fetch(column, part);
            const Step grad = grad_.Read(column, part);
            values = pass_.logarithmic ? grad - Exponential(values) * totals : values * (grad - totals);
        } else {
            values = values - maxima;
            values = pass_.logarithmic ? values - totals : PowerOfTwo(Exponents(values)) * totals;
        }
        if (!kGradient && std::is_same_v<T, Float16> && pass_.out.dtype == kNkFloat32) {
            Row<float>(pass_.out, row_).Write(column, values, part);
        } else {
            Row<T>(pass_.out, row_).Write(column, values, part);
        }
    }

private:
    const SoftmaxPass& pass_;
    int64_t row_;
    Row<T> values_, grad_;
};

template <class T, bool kGradient>
void SoftmaxAlongRows(const SoftmaxPass& shared, Extent extent) {
    using Line = SoftmaxRow<T, kGradient>;
    const SoftmaxPass pass = shared;  // A copy that no store can alias stays in registers.
    float maxima[kMostTileRows];
    for (int64_t row = 0; !kGradient && row < extent.rows; ++row) {
        const Line line(pass, row);
        Step found{kMinusInfinity, kMinusInfinity};
        ForEachStep<T>(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            found = line.Raise(found, column, part);
        });
        maxima[row] = LargestLane(found);
    }
    RowMeans totals;
    FindSums<false>(extent, totals, [&](int64_t begin, int64_t end, RowSums& sums) NK_INLINE_LAMBDA {
        for (int64_t row = 0; row < extent.rows; ++row) {
            const Line line(pass, row);
            const Step maximum = Filled(kGradient ? 0 : maxima[row]);
            Step sum{};
            ForEachStep<T>(begin, end, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
                sum = sum + line.Term(column, part, maximum);
            });
            sums.second[row] = sum.low + sum.high;
        }
    });
    Line::Prepare(pass, totals.second, extent.rows);
    for (int64_t row = 0; row < extent.rows; ++row) {
        const Line line(pass, row);
        const Step maximum = Filled(kGradient ? 0 : maxima[row]);
        const Step total = Filled(totals.second[row]);
        ForEachStep<T>(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            line.Write(column, part, maximum, total);
        });
    }
}

template <class T, bool kGradient>
void SoftmaxDownColumns(const SoftmaxPass& shared, Extent extent) {
    using Line = SoftmaxRow<T, kGradient>;
    const SoftmaxPass pass = shared;
    const auto forEachStep = [&](int64_t begin, int64_t end, auto body) NK_INLINE_LAMBDA {
        for (int64_t row = begin; row < end; ++row) {
            const Line line(pass, row);
            ForEachStep<T>(0, extent.width,
                           [&](int64_t column, auto part) NK_INLINE_LAMBDA { body(line, column, part); });
        }
    };
    const int64_t padded = (extent.width + kStep - 1) & -kStep;
    alignas(kLineBytes) float maxima[kMostSoftmaxColumns];
    alignas(kLineBytes) float totals[kMostSoftmaxColumns];
    for (int64_t column = 0; column < padded; column += kStep) {
        Store(maxima + column, {kMinusInfinity, kMinusInfinity});
        Store(totals + column, Step{});
    }
    if constexpr (!kGradient) {
        forEachStep(0, extent.rows, [&](const Line& line, int64_t column, auto part) NK_INLINE_LAMBDA {
            Store(maxima + column, line.Raise(Load(maxima + column), column, part));
        });
    }
    // As along a row, the sum of a few terms moves to a double.
    double earlier[kMostSoftmaxColumns];
    for (int64_t begin = 0; begin < extent.rows; begin += kChunkSteps) {
        const bool last = begin + kChunkSteps >= extent.rows;
        forEachStep(begin, last ? extent.rows : begin + kChunkSteps,
                    [&](const Line& line, int64_t column, auto part) NK_INLINE_LAMBDA {
                        Store(totals + column,
                              Load(totals + column) + line.Term(column, part, Load(maxima + column)));
                    });
        for (int64_t column = 0; extent.rows > kChunkSteps && column < extent.width; ++column) {
            earlier[column] = (begin == 0 ? 0 : earlier[column]) + totals[column];
            totals[column] = last ? static_cast<float>(earlier[column]) : 0;
        }
    }
    Line::Prepare(pass, totals, extent.width);
    forEachStep(0, extent.rows, [&](const Line& line, int64_t column, auto part) NK_INLINE_LAMBDA {
        line.Write(column, part, Load(maxima + column), Load(totals + column));
    });
}

}  // namespace normkit::NK_TARGET
