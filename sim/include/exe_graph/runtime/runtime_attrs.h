#pragma once

#include "ascsim/node.h"
#include "exe_graph/runtime/continuous_vector.h"

namespace gert {

// CANN reinterprets an attribute that is read as the wrong type. Here the typed getters return null instead.
class RuntimeAttrs {
public:
    RuntimeAttrs(const RuntimeAttrs&) = delete;
    RuntimeAttrs& operator=(const RuntimeAttrs&) = delete;

    size_t GetAttrNum() const { return values_.size(); }

    template <typename T>
    const T* GetAttrPointer(size_t index) const {
        return index < values_.size() ? static_cast<const T*>(values_[index].Pointer()) : nullptr;
    }
    const bool* GetBool(const size_t index) const { return Typed<bool>(index, Kind::kBool); }
    const int64_t* GetInt(const size_t index) const { return Typed<int64_t>(index, Kind::kInt); }
    const float* GetFloat(const size_t index) const { return Typed<float>(index, Kind::kFloat); }
    const char* GetStr(const size_t index) const { return Typed<char>(index, Kind::kString); }
    const TypedContinuousVector<int64_t>* GetListInt(const size_t index) const {
        return Typed<TypedContinuousVector<int64_t>>(index, Kind::kListInt);
    }
    const TypedContinuousVector<float>* GetListFloat(const size_t index) const {
        return Typed<TypedContinuousVector<float>>(index, Kind::kListFloat);
    }

private:
    friend class ExtendedKernelContext;
    using Kind = ascsim::host::AttrKind;

    explicit RuntimeAttrs(const std::vector<ascsim::host::AttrValue>& values) : values_(values) {}

    template <typename T>
    const T* Typed(size_t index, Kind kind) const {
        return index < values_.size() && values_[index].Kind() == kind ? GetAttrPointer<T>(index) : nullptr;
    }

    const std::vector<ascsim::host::AttrValue>& values_;
};

}  // namespace gert
