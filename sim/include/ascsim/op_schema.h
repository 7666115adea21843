// What an OpDef or a REG_OP says about an operator, and the calls that hand it to the runtime.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ascsim/export.h"
#include "ascsim/node.h"

namespace gert {
class InferDataTypeContext;
class InferShapeContext;
class InferShapeRangeContext;  // never defined: the stand-in has no shape ranges
class TilingContext;
}  // namespace gert

namespace ascsim::host {

struct OperandSchema {
    std::string name;
    bool optional = false;
    std::vector<ge::DataType> dtypes;        // entry i of every operand is one combination
    std::vector<ge::DataType> binaryDtypes;  // if set, entry i names the combination whose binary serves i
    bool crossDtypes = false;                // DataTypeList: combines with every entry of the others
    size_t formatCount = 0;                  // only ND exists here, so its length is all that a list says
    size_t unknownShapeFormatCount = 0;
    bool autoContiguous = false;
};

struct AttrSchema {
    std::string name;
    bool optional = false;
    bool hasDefault = false;
    AttrValue value;
};

struct OpSchema {
    std::string type;
    std::vector<OperandSchema> inputs;
    std::vector<OperandSchema> outputs;
    std::vector<AttrSchema> attrs;
    std::vector<std::string> computeUnits;
};

struct OpFunctions {
    uint32_t (*inferShape)(gert::InferShapeContext*) = nullptr;
    uint32_t (*inferDataType)(gert::InferDataTypeContext*) = nullptr;
    uint32_t (*tiling)(gert::TilingContext*) = nullptr;
    uint32_t (*inferShapeRange)(gert::InferShapeRangeContext*) = nullptr;
};

ASCSIM_HOST_API void RegisterOpDef(const OpSchema& schema);
ASCSIM_HOST_API void RegisterPrototype(const OpSchema& schema);
// A member of a BEGIN_TILING_DATA_DEF struct, as kernels declare it, and an operator's default struct.
ASCSIM_HOST_API bool RegisterTilingMember(const char* structName, const std::string& declaration);
ASCSIM_HOST_API bool RegisterTilingStruct(const char* opType, const char* structName);
// Functions merge one by one, and the first to be registered stays.
ASCSIM_HOST_API void RegisterFunctions(const char* opType, const OpFunctions& functions);

}  // namespace ascsim::host
