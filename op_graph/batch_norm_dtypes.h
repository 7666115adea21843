// Operand positions and dtype rules of the three SyncBatchNorm operators.
#pragma once

#include "dtype_rule.h"

namespace nk::gather_stats {

enum Input : uint8_t { kTotalSum, kTotalSquareSum, kSampleCount, kMean, kVariance, kInputCount };
enum Attribute : uint8_t { kMomentum, kEps };

inline Dtypes OutputDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    const ge::DataType dtype = in[kTotalSum];
    RequireFloat("total_sum", dtype);
    RequireDtype("total_square_sum", in[kTotalSquareSum], dtype);
    RequireDtype("sample_count", in[kSampleCount], ge::DT_INT32);
    RequireDtype("mean", in[kMean], dtype);
    RequireDtype("variance", in[kVariance], dtype);
    return {dtype, dtype, dtype, dtype};
}

inline constexpr DtypeRule kDtypes{"NkSyncBatchNormGatherStats", kInputCount, OutputDtypes};

}  // namespace nk::gather_stats

namespace nk::backward_reduce {

enum Input : uint8_t { kSumDy, kSumDyDxPad, kMean, kInvertStd, kInputCount };

inline Dtypes OutputDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    const ge::DataType dtype = in[kSumDy];
    RequireFloat("sum_dy", dtype);
    RequireDtype("sum_dy_dx_pad", in[kSumDyDxPad], dtype);
    RequireDtype("mean", in[kMean], dtype);
    RequireDtype("invert_std", in[kInvertStd], dtype);
    return {dtype, dtype};
}

inline constexpr DtypeRule kDtypes{"NkSyncBatchNormBackwardReduce", kInputCount, OutputDtypes};

}  // namespace nk::backward_reduce

namespace nk::backward_elemt {

enum Input : uint8_t { kGradOutput, kSaveInput, kMean, kInvstd, kWeight, kMeanDy, kMeanDyXmu, kInputCount };

inline Dtypes OutputDtypes(const Dtypes& in, const Attributes& /*attrs*/) {
    RequireFloat("grad_output", in[kGradOutput]);
    RequireDtype("save_input", in[kSaveInput], in[kGradOutput]);
    RequireDtypeOrFloat32("mean", in[kMean], in[kGradOutput]);
    RequireDtype("invstd", in[kInvstd], in[kMean]);
    RequireDtype("weight", in[kWeight], in[kMean]);
    RequireDtype("mean_dy", in[kMeanDy], in[kMean]);
    RequireDtype("mean_dy_xmu", in[kMeanDyXmu], in[kMean]);
    return {in[kGradOutput]};
}

inline constexpr DtypeRule kDtypes{"NkSyncBatchNormBackwardElemt", kInputCount, OutputDtypes};

}  // namespace nk::backward_elemt
