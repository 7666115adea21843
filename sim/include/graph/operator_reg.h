// REG_OP, the graph prototype. GE itself has no stand-in, so a prototype is only recorded, for comparison.
#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

#include "ascsim/op_schema.h"
#include "graph/types.h"

namespace ge {

struct TensorType {
    explicit TensorType(DataType dtype) : dtypes_{dtype} {}
    TensorType(const std::initializer_list<DataType>& dtypes) : dtypes_(dtypes) {}

private:
    friend class PrototypeBuilder;
    std::vector<DataType> dtypes_;
};

class PrototypeBuilder {
public:
    explicit PrototypeBuilder(const char* type) { schema_.type = type; }

    PrototypeBuilder& Input(const char* name, bool optional, const TensorType& type) {
        schema_.inputs.push_back({name, optional, type.dtypes_});
        return *this;
    }
    PrototypeBuilder& Output(const char* name, const TensorType& type) {
        schema_.outputs.push_back({name, false, type.dtypes_});
        return *this;
    }
    PrototypeBuilder& Attr(const char* name, bool optional, ascsim::host::AttrValue value) {
        schema_.attrs.push_back({name, optional, optional, std::move(value)});
        return *this;
    }
    int Register() const {
        ascsim::host::RegisterPrototype(schema_);
        return 0;
    }

private:
    ascsim::host::OpSchema schema_;
};

}  // namespace ge

#define REG_OP(type) [[maybe_unused]] static const int prototypeOf##type = ge::PrototypeBuilder(#type)
#define INPUT(name, ...) Input(#name, false, __VA_ARGS__)
#define OPTIONAL_INPUT(name, ...) Input(#name, true, __VA_ARGS__)
#define OUTPUT(name, ...) Output(#name, __VA_ARGS__)
#define ATTR(name, kind, ...) Attr(#name, true, ascsim::host::AttrValue::kind(__VA_ARGS__))
#define REQUIRED_ATTR(name, kind) Attr(#name, false, ascsim::host::AttrValue::kind({}))
#define OP_END_FACTORY_REG(type) Register();
