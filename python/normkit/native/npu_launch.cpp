// Launches any described operator through aclnn and torch_npu's task queue. build.py compiles it on the
// user's host, with the op package's signatures in NK_SIGNATURES.
//
// torch_npu's own macro for this may ignore the status of phase one, and finds a library by a search path
// that is read too early for us. So the functions come from Python, by address, and no CANN library is
// linked.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "launcher.h"
#include "torch_npu/csrc/core/npu/NPUFormat.h"
#include "torch_npu/csrc/core/npu/NPUStream.h"
#include "torch_npu/csrc/core/npu/NPUWorkspaceAllocator.h"
#include "torch_npu/csrc/framework/OpCommand.h"
#include "views.h"

// As in aclnn/acl_meta.h, which torch_npu does not ship.
struct aclBoolArray;
struct aclIntArray;
struct aclOpExecutor;
struct aclTensor;

namespace nk {

// The fields are in the order in which loading.py gives their addresses.
struct AclnnFunctions {
    void* prepare;
    int32_t (*launch)(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream);
    aclTensor* (*createTensor)(const int64_t* dims, uint64_t rank, aclDataType dtype, const int64_t* strides,
                               int64_t offset, aclFormat format, const int64_t* storageDims,
                               uint64_t storageRank, void* storage);
    aclBoolArray* (*createBoolArray)(const bool* values, uint64_t size);
    aclIntArray* (*createIntArray)(const int64_t* values, uint64_t size);
    int32_t (*destroyTensor)(const aclTensor* tensor);
    int32_t (*destroyBoolArray)(const aclBoolArray* array);
    int32_t (*destroyIntArray)(const aclIntArray* array);
    const char* (*takeErrorText)();
    // The last three are null where torch_npu has no core limits.
    int32_t (*useStreamLimit)(aclrtStream stream);
    bool (*isNewToCaller)(aclrtStream stream);
    bool (*isNewToQueue)(aclrtStream stream);
};

namespace {

// The parameter types of aclnn<Op>GetWorkspaceSize, as NK_SIGNATURES names them.
using Tensor = const aclTensor*;
using Bool = bool;
using Int = int64_t;
using Float = double;
using Str = char*;
using ListBool = const aclBoolArray*;
using ListInt = const aclIntArray*;
using Argument = std::variant<Tensor, Bool, Int, Float, Str, ListBool, ListInt>;

struct Prepared {
    uint64_t workspaceSize = 0;
    aclOpExecutor* executor = nullptr;
};

template <class... Parameters, size_t... kIndex>
int32_t PrepareAs(void* function, c10::ArrayRef<Argument> arguments, Prepared& prepared,
                  std::index_sequence<kIndex...>) {
    const auto prepare = reinterpret_cast<int32_t (*)(Parameters..., uint64_t*, aclOpExecutor**)>(function);
    return prepare(std::get<Parameters>(arguments[kIndex])..., &prepared.workspaceSize, &prepared.executor);
}

template <class... Parameters>
int32_t Prepare(void* function, c10::ArrayRef<Argument> arguments, Prepared& prepared) {
    TORCH_CHECK(arguments.size() == sizeof...(Parameters), "the op package is of another version of normkit");
    return PrepareAs<Parameters...>(function, arguments, prepared, std::index_sequence_for<Parameters...>());
}

struct Signature {
    std::string_view opType;
    int32_t (*prepare)(void* function, c10::ArrayRef<Argument> arguments, Prepared& prepared);
};

#define NK_SIGNATURE(opType, ...) {#opType, Prepare<__VA_ARGS__>},
constexpr Signature kSignatures[] = {NK_SIGNATURES};

// The arguments of one call, which own their handles. A queued task holds these and no tensor: dropping a
// tensor on the launch thread can need the GIL.
class AclnnArguments {
public:
    explicit AclnnArguments(const AclnnFunctions& acl) : acl_(acl) {}
    AclnnArguments(const AclnnArguments&) = delete;
    AclnnArguments& operator=(const AclnnArguments&) = delete;
    ~AclnnArguments() { Clear(); }

    c10::ArrayRef<Argument> All() const { return arguments_; }

    void AddAbsent() { arguments_.emplace_back(Tensor{nullptr}); }

    // As torch_npu would describe a tensor of shape [0], which has no address.
    void AddEmpty(Dtype dtype) {
        const int64_t size = 0;
        const int64_t stride = 1;
        AddHandle<Tensor>(acl_.createTensor(&size, 1, static_cast<aclDataType>(dtype), &stride, 0,
                                            ACL_FORMAT_ND, &size, 1, nullptr));
    }

