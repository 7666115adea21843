// The operators, as steps of the row schedule.
#pragma once

#include "context.h"

namespace normkit {

// Each takes the arguments of an NkCpuKernel, and throws if memory or threads run out.
using Operator = void(Context& context, const NkCpuTensor* tensors, const double* attributes);

Operator RowNorm, RowNormGrad, NormRope, NormRopeGrad;
Operator AdaLayerNorm, AdaLayerNormGrad, LayerNorm, LayerNormV3, LayerNormGrad, LayerNormGradV3;

// An operator's tensors, for a structured binding to name.
template <int kCount>
const auto& Unpack(const NkCpuTensor* tensors) {
    return *reinterpret_cast<const NkCpuTensor(*)[kCount]>(tensors);
}

}  // namespace normkit
