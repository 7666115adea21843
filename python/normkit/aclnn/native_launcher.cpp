// Launches any aclnn operator through torch_npu's task queue. native_launcher.py compiles it on the user's
// host.
//
// torch_npu's own macro for this ignores the status of phase one, and finds a library by a search path that
// is read too early for us. So the functions come from Python, by address, and no CANN library is linked.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "torch_npu/csrc/core/npu/NPUFormat.h"
#include "torch_npu/csrc/core/npu/NPUStream.h"
#include "torch_npu/csrc/framework/OpCommand.h"

namespace {

using Tensors = c10::List<std::optional<at::Tensor>>;
using Destroy = int (*)(const void*);

constexpr int64_t kPrivateFormat = -1;
constexpr int kFormatNd = 2;

// One operator. The addresses are in the order that native_launcher.py gives them.
struct Binding {
    std::string name;
    std::string attrKinds;
    struct Functions {
        void* prepare;
        int (*launch)(void* workspace, uint64_t workspaceSize, void* executor, void* stream);
        void* (*createTensor)(const int64_t* dims, uint64_t rank, int dtype, const int64_t* strides,
                              int64_t offset, int format, const int64_t* storageDims, uint64_t storageRank,
                              void* storage);
        void* (*createBoolArray)(const bool*, uint64_t);
        void* (*createIntArray)(const int64_t*, uint64_t);
        void* (*createFloatArray)(const float*, uint64_t);
        Destroy destroyTensor;
        Destroy destroyBoolArray;
        Destroy destroyIntArray;
        Destroy destroyFloatArray;
    } functions;
};

// The arguments of aclnn<Op>GetWorkspaceSize, and the handles among them.
//
// Each operator has its own signature. On Linux, on x86-64 and on AArch64, doubles are passed in eight
// registers of their own, and everything else in order, in 8-byte registers and stack slots that the caller
// clears up. So one call with all the doubles and then all the other words suits every such signature.
class Arguments {
public:
    Arguments() = default;
    Arguments(const Arguments&) = delete;
    Arguments& operator=(const Arguments&) = delete;
    ~Arguments() { DestroyHandles(); }

    void AddWord(uint64_t word) { words_.at(wordCount_++) = word; }
    void AddPointer(const void* pointer) { AddWord(reinterpret_cast<uint64_t>(pointer)); }
    void AddReal(double real) { reals_.at(realCount_++) = real; }
    void AddHandle(void* handle, Destroy destroy) {
        TORCH_CHECK(handle != nullptr, "CANN could not create an aclnn argument");
        handles_.emplace_back(handle, destroy);
        AddPointer(handle);
    }

    int Call(void* function) const {
        return Call(function, std::make_index_sequence<kMaxReals>(), std::make_index_sequence<kMaxWords>());
    }

    void DestroyHandles() {
        for (const auto& [handle, destroy] : handles_) {
            destroy(handle);
        }
        handles_.clear();
    }

private:
#if !defined(__linux__) || !(defined(__x86_64__) || defined(__aarch64__))
#error "the calling convention is known only for Linux on x86-64 and AArch64"
#endif
    static constexpr size_t kMaxReals = 8;
    static constexpr size_t kMaxWords = 32;

    template <size_t... kReal, size_t... kWord>
    int Call(void* function, std::index_sequence<kReal...>, std::index_sequence<kWord...>) const {
        using Function = int (*)(decltype(kReal + 0.0)..., decltype(uint64_t{kWord})...);
        return reinterpret_cast<Function>(function)(reals_[kReal]..., words_[kWord]...);
    }

