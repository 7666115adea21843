// Graph prototypes of the norm with a rotary embedding, for programs that build GE graphs by hand.
//
// A graph leaves `views` at its default. Through aclnn it lets a kernel read strided inputs in place.
#pragma once

#include "graph/operator_reg.h"

namespace ge {

// clang-format off

// out = z * cos + turned(z) * sin, where z = norm(x) * weight + bias, and a pair (a, b) turns into (-b, a).
//
// x has 1 to 5 axes, and its last is a head of D channels, at most 1024. The first R = rotary_dim of them turn
// (-1 means D). A pair is two neighbours if interleaved, and else channels i and i + R / 2. cos and sin have
// the shape of x with 1 on any leading axis, and R or R / 2 on the last. norm is "rms" (mean is [0]), "layer"
// or "none" (mean and rstd are [0]). weight and bias are [D], and mean and rstd [..., 1]. With across_heads the
// norm spans the last two axes, and they are [N * D] and [..., 1, 1].
REG_OP(NkNormRope)
    .INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(cos, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(sin, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(weight, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(bias, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(out, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(mean, TensorType({DT_FLOAT}))
    .OUTPUT(rstd, TensorType({DT_FLOAT}))
    .ATTR(epsilon, Float, 1e-6)
    .ATTR(norm, String, "rms")
    .ATTR(interleaved, Bool, true)
    .ATTR(rotary_dim, Int, -1)
    .ATTR(across_heads, Bool, false)
    .ATTR(views, ListInt, {0, 0, 0, 0, 0})
    .OP_END_FACTORY_REG(NkNormRope)

// The gradients of NkNormRope. x comes with rstd, and with mean if the norm was "layer". Without x there was
// no norm. pd_bias exists if bias_dtype is given. A gradient that does not exist, or that output_mask turns
// off, is [0].
REG_OP(NkNormRopeGrad)
    .INPUT(grad, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(cos, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(sin, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OPTIONAL_INPUT(rstd, TensorType({DT_FLOAT}))
    .OPTIONAL_INPUT(mean, TensorType({DT_FLOAT}))
    .OPTIONAL_INPUT(weight, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_weight, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(pd_bias, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .ATTR(interleaved, Bool, true)
    .ATTR(rotary_dim, Int, -1)
    .ATTR(across_heads, Bool, false)
    .ATTR(bias_dtype, Int, -1)
    .ATTR(output_mask, ListBool, {true, true, true})
    .ATTR(views, ListInt, {0, 0, 0, 0, 0, 0, 0})
    .OP_END_FACTORY_REG(NkNormRopeGrad)

// clang-format on

}  // namespace ge
