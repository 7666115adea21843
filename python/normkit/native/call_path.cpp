// The native call path: checks, allocation, the launch and the autograd node of any described operator.
// build.py compiles it on the user's host, with every *_rules.h of op_graph/ included first.
//
// It registers kernels for the device's own dispatch keys, which take precedence over the Python kernels on
// the alias keys. It hands those any call that is refused or unusual, so it has no messages of its own.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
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

    bool Launch(const Work& work, c10::Allocator& /*allocator*/) const override {
        const Call& call = *work.call;
        c10::SmallVector<NkCpuTensor, kMostOperands> operands(work.memory.size());
        for (size_t index = 0; index < operands.size(); ++index) {
            if (work.memory[index].storage != nullptr) {
                Describe(work.OperandAt(index), work.memory[index], operands[index]);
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
            } else if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
                return value.empty() ? -1 : static_cast<double>(value[0]);
            }
            return 0;
        }

        const std::vector<std::string_view>& choices;
    };

    static void Describe(const Operand& operand, const Memory& memory, NkCpuTensor& tensor) {
        const at::ScalarType type = ScalarTypeOf(operand.dtype);
        tensor.data = static_cast<char*>(memory.storage) + memory.offset * c10::elementSize(type);
        constexpr at::ScalarType kByCode[] = {at::kFloat, at::kHalf, at::kBFloat16, at::kInt, at::kLong};
        tensor.dtype =
            static_cast<int32_t>(std::find(std::begin(kByCode), std::end(kByCode), type) - kByCode);
        tensor.rank = static_cast<int32_t>(operand.sizes.size());
        std::copy(operand.sizes.begin(), operand.sizes.end(), tensor.sizes);
        std::copy(operand.strides.begin(), operand.strides.end(), tensor.strides);
    }

    NkCpuKernel kernel_;
};

// A call that the description takes, whatever its tensors' memory.
struct Checked {
    Call call;
    std::optional<Recording> recording;  // if a gradient is needed
    Flags allocated;                     // the outputs that are made as tensors
    Flags unseen;                        // those that the caller does not read
};

// Null if the call is left to Python.
std::shared_ptr<const Checked> Check(const Binding& binding, Arguments arguments, Flags needed, Entry entry) {
    auto checked = std::make_shared<Checked>(Checked{Call(binding.description), {}, {}, {}});
    const Call& call = checked->call;
    const bool forFunction = entry == Entry::kFunction;
    if (!ReadCall(arguments, forFunction ? binding.paddedAt : c10::ArrayRef<int32_t>(), checked->call) ||
        ((needed.any() || forFunction) && binding.gradient == nullptr)) {
        return nullptr;
    }
    for (size_t index = 0; index < call.outputs.size(); ++index) {
        checked->allocated[index] = entry < Entry::kShortcut || call.outputs[index].sizes != NoOutput();
    }
    if (needed.any() && !checked->recording.emplace(binding, arguments, call, needed).possible) {
        return nullptr;
    }
    if (forFunction) {
        const Flags results =
            Differentiable(Backward(call, binding.gradient->description, {}, Flags().set()));
        checked->unseen = checked->allocated & ~results;
        checked->allocated &= needed.any() ? Flags().set() : results;
    }
    return checked->allocated.any() ? checked : nullptr;
}

at::Tensor Allocate(const Operand& output, at::Device device) {
    const at::ScalarType type = ScalarTypeOf(output.dtype);
    return device.is_cpu() ? at::Tensor(at::detail::empty_cpu(output.sizes, type))
                           : at::empty(output.sizes, at::TensorOptions(device).dtype(type));
}

Memory MemoryOf(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.numel() == 0) {
        return {};
    }
    return {const_cast<void*>(tensor.storage().data()), tensor.storage_offset(),
            static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize())};
}

