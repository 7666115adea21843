// An operand's dtype, as the tiling data carries it.
#pragma once

#include "../op_graph/call.h"
#include "planning.h"

namespace nk {

inline ElementType TypeOf(const Operand& operand) {
    switch (operand.dtype) {
        case Dtype::kFloat32:
            return ElementType::kFloat32;
        case Dtype::kFloat16:
            return ElementType::kFloat16;
        case Dtype::kBfloat16:
            return ElementType::kBfloat16;
        default:
            return ElementType::kAbsent;
    }
}

}  // namespace nk