    void AddTensor(const at::Tensor& tensor, Dtype dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
        const auto storageElements = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
        AddHandle<Tensor>(acl_.createTensor(sizes.data(), sizes.size(), static_cast<aclDataType>(dtype),
                                            strides.data(), tensor.storage_offset(), ACL_FORMAT_ND,
                                            &storageElements, 1, const_cast<void*>(tensor.storage().data())));
    }

    void operator()(bool value) { arguments_.emplace_back(std::in_place_type<Bool>, value); }
    void operator()(int64_t value) { arguments_.emplace_back(std::in_place_type<Int>, value); }
    void operator()(double value) { arguments_.emplace_back(std::in_place_type<Float>, value); }
    void operator()(std::string_view literal) { arguments_.emplace_back(const_cast<Str>(literal.data())); }
    void operator()(const std::vector<int64_t>& values) {
        AddList<int64_t, ListInt>(acl_.createIntArray,
                                  values.empty() ? std::vector<int64_t>{kEmptyList} : values);
    }
    void operator()(const std::vector<bool>& values) {
        AddList<bool, ListBool>(acl_.createBoolArray, values);
    }

    void Clear() {
        for (const Argument& argument : arguments_) {
            if (const auto* tensor = std::get_if<Tensor>(&argument);
                tensor != nullptr && *tensor != nullptr) {
                acl_.destroyTensor(*tensor);
            } else if (const auto* integers = std::get_if<ListInt>(&argument)) {
                acl_.destroyIntArray(*integers);
            } else if (const auto* flags = std::get_if<ListBool>(&argument)) {
                acl_.destroyBoolArray(*flags);
            }
        }
        arguments_.clear();
    }

private:
    template <class Handle>
    void AddHandle(Handle handle) {
        TORCH_CHECK(handle != nullptr, "CANN could not create an aclnn argument");
        arguments_.emplace_back(std::in_place_type<Handle>, handle);
    }

    // The copy unpacks a vector of bools.
    template <class Element, class Handle, class Create>
    void AddList(Create create, const std::vector<Element>& values) {
        const c10::SmallVector<Element, 64> elements(values.begin(), values.end());
        AddHandle<Handle>(create(elements.data(), elements.size()));
    }

    const AclnnFunctions& acl_;
    c10::SmallVector<Argument, 24> arguments_;
};

// NCHW, NHWC, ND, NDHWC, NCDHW and NCL.
bool HasPlainFormat(const at::Tensor& tensor) {
    const int64_t format = at_npu::native::get_npu_format(tensor);
    return format <= ACL_FORMAT_ND || format == 27 || format == 30 || format == 47;
}

// Returns false if an input has a private format.
bool AddArguments(const Call& call, at::TensorList tensors, AclnnArguments& arguments) {
    const Description& op = *call.op;
    std::vector<int64_t> views;
    for (size_t index = 0; index < op.inputs.size(); ++index) {
        const at::Tensor& tensor = tensors[index];
        const Operand& input = call.inputs[index];
        if (!tensor.defined()) {
            arguments.AddAbsent();
        } else if (!HasPlainFormat(tensor)) {
            return false;
        } else if (op.viewRule != nullptr && !tensor.is_contiguous() &&
                   op.viewRule(call, op.inputs[index].name)) {
            arguments.AddTensor(tensor, input.dtype, SpanOf(input), 1);
            views.push_back(tensor.dim());
            views.insert(views.end(), input.sizes.begin(), input.sizes.end());
            views.insert(views.end(), input.strides.begin(), input.strides.end());
            continue;
        } else {
            arguments.AddTensor(tensor, input.dtype, tensor.sizes(), tensor.strides());
        }
        views.push_back(0);
    }
    for (size_t index = 0; index < op.attributes.size(); ++index) {
        if (op.attributes[index].role == AttributeRole::kViews) {
            arguments(views);
        } else {
            std::visit(arguments, call.attributes[index]);
        }
    }
    for (size_t index = 0; index < op.outputs.size(); ++index) {
        const at::Tensor& tensor = tensors[op.inputs.size() + index];
        if (tensor.defined()) {
            arguments.AddTensor(tensor, call.outputs[index].dtype, tensor.sizes(), tensor.strides());
        } else {
            arguments.AddEmpty(call.outputs[index].dtype);
        }
    }
    return true;
}

// The description's checks have passed, so tiling can refuse only a size or stride beyond the kernel's reach.
bool IsWithinEveryLimit(const Call& call) {
    constexpr int64_t kSmallestLimit = int64_t{1} << 26;
    const auto small = [](const Operand& operand) {
        return operand.sizes.Elements() <= kSmallestLimit &&
               (operand.strides.empty() || SpanOf(operand) <= kSmallestLimit);
    };
    return std::all_of(call.inputs.begin(), call.inputs.end(), small) &&
           std::all_of(call.outputs.begin(), call.outputs.end(), small);
}

class NpuLauncher : public Launcher {
public:
    NpuLauncher(const Signature& signature, const AclnnFunctions& acl, bool tilesInQueue)
        : name_("aclnn" + std::string(signature.opType)),
          signature_(signature),
          acl_(acl),
          tilesInQueue_(tilesInQueue) {}

