#pragma once

#include "ascsim/op_schema.h"
#include "exe_graph/runtime/infer_datatype_context.h"
#include "exe_graph/runtime/infer_shape_context.h"
#include "exe_graph/runtime/tiling_context.h"

namespace gert {

class OpImplRegisterV2 {
public:
    using InferShapeKernelFunc = uint32_t (*)(InferShapeContext*);
    using InferShapeRangeKernelFunc = uint32_t (*)(InferShapeRangeContext*);
    using InferDataTypeKernelFunc = uint32_t (*)(InferDataTypeContext*);
    using TilingKernelFunc = uint32_t (*)(TilingContext*);

    explicit OpImplRegisterV2(const ge::char_t* opType) : opType_(opType) {}

    OpImplRegisterV2& InferShape(InferShapeKernelFunc function) { return Add({function, nullptr, nullptr}); }
    OpImplRegisterV2& InferDataType(InferDataTypeKernelFunc function) {
        return Add({nullptr, function, nullptr});
    }
    OpImplRegisterV2& Tiling(TilingKernelFunc function) { return Add({nullptr, nullptr, function}); }

private:
    OpImplRegisterV2& Add(const ascsim::host::OpFunctions& functions) {
        ascsim::host::RegisterFunctions(opType_, functions);
        return *this;
    }

    const char* opType_;
};

}  // namespace gert

#define ASCSIM_PASTE_(a, b) a##b
#define ASCSIM_PASTE(a, b) ASCSIM_PASTE_(a, b)

#define IMPL_OP(opType)                                                                        \
    [[maybe_unused]] static gert::OpImplRegisterV2 ASCSIM_PASTE(opImpl##opType, __COUNTER__) = \
        gert::OpImplRegisterV2(#opType)
#define IMPL_OP_INFERSHAPE(opType) \
    gert::OpImplRegisterV2 opImplInferShape##opType = gert::OpImplRegisterV2(#opType)
#define IMPL_OP_OPTILING(opType) gert::OpImplRegisterV2 opImplTiling##opType = gert::OpImplRegisterV2(#opType)
