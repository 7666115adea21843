// Applies a description's dtype rules to a node of a graph. Tiling applies the same, so a C caller is held to
// them as a graph is.
#pragma once

#include "cann_context.h"
#include "register/op_impl_registry.h"

namespace nk {

inline ge::graphStatus InferDataTypesOf(const Description& op, gert::InferDataTypeContext* context) {
    return WithCall(op, context->GetAttrs(), [context](Call& call) {
        for (size_t index = 0; index < call.inputs.size(); ++index) {
            // In a graph an absent optional input shifts the later ones; this getter counts as the OpDef
            // does.
            call.inputs[index].dtype = static_cast<Dtype>(context->GetOptionalInputDataType(index));
        }
        InferDtypes(call);
        for (size_t index = 0; index < call.outputs.size(); ++index) {
            const auto dtype = static_cast<ge::DataType>(call.outputs[index].dtype);
            Require(context->SetOutputDataType(index, dtype) == ge::GRAPH_SUCCESS,
                    call.op->outputs[index].name, " is missing");
        }
    });
}

template <const Operator& kOp>
ge::graphStatus InferDataTypes(gert::InferDataTypeContext* context) {
    return InferDataTypesOf(kOp, context);
}

}  // namespace nk