    bool Launch(const Call& call, at::TensorList tensors) const override {
        const at::Device device = tensors.front().device();
        const c10::DeviceGuard onDevice(device);
        // This comes first because it gives a new thread its device, which phase one asks for its cores. The
        // guard does not: torch_npu takes such a thread to be on device 0 already.
        aclrtStream stream =
            c10_npu::getCurrentNPUStream().stream(false);  // false: do not wait for the task queue
        TORCH_CHECK(UseCoreLimit(acl_.isNewToCaller, stream) == 0,
                    "CANN did not take the stream's core limit");
        const auto arguments = std::make_shared<AclnnArguments>(acl_);
        if (!AddArguments(call, tensors, *arguments)) {
            return false;
        }
        // An error on the queue's thread is raised by some later call, and stops the queue for good. So phase
        // one goes there only where it cannot be refused: CANN has found the operator, and no limit is near.
        if (tilesInQueue_ && found_ && IsWithinEveryLimit(call)) {
            Enqueue(stream, [this, arguments, stream] { return RunBothPhases(*arguments, stream); });
            return true;
        }
        Prepared prepared;
        if (signature_.prepare(acl_.prepare, arguments->All(), prepared) != 0) {
            acl_.takeErrorText();  // Python makes the call again, and reports its text.
            return false;
        }
        found_ = true;
        // The allocator hands this block out again only to later work on the same stream, so it may be freed
        // before the launch.
        const at::Tensor workspace = at::empty({static_cast<int64_t>(prepared.workspaceSize)},
                                               at::TensorOptions(device).dtype(at::kByte));
        Enqueue(stream, [this, arguments, prepared, address = workspace.data_ptr(), stream] {
            return RunPhaseTwo(*arguments, prepared, address, stream);
        });
        return true;
    }

private:
    // Tiling sees the core limit of the stream that its thread last named to CANN. torch_npu remembers which
    // that is, for its own operators too, so it must be the one to say when another is named.
    int32_t UseCoreLimit(bool (*isNew)(aclrtStream), aclrtStream stream) const {
        return isNew != nullptr && isNew(stream) ? acl_.useStreamLimit(stream) : 0;
    }

    template <class Task>
    void Enqueue(aclrtStream stream, Task task) const {
        at_npu::native::OpCommand::RunOpApi(name_, [this, stream, task = std::move(task)] {
            const int32_t status = UseCoreLimit(acl_.isNewToQueue, stream);
            return status != 0 ? status : task();
        });
    }

    int32_t RunBothPhases(AclnnArguments& arguments, aclrtStream stream) const {
        Prepared prepared;
        if (const int32_t status = signature_.prepare(acl_.prepare, arguments.All(), prepared); status != 0) {
            return status;
        }
        if (prepared.workspaceSize == 0) {
            return RunPhaseTwo(arguments, prepared, nullptr, stream);
        }
        // torch_npu keeps one such workspace for each stream, for use on this thread.
        const at::Tensor workspace = at_npu::native::allocate_workspace(prepared.workspaceSize, stream);
        return RunPhaseTwo(arguments, prepared, const_cast<void*>(workspace.storage().data()), stream);
    }

    int32_t RunPhaseTwo(AclnnArguments& arguments, const Prepared& prepared, void* workspace,
                        aclrtStream stream) const {
        const int32_t status = acl_.launch(workspace, prepared.workspaceSize, prepared.executor, stream);
        arguments.Clear();
        return status;
    }

    std::string name_;
    const Signature& signature_;
    AclnnFunctions acl_;
    bool tilesInQueue_;
    mutable std::atomic<bool> found_{false};
};

}  // namespace

// Returns null if the op package lacks the operator.
NK_NATIVE_API const Launcher* NkNpuLauncher(const char* opType, const AclnnFunctions* functions,
                                            bool tilesInQueue) {
    for (const Signature& signature : kSignatures) {
        if (signature.opType == opType) {
            return new NpuLauncher(signature, *functions, tilesInQueue);
        }
    }
    return nullptr;
}

}  // namespace nk
