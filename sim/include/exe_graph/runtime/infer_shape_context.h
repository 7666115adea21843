#pragma once

#include "exe_graph/runtime/extended_kernel_context.h"
#include "exe_graph/runtime/shape.h"

namespace gert {

class InferShapeContext : public ExtendedKernelContext {
public:
    const Shape* GetInputShape(const size_t index) const { return ShapeOf(node_.InputInstance(index)); }
    const Shape* GetRequiredInputShape(const size_t irIndex) const { return ShapeOf(node_.IrInput(irIndex)); }
    const Shape* GetOptionalInputShape(const size_t irIndex) const { return ShapeOf(node_.IrInput(irIndex)); }
    Shape* GetOutputShape(const size_t index) {
        Operand* output = Output(index);
        return output != nullptr ? &output->shape.MutableOriginShape() : nullptr;
    }

protected:
    using ExtendedKernelContext::ExtendedKernelContext;

private:
    static const Shape* ShapeOf(const Operand* operand) {
        return operand != nullptr ? &operand->shape.GetOriginShape() : nullptr;
    }
};

}  // namespace gert