    std::array<double, kMaxReals> reals_{};
    std::array<uint64_t, kMaxWords> words_{};
    size_t realCount_ = 0;
    size_t wordCount_ = 0;
    c10::SmallVector<std::pair<void*, Destroy>, 16> handles_;
};

int AclDtype(at::ScalarType dtype) {
    static constexpr std::pair<at::ScalarType, int> kCodes[] = {
        {at::kBFloat16, 27}, {at::kFloat, 0}, {at::kHalf, 1}, {at::kChar, 2},    {at::kInt, 3},
        {at::kByte, 4},      {at::kShort, 6}, {at::kLong, 9}, {at::kDouble, 11}, {at::kBool, 12}};
    for (const auto& [type, code] : kCodes) {
        if (type == dtype) {
            return code;
        }
    }
    C10_THROW_ERROR(TypeError, c10::str("CANN operators cannot take ", dtype));
}

// NCHW, NHWC, ND, NDHWC, NCDHW and NCL.
bool HasPlainFormat(const at::Tensor& tensor) {
    const int64_t format = at_npu::native::get_npu_format(tensor);
    return format <= kFormatNd || format == 27 || format == 30 || format == 47;
}

// Returns false if one of them has a private format.
bool AddTensors(const Tensors& tensors, const Binding::Functions& acl, Arguments& arguments) {
    for (const std::optional<at::Tensor>& tensor : tensors.vec()) {
        if (!tensor) {
            arguments.AddPointer(nullptr);
            continue;
        }
        if (!HasPlainFormat(*tensor)) {
            return false;
        }
        const auto storageElements = static_cast<int64_t>(tensor->storage().nbytes() / tensor->itemsize());
        arguments.AddHandle(
            acl.createTensor(tensor->sizes().data(), tensor->dim(), AclDtype(tensor->scalar_type()),
                             tensor->strides().data(), tensor->storage_offset(), kFormatNd, &storageElements,
                             1, const_cast<void*>(tensor->storage().data())),
            acl.destroyTensor);
    }
    return true;
}

template <class Element, class Source>
void* CreateArray(void* (*create)(const Element*, uint64_t), const Source*& source, int64_t count) {
    const auto elements = std::make_unique<Element[]>(count);
    std::copy_n(source, count, elements.get());
    source += count;
    return create(elements.get(), count);
}

// A list is its length in `integers`, followed by its elements in `integers` or `reals`.
void AddAttrs(const Binding& op, const int64_t* integers, const double* reals, const std::string* texts,
              Arguments& arguments) {
    const Binding::Functions& acl = op.functions;
    for (const char kind : op.attrKinds) {
        if (kind == 'f') {
            arguments.AddReal(*reals++);
        } else if (kind == 's') {
            arguments.AddPointer((texts++)->c_str());
        } else if (const int64_t integer = *integers++; kind == 'i') {
            arguments.AddWord(integer);
        } else if (kind == 'B') {
            arguments.AddHandle(CreateArray(acl.createBoolArray, integers, integer), acl.destroyBoolArray);
        } else if (kind == 'I') {
            arguments.AddHandle(CreateArray(acl.createIntArray, integers, integer), acl.destroyIntArray);
        } else {
            arguments.AddHandle(CreateArray(acl.createFloatArray, reals, integer), acl.destroyFloatArray);
        }
    }
}

at::Device DeviceOf(const Tensors& inputs, const Tensors& outputs) {
    for (const Tensors* tensors : {&inputs, &outputs}) {
        for (size_t index = 0; index < tensors->size(); ++index) {
            if (const std::optional<at::Tensor> tensor = tensors->get(index)) {
                return tensor->device();
            }
        }
    }
    C10_THROW_ERROR(ValueError, "an aclnn call needs a tensor");
}

// Never freed: the launch thread may hold it until the process ends.
int64_t Bind(std::string name, std::string attrKinds, c10::IntArrayRef addresses) {
    TORCH_CHECK(addresses.size() * sizeof(int64_t) == sizeof(Binding::Functions));
    auto* op = new Binding{std::move(name), std::move(attrKinds), {}};
    std::memcpy(&op->functions, addresses.data(), sizeof op->functions);
    return reinterpret_cast<int64_t>(op);
}

// Returns the status of phase one, or kPrivateFormat.
int64_t Launch(int64_t binding, const Tensors& inputs, c10::IntArrayRef integers, c10::ArrayRef<double> reals,
               std::vector<std::string> texts, const Tensors& outputs) {
    const auto* op = reinterpret_cast<const Binding*>(binding);
    const at::Device device = DeviceOf(inputs, outputs);
    const c10::DeviceGuard onDevice(device);
    // This comes first because it gives a new thread its device, which phase one asks for its cores. The
    // guard does not: torch_npu takes such a thread to be on device 0 already.
    void* stream = c10_npu::getCurrentNPUStream().stream(false);  // false: do not wait for the task queue

    const auto arguments = std::make_shared<Arguments>();
    if (!AddTensors(inputs, op->functions, *arguments)) {
        return kPrivateFormat;
    }
    // CANN may keep the address of a string attribute until the launch.
    const auto keptTexts = std::make_shared<std::vector<std::string>>(std::move(texts));
    AddAttrs(*op, integers.data(), reals.data(), keptTexts->data(), *arguments);
    if (!AddTensors(outputs, op->functions, *arguments)) {
        return kPrivateFormat;
    }
    uint64_t workspaceSize = 0;
    void* executor = nullptr;
    arguments->AddPointer(&workspaceSize);
    arguments->AddPointer(&executor);
    if (const int status = arguments->Call(op->functions.prepare); status != 0) {
        return status;
    }

    // The allocator hands this block out again only to later work on the same stream, so it may be freed
    // before the launch. The task must hold no tensor: dropping one on the launch thread can need the GIL.
    const at::Tensor workspace =
        at::empty({static_cast<int64_t>(workspaceSize)}, at::TensorOptions(device).dtype(at::kByte));
    at_npu::native::OpCommand::RunOpApi(op->name, [op, arguments, keptTexts, address = workspace.data_ptr(),
                                                   workspaceSize, executor, stream] {
        const int status = op->functions.launch(address, workspaceSize, executor, stream);
        arguments->DestroyHandles();
        return status;
    });
    return 0;
}

}  // namespace

TORCH_LIBRARY(normkit_launcher, library) {
    library.def("bind", Bind);
    library.def("launch", Launch);
}
