// Graph prototypes of the softmax family, for programs that build GE graphs by hand.
//
// A list of axes holds one axis; an empty list means the last. All tensors of an operator share a dtype.
#pragma once

#include "graph/operator_reg.h"

namespace ge {

// clang-format off

// y = exp(x) / sum(exp(x)). With half_to_float, float16 x gives float32 y.
REG_OP(NkSoftmaxV2)
    .INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(y, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .ATTR(axes, ListInt, {-1})
    .ATTR(half_to_float, Bool, false)
    .OP_END_FACTORY_REG(NkSoftmaxV2)

// grad_x = softmax * (grad_softmax - sum(grad_softmax * softmax))
REG_OP(NkSoftmaxGrad)
    .INPUT(softmax, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(grad_softmax, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(grad_x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .ATTR(axes, ListInt, {-1})
    .OP_END_FACTORY_REG(NkSoftmaxGrad)

// logsoftmax = logits - log(sum(exp(logits)))
REG_OP(NkLogSoftmaxV2)
    .INPUT(logits, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(logsoftmax, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .ATTR(axes, ListInt, {-1})
    .OP_END_FACTORY_REG(NkLogSoftmaxV2)

// y = grad - exp(x) * sum(grad), where x is the output of NkLogSoftmaxV2.
REG_OP(NkLogSoftmaxGrad)
    .INPUT(grad, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(y, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .ATTR(axis, ListInt, {-1})
    .OP_END_FACTORY_REG(NkLogSoftmaxGrad)

// y = grad - sum(grad * x) over the last axis, where x is the output of NkSoftmaxV2. grad and x broadcast
// against each other. The gradient of the softmax's input is y * x.
REG_OP(NkConfusionSoftmaxGrad)
    .INPUT(grad, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(y, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OP_END_FACTORY_REG(NkConfusionSoftmaxGrad)

// clang-format on

}  // namespace ge
