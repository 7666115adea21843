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

// For pairs whose two halves lie in separate vectors or steps.
template <class Values>
struct Pair {
    Values a, b;
};

template <bool kGradient, class Values>
NK_INLINE Pair<Values> Rotated(Pair<Values> x, Pair<Values> cos, Pair<Values> sin) {
    if constexpr (kGradient) {
        return {(x.a * cos.a) + (x.b * sin.b), (x.b * cos.b) - (x.a * sin.a)};
    } else {
        return {(x.a * cos.a) - (x.b * sin.a), (x.b * cos.b) + (x.a * sin.b)};
    }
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
    if constexpr (!kIsEvenOdd<typename From::Stored>) {
        if (rest != 0) {
            forEachHead([&](const Head<From, To>& head)
                            NK_INLINE_LAMBDA { body(head, end - rest, Part{rest}); });
        }
    }
}

template <class From, class To, bool kGradient>
void Rotate(const RotatePass<typename From::Source>& shared, Extent extent) {
    const auto pass = shared;  // A copy that no store can alias stays in registers.
    const int64_t half = pass.turned / 2;
    const auto read = [](const auto& head, int64_t column, auto part) NK_INLINE_LAMBDA {
        if constexpr (!kIsEvenOdd<typename From::Stored> || !std::is_same_v<To, Scratch>) {
            head.from.Fetch(column, part);  // Or else the norm's gradient does.
        }
        return head.from.Read(column, part);
    };
    const auto interleaved = [&](const auto& head, int64_t channel, auto part) NK_INLINE_LAMBDA {
        const int64_t column = head.first + channel;
        const Step values = read(head, column, part);
        const Step cos = Load(head.cos + channel, part);
        const Step sin = Load(head.sin + channel, part);
        if constexpr (kIsEvenOdd<typename From::Stored>) {
            const auto [even, odd] = Rotated<kGradient, Floats>({values.low, values.high},
                                                                {cos.low, cos.high}, {sin.low, sin.high});
            head.to.Write(column, {even, odd}, part);
        } else {
            head.to.Write(column,
                          {RotatePairs<kGradient>(values.low, cos.low, sin.low),
                           RotatePairs<kGradient>(values.high, cos.high, sin.high)},
                          part);
        }
    };
    const auto halves = [&](const auto& head, int64_t channel, auto part) NK_INLINE_LAMBDA {
        const int64_t column = head.first + channel;
        const auto [a, b] = Rotated<kGradient, Step>(
            {read(head, column, part), read(head, column + half, part)},
            {Load(head.cos + channel, part), Load(head.cos + pass.secondHalf + channel, part)},
            {Load(head.sin + channel, part), Load(head.sin + pass.secondHalf + channel, part)});
        head.to.Write(column, a, part);
        head.to.Write(column + half, b, part);
    };
    const auto passOn = [&](const auto& head, int64_t channel, auto part) NK_INLINE_LAMBDA {
        head.to.Write(head.first + channel, read(head, head.first + channel, part), part);
    };
    if (pass.interleaved) {
        ForEachHeadStep<From, To>(pass, extent, 0, pass.turned, interleaved);
    } else {
        ForEachHeadStep<From, To>(pass, extent, 0, half, halves);
    }
    ForEachHeadStep<From, To>(pass, extent, pass.turned, pass.headWidth, passOn);
}

}  // namespace normkit::NK_TARGET
