// One use of an operator: what the three gert contexts are views of.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "exe_graph/runtime/continuous_vector.h"
#include "exe_graph/runtime/storage_shape.h"
#include "graph/types.h"

namespace ascsim::host {

enum class AttrKind { kUnset, kBool, kInt, kFloat, kString, kListBool, kListInt, kListFloat };

// An attribute, held as host code reads it.
class AttrValue {
public:
    AttrValue() = default;

    static AttrValue Bool(bool value) { return {AttrKind::kBool, &value, 1, sizeof value}; }
    static AttrValue Int(int64_t value) { return {AttrKind::kInt, &value, 1, sizeof value}; }
    static AttrValue Float(float value) { return {AttrKind::kFloat, &value, 1, sizeof value}; }
    static AttrValue String(const char* text) {
        const char* characters = text != nullptr ? text : "";
        return {AttrKind::kString, characters, std::strlen(characters) + 1, 1};
    }
    static AttrValue ListBool(const std::vector<bool>& values) {
        const std::vector<uint8_t> bytes(values.begin(), values.end());
        return {AttrKind::kListBool, bytes.data(), bytes.size(), 1};
    }
    static AttrValue ListInt(const std::vector<int64_t>& values) {
        return {AttrKind::kListInt, values.data(), values.size(), sizeof(int64_t)};
    }
    static AttrValue ListFloat(const std::vector<float>& values) {
        return {AttrKind::kListFloat, values.data(), values.size(), sizeof(float)};
    }

    AttrKind Kind() const { return kind_; }
    bool IsList() const { return kind_ >= AttrKind::kListBool; }
    const gert::ContinuousVector& Elements() const { return elements_; }
    std::string_view Bytes() const {
        return {reinterpret_cast<const char*>(elements_.bytes_.data()), elements_.bytes_.size()};
    }
    const void* Pointer() const { return IsList() ? &elements_ : elements_.GetData(); }

private:
    AttrValue(AttrKind kind, const void* data, size_t count, size_t elementBytes)
        : kind_(kind), elements_(data, count, elementBytes) {}

    AttrKind kind_ = AttrKind::kUnset;
    gert::ContinuousVector elements_;
};

struct Operand {
    bool present = false;
    gert::StorageShape shape;
    ge::DataType dtype = ge::DT_UNDEFINED;
};

struct Node {
    const char* type = "";
    std::vector<Operand> inputs;  // by IR index, which is the order of the OpDef
    std::vector<Operand> outputs;
    std::vector<AttrValue> attrs;
    // A graph node has no instance for an absent optional input, so the later inputs move up. An aclnn call
    // keeps an empty slot there.
    bool inGraph = false;

    const Operand* InputInstance(size_t index) const {
        for (const Operand& input : inputs) {
            if ((input.present || !inGraph) && index-- == 0) {
                return &input;
            }
        }
        return nullptr;
    }
    const Operand* IrInput(size_t index) const {
        return index < inputs.size() && inputs[index].present ? &inputs[index] : nullptr;
    }
};

}  // namespace ascsim::host
