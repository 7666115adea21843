// The native call path: checks, allocation, the launch and the autograd node of any described operator.
// build.py compiles it on the user's host, with every *_rules.h of op_graph/ included first.
//
// It registers kernels for the device's own dispatch keys, which take precedence over the Python kernels on
// the alias keys. It hands those any call that is refused or unusual, so it has no messages of its own.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include <atomic>
#include <cstdlib>
#include <map>

#include "autograd_node.h"
#include "normkit_cpu.h"
#include "python_arguments.h"

namespace nk {
namespace {

class CpuLauncher : public Launcher {
public:
    explicit CpuLauncher(NkCpuKernel kernel) : kernel_(kernel) {}

    bool IsOn() const override {
        const char* name = std::getenv("NORMKIT_BACKEND");
        return name == nullptr || *name == '\0' || std::string_view(name) == "cpu";
    }

    bool Launch(const Call& call, at::TensorList tensors) const override {
        c10::SmallVector<NkCpuTensor, kMostOperands> operands(tensors.size());
        for (size_t index = 0; index < tensors.size(); ++index) {
            if (tensors[index].defined() && tensors[index].numel() > 0) {
                Describe(tensors[index], operands[index]);
            }
        }
        c10::SmallVector<double, kMostOperands> attributes;
        for (size_t index = 0; index < call.attributes.size(); ++index) {
            attributes.push_back(
                std::visit(AsNumber{call.op->attributes[index].choices}, call.attributes[index]));
        }
        return kernel_(operands.data(), attributes.data(), at::get_num_threads()) == 0;
    }

private:
    struct AsNumber {
        template <class T>
        double operator()(const T& value) const {
            if constexpr (std::is_arithmetic_v<T>) {
                return static_cast<double>(value);
            } else if constexpr (std::is_same_v<T, std::string_view>) {
                return static_cast<double>(std::find(choices.begin(), choices.end(), value) -
                                           choices.begin());
            }
            return 0;
        }

        const std::vector<std::string_view>& choices;
    };

    static void Describe(const at::Tensor& tensor, NkCpuTensor& operand) {
        const at::ScalarType type = tensor.scalar_type();
        operand.data = const_cast<void*>(tensor.const_data_ptr());
        constexpr at::ScalarType kByCode[] = {at::kFloat, at::kHalf, at::kBFloat16, at::kInt, at::kLong};
        operand.dtype =
            static_cast<int32_t>(std::find(std::begin(kByCode), std::end(kByCode), type) - kByCode);
        operand.rank = static_cast<int32_t>(tensor.dim());
        std::copy_n(tensor.sizes().data(), operand.rank, operand.sizes);
        std::copy_n(tensor.strides().data(), operand.rank, operand.strides);
    }

