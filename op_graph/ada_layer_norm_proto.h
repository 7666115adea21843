// Graph prototypes of adaptive layer norm, for programs that build GE graphs by hand.
#pragma once

#include "graph/operator_reg.h"

namespace ge {

// clang-format off

// out = (norm(x) * weight + bias) * (scale_offset + scale) + shift, over the last axis.
//
// x is [B..., S, H]. scale and shift share a dtype and a shape: [B..., H], [B..., 1, H] or that of x.
// weight and bias are [H]. norm is "layer" or "rms". out_dtype is a DataType, or -1 for that of x.
// mean and rstd are [B..., S, 1]; for "rms", mean is [0].
REG_OP(NkAdaLayerNorm)
    .INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(scale, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(shift, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(weight, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(bias, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(out, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(mean, TensorType({DT_FLOAT}))
    .OUTPUT(rstd, TensorType({DT_FLOAT}))
    .ATTR(epsilon, Float, 1e-5)
    .ATTR(norm, String, "layer")
    .ATTR(scale_offset, Float, 1.0)
    .ATTR(out_dtype, Int, -1)
    .OP_END_FACTORY_REG(NkAdaLayerNorm)

// The gradients of NkAdaLayerNorm. Without mean, those of its "rms" mode.
//
// Each gradient has its operand's shape and dtype; pd_shift has those of scale. One that output_mask turns
// off is [0], and that of an absent gamma or beta is float32 [0].
REG_OP(NkAdaLayerNormGrad)
    .INPUT(dy, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(rstd, TensorType({DT_FLOAT}))
    .OPTIONAL_INPUT(mean, TensorType({DT_FLOAT}))
    .INPUT(scale, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(gamma, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(beta, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_scale, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_shift, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_gamma, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_beta, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .ATTR(scale_offset, Float, 1.0)
    .ATTR(output_mask, ListBool, {true, true, true, true, true})
    .OP_END_FACTORY_REG(NkAdaLayerNormGrad)

// clang-format on

}  // namespace ge
