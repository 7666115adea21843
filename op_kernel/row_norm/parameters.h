// The row norms' four small operands, or their gradients, in global memory.
#ifndef NK_ROW_NORM_PARAMETERS_H
#define NK_ROW_NORM_PARAMETERS_H

#include "../common/global_array.h"
#include "row_norm_tiling.h"

namespace nk {

struct ParameterAddresses {
    GM_ADDR scale;
    GM_ADDR shift;
    GM_ADDR gamma;
    GM_ADDR beta;
};

// LayerNorm's gamma and beta act as scale and shift where they differ from row to row. The types in the
// tiling data say which role is in use.
__aicore__ inline ParameterAddresses InEitherRole(GM_ADDR gamma, GM_ADDR beta) {
    return ParameterAddresses{gamma, beta, gamma, beta};
}

class Parameters {
public:
    __aicore__ inline Parameters() {}
    __aicore__ inline Parameters(const ParameterAddresses& addresses, const ParameterTypes& types)
        : scale(addresses.scale, types.scale),
          shift(addresses.shift, types.shift),
          gamma(addresses.gamma, types.gamma),
          beta(addresses.beta, types.beta) {}

    __aicore__ inline Parameters AffineOnly() const {
        Parameters affine;
        affine.gamma = gamma;
        affine.beta = beta;
        return affine;
    }

    __aicore__ inline Parameters MultipliersOnly() const {
        Parameters multipliers;
        multipliers.scale = scale;
        multipliers.gamma = gamma;
        return multipliers;
    }

    GlobalArray scale;
    GlobalArray shift;
    GlobalArray gamma;
    GlobalArray beta;
};

}  // namespace nk

#endif  // NK_ROW_NORM_PARAMETERS_H
