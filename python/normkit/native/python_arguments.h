// Between Python objects and a torch op's arguments and results, for the commonest calls only. Going through
// torch.ops costs more than all the rest of a small call. A host without Python's headers does without this.
#pragma once

#if __has_include(<Python.h>)
#define NK_HAS_PYTHON

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "arguments.h"

namespace nk {

// Returns whether the object has exactly a type that the attribute takes.
inline bool ReadPlainAttribute(const AttributeDef& attribute, PyObject* object, c10::IValue& argument) {
    int overflow = 0;
    if (attribute.role == AttributeRole::kDtype) {
        if (!THPDtype_Check(object)) {
            return object == Py_None;
        }
        argument = reinterpret_cast<THPDtype*>(object)->scalar_type;
    } else if (PyFloat_CheckExact(object)) {
        argument = PyFloat_AS_DOUBLE(object);
    } else if (PyBool_Check(object)) {
        argument = object == Py_True;
    } else if (PyLong_CheckExact(object)) {
        const auto value = static_cast<int64_t>(PyLong_AsLongLongAndOverflow(object, &overflow));
        argument = std::holds_alternative<double>(attribute.byDefault)
                       ? c10::IValue(static_cast<double>(value))
                       : c10::IValue(value);
    } else if (PyList_CheckExact(object) && PyList_GET_SIZE(object) == 1 &&
               PyLong_CheckExact(PyList_GET_ITEM(object, 0))) {
        argument = c10::List<int64_t>({PyLong_AsLongLongAndOverflow(PyList_GET_ITEM(object, 0), &overflow)});
    } else if (PyUnicode_CheckExact(object) && PyUnicode_IS_COMPACT_ASCII(object)) {
        argument =
            std::string(static_cast<const char*>(PyUnicode_DATA(object)), PyUnicode_GET_LENGTH(object));
    } else {
        return false;
    }
    return overflow == 0;
}

inline bool IsPlainTensor(PyObject* object) {
    return THPVariable_CheckExact(object) && ArePlain(THPVariable_Unpack(object).key_set()) &&
           !THPVariable_Unpack(object).is_complex();
}

inline bool IsPlainThread() {
    return MaySkipDispatcher() && !at::impl::torch_function_mode_enabled();
}

inline bool ReadPlainArguments(const Description& op, c10::ArrayRef<PyObject*> objects,
                               c10::SmallVectorImpl<c10::IValue>& arguments) {
    if (objects.size() != op.inputs.size() + TorchAttributeCount(op) || !IsPlainThread()) {
        return false;
    }
    arguments.resize(objects.size());
    for (size_t index = 0; index < objects.size(); ++index) {
        PyObject* object = objects[index];
        if (index >= op.inputs.size()) {
            if (!ReadPlainAttribute(op.attributes[index - op.inputs.size()], object, arguments[index])) {
                return false;
            }
        } else if (IsPlainTensor(object)) {
            arguments[index] = THPVariable_Unpack(object);
        } else if (object != Py_None || !op.inputs[index].optional) {
            return false;
        }
    }
    return true;
}

// An undefined tensor becomes None.
inline PyObject* WrapOutputs(at::TensorList outputs) {
    pybind11::tuple results(outputs.size());
    for (size_t index = 0; index < outputs.size(); ++index) {
        PyObject* result = THPVariable_Wrap(outputs[index]);
        if (result == nullptr) {
            return nullptr;
        }
        PyTuple_SET_ITEM(results.ptr(), index, result);
    }
    return results.release().ptr();
}

}  // namespace nk

#endif
