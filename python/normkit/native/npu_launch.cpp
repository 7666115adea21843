// Launches any described operator through aclnn and torch_npu's task queue. build.py compiles it on the
// user's host, with the op package's signatures in NK_SIGNATURES.
//
// torch_npu's own macro for this may ignore the status of phase one, and finds a library by a search path
// that is read too early for us. So the functions come from Python, by address, and no CANN library is
// linked.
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

bool IsDense(const Operand& operand) {
    int64_t stride = 1;
    for (size_t axis = operand.sizes.size(); axis-- > 0; stride *= operand.sizes[axis]) {
        if (operand.sizes[axis] != 1 && operand.strides[axis] != stride) {
            return false;
        }
    }
    return true;
}

// The arguments of one call, which own their handles. A queued task holds these and no tensor: dropping a
// tensor on the launch thread can need the GIL.
class AclnnArguments {
public:
    explicit AclnnArguments(const AclnnFunctions& acl) : acl_(acl) {}
    AclnnArguments(const AclnnArguments&) = delete;
    AclnnArguments& operator=(const AclnnArguments&) = delete;
    ~AclnnArguments() { Clear(); }

    c10::ArrayRef<Argument> All() const { return arguments_; }

    void Describe(const Work& work) {
        const Call& call = *work.call;
        const Description& op = *call.op;
        c10::SmallVector<int64_t, 64> views;
        for (size_t index = 0; index < op.inputs.size(); ++index) {
            const Operand& input = call.inputs[index];
            const bool inPlace = op.viewRule != nullptr && !IsDense(input) && op.viewRule(call, input.name);
            views.push_back(inPlace ? static_cast<int64_t>(input.sizes.size()) : 0);
            if (inPlace) {
                views.append(input.sizes.begin(), input.sizes.end());
                views.append(input.strides.begin(), input.strides.end());
                AddTensor(input.dtype, SpanOf(input), 1, work.memory[index]);
            } else if (input.Present()) {
                AddTensor(input.dtype, input.sizes, input.strides, work.memory[index]);
            } else {
                arguments_.emplace_back(Tensor{nullptr});
            }
        }
        for (size_t index = 0; index < op.attributes.size(); ++index) {
            if (op.attributes[index].role == AttributeRole::kViews) {
                (*this)(views);
            } else {
                std::visit(*this, call.attributes[index]);
            }
        }
        for (size_t index = op.inputs.size(); index < work.memory.size(); ++index) {
            const Operand& output = work.OperandAt(index);
            AddTensor(output.dtype, output.sizes, output.strides, work.memory[index]);
        }
    }

    void operator()(bool value) { arguments_.emplace_back(std::in_place_type<Bool>, value); }
    void operator()(int64_t value) { arguments_.emplace_back(std::in_place_type<Int>, value); }
    void operator()(double value) { arguments_.emplace_back(std::in_place_type<Float>, value); }
    void operator()(std::string_view literal) { arguments_.emplace_back(const_cast<Str>(literal.data())); }
    void operator()(c10::IntArrayRef values) {
        AddHandle<ListInt>(values.empty() ? acl_.createIntArray(&kEmptyList, 1)
                                          : acl_.createIntArray(values.data(), values.size()));
    }
    void operator()(const std::vector<bool>& values) {
        const c10::SmallVector<bool, 32> unpacked(values.begin(), values.end());
        AddHandle<ListBool>(acl_.createBoolArray(unpacked.data(), unpacked.size()));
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

    void AddTensor(Dtype dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides, const Memory& memory) {
        AddHandle<Tensor>(acl_.createTensor(sizes.data(), sizes.size(), static_cast<aclDataType>(dtype),
                                            strides.data(), memory.offset, ACL_FORMAT_ND,
                                            &memory.storageElements, 1, memory.storage));
    }

    const AclnnFunctions& acl_;
    c10::SmallVector<Argument, 24> arguments_;
};

// The description's checks have passed, so tiling can refuse only a size or stride beyond the kernel's reach.
bool IsWithinEveryLimit(const Call& call) {
    constexpr int64_t kSmallestLimit = int64_t{1} << 26;
    const auto small = [](const Operand& operand) {
        return operand.sizes.Elements() <= kSmallestLimit && SpanOf(operand) <= kSmallestLimit;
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

    // NCHW, NHWC, ND, NDHWC, NCDHW and NCL. Python converts a private format.
    bool CanRead(const at::Tensor& input) const override {
        const int64_t format = at_npu::native::get_npu_format(input);
        return format <= ACL_FORMAT_ND || format == 27 || format == 30 || format == 47;
    }

    bool Launch(const Work& work, c10::Allocator& allocator) const override {
        // This comes first because it gives a new thread its device, which phase one asks for its cores. A
        // device guard does not: torch_npu takes such a thread to be on device 0 already.
        aclrtStream stream =
            c10_npu::getCurrentNPUStream().stream(false);  // false: do not wait for the task queue
        TORCH_CHECK(UseCoreLimit(acl_.isNewToCaller, stream) == 0,
                    "CANN did not take the stream's core limit");
        // An error on the queue's thread is raised by some later call, and stops the queue for good. So phase
        // one goes there only where it cannot be refused: CANN has found the operator, and no limit is near.
        if (tilesInQueue_ && found_ && IsWithinEveryLimit(*work.call)) {
            Enqueue(stream, [this, work = std::make_shared<Work>(work), stream] {
                return RunBothPhases(*work, stream);
            });
            return true;
        }
        const auto arguments = std::make_shared<AclnnArguments>(acl_);
        arguments->Describe(work);
        Prepared prepared;
        if (signature_.prepare(acl_.prepare, arguments->All(), prepared) != 0) {
            acl_.takeErrorText();  // Python makes the call again, and reports its text.
            return false;
        }
        found_ = true;
        // The allocator hands this block out again only to later work on the same stream, so it may be freed
        // before the launch.
        const c10::DataPtr workspace = allocator.allocate(prepared.workspaceSize);
        Enqueue(stream, [this, arguments, prepared, address = workspace.get(), stream] {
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

    int32_t RunBothPhases(const Work& work, aclrtStream stream) const {
        AclnnArguments arguments(acl_);
        arguments.Describe(work);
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