    NkCpuKernel kernel_;
};

// A call that the description takes, whatever its tensors' memory.
struct Checked {
    Call call;
    std::optional<Recording> recording;  // if a gradient is needed
};

// Null if the call is left to Python.
std::shared_ptr<const Checked> Check(const Binding& binding, Arguments arguments, Flags needed) {
    auto checked = std::make_shared<Checked>(Checked{Call(binding.description), {}});
    if (!ReadCall(arguments, checked->call) || (needed.any() && binding.gradient == nullptr)) {
        return nullptr;
    }
    if (needed.any() && !checked->recording.emplace(binding, arguments, checked->call, needed).possible) {
        return nullptr;
    }
    return checked;
}

at::Tensor Allocate(c10::IntArrayRef sizes, Dtype dtype, at::Device device) {
    return device.is_cpu() ? at::Tensor(at::detail::empty_cpu(sizes, ScalarTypeOf(dtype)))
                           : at::empty(sizes, at::TensorOptions(device).dtype(ScalarTypeOf(dtype)));
}

// `tensors` has the inputs, and gets the outputs.
bool LaunchAndRecord(const Launcher& launcher, const Checked& checked, Flags needed, bool skipsEmpty,
                     Tensors& tensors) {
    const at::Device device = tensors.front().device();
    for (const Operand& output : checked.call.outputs) {
        const c10::IntArrayRef sizes(output.sizes.data(), output.sizes.size());
        tensors.push_back(skipsEmpty && sizes.equals({0}) ? at::Tensor()
                                                          : Allocate(sizes, output.dtype, device));
    }
    if (!launcher.Launch(checked.call, tensors)) {
        return false;
    }
    if (checked.recording) {
        Tensors inputs;
        for (size_t index = 0; index < checked.call.inputs.size(); ++index) {
            if (needed[index]) {
                inputs.push_back(tensors[index]);
            }
        }
        // This gives the outputs their history in place.
        const Finished finished{*checked.recording, tensors, checked.call.inputs.size()};
        NormkitBackward::apply(at::TensorList(inputs), &finished);
    }
    return true;
}

bool IsDisabled() {
    const char* value = std::getenv("NORMKIT_DISABLE");
    return value != nullptr && std::string_view(value) == "1";
}

std::atomic<bool> cpuPaused{false};
std::atomic<bool> npuPaused{false};

// Null if calls on this tensor's device are left to Python now.
const Launcher* LauncherFor(const Binding& binding, const at::Tensor& tensor) {
    const Launcher* launcher = tensor.is_cpu() && !cpuPaused             ? binding.cpu
                               : tensor.is_privateuseone() && !npuPaused ? binding.npu
                                                                         : nullptr;
    return launcher != nullptr && launcher->IsOn() && !IsDisabled() ? launcher : nullptr;
}

}  // namespace

bool TryToRun(const Binding& binding, Arguments arguments, Entry entry, Tensors& tensors) {
    const at::Tensor& first = arguments[0].toTensor();
    const Launcher* launcher = LauncherFor(binding, first);
    if (launcher == nullptr) {
        return false;
    }
    const bool differentiates = entry != Entry::kBelowAutograd;
    const bool records = differentiates && at::GradMode::is_enabled();
    Flags needed;
    for (const c10::IValue& argument : arguments.slice(0, binding.description.inputs.size())) {
        const at::Tensor& input =
            tensors.emplace_back(argument.isNone() ? at::Tensor() : argument.toTensor());
        if (input.defined()) {
            if (input.device() != first.device() || !LiesInItsStorage(input) ||
                (differentiates && input._fw_grad(0).defined())) {
                return false;
            }
            needed[tensors.size() - 1] = records && input.requires_grad();
        }
    }
    Key key;
    key.Add(reinterpret_cast<int64_t>(&binding));
    key.Add(static_cast<int64_t>(needed.to_ulong()));
    key.Add(arguments);
    const auto checked = Recent<Checked>(key, [&] { return Check(binding, arguments, needed); });
    if (checked == nullptr) {
        return false;
    }
    if (entry != Entry::kShortcut) {
        return LaunchAndRecord(*launcher, *checked, needed, false, tensors);
    }
    // As the dispatcher would. The sequence number ties the call to its backward in a profile.
    RECORD_FUNCTION(binding.handle.schema().name().c_str(),
                    c10::ArrayRef<const c10::IValue>(arguments.data(), arguments.size()),
                    needed.any() ? static_cast<int64_t>(at::sequence_number::peek()) : -1);
    return LaunchAndRecord(*launcher, *checked, needed, true, tensors);
}

namespace {

class Kernel : public c10::OperatorKernel {
public:
    Kernel(const Binding& binding, Entry entry) : binding_(binding), entry_(entry) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
        const Description& description = binding_.description;
        const size_t count = description.inputs.size() + TorchAttributeCount(description);
        // A mode, a subclass, a transform or a lazy negation would have a key between autograd and the
        // device.
        const c10::DispatchKey next = (keys & c10::after_autograd_keyset).highestPriorityTypeId();
        const bool plain = next == c10::DispatchKey::CPU || next == c10::DispatchKey::PrivateUse1;
        Tensors tensors;
        if (!plain || !TryToRun(binding_, torch::jit::last(*stack, count), entry_, tensors)) {
            return op.callBoxedForDispatchKey(entry_ == Entry::kAutograd
                                                  ? c10::DispatchKey::Autograd
                                                  : c10::DispatchKey::CompositeExplicitAutograd,
                                              *stack);
        }
        torch::jit::drop(*stack, count);
        for (size_t index = description.inputs.size(); index < tensors.size(); ++index) {
            stack->emplace_back(std::move(tensors[index]));
        }
    }

private:
    const Binding& binding_;
    Entry entry_;
};

void Register(const Binding& binding, c10::DispatchKey key, Entry entry) {
    // Never freed, since that would remove the kernel.
    auto* library = new torch::Library(torch::Library::IMPL, "normkit", key, __FILE__, __LINE__);
    library->impl(binding.handle.schema().name().c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(binding, entry)));
}

