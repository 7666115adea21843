// Operand positions and dtype rules of NkAdaLayerNorm and NkAdaLayerNormGrad.
#pragma once

#include "dtype_rule.h"

namespace nk::ada_layer_norm {

enum Input : uint8_t { kX, kScale, kShift, kWeight, kBias, kInputCount };
enum Attribute : uint8_t { kEpsilon, kNorm, kScaleOffset, kOutDtype };
constexpr int64_t kDtypeOfX = -1;

inline Dtypes OutputDtypes(const Dtypes& in, const Attributes& attrs) {
    RequireFloat("x", in[kX]);
    RequireFloat("scale", in[kScale]);
    RequireDtype("shift", OrElse(in[kShift], in[kScale]), in[kScale]);
    RequireFloat("weight", OrElse(in[kWeight], ge::DT_FLOAT));
    RequireFloat("bias", OrElse(in[kBias], ge::DT_FLOAT));
    const int64_t out = attrs.Int(kOutDtype);
    Require(out == kDtypeOfX || IsFloat(out),
            "out_dtype must be -1 (that of x), 0 (float32), 1 (float16) or 27 (bfloat16), got ", out);
    return {out == kDtypeOfX ? in[kX] : static_cast<ge::DataType>(out), ge::DT_FLOAT, ge::DT_FLOAT};
}

inline constexpr DtypeRule kDtypes{"NkAdaLayerNorm", kInputCount, OutputDtypes};

}  // namespace nk::ada_layer_norm

namespace nk::ada_layer_norm_grad {

enum Input : uint8_t { kDy, kX, kRstd, kMean, kScale, kGamma, kBeta, kInputCount };
enum Output : uint8_t { kPdX, kPdScale, kPdShift, kPdGamma, kPdBeta, kOutputCount };
enum Attribute : uint8_t { kScaleOffset, kOutputMask };

inline Dtypes OutputDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    const ge::DataType gamma = OrElse(in[kGamma], ge::DT_FLOAT);
    const ge::DataType beta = OrElse(in[kBeta], ge::DT_FLOAT);
    RequireFloat("dy", in[kDy]);
    RequireFloat("x", in[kX]);
    RequireDtype("rstd", in[kRstd], ge::DT_FLOAT);
    RequireDtype("mean", OrElse(in[kMean], ge::DT_FLOAT), ge::DT_FLOAT);
    RequireFloat("scale", in[kScale]);
    RequireFloat("gamma", gamma);
    RequireFloat("beta", beta);
    return {in[kX], in[kScale], in[kScale], gamma, beta};
}

inline constexpr DtypeRule kDtypes{"NkAdaLayerNormGrad", kInputCount, OutputDtypes};

}  // namespace nk::ada_layer_norm_grad
