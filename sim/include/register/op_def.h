// The operator definition. Dynamic (list) operands and layouts other than ND are not modelled, so not
// declared.
#pragma once

#include <list>
#include <string>
#include <utility>
#include <vector>

#include "register/op_impl_registry.h"

namespace ascsim::host {
struct OpDefAccess;
}

namespace ops {

enum Option { OPTIONAL = 1, REQUIRED = 2 };

class OpParamDef {
public:
    explicit OpParamDef(const char* name) { schema_.name = name; }

    OpParamDef& ParamType(Option option) {
        schema_.optional = option == OPTIONAL;
        return *this;
    }
    OpParamDef& DataType(std::vector<ge::DataType> dtypes) {
        schema_.dtypes = std::move(dtypes);
        return *this;
    }
    OpParamDef& DataTypeList(std::vector<ge::DataType> dtypes) {
        schema_.crossDtypes = true;
        return DataType(std::move(dtypes));
    }
    OpParamDef& DataTypeForBinQuery(std::vector<ge::DataType> dtypes) {
        schema_.binaryDtypes = std::move(dtypes);
        return *this;
    }
    OpParamDef& Format(const std::vector<ge::Format>& formats) {
        schema_.formatCount = formats.size();
        return *this;
    }
    OpParamDef& FormatList(const std::vector<ge::Format>& /*formats*/) { return *this; }
    OpParamDef& UnknownShapeFormat(const std::vector<ge::Format>& formats) {
        schema_.unknownShapeFormatCount = formats.size();
        return *this;
    }
    OpParamDef& AutoContiguous() {
        schema_.autoContiguous = true;
        return *this;
    }

private:
    friend class OpDef;
    friend struct ascsim::host::OpDefAccess;
    ascsim::host::OperandSchema schema_;
};

class OpAttrDef {
public:
    explicit OpAttrDef(const char* name) { schema_.name = name; }

    OpAttrDef& AttrType(Option option) {
        schema_.optional = option == OPTIONAL;
        return *this;
    }
    OpAttrDef& Bool() { return Set(Value::Bool(false), false); }
    OpAttrDef& Bool(bool value) { return Set(Value::Bool(value), true); }
    OpAttrDef& Int() { return Set(Value::Int(0), false); }
    OpAttrDef& Int(int64_t value) { return Set(Value::Int(value), true); }
    OpAttrDef& Float() { return Set(Value::Float(0), false); }
    OpAttrDef& Float(float value) { return Set(Value::Float(value), true); }
    OpAttrDef& String() { return Set(Value::String(""), false); }
    OpAttrDef& String(const char* value) { return Set(Value::String(value), true); }
    OpAttrDef& ListBool() { return Set(Value::ListBool({}), false); }
    OpAttrDef& ListBool(const std::vector<bool>& values) { return Set(Value::ListBool(values), true); }
    OpAttrDef& ListInt() { return Set(Value::ListInt({}), false); }
    OpAttrDef& ListInt(const std::vector<int64_t>& values) { return Set(Value::ListInt(values), true); }
    OpAttrDef& ListFloat() { return Set(Value::ListFloat({}), false); }
    OpAttrDef& ListFloat(const std::vector<float>& values) { return Set(Value::ListFloat(values), true); }

private:
    friend class OpDef;
    friend struct ascsim::host::OpDefAccess;
    using Value = ascsim::host::AttrValue;

    OpAttrDef& Set(Value value, bool hasDefault) {
        schema_.value = std::move(value);
        schema_.hasDefault = hasDefault;
        return *this;
    }

    ascsim::host::AttrSchema schema_;
};

// These flags steer GE's compiler, which has no stand-in.
class OpAICoreConfig {
public:
    OpAICoreConfig& DynamicCompileStaticFlag(bool /*flag*/) { return *this; }
    OpAICoreConfig& DynamicFormatFlag(bool /*flag*/) { return *this; }
    OpAICoreConfig& DynamicRankSupportFlag(bool /*flag*/) { return *this; }
    OpAICoreConfig& DynamicShapeSupportFlag(bool /*flag*/) { return *this; }
    OpAICoreConfig& NeedCheckSupportFlag(bool /*flag*/) { return *this; }
    OpAICoreConfig& PrecisionReduceFlag(bool /*flag*/) { return *this; }
};

class OpAICoreDef {
public:
    OpAICoreDef& SetTiling(gert::OpImplRegisterV2::TilingKernelFunc function) {
        tiling_ = function;
        return *this;
    }
    OpAICoreDef& AddConfig(const char* soc) {
        computeUnits_.emplace_back(soc);
        return *this;
    }
    OpAICoreDef& AddConfig(const char* soc, OpAICoreConfig& /*config*/) { return AddConfig(soc); }

private:
    friend struct ascsim::host::OpDefAccess;
    gert::OpImplRegisterV2::TilingKernelFunc tiling_ = nullptr;
    std::vector<std::string> computeUnits_;
};

class OpDef {
public:
    explicit OpDef(const char* type) : type_(type) {}

    OpParamDef& Input(const char* name) { return FindOrAdd(inputs_, name); }
    OpParamDef& Output(const char* name) { return FindOrAdd(outputs_, name); }
    OpAttrDef& Attr(const char* name) { return FindOrAdd(attrs_, name); }
    OpAICoreDef& AICore() { return aiCore_; }

    OpDef& SetInferShape(gert::OpImplRegisterV2::InferShapeKernelFunc function) {
        functions_.inferShape = function;
        return *this;
    }
    OpDef& SetInferShapeRange(gert::OpImplRegisterV2::InferShapeRangeKernelFunc function) {
        functions_.inferShapeRange = function;
        return *this;
    }
    OpDef& SetInferDataType(gert::OpImplRegisterV2::InferDataTypeKernelFunc function) {
        functions_.inferDataType = function;
        return *this;
    }

private:
    friend struct ascsim::host::OpDefAccess;

    template <class Def>
    static Def& FindOrAdd(std::list<Def>& defs, const char* name) {
        for (Def& def : defs) {
            if (def.schema_.name == name) {
                return def;
            }
        }
        return defs.emplace_back(name);
    }

    std::string type_;
    std::list<OpParamDef> inputs_;
    std::list<OpParamDef> outputs_;
    std::list<OpAttrDef> attrs_;
    OpAICoreDef aiCore_;
    ascsim::host::OpFunctions functions_;
};

}  // namespace ops
