// Graph prototypes of synchronised batch norm, for programs that build GE graphs by hand.
#pragma once

#include "graph/operator_reg.h"

namespace ge {

// clang-format off

// The statistics of a batch that is spread over N ranks, from sums [N, C] and counts [N].
//
// mean and variance [C] are the running statistics, which are only read. With no sample new_mean is mean,
// and with fewer than two new_variance is variance.
REG_OP(NkSyncBatchNormGatherStats)
    .INPUT(total_sum, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(total_square_sum, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(sample_count, TensorType({DT_INT32}))
    .INPUT(mean, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(variance, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(batch_mean, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(batch_invstd, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(new_mean, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(new_variance, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .ATTR(momentum, Float, 0.1)
    .ATTR(eps, Float, 1e-5)
    .OP_END_FACTORY_REG(NkSyncBatchNormGatherStats)

// sum_dy_xmu = sum_dy_dx_pad - mean * sum_dy, and y = sum_dy_xmu * invert_std. All have one shape and dtype.
REG_OP(NkSyncBatchNormBackwardReduce)
    .INPUT(sum_dy, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(sum_dy_dx_pad, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(mean, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(invert_std, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(sum_dy_xmu, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(y, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OP_END_FACTORY_REG(NkSyncBatchNormBackwardReduce)

// grad_input = (grad_output - mean_dy - (save_input - mean) * invstd^2 * mean_dy_xmu) * invstd * weight.
//
// The last five inputs have one shape, and one dtype: the data's or float32. They are [C], for channels on
// axis 1, or have the data's shape with 1 on the axes before and after the channels, as [1, 1, 1, C] has.
REG_OP(NkSyncBatchNormBackwardElemt)
    .INPUT(grad_output, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(save_input, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(mean, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(invstd, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(weight, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(mean_dy, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(mean_dy_xmu, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(grad_input, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OP_END_FACTORY_REG(NkSyncBatchNormBackwardElemt)

// clang-format on

}  // namespace ge
