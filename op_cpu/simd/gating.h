// A product with a gate's activation, and its gradient. With s = 1 / (1 + exp(-u)), the activation is s or
// gate * s, where u is the gate, or for gelu_tanh gate * (c1 + c3 * gate^2).
#pragma once

#include "loss.h"
#include "norm.h"

namespace normkit::NK_TARGET {

// A row whose dtype is known only at run time. The branches are always predicted, and spare the compiler a
// loop for each mix of dtypes.
class AnyRow {
public:
    NK_INLINE AnyRow(const Rows& rows, int64_t row) : rows_(rows) { rows_.data += row * rows.pitchBytes; }

    template <class Portion>
    [[nodiscard]] NK_INLINE Step FetchAndRead(int64_t column, Portion part) const {
        Step values;
        Visit([&](const auto& row) NK_INLINE_LAMBDA {
            row.Fetch(column, part);
            values = row.Read(column, part);
        });
        return values;
    }

    template <class Portion>
    NK_INLINE void Write(int64_t column, Step values, Portion part) const {
        Visit([&](const auto& row) NK_INLINE_LAMBDA { row.Write(column, values, part); });
    }

private:
    template <class Body>
    NK_INLINE void Visit(Body body) const {
        if (rows_.dtype == kNkBfloat16) {
            body(Row<Bfloat16>(rows_, 0));
        } else if (rows_.dtype == kNkFloat32) {
            body(Row<float>(rows_, 0));
        } else {
            body(Row<Float16>(rows_, 0));
        }
    }

    Rows rows_;
};

// b if either is NaN.
NK_INLINE Floats Smaller(Floats a, Floats b) {
    return a < b ? a : b;
}

struct Activated {
    Floats value, slope;
};

// A caller that leaves the slope unused does not pay for it.
NK_INLINE Activated Activate(Floats gate, Activation activation) {
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = 0.0713548163F;
    constexpr float kSaturatedSquare = 400;
    Floats exponent = gate * -kLog2OfE;
    Floats steepness = Floats{} + 1;
    if (activation == Activation::kGeluTanh) {
        const Floats square = Smaller(Floats{} + kSaturatedSquare, gate * gate);
        exponent *= (square * kCubic) + kLinear;
        steepness = (square * (3 * kCubic)) + kLinear;
    }
    // The powers of these two bounds are 0 and infinity.
    const Floats odds = PowerOfTwo(Smaller(Floats{} + 128, Larger(Floats{} - 127, exponent)));
    const Floats share = 1 / (odds + 1);
    const Floats rest = Smaller(Floats{} + FLT_MAX, odds) * share;  // 1 - share, unless share is 0
    if (activation == Activation::kSigmoid) {
        return {share, share * rest};
    }
    const Floats value = gate * share;
    return {value, share + (value * rest * steepness)};
}

template <class From, class X>
void Gate(const GatePass<typename From::Source>& shared, Extent extent) {
    const auto pass = shared;  // A copy that no store can alias stays in registers.
    for (int64_t row = 0; row < extent.rows; ++row) {
        const From from(pass.from, row, extent.width);
        const AnyRow gate(pass.gate, row);
        const Row<X> to(pass.to, row);
        ForEachStep(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            from.Fetch(column, part);
            const Step gates = gate.FetchAndRead(column, part);
            const Step activated{Activate(gates.low, pass.activation).value,
                                 Activate(gates.high, pass.activation).value};
            to.Write(column, from.Read(column, part) * activated, part);
        });
    }
}

template <class X, bool kNormalised>
void GateGrad(const GateGradPass& shared, Extent extent) {
    const GateGradPass pass = shared;
    for (int64_t row = 0; row < extent.rows; ++row) {
        const Row<X> dy(pass.dy, row);
        const Row<X> x(pass.x, row);
        const AnyRow gate(pass.gate, row);
        const AnyRow gradGate(pass.gradGate, row);
        const Row<std::conditional_t<kNormalised, float, X>> gated(pass.gated, row);
        const float rstd = kNormalised ? StatisticOf(pass.rstd, row) : 1;
        ForEachStep(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            dy.Fetch(column, part);
            const Step grad = dy.Read(column, part);
            const Step gates = gate.FetchAndRead(column, part);
            const Activated low = Activate(gates.low, pass.activation);
            const Activated high = Activate(gates.high, pass.activation);
            if (pass.gated.data != nullptr) {
                gated.Write(column, grad * Step{low.value, high.value}, part);
            }
            if (pass.gradGate.data != nullptr) {
                Step values = x.Read(column, part);
                if constexpr (kNormalised) {
                    values = values * rstd * Load(pass.weight + column);  // The norm's gradient fetches x.
                } else {
                    x.Fetch(column, part);
                }
                gradGate.Write(column, grad * values * Step{low.slope, high.slope}, part);
            }
        });
    }
}

}  // namespace normkit::NK_TARGET
