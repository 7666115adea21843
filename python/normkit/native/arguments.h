// Between a torch op's arguments and a description's Call. The op has the description's inputs and then its
// attributes, but for `views`.
#pragma once

#include <ATen/core/grad_mode.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <utility>

#include "inference.h"

namespace nk {

using Arguments = c10::ArrayRef<c10::IValue>;

constexpr std::pair<at::ScalarType, Dtype> kDtypes[] = {{at::kBFloat16, Dtype::kBfloat16},
                                                        {at::kFloat, Dtype::kFloat32},
                                                        {at::kHalf, Dtype::kFloat16},
                                                        {at::kInt, Dtype::kInt32},
                                                        {at::kLong, Dtype::kInt64}};

// kAbsent for one that no kernel takes.
inline Dtype DtypeOf(at::ScalarType type) {
    for (const auto& [known, dtype] : kDtypes) {
        if (known == type) {
            return dtype;
        }
    }
    return Dtype::kAbsent;
}

inline at::ScalarType ScalarTypeOf(Dtype dtype) {
    for (const auto& [type, known] : kDtypes) {
        if (known == dtype) {
            return type;
        }
    }
    return at::ScalarType::Undefined;
}

inline size_t TorchAttributeCount(const Description& op) {
    return op.attributes.size() - (op.viewRule != nullptr ? 1 : 0);
}

// Each call operator returns whether the argument has the attribute's type.
struct FromTorch {
    bool operator()(bool& value) const {
        value = argument.isBool() && argument.toBool();
        return argument.isBool();
    }

    bool operator()(int64_t& value) const {
        if (!argument.isInt()) {
            return attribute.role == AttributeRole::kDtype && argument.isNone();
        }
        const bool isDtype = attribute.role == AttributeRole::kDtype;
        value = isDtype ? static_cast<int64_t>(DtypeOf(argument.toScalarType())) : argument.toInt();
        return true;
    }

    bool operator()(double& value) const {
        value = argument.isDouble() ? argument.toDouble() : 0;
        return argument.isDouble();
    }

    // The value is the description's own literal, which outlives a queued launch.
    bool operator()(std::string_view& value) const {
        for (const std::string_view choice : attribute.choices) {
            if (argument.isString() && choice == argument.toStringRef()) {
                value = choice;
                return true;
            }
        }
        return false;
    }

    template <class T>
    bool operator()(std::vector<T>& values) const {
        if (!argument.isList()) {
            return false;
        }
        values.clear();
        for (const c10::IValue& element : argument.toListRef()) {
            T value{};
            if (!FromTorch{attribute, element}(value)) {
                return false;
            }
            values.push_back(value);
        }
        return true;
    }

    const AttributeDef& attribute;
    const c10::IValue& argument;
};

struct ToTorch {
    c10::IValue operator()(int64_t value) const {
        if (attribute.role != AttributeRole::kDtype) {
            return value;
        }
        return value == kNoDtype ? c10::IValue() : c10::IValue(ScalarTypeOf(static_cast<Dtype>(value)));
    }

    c10::IValue operator()(std::string_view value) const { return std::string(value); }

    template <class T>
    c10::IValue operator()(const std::vector<T>& values) const {
        c10::List<T> list;
        list.reserve(values.size());
        for (const T value : values) {
            list.push_back(value);
        }
        return list;
    }

    template <class T>
    c10::IValue operator()(T value) const {
        return value;
    }

    const AttributeDef& attribute;
};

inline bool ReadAttributes(const c10::IValue* arguments, Call& call) {
    for (size_t index = 0; index < TorchAttributeCount(*call.op); ++index) {
        if (!std::visit(FromTorch{call.op->attributes[index], arguments[index]}, call.attributes[index])) {
            return false;
        }
    }
    return true;
}

inline void AppendAttributes(const Call& call, std::vector<c10::IValue>& arguments) {
    for (size_t index = 0; index < TorchAttributeCount(*call.op); ++index) {
        arguments.push_back(std::visit(ToTorch{call.op->attributes[index]}, call.attributes[index]));
    }
}

// As `padded` in functional/arguments.py does.
inline void PadAxes(Operand& input, size_t rank, int32_t at) {
    const size_t own = input.sizes.size();
    if (own > 0 && own < rank && (at == 0 || (at == -2 && (own == 1 || own == rank - 1)))) {
        const auto axis = static_cast<ptrdiff_t>(at == 0 ? 0 : own - 1);
        if (!input.strides.empty()) {
            input.strides.insert(input.strides.begin() + axis, rank - own,
                                 input.sizes[axis] * input.strides[axis]);
        }
        input.sizes.insert(input.sizes.begin() + axis, rank - own, 1);
    }
}

// Returns whether the description takes the call, whose outputs are then known. Empty tensors are left to
// Python.
inline bool ReadCall(Arguments arguments, c10::ArrayRef<int32_t> paddedAt, Call& call) {
    for (size_t index = 0; index < call.inputs.size(); ++index) {
        if (!arguments[index].isNone()) {
            const at::Tensor& tensor = arguments[index].toTensor();
            if (!tensor.defined() || tensor.numel() == 0 || tensor.sizes().size() > kMaxRank ||
                DtypeOf(tensor.scalar_type()) == Dtype::kAbsent) {
                return false;
            }
            call.inputs[index] = {
                DtypeOf(tensor.scalar_type()), Dims(tensor.sizes().begin(), tensor.sizes().end()),
                Dims(tensor.strides().begin(), tensor.strides().end()), call.inputs[index].name};
            if (!paddedAt.empty()) {
                PadAxes(call.inputs[index], call.inputs[0].sizes.size(), paddedAt[index]);
            }
        }
    }
    if (!ReadAttributes(arguments.data() + call.inputs.size(), call)) {
        return false;
    }
    try {
        CheckAttributes(call);
        InferDtypes(call);
        InferShapes(call);
    } catch (const std::invalid_argument&) {
        return false;  // Python refuses it too, in the words of the torch op.
    }
    for (Operand& output : call.outputs) {
        output.strides = DenseStrides(output.sizes);
    }
    return true;
}

// A tensor's storage may have been freed or cut short under it.
inline bool LiesInItsStorage(const at::Tensor& tensor) {
    if (!tensor.has_storage() || tensor.storage().data() == nullptr) {
        return false;
    }
    int64_t last = tensor.storage_offset();
    for (size_t axis = 0; axis < tensor.sizes().size(); ++axis) {
        last += (tensor.sizes()[axis] - 1) * tensor.strides()[axis];
    }
    return last < static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
}

// Whether none of these dispatch keys would do anything to a call but autograd's and the device's.
inline bool ArePlain(c10::DispatchKeySet keys) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kPlain({Key::CPU, Key::PrivateUse1, Key::AutogradCPU, Key::ADInplaceOrView,
                                          Key::BackendSelect, Key::AutocastCPU, Key::AutocastPrivateUse1});
    return (keys | kPlain) == kPlain;
}

// Whether no dispatch mode, transform or tracer wants to see this thread's calls.
inline bool MaySkipDispatcher() {
    const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
    const bool belowAutograd =
        local.excluded_.has(c10::DispatchKey::AutogradFunctionality) && at::GradMode::is_enabled();
    return ArePlain(local.included_) && !belowAutograd;
}

}  // namespace nk