// A tensor on an NPU costs the host a fifth of a whole call, so the outputs that no one reads share raw
// memory.
c10::DataPtr PlaceUnseen(Flags unseen, c10::Allocator& allocator, Work& work) {
    constexpr size_t kAlignment = 512;
    const std::vector<Operand>& outputs = work.call->outputs;
    size_t starts[kMostOperands + 1] = {0};
    for (size_t index = 0; index < outputs.size(); ++index) {
        const size_t bytes =
            outputs[index].sizes.Elements() * c10::elementSize(ScalarTypeOf(outputs[index].dtype));
        starts[index + 1] = starts[index] + (unseen[index] ? (bytes / kAlignment + 1) * kAlignment : 0);
    }
    c10::DataPtr scratch = allocator.allocate(starts[outputs.size()]);
    for (size_t index = 0; index < outputs.size(); ++index) {
        if (unseen[index]) {
            work.memory[work.call->inputs.size() + index] = {
                static_cast<char*>(scratch.get()) + starts[index], 0, outputs[index].sizes.Elements()};
        }
    }
    return scratch;
}

// Gives the outputs their history in place.
void Record(const Checked& checked, Flags needed, Tensors& tensors) {
    const std::vector<Operand>& given = checked.call.inputs;
    Tensors inputs;
    for (size_t index = 0; index < given.size(); ++index) {
        if (needed[index]) {
            inputs.push_back(tensors[index]);
        }
    }
    // The node's edges lead to the inputs as they came, which spares the backward a node for each view.
    for (const size_t index : checked.recording->saved) {
        if (index < given.size() && tensors[index].sizes().size() != given[index].sizes.size()) {
            tensors[index] = tensors[index].view(given[index].sizes);
        }
    }
    const Finished finished{*checked.recording, tensors, given.size()};
    NormkitBackward::apply(at::TensorList(inputs), &finished);
    for (size_t index = given.size(); index < tensors.size(); ++index) {
        if (checked.unseen[index - given.size()]) {
            tensors[index].reset();
        }
    }
}

