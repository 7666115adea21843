// The gated residual and its gradient.
#pragma once

#include "row.h"

namespace normkit::NK_TARGET {

template <class X, class Y>
void Residual(const ResidualPass& shared, Extent extent) {
    const ResidualPass pass = shared;  // A copy that no store can alias stays in registers.
    for (int64_t row = 0; row < extent.rows; ++row) {
        const Row<X> x(pass.x, row);
        const Row<Y> y(pass.y, row);
        const Row<X> total(pass.total, row);
        auto* copy = reinterpret_cast<X*>(pass.copy.data + (row * pass.copy.pitchBytes));
        ForEachStep<Y>(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            x.Fetch(column, part);
            y.Fetch(column, part);
            const Step sum = x.Read(column, part) + Load(pass.gate + column) * y.Read(column, part);
            total.Write(column, sum, part);
            if (copy != nullptr) {
                Store(copy + column, sum);
            }
        });
    }
}

template <class Grad, class Y>
void ResidualGrad(const ResidualGradPass& shared, Extent extent) {
    const ResidualGradPass pass = shared;
    for (int64_t row = 0; row < extent.rows; ++row) {
        const Row<Grad> grad(pass.grad, row);
        const Row<Y> y(pass.y, row);
        const Row<Y> gradY(pass.gradY, row);
        ForEachStep<Y>(0, extent.width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
            grad.Fetch(column, part);
            const Step values = grad.Read(column, part);
            if (pass.sum != nullptr) {
                y.Fetch(column, part);
                Store(pass.sum + column, Load(pass.sum + column) + values * y.Read(column, part));
            }
            if (pass.gradY.data != nullptr) {
                gradY.Write(column, values * Load(pass.gate + column), part);
            }
        });
    }
}

}  // namespace normkit::NK_TARGET
