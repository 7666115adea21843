// Graph prototypes of the row norm with its residual and modulation, for programs that build GE graphs by
// hand.
//
// A graph leaves `views` at its default. Through aclnn it lets a kernel read strided inputs in place.
#pragma once

#include "graph/operator_reg.h"

namespace ge {

// clang-format off

// total = x + gate * y, rounded to the dtype of x. Without y it is [0], and x is what is normalised.
// out = (norm(total) * weight + bias) * (scale_offset + scale) + shift, over the last axis, of H elements.
//
// x has 1 to 5 axes, and y has its shape. gate, scale and shift have that shape with 1 on any axis but the
// last, and gate may have 1 there too. weight and bias are [H]. Without scale there is no such factor.
// norm is "layer", "rms" (mean is [0]) or "none" (total is the only result). mean and rstd are [..., 1].
// out_dtype is a DataType, or -1 for that of x.
REG_OP(NkRowNorm)
    .INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(y, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(gate, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(scale, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(shift, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(weight, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(bias, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(out, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(total, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(mean, TensorType({DT_FLOAT}))
    .OUTPUT(rstd, TensorType({DT_FLOAT}))
    .ATTR(epsilon, Float, 1e-5)
    .ATTR(norm, String, "layer")
    .ATTR(scale_offset, Float, 1.0)
    .ATTR(out_dtype, Int, -1)
    .ATTR(views, ListInt, {0, 0, 0, 0, 0, 0, 0})
    .OP_END_FACTORY_REG(NkRowNorm)

// The gradients of NkRowNorm.
//
// x is what was normalised, and comes with rstd, and with mean unless the norm was "rms". grad is then the
// gradient of out, and grad_total that of total. Without x there was no norm, and grad is that of total.
// pd_y exists if y_dtype is given, and pd_gate if gate and y are. pd_shift exists if shift_dtype is given, and
// has the shape of x with 1 on shift_shared_axes. Every other gradient has its operand's shape and dtype.
// One that does not exist, or that output_mask turns off, is [0].
REG_OP(NkRowNormGrad)
    .INPUT(grad, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(grad_total, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(rstd, TensorType({DT_FLOAT}))
    .OPTIONAL_INPUT(mean, TensorType({DT_FLOAT}))
    .OPTIONAL_INPUT(y, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(gate, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(scale, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(weight, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(bias, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_y, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_gate, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_scale, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_shift, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_weight, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_bias, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .ATTR(scale_offset, Float, 1.0)
    .ATTR(shift_shared_axes, ListInt, {-1})
    .ATTR(shift_dtype, Int, -1)
    .ATTR(y_dtype, Int, -1)
    .ATTR(output_mask, ListBool, {true, true, true, true, true, true, true})
    .ATTR(views, ListInt, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0})
    .OP_END_FACTORY_REG(NkRowNormGrad)

// clang-format on

}  // namespace ge