std::map<std::string_view, Binding*>& Bindings() {
    static auto* byType = new std::map<std::string_view, Binding*>;
    return *byType;
}

}  // namespace

// These are called with the GIL held.

// Ties a torch op, such as "normkit::row_norm", to its operator's description. Returns null if there is none.
NK_NATIVE_API Binding* NkBind(const char* name, const char* opType) {
    for (const Operator* op : Operator::All()) {
        if (op->type == std::string_view(opType)) {
            return Bindings()[op->type] =
                       new Binding{*op, c10::Dispatcher::singleton().findSchemaOrThrow(name, "")};
        }
    }
    return nullptr;
}

NK_NATIVE_API const Launcher* NkCpuLauncher(NkCpuKernel kernel) {
    return new CpuLauncher(kernel);
}

// Takes the op's calls on one kind of device. Its gradient operator must have been bound.
NK_NATIVE_API void NkServe(Binding* binding, const Launcher* launcher, bool onNpu) {
    if (const char* gradientType = binding->description.gradientType) {
        binding->gradient = Bindings()[gradientType];
    }
    (onNpu ? binding->npu : binding->cpu) = launcher;
    Register(*binding, onNpu ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU, Entry::kBelowAutograd);
    Register(*binding, onNpu ? c10::DispatchKey::AutogradPrivateUse1 : c10::DispatchKey::AutogradCPU,
             Entry::kAutograd);
}

NK_NATIVE_API void NkPause(bool onCpu, bool onNpu) {
    cpuPaused = onCpu;
    npuPaused = onNpu;
}

#ifdef NK_HAS_PYTHON

namespace {

PyObject* Shortcut(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    const auto& binding = *static_cast<const Binding*>(PyLong_AsVoidPtr(self));
    c10::SmallVector<c10::IValue, kMostOperands> arguments;
    Tensors tensors;
    bool ran = ReadPlainArguments(binding.description, {objects, static_cast<size_t>(count)}, arguments);
    if (ran) {
        const pybind11::gil_scoped_release withoutGil;
        ran = TryToRun(binding, arguments, Entry::kShortcut, tensors);
    }
    if (!ran) {
        Py_RETURN_NONE;
    }
    return WrapOutputs(at::TensorList(tensors).slice(binding.description.inputs.size()));
    END_HANDLE_TH_ERRORS
}

PyObject* AllPlain(PyObject* /*self*/, PyObject* const* objects, Py_ssize_t count) {
    const auto plain = [](PyObject* object) { return object == Py_None || IsPlainTensor(object); };
    return PyBool_FromLong(count > 0 && objects[0] != Py_None &&
                           std::all_of(objects, objects + count, plain) && IsPlainThread() && !IsDisabled());
}

// CPython stores every kind of function as this one, and casts it back by its flags.
PyCFunction Stored(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

}  // namespace

// These two make the Python functions that Shortcuts in loading.py describes.
NK_NATIVE_API PyObject* NkAllPlain() {
    static PyMethodDef method{"normkit_all_plain", Stored(AllPlain), METH_FASTCALL, nullptr};
    return PyCFunction_New(&method, nullptr);
}

NK_NATIVE_API PyObject* NkShortcut(Binding* binding) {
    static PyMethodDef method{"normkit_shortcut", Stored(Shortcut), METH_FASTCALL, nullptr};
    const auto self = pybind11::reinterpret_steal<pybind11::object>(PyLong_FromVoidPtr(binding));
    return self ? PyCFunction_New(&method, self.ptr()) : nullptr;
}

#endif

}  // namespace nk
