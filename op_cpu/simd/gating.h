// A product with a gate's activation, and its gradient. With s = 1 / (1 + exp(-u)), the activation is s or
// gate * s, where u is the gate, or for gelu_tanh gate * (c1 + c3 * gate^2).
#pragma once

#include "exponential.h"
#include "norm.h"

namespace normkit::NK_TARGET {

struct Activated {
    Floats value, slope;
};

// For a step's two vectors, together so that their long chains overlap. A caller that leaves the slope unused
// does not pay for it.
NK_INLINE void Activate(Step gate, Activation activation, Activated& low, Activated& high) {
    constexpr auto kLinear = static_cast<float>(kGeluLinear);
    constexpr auto kCubic = static_cast<float>(kGeluCubic);
    constexpr float kSaturatedSquare = 400;
    Step argument = gate;
    Step steepness = Filled(1);
    if (activation == Activation::kGeluTanh) {
        const Step square = Smaller(Filled(kSaturatedSquare), gate * gate);
        argument = gate * (square * kCubic + kLinear);
        steepness = square * (3 * kCubic) + kLinear;
    }
    const Step odds = Exponential(argument, -1);
    const Step share{1 / (odds.low + 1), 1 / (odds.high + 1)};
    const Step rest = Smaller(Filled(FLT_MAX), odds) * share;  // 1 - share, unless share is 0
    const auto finish = [&](Floats gate, Floats share, Floats rest, Floats steepness) NK_INLINE_LAMBDA {
        const Floats value = gate * share;
        return activation == Activation::kSigmoid ? Activated{share, share * rest}
                                                  : Activated{value, share + (value * rest * steepness)};
    };
    low = finish(gate.low, share.low, rest.low, steepness.low);
    high = finish(gate.high, share.high, rest.high, steepness.high);
}

// The entries of every kSpacing-th gate, with a load for each. On Zen 3 the gather instruction took 1.5 times
// as long.
template <bool kWithSlope, int kSpacing, std::size_t... kLane, std::size_t... kPair>
NK_INLINE Activated LookUp(const ActivationEntry* table, const uint16_t* gates,
                           std::index_sequence<kLane...> /*lanes*/, std::index_sequence<kPair...> /*pairs*/) {
    if constexpr (kWithSlope) {
        // An entry is moved whole. Of each four lanes, `first` gets the entries of two and `second` the rest.
        const auto entry = [&](std::size_t pair, std::size_t skipped) NK_INLINE_LAMBDA {
            return ReadAs<double>(table + gates[((pair / 2 * 4) + (pair % 2) + skipped) * kSpacing]);
        };
        const auto first = BitCast<Floats>(Vector<double, kLanes / 2>{entry(kPair, 0)...});
        const auto second = BitCast<Floats>(Vector<double, kLanes / 2>{entry(kPair, 2)...});
        return {EveryOther<0>(first, second), EveryOther<1>(first, second)};
    } else {
        return {Floats{table[gates[kLane * kSpacing]].value...}, Floats{}};
    }
}

// A row of gates, which is read as their activations. Its dtype is known only at run time: the branches are
// always predicted, and spare the compiler a loop for each mix of dtypes.
template <class X, bool kWithSlope>
class GateRow {
public:
    struct Steps {
        Step value, slope;
    };

    NK_INLINE GateRow(const GateRows& gates, int64_t row)
        : floats_(gates.rows, row),
          bits_(gates.rows, row),
          activation_(gates.activation),
          table_(gates.table) {}

    template <class Portion>
    [[nodiscard]] NK_INLINE Steps FetchAndRead(int64_t column, Portion part) const {
        Activated low;
        Activated high;
        if (!kIsEvenOdd<X> && table_ == nullptr) {
            floats_.Fetch(column, part);
            Activate(floats_.Read(column, part), activation_, low, high);
        } else {
            bits_.Fetch(column, part);
            const uint16_t* gates = bits_.Values() + column;
            uint16_t padded[kStep] = {};
            if constexpr (std::is_same_v<Portion, Part>) {
                __builtin_memcpy(padded, gates, part.count * sizeof(uint16_t));
                gates = padded;
            }
            constexpr std::make_index_sequence<kLanes> kAll;
            constexpr std::make_index_sequence<kLanes / 2> kPairs;
            constexpr int kSpacing = kIsEvenOdd<X> ? 2 : 1;
            low = LookUp<kWithSlope, kSpacing>(table_, gates, kAll, kPairs);
            high = LookUp<kWithSlope, kSpacing>(table_, gates + (kIsEvenOdd<X> ? 1 : kLanes), kAll, kPairs);
        }
        return {{low.value, high.value}, {low.slope, high.slope}};
    }

private:
    Row<float> floats_;
    Row<uint16_t> bits_;
    Activation activation_;
    const ActivationEntry* table_;
};

template <class Portion>
NK_INLINE void WriteAnyDtype(const Rows& rows, int64_t row, int64_t column, Step values, Portion part) {
    if (rows.dtype == kNkBfloat16) {
        Row<Bfloat16>(rows, row).Write(column, values, part);
    } else if (rows.dtype == kNkFloat32) {
        Row<float>(rows, row).Write(column, values, part);
    } else {
        Row<Float16>(rows, row).Write(column, values, part);
    }
}

template <class From, class X>
void Gate(const GatePass<typename From::Source>& shared, Extent extent) {
    const auto pass = shared;  // A copy that no store can alias stays in registers.
    for (int64_t row = 0; row < extent.rows; ++row) {
        const From from(pass.from, row, extent.width);
        const GateRow<X, false> gate(pass.gate, row);
        const Row<X> to(pass.to, row);
        ForEachStep<X>(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            from.Fetch(column, part);
            to.Write(column, from.Read(column, part) * gate.FetchAndRead(column, part).value, part);
        });
    }
}

template <class X, bool kNormalised>
void GateGrad(const GateGradPass& shared, Extent extent) {
    const GateGradPass pass = shared;
    for (int64_t row = 0; row < extent.rows; ++row) {
        const Row<X> dy(pass.dy, row);
        const Row<X> x(pass.x, row);
        const GateRow<X, true> gate(pass.gate, row);
        const Row<std::conditional_t<kNormalised, Scratch, X>> gated(pass.gated, row);
        const float rstd = kNormalised ? StatisticOf(pass.rstd, row) : 1;
        ForEachStep<X>(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            if constexpr (!kNormalised || !kIsEvenOdd<X>) {
                dy.Fetch(column, part);  // Or else the norm's gradient does.
            }
            const Step grad = dy.Read(column, part);
            const auto activated = gate.FetchAndRead(column, part);
            if (pass.gated.data != nullptr) {
                gated.Write(column, grad * activated.value, part);
            }
            if (pass.gradGate.data != nullptr) {
                Step values = x.Read(column, part);
                if constexpr (kNormalised) {
                    values = values * rstd * Load(pass.weight + column);  // The norm's gradient fetches x.
                } else {
                    x.Fetch(column, part);
                }
                const Step gradGate = grad * values * activated.slope;
                if constexpr (kIsEvenOdd<X>) {
                    Row<X>(pass.gradGate, row).Write(column, gradGate, part);
                } else {
                    WriteAnyDtype(pass.gradGate, row, column, gradGate, part);
                }
            }
        });
    }
}

}  // namespace normkit::NK_TARGET
