// A product with a gate's activation, and its gradient. With s = 1 / (1 + exp(-u)), the activation is s or
// gate * s, where u is the gate, or for gelu_tanh gate * (c1 + c3 * gate^2).
#pragma once

#include <utility>

#include "exponential.h"
#include "norm.h"

namespace normkit::NK_TARGET {

struct Activated {
    Floats value, slope;
};

// A caller that leaves the slope unused does not pay for it.
NK_INLINE Activated Activate(Floats gate, Activation activation) {
    constexpr auto kLinear = static_cast<float>(kGeluLinear);
    constexpr auto kCubic = static_cast<float>(kGeluCubic);
    constexpr float kSaturatedSquare = 400;
    Floats exponent = gate * -kLog2OfE;
    Floats steepness = Floats{} + 1;
    if (activation == Activation::kGeluTanh) {
        const Floats square = Smaller(Floats{} + kSaturatedSquare, gate * gate);
        exponent *= (square * kCubic) + kLinear;
        steepness = (square * (3 * kCubic)) + kLinear;
    }
    const Floats odds = PowerOfTwo(Smaller(Floats{} + 128, Larger(Floats{} - 127, exponent)));
    const Floats share = 1 / (odds + 1);
    const Floats rest = Smaller(Floats{} + FLT_MAX, odds) * share;  // 1 - share, unless share is 0
    if (activation == Activation::kSigmoid) {
        return {share, share * rest};
    }
    const Floats value = gate * share;
    return {value, share + (value * rest * steepness)};
}

// A load for each lane. On Zen 3 the gather instruction took 1.3 times as long.
template <std::size_t... kLane>
NK_INLINE Activated LookUp(const ActivationEntry* table, const uint16_t* gates,
                           std::index_sequence<kLane...> /*lanes*/) {
    return {Floats{table[gates[kLane]].value...}, Floats{table[gates[kLane]].slope...}};
}

// A row of gates, which is read as their activations. Its dtype is known only at run time: the branches are
// always predicted, and spare the compiler a loop for each mix of dtypes.
class GateRow {
public:
    struct Steps {
        Step value, slope;
    };

    NK_INLINE GateRow(const GateRows& gates, int64_t row) : gates_(gates) {
        gates_.rows.data += row * gates.rows.pitchBytes;
    }

    template <class Portion>
    [[nodiscard]] NK_INLINE Steps FetchAndRead(int64_t column, Portion part) const {
        Activated low;
        Activated high;
        if (gates_.table == nullptr) {
            const Row<float> row(gates_.rows, 0);
            row.Fetch(column, part);
            const Step gates = row.Read(column, part);
            low = Activate(gates.low, gates_.activation);
            high = Activate(gates.high, gates_.activation);
        } else {
            Row<uint16_t>(gates_.rows, 0).Fetch(column, part);
            const uint16_t* gates = reinterpret_cast<const uint16_t*>(gates_.rows.data) + column;
            uint16_t padded[kStep] = {};
            if constexpr (std::is_same_v<Portion, Part>) {
                __builtin_memcpy(padded, gates, part.count * sizeof(uint16_t));
                gates = padded;
            }
            constexpr std::make_index_sequence<kLanes> kAll;
            low = LookUp(gates_.table, gates, kAll);
            high = LookUp(gates_.table, gates + kLanes, kAll);
        }
        return {{low.value, high.value}, {low.slope, high.slope}};
    }

private:
    GateRows gates_;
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
        const GateRow gate(pass.gate, row);
        const Row<X> to(pass.to, row);
        ForEachStep(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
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
        const GateRow gate(pass.gate, row);
        const Row<std::conditional_t<kNormalised, float, X>> gated(pass.gated, row);
        const float rstd = kNormalised ? StatisticOf(pass.rstd, row) : 1;
        ForEachStep(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            dy.Fetch(column, part);
            const Step grad = dy.Read(column, part);
            const GateRow::Steps activated = gate.FetchAndRead(column, part);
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
                WriteAnyDtype(pass.gradGate, row, column, grad * values * activated.slope, part);
            }
        });
    }
}

}  // namespace normkit::NK_TARGET
