// What all of an operator's CANN callbacks do alike: read the attributes, and report a refusal.
#pragma once

#include <cstdio>
#include <exception>

#include "base/err_msg.h"
#include "exe_graph/runtime/runtime_attrs.h"
#include "graph/ge_error_codes.h"
#include "graph/types.h"
#include "inference.h"

namespace nk {

static_assert(static_cast<int>(Dtype::kFloat32) == ge::DT_FLOAT &&
              static_cast<int>(Dtype::kFloat16) == ge::DT_FLOAT16 &&
              static_cast<int>(Dtype::kBfloat16) == ge::DT_BF16 &&
              static_cast<int>(Dtype::kInt32) == ge::DT_INT32 &&
              static_cast<int>(Dtype::kInt64) == ge::DT_INT64 &&
              static_cast<int>(Dtype::kAbsent) == ge::DT_UNDEFINED);

class AttributeReader {
public:
    AttributeReader(const gert::RuntimeAttrs* attrs, size_t index) : attrs_(attrs), index_(index) {}

    void operator()(bool& value) const { value = As<bool>(); }
    void operator()(int64_t& value) const { value = As<int64_t>(); }
    void operator()(double& value) const { value = As<float>(); }
    void operator()(std::string_view& value) const { value = &As<char>(); }

    template <class T>
    void operator()(std::vector<T>& values) const {
        const auto& list = As<gert::TypedContinuousVector<T>>();
        const bool mayBeFiller = values.empty();  // where the default has entries, -1 is an entry too
        values.assign(list.GetData(), list.GetData() + list.GetSize());
        if (mayBeFiller && values.size() == 1 && static_cast<int64_t>(values[0]) == kEmptyList) {
            values.clear();
        }
    }

private:
    template <class T>
    const T& As() const {
        const T* value = attrs_ == nullptr ? nullptr : attrs_->GetAttrPointer<T>(index_);
        if (value == nullptr) {
            Refuse("attribute ", index_, " is missing");
        }
        return *value;
    }

    const gert::RuntimeAttrs* attrs_;
    size_t index_;
};

// Runs the body of a CANN callback on a Call that has the node's attributes, checked. No exception may cross
// into CANN, so a refusal becomes a status, and its text goes where aclGetRecentErrMsg finds it.
template <class Body>
ge::graphStatus WithCall(const Description& op, const gert::RuntimeAttrs* attrs, const Body& body) {
    try {
        Call call(op);
        for (size_t index = 0; index < call.attributes.size(); ++index) {
            std::visit(AttributeReader(attrs, index), call.attributes[index]);
        }
        CheckAttributes(call);
        body(call);
        return ge::GRAPH_SUCCESS;
    } catch (const std::exception& refusal) {
        // A weak symbol: null in a process that has not loaded CANN's error manager.
        if (error_message::ReportUserDefinedErrMsg != nullptr) {
            REPORT_USER_DEFINED_ERR_MSG("EU0001", "%s: %s", op.type, refusal.what());
        } else {
            (void)std::fprintf(stderr, "%s: %s\n", op.type, refusal.what());
        }
        return ge::GRAPH_FAILED;
    }
}

}  // namespace nk
