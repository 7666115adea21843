// An operator's attributes by their position in its OpDef.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "exe_graph/runtime/runtime_attrs.h"
#include "refusal.h"

namespace nk {

class Attributes {
public:
    explicit Attributes(const gert::RuntimeAttrs* attrs) : attrs_(attrs) {}

    float Float(size_t index) const { return At<float>(index); }
    int64_t Int(size_t index) const { return At<int64_t>(index); }
    bool Bool(size_t index) const { return At<bool>(index); }
    std::string String(size_t index) const { return &At<char>(index); }

    template <class T>
    std::vector<T> List(size_t index) const {
        const auto& list = At<gert::TypedContinuousVector<T>>(index);
        return std::vector<T>(list.GetData(), list.GetData() + list.GetSize());
    }

private:
    template <class T>
    const T& At(size_t index) const {
        const T* value = attrs_ == nullptr ? nullptr : attrs_->GetAttrPointer<T>(index);
        if (value == nullptr) {
            Refuse("attribute ", index, " is missing");
        }
        return *value;
    }

    const gert::RuntimeAttrs* attrs_;
};

}  // namespace nk
