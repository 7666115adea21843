// A dtype rule is a pure function from input dtypes to output dtypes. Graph inference and tiling both
// run it, so a C caller is held to the same rule as a graph.
#pragma once

#include <string>
#include <vector>

#include "attributes.h"
#include "graph/types.h"
#include "register/op_impl_registry.h"

namespace nk {

// In OpDef order. An absent optional operand is DT_UNDEFINED.
using Dtypes = std::vector<ge::DataType>;

struct DtypeRule {
    const char* opType;
    size_t inputCount;
    Dtypes (*outputs)(const Dtypes& inputs, const Attributes& attrs);
};

inline std::string DtypeName(ge::DataType dtype) {
    switch (dtype) {
        case ge::DT_FLOAT:
            return "float32";
        case ge::DT_FLOAT16:
            return "float16";
        case ge::DT_BF16:
            return "bfloat16";
        case ge::DT_INT32:
            return "int32";
        case ge::DT_UNDEFINED:
            return "nothing";
        default:
            return "ge::DataType " + std::to_string(static_cast<int>(dtype));
    }
}

inline bool IsFloat(int64_t dtype) {
    return dtype == ge::DT_FLOAT || dtype == ge::DT_FLOAT16 || dtype == ge::DT_BF16;
}

inline void RequireFloat(const char* name, ge::DataType dtype) {
    if (!IsFloat(dtype)) {
        Refuse(name, " must be float32, float16 or bfloat16, got ", DtypeName(dtype));
    }
}

inline void RequireDtype(const char* name, ge::DataType dtype, ge::DataType expected) {
    if (dtype != expected) {
        Refuse(name, " must be ", DtypeName(expected), ", got ", DtypeName(dtype));
    }
}

inline void RequireDtypeOrFloat32(const char* name, ge::DataType dtype, ge::DataType expected) {
    if (dtype != ge::DT_FLOAT && dtype != expected) {
        Refuse(name, " must be ", DtypeName(expected), expected == ge::DT_FLOAT ? "" : " or float32",
               ", got ", DtypeName(dtype));
    }
}

// The dtype of an optional operand, or a stand-in that passes its check when it is absent.
inline ge::DataType OrElse(ge::DataType dtype, ge::DataType standIn) {
    return dtype == ge::DT_UNDEFINED ? standIn : dtype;
}

template <const DtypeRule& kRule>
ge::graphStatus InferDataTypes(gert::InferDataTypeContext* context) {
    return Guarded(kRule.opType, [context] {
        Dtypes inputs(kRule.inputCount);
        for (size_t index = 0; index < inputs.size(); ++index) {
            // In a graph an absent optional input shifts the later ones; this getter counts as the OpDef
            // does.
            inputs[index] = context->GetOptionalInputDataType(index);
        }
        const Dtypes outputs = kRule.outputs(inputs, Attributes(context->GetAttrs()));
        for (size_t index = 0; index < outputs.size(); ++index) {
            Require(context->SetOutputDataType(index, outputs[index]) == ge::GRAPH_SUCCESS, "output ", index,
                    " is missing");
        }
    });
}

}  // namespace nk
