#pragma once

#include "exe_graph/runtime/extended_kernel_context.h"

namespace gert {

class InferDataTypeContext : public ExtendedKernelContext {
public:
    ge::DataType GetInputDataType(const size_t index) const { return DtypeOf(node_.InputInstance(index)); }
    ge::DataType GetRequiredInputDataType(const size_t irIndex) const {
        return DtypeOf(node_.IrInput(irIndex));
    }
    ge::DataType GetOptionalInputDataType(const size_t irIndex) const {
        return DtypeOf(node_.IrInput(irIndex));
    }
    ge::DataType GetOutputDataType(const size_t index) const { return DtypeOf(Output(index)); }

    ge::graphStatus SetOutputDataType(const size_t index, const ge::DataType dtype) {
        Operand* output = Output(index);
        if (output == nullptr) {
            return ge::GRAPH_FAILED;
        }
        output->dtype = dtype;
        return ge::GRAPH_SUCCESS;
    }

protected:
    using ExtendedKernelContext::ExtendedKernelContext;

private:
    static ge::DataType DtypeOf(const Operand* operand) {
        return operand != nullptr ? operand->dtype : ge::DT_UNDEFINED;
    }
};

}  // namespace gert
