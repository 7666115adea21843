// The gated residual and its gradient.
#pragma once

#include "convert.h"

namespace normkit::NK_TARGET {

template <class X, class Y>
void Residual(const ResidualPass& pass, const Extent& extent) {
    const float* gate = pass.gate;
    const bool streamed = pass.total.streamed;
    for (int64_t row = 0; row < extent.rows; ++row) {
        const X* x = RowAt<X>(pass.x, row);
        const Y* y = RowAt<Y>(pass.y, row);
        X* total = RowAt<X>(pass.total, row);
        X* copy = RowAt<X>(pass.copy, row);
        ForEachStep(0, extent.width, *extent.lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            const Step sum = Load(x + column, part) + Load(gate + column) * Load(y + column, part);
            Store(total + column, sum, part, streamed);
            if (copy != nullptr) {
                Store(copy + column, sum);
            }
        });
    }
}

template <class Grad, class Y>
void ResidualGrad(const ResidualGradPass& pass, const Extent& extent) {
    const float* gate = pass.gate;
    float* sum = pass.sum;
    const bool streamed = pass.gradY.streamed;
    for (int64_t row = 0; row < extent.rows; ++row) {
        const Grad* grad = RowAt<Grad>(pass.grad, row);
        const Y* y = RowAt<Y>(pass.y, row);
        Y* gradY = RowAt<Y>(pass.gradY, row);
        ForEachStep(0, extent.width, *extent.lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            const Step values = Load(grad + column, part);
            if (sum != nullptr) {
                Store(sum + column, Load(sum + column) + values * Load(y + column, part));
            }
            if (gradY != nullptr) {
                Store(gradY + column, values * Load(gate + column), part, streamed);
            }
        });
    }
}

}  // namespace normkit::NK_TARGET
