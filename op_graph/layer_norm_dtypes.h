// Operand positions and dtype rules of the four LayerNorm operators. V3 differs from the plain form only
// in keeping rstd where that keeps the variance.
#pragma once

#include "dtype_rule.h"

namespace nk::layer_norm {

enum Input : uint8_t { kX, kGamma, kBeta, kInputCount };
enum Attribute : uint8_t { kBeginNormAxis, kBeginParamsAxis, kEpsilon, kImplMode };

inline Dtypes OutputDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    RequireFloat("x", in[kX]);
    RequireDtypeOrFloat32("gamma", OrElse(in[kGamma], ge::DT_FLOAT), in[kX]);
    RequireDtypeOrFloat32("beta", OrElse(in[kBeta], ge::DT_FLOAT), in[kX]);
    return {in[kX], ge::DT_FLOAT, ge::DT_FLOAT};
}

inline constexpr DtypeRule kDtypes{"NkLayerNorm", kInputCount, OutputDtypes};
inline constexpr DtypeRule kDtypesV3{"NkLayerNormV3", kInputCount, OutputDtypes};

}  // namespace nk::layer_norm

namespace nk::layer_norm_grad {

enum Input : uint8_t { kDy, kX, kSpread, kMean, kGamma, kInputCount };
enum Output : uint8_t { kPdX, kPdGamma, kPdBeta, kOutputCount };
enum Attribute : uint8_t {
    kBeginNormAxis,
    kBeginParamsAxis,
    kEpsilon,
    kOutputMask,
    kOutputMaskV3 = kEpsilon
};

template <bool kV3>
Dtypes OutputDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    const ge::DataType gamma = OrElse(in[kGamma], ge::DT_FLOAT);
    RequireFloat("x", in[kX]);
    RequireDtype("dy", in[kDy], in[kX]);
    RequireDtype(kV3 ? "rstd" : "variance", in[kSpread], ge::DT_FLOAT);
    RequireDtype("mean", in[kMean], ge::DT_FLOAT);
    RequireDtypeOrFloat32("gamma", gamma, in[kX]);
    return {in[kX], gamma, gamma};
}

inline constexpr DtypeRule kDtypes{"NkLayerNormGrad", kInputCount, OutputDtypes<false>};
inline constexpr DtypeRule kDtypesV3{"NkLayerNormGradV3", kInputCount, OutputDtypes<true>};

}  // namespace nk::layer_norm_grad
