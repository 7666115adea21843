#pragma once

#include "register/op_def.h"

namespace ascsim::host {

struct OpDefAccess {
    // As in CANN, the TILING library registers only tiling and the GRAPH library only inference.
    static int Register(const ops::OpDef& def, bool withTiling, bool withInference) {
        OpSchema schema;
        schema.type = def.type_;
        schema.computeUnits = def.aiCore_.computeUnits_;
        for (const ops::OpParamDef& input : def.inputs_) {
            schema.inputs.push_back(input.schema_);
        }
        for (const ops::OpParamDef& output : def.outputs_) {
            schema.outputs.push_back(output.schema_);
        }
        for (const ops::OpAttrDef& attr : def.attrs_) {
            schema.attrs.push_back(attr.schema_);
        }
        RegisterOpDef(schema);
        OpFunctions functions = withInference ? def.functions_ : OpFunctions{};
        functions.tiling = withTiling ? def.aiCore_.tiling_ : nullptr;
        RegisterFunctions(def.type_.c_str(), functions);
        return 0;
    }
};

}  // namespace ascsim::host

#if defined(OP_TILING_LIB)
#define ASCSIM_OP_ADD_PARTS true, false
#elif defined(OP_PROTO_LIB)
#define ASCSIM_OP_ADD_PARTS false, true
#else
#define ASCSIM_OP_ADD_PARTS false, false
#endif

#define OP_ADD(opType, ...)                             \
    [[maybe_unused]] static const int opAdded##opType = \
        ascsim::host::OpDefAccess::Register(opType(#opType), ASCSIM_OP_ADD_PARTS)
