// Dtype rules of the softmax family: one dtype throughout, but for SoftmaxV2's half_to_float.
#pragma once

#include "dtype_rule.h"

namespace nk::softmax {

enum Attribute : uint8_t { kAxes, kHalfToFloat };

inline Dtypes OneFloatDtype(const Dtypes& in, const char* first, const char* second = nullptr) {
    RequireFloat(first, in.front());
    if (second != nullptr) {
        RequireDtype(second, in.back(), in.front());
    }
    return {in.front()};
}

inline Dtypes SoftmaxDtypes(const Dtypes& in, const Attributes& attrs) {
    return in.front() == ge::DT_FLOAT16 && attrs.Bool(kHalfToFloat) ? Dtypes{ge::DT_FLOAT}
                                                                    : OneFloatDtype(in, "x");
}

inline Dtypes LogSoftmaxDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    return OneFloatDtype(in, "logits");
}

inline Dtypes SoftmaxGradDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    return OneFloatDtype(in, "softmax", "grad_softmax");
}

inline Dtypes GradAndXDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    return OneFloatDtype(in, "grad", "x");
}

inline constexpr DtypeRule kSoftmax{"NkSoftmaxV2", 1, SoftmaxDtypes};
inline constexpr DtypeRule kLogSoftmax{"NkLogSoftmaxV2", 1, LogSoftmaxDtypes};
inline constexpr DtypeRule kSoftmaxGrad{"NkSoftmaxGrad", 2, SoftmaxGradDtypes};
inline constexpr DtypeRule kLogSoftmaxGrad{"NkLogSoftmaxGrad", 2, GradAndXDtypes};
inline constexpr DtypeRule kConfusionSoftmaxGrad{"NkConfusionSoftmaxGrad", 2, GradAndXDtypes};

}  // namespace nk::softmax
