// Rotary embedding. A pair (a, b), with table entries of its own for each of the two, becomes
//     (a * cos_a - b * sin_a,  b * cos_b + a * sin_b),
// and the gradient of a pair is
//     (a * cos_a + b * sin_b,  b * cos_b - a * sin_a).
#pragma once

#include "row.h"

namespace normkit::NK_TARGET {

// The other half of each lane's interleaved pair.
NK_INLINE Floats Partners(Floats values) {
    Floats swapped{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
        swapped[lane] = values[lane ^ 1];
    }
    return swapped;
}

template <bool kGradient>
NK_INLINE Floats RotatePairs(Floats values, Floats cos, Floats sin) {
    return MultiplyAlternate<kGradient>(values, cos,
                                        kGradient ? Partners(values * sin) : Partners(values) * sin);
}

// A head's channels start at column `first` of the two rows.
template <class From, class To>
struct Head {
    From from;
    Row<To> to;
    int64_t first;
    const float* cos;
    const float* sin;
};

// Calls body(head, channel, part) for each step of [begin, end) in each head. The last, partial steps get a
// loop of their own: heads are short, and the main loop would pay for their addresses on each.
template <class From, class To, class Body>
NK_INLINE void ForEachHeadStep(const RotatePass<typename From::Source>& pass, Extent extent, int64_t begin,
                               int64_t end, Body body) {
    const auto forEachHead = [&](auto steps) NK_INLINE_LAMBDA {
        const auto at = [&](const TableRows& table, int64_t row, int64_t head) NK_INLINE_LAMBDA {
            return reinterpret_cast<const float*>(table.rows.data + (row * table.rows.pitchBytes) +
                                                  (head * table.headPitchBytes));
        };
        for (int64_t head = 0, first = 0; first < extent.width; ++head, first += pass.headWidth) {
            for (int64_t row = 0; row < extent.rows; ++row) {
                steps(Head<From, To>{{pass.from, row, extent.width},
                                     {pass.to, row},
                                     first,
                                     at(pass.cos, row, head),
                                     at(pass.sin, row, head)});
            }
        }
    };
    const int64_t rest = (end - begin) & (kStep - 1);
    if (begin < end - rest) {
        forEachHead([&](const Head<From, To>& head) NK_INLINE_LAMBDA {
            ForEachWholeStep(begin, end,
                             [&](int64_t channel, auto part) NK_INLINE_LAMBDA { body(head, channel, part); });
        });
    }
    if (rest != 0) {
        forEachHead([&](const Head<From, To>& head) NK_INLINE_LAMBDA { body(head, end - rest, Part{rest}); });
    }
}

template <class From, class To, bool kGradient>
void Rotate(const RotatePass<typename From::Source>& shared, Extent extent) {
    const auto pass = shared;  // A copy that no store can alias stays in registers.
    const int64_t half = pass.turned / 2;
    const auto interleaved = [&](const auto& head, int64_t channel, auto part) NK_INLINE_LAMBDA {
        const int64_t column = head.first + channel;
        head.from.Fetch(column, part);
        const Step values = head.from.Read(column, part);
        const Step cos = Load(head.cos + channel, part);
        const Step sin = Load(head.sin + channel, part);
        head.to.Write(column,
                      {RotatePairs<kGradient>(values.low, cos.low, sin.low),
                       RotatePairs<kGradient>(values.high, cos.high, sin.high)},
                      part);
    };
    const auto halves = [&](const auto& head, int64_t channel, auto part) NK_INLINE_LAMBDA {
        const int64_t column = head.first + channel;
        head.from.Fetch(column, part);
        head.from.Fetch(column + half, part);
        const Step a = head.from.Read(column, part);
        const Step b = head.from.Read(column + half, part);
        const Step straightA = a * Load(head.cos + channel, part);
        const Step straightB = b * Load(head.cos + pass.secondHalf + channel, part);
        const Step sinA = Load(head.sin + channel, part);
        const Step sinB = Load(head.sin + pass.secondHalf + channel, part);
        head.to.Write(column, kGradient ? straightA + b * sinB : straightA - b * sinA, part);
        head.to.Write(column + half, kGradient ? straightB - a * sinA : straightB + a * sinB, part);
    };
    const auto passOn = [&](const auto& head, int64_t channel, auto part) NK_INLINE_LAMBDA {
        head.from.Fetch(head.first + channel, part);
        head.to.Write(head.first + channel, head.from.Read(head.first + channel, part), part);
    };
    if (pass.interleaved) {
        ForEachHeadStep<From, To>(pass, extent, 0, pass.turned, interleaved);
    } else {
        ForEachHeadStep<From, To>(pass, extent, 0, half, halves);
    }
    ForEachHeadStep<From, To>(pass, extent, pass.turned, pass.headWidth, passOn);
}

}  // namespace normkit::NK_TARGET