// `tensors` has the inputs, and gets the outputs.
bool LaunchAndRecord(const Launcher& launcher, const std::shared_ptr<const Checked>& checked, Flags needed,
                     Tensors& tensors) {
    const Call& call = checked->call;
    const at::Device device = tensors.front().device();
    const c10::DeviceGuard onDevice(device);
    c10::Allocator* allocator = nullptr;  // torch_npu may have been given another than it has registered
    for (size_t index = 0; index < call.outputs.size(); ++index) {
        tensors.emplace_back();
        if (checked->allocated[index]) {
            tensors.back() = Allocate(call.outputs[index], device);
            allocator = tensors.back().storage().allocator();
        }
    }
    Work work{{checked, &call}, {}};
    std::transform(tensors.begin(), tensors.end(), std::back_inserter(work.memory), MemoryOf);
    const c10::DataPtr scratch = checked->unseen.any() && needed.none()
                                     ? PlaceUnseen(checked->unseen, *allocator, work)
                                     : c10::DataPtr();
    if (!launcher.Launch(work, *allocator)) {
        return false;
    }
    if (checked->recording) {
        Record(*checked, needed, tensors);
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
            if (input.device() != first.device() || !LiesInItsStorage(input) || !launcher->CanRead(input) ||
                (binding.followsLayout && !input.is_contiguous()) ||
                (differentiates && input._fw_grad(0).defined())) {
                return false;
            }
            needed[tensors.size() - 1] = records && input.requires_grad();
        }
    }
    Key key;
    key.Add(reinterpret_cast<int64_t>(&binding));
    key.Add(static_cast<int64_t>(needed.to_ulong()));
    key.Add(static_cast<int64_t>(entry));
    key.Add(arguments);
    const auto checked = Recent<Checked>(key, [&] { return Check(binding, arguments, needed, entry); });
    if (checked == nullptr) {
        return false;
    }
    if (entry < Entry::kShortcut) {
        return LaunchAndRecord(*launcher, checked, needed, tensors);
    }
    // As the dispatcher would. The sequence number ties the call to its backward in a profile.
    RECORD_FUNCTION(binding.handle.schema().name().c_str(),
                    c10::ArrayRef<const c10::IValue>(arguments.data(), arguments.size()),
                    needed.any() ? static_cast<int64_t>(at::sequence_number::peek()) : -1);
    return LaunchAndRecord(*launcher, checked, needed, tensors);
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
NK_NATIVE_API Binding* NkBind(const char* name, const char* opType, const int32_t* paddedAt,
                              bool followsLayout) {
    for (const Operator* op : Operator::All()) {
        if (op->type == std::string_view(opType)) {
            return Bindings()[op->type] =
                       new Binding{*op,
                                   c10::Dispatcher::singleton().findSchemaOrThrow(name, ""),
                                   {paddedAt, paddedAt + op->inputs.size()},
                                   followsLayout};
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

// The input padded and permuted, if it then has an axis for each of `order`.
at::Tensor InOrder(const at::Tensor& input, int32_t paddedAt, c10::IntArrayRef order) {
    Operand padded{{},
                   Dims(input.sizes().begin(), input.sizes().end()),
                   Dims(input.strides().begin(), input.strides().end())};
    PadAxes(padded, order.size(), paddedAt);
    if (padded.sizes.size() != order.size()) {
        return input;
    }
    if ((input.requires_grad() && at::GradMode::is_enabled()) || input._fw_grad(0).defined()) {
        return (input.sizes().equals(padded.sizes) ? input : input.view(padded.sizes)).permute(order);
    }
    at::DimVector sizes;
    at::DimVector strides;
    for (const int64_t axis : order) {
        sizes.push_back(padded.sizes[axis]);
        strides.push_back(padded.strides[axis]);
    }
    // It shares the memory and the version counter, as a view does, at a fraction of the cost.
    at::Tensor alias = input.tensor_data();
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return alias;
}

// As run_on_rows in functional/layout.py does.
bool TryInOrder(const Binding& binding, c10::SmallVectorImpl<c10::IValue>& arguments, c10::IntArrayRef order,
                Tensors& tensors) {
    const size_t inputCount = binding.description.inputs.size();
    for (size_t index = 0; index < inputCount; ++index) {
        if (arguments[index].isTensor()) {
            arguments[index] = InOrder(arguments[index].toTensor(), binding.paddedAt[index], order);
        }
    }
    if (!TryToRun(binding, arguments, Entry::kFunction, tensors)) {
        return false;
    }
    at::DimVector back(order.size());
    for (size_t axis = 0; axis < order.size(); ++axis) {
        back[order[axis]] = static_cast<int64_t>(axis);
    }
    std::for_each(tensors.begin() + inputCount, tensors.end(),
                  [&](at::Tensor& output) { output = output.defined() ? output.permute(back) : output; });
    return true;
}

PyObject* Shortcut(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    const auto& binding = *static_cast<const Binding*>(PyLong_AsVoidPtr(self));
    c10::SmallVector<c10::IValue, kMostOperands> arguments;
    Tensors tensors;
    bool ran =
        count > 0 && ReadPlainArguments(binding.description, {objects + 1, objects + count}, arguments);
    if (ran) {
        at::DimVector order;
        for (Py_ssize_t axis = 0; PyList_Check(objects[0]) && axis < PyList_GET_SIZE(objects[0]); ++axis) {
            order.push_back(PyLong_AsLong(PyList_GET_ITEM(objects[0], axis)));
        }
        const Entry entry = objects[0] == Py_True ? Entry::kFunction : Entry::kShortcut;
        const pybind11::gil_scoped_release withoutGil;
        ran = order.empty() ? TryToRun(binding, arguments, entry, tensors)
                            : TryInOrder(binding, arguments, order, tensors);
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

PyObject* IsUsual(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
    const bool mayBeCast = count > 0 && THPVariable_CheckExact(objects[0]) &&
                           !THPVariable_Unpack(objects[0]).is_cpu() &&
                           !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastPrivateUse1);
    return AllPlain(self, objects, mayBeCast ? 0 : count);
}

// CPython stores every kind of function as this one, and casts it back by its flags.
PyCFunction Stored(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

}  // namespace

// These two make the Python functions that Shortcuts in loading.py describes.
NK_NATIVE_API PyObject* NkTest(int which) {
    static PyMethodDef methods[] = {{"normkit_all_plain", Stored(AllPlain), METH_FASTCALL, nullptr},
                                    {"normkit_is_usual", Stored(IsUsual), METH_FASTCALL, nullptr}};
    return PyCFunction_New(&methods[which], nullptr);
}

NK_NATIVE_API PyObject* NkShortcut(Binding* binding) {
    static PyMethodDef method{"normkit_shortcut", Stored(Shortcut), METH_FASTCALL, nullptr};
    const auto self = pybind11::reinterpret_steal<pybind11::object>(PyLong_FromVoidPtr(binding));
    return self ? PyCFunction_New(&method, self.ptr()) : nullptr;
}

#endif

}  // namespace nk
