// The two phases of an aclnn call: check and tile, then launch. As in CANN, InferShape plays no part.
#include "ascsim/aclnn_call.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "errors.h"
#include "host_functions.h"
#include "stream.h"

namespace ascsim::host {

// Holds a copy of the descriptor, since the caller may destroy its own before the launch.
struct Slot {
    std::string name;
    ArgumentRole role;
    std::optional<aclTensor> tensor;
    std::optional<uint64_t> stagingOffset;  // where in the workspace a strided input is made contiguous
};

// What phase one works out. Calls that differ only in their addresses share it.
struct Plan {
    std::string opType;
    std::vector<Slot> slots;
    const ChipInfo* chip = nullptr;
    KernelEntry entry = nullptr;  // null when every output is empty, and nothing is launched
    Tiling tiling;
    uint64_t workspaceBytes = 0;
};

}  // namespace ascsim::host

struct aclOpExecutor {
    std::shared_ptr<const ascsim::host::Plan> plan;
    std::vector<uint8_t*> addresses;  // of each slot's first element
};

namespace ascsim::host {
namespace {

constexpr uint64_t kStagingAlignment = 512;

bool HasOperand(const std::vector<OperandSchema>& operands, std::string_view name) {
    return std::any_of(operands.begin(), operands.end(),
                       [&](const auto& operand) { return operand.name == name; });
}

std::vector<Slot> MakeSlots(const OpSchema& schema, const Arguments& arguments) {
    std::vector<Slot> slots;
    slots.reserve(schema.inputs.size() + schema.outputs.size());
    const auto add = [&](const OperandSchema& operand, const aclTensor* tensor, ArgumentRole role) {
        const bool inPlace =
            HasOperand(role == ArgumentRole::kInput ? schema.outputs : schema.inputs, operand.name);
        Slot& slot = slots.emplace_back(Slot{operand.name, inPlace ? ArgumentRole::kInPlace : role, {}, {}});
        if (tensor != nullptr) {
            CheckTensor(*tensor, schema.type, operand.name);
            slot.tensor = *tensor;
        } else if (!operand.optional) {
            throw Failure(kNullParameter,
                          schema.type + ": the required operand " + operand.name + " is null");
        }
    };
    for (size_t index = 0; index < schema.inputs.size(); ++index) {
        add(schema.inputs[index], arguments.inputs[index], ArgumentRole::kInput);
    }
    for (size_t index = 0; index < schema.outputs.size(); ++index) {
        add(schema.outputs[index], arguments.outputs[index], ArgumentRole::kOutput);
    }
    return slots;
}

// CANN picks the binary by the required operands alone, and does not look at the dtypes of the others.
const std::string& FindBinary(const OpRecord& op, const Node& node, const ChipInfo& chip) {
    const auto& units = op.builtComputeUnits;
    if (std::find(units.begin(), units.end(), chip.computeUnit) == units.end()) {
        throw Failure(kKernelNotFound,
                      op.schema.type + " was not built for " + chip.socName + " (" + chip.computeUnit + ")");
    }
    std::string key;
    std::string described;
    const auto append = [&](const std::vector<OperandSchema>& schemas, const std::vector<Operand>& operands) {
        for (size_t index = 0; index < schemas.size(); ++index) {
            if (!schemas[index].optional) {
                const std::string dtype = DtypeName(operands[index].dtype);
                described += (key.empty() ? "" : ", ") + schemas[index].name + " " + dtype;
                key += (key.empty() ? "" : ",") + dtype;
            }
        }
    };
    append(op.schema.inputs, node.inputs);
    append(op.schema.outputs, node.outputs);
    const auto found = op.binaries.find(key);
    if (found == op.binaries.end()) {
        throw Failure(kInvalidParameter,
                      op.schema.type + ": its OpDef has no dtype combination with " + described);
    }
    return found->second;
}

bool WritesAnything(const std::vector<Slot>& slots) {
    return std::any_of(slots.begin(), slots.end(), [](const Slot& slot) {
        return slot.role != ArgumentRole::kInput && slot.tensor && slot.tensor->Elements() != 0;
    });
}

// CANN would hand any other strided tensor to the kernel as if it were contiguous. As there, the copies
// start where the size that tiling asked for ends, aligned or not.
void PlanStaging(const OpSchema& schema, Plan& call) {
    const bool autoContiguous = std::any_of(schema.inputs.begin(), schema.inputs.end(),
                                            [](const OperandSchema& input) { return input.autoContiguous; });
    for (Slot& slot : call.slots) {
        if (!slot.tensor || IsContiguous(*slot.tensor)) {
            continue;
        }
        if (slot.role != ArgumentRole::kInput || !autoContiguous) {
            throw Failure(kInvalidParameter, schema.type + ": " + slot.name + " must be contiguous");
        }
        slot.stagingOffset = call.workspaceBytes;
        call.workspaceBytes +=
            (slot.tensor->Bytes() + kStagingAlignment - 1) / kStagingAlignment * kStagingAlignment;
    }
}

uint32_t CoresFor(const Arguments& arguments, const ChipInfo& chip) {
    for (const auto* tensors : {&arguments.inputs, &arguments.outputs}) {
        for (const aclTensor* tensor : *tensors) {
            if (tensor != nullptr && tensor->usableCores != nullptr) {
                return tensor->usableCores();
            }
        }
    }
    return chip.vectorCores;
}

// CANN's array of no elements has a null address, and it refuses an attribute that has none.
void RefuseEmptyLists(const OpSchema& schema, const Node& node) {
    for (size_t index = 0; index < node.attrs.size(); ++index) {
        if (node.attrs[index].IsList() && node.attrs[index].Bytes().empty()) {
            throw Failure(kInnerNull, schema.type + ": the attribute " + schema.attrs[index].name +
                                          " is an empty list, which CANN cannot pass");
        }
    }
}

// All of a call but where its tensors lie. Two keys are equal only if their calls are.
class Key {
public:
    Key(const OpRecord& op, const Arguments& arguments, const ChipInfo& chip, uint32_t cores) {
        bytes_.reserve(1000);
        Add(op.functions.tiling, &op, &chip, cores, arguments.inputs.size(), arguments.attrs.size());
        for (const auto* tensors : {&arguments.inputs, &arguments.outputs}) {
            for (const aclTensor* tensor : *tensors) {
                Add(tensor != nullptr);
                if (tensor != nullptr) {
                    Add(tensor->dtype);
                    AddAll(tensor->dims);
                    AddAll(tensor->strides);
                }
            }
        }
        for (size_t index = 0; index < std::min(arguments.attrs.size(), op.schema.attrs.size()); ++index) {
            AddAll(MakeAttr(op.schema.attrs[index], arguments.attrs[index], op.schema.type).Bytes());
        }
    }

    const std::string& Bytes() const { return bytes_; }

private:
    template <class... Values>
    void Add(Values... values) {
        (bytes_.append(reinterpret_cast<const char*>(&values), sizeof(Values)), ...);
    }

    template <class Range>
    void AddAll(const Range& range) {
        Add(range.size());
        bytes_.append(reinterpret_cast<const char*>(range.data()), range.size() * sizeof range[0]);
    }

    std::string bytes_;
};

Plan MakePlan(const OpRecord& op, const Arguments& arguments, const ChipInfo& chip, uint32_t cores) {
    Node node = MakeNode(op.schema, arguments, false);
    RefuseEmptyLists(op.schema, node);
    Plan plan{op.schema.type, MakeSlots(op.schema, arguments), &chip, nullptr, {}, 0};
    const std::string& binary = FindBinary(op, node, chip);
    if (WritesAnything(plan.slots)) {
        plan.tiling = RunTiling(op, node, chip, cores);
        plan.entry = LoadKernel(binary);
        plan.workspaceBytes = plan.tiling.workspaceBytes;
        PlanStaging(op.schema, plan);
    }
    return plan;
}

// CANN runs tiling only for a call unlike its last 10,000, so a tiling function must depend on nothing else.
std::shared_ptr<const Plan> PlanOrRecall(const OpRecord& op, const Arguments& arguments) {
    constexpr size_t kMostCalls = 10000;
    thread_local std::unordered_map<std::string, std::shared_ptr<const Plan>> known;
    const ChipInfo& chip = ThreadChip() != nullptr ? *ThreadChip() : SelectedChip();
    const uint32_t cores = CoresFor(arguments, chip);
    const Key key(op, arguments, chip, cores);
    if (const auto found = known.find(key.Bytes()); found != known.end()) {
        return found->second;
    }
    if (known.size() == kMostCalls) {
        known.clear();
    }
    auto plan = std::make_shared<const Plan>(MakePlan(op, arguments, chip, cores));
    return known[key.Bytes()] = std::move(plan);
}

std::shared_ptr<aclOpExecutor> Prepare(const char* opType, const Arguments& arguments) {
    auto call = std::make_shared<aclOpExecutor>(aclOpExecutor{PlanOrRecall(FindOp(opType), arguments), {}});
    call->addresses.reserve(call->plan->slots.size());
    for (const auto* tensors : {&arguments.inputs, &arguments.outputs}) {
        for (const aclTensor* tensor : *tensors) {
            if (tensor != nullptr) {
                CheckTensor(*tensor, call->plan->opType, call->plan->slots[call->addresses.size()].name);
            }
            call->addresses.push_back(tensor != nullptr ? tensor->Data() : nullptr);
        }
    }
    return call;
}

// An expanded axis repeats elements that are stored once.
uint64_t StoredBytes(const aclTensor& tensor) {
    uint64_t bytes = tensor.ElementBytes();
    for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
        bytes *= tensor.strides[axis] == 0 ? 1 : tensor.dims[axis];
    }
    return bytes;
}

void Run(const aclOpExecutor& executor, uint8_t* workspace) {
    const Plan& call = *executor.plan;
    Tiling tiling = call.tiling;
    KernelLaunch launch{
        call.opType, call.chip, call.entry, {}, tiling.blockDim, tiling.key, tiling.scheduleMode == 1};
    for (const Slot& slot : call.slots) {
        uint8_t* const address = executor.addresses[launch.arguments.size()];
        KernelArgument& argument =
            launch.arguments.emplace_back(KernelArgument{slot.name, slot.role, address, 0});
        if (slot.tensor) {
            argument.bytes = slot.tensor->Bytes();
            if (slot.stagingOffset) {
                argument.data = workspace + *slot.stagingOffset;
                Gather(*slot.tensor, address, argument.data);
                RecordCopy(*call.chip, StoredBytes(*slot.tensor), argument.bytes);
            }
        }
    }
    launch.arguments.push_back({"workspace", ArgumentRole::kWorkspace, workspace, tiling.workspaceBytes});
    launch.arguments.push_back({"tiling", ArgumentRole::kTiling, tiling.data.data(), tiling.data.size()});
    try {
        RunKernel(launch);
    } catch (const KernelFault& fault) {
        throw Failure(kRuntimeError, fault.what());
    }
}

// The executors between their two phases. CANN recycles its own, so one that is used again runs whatever
// call it holds by then.
struct Prepared {
    std::mutex mutex;
    std::unordered_map<const aclOpExecutor*, std::shared_ptr<aclOpExecutor>> calls;
};

// Never destroyed: torch_npu's launch thread can outlive static destructors.
Prepared& ThePrepared() {
    static auto* prepared = new Prepared;
    return *prepared;
}

std::shared_ptr<aclOpExecutor> TakeCall(const aclOpExecutor* executor, uint64_t workspaceBytes) {
    const std::lock_guard lock(ThePrepared().mutex);
    auto& calls = ThePrepared().calls;
    const auto found = calls.find(executor);
    if (found == calls.end()) {
        throw Failure(kInvalidParameter, "the executor has been used, or did not come from phase one");
    }
    if (const Plan& call = *found->second->plan; workspaceBytes < call.workspaceBytes) {
        throw Failure(kInvalidParameter, call.opType + " needs a workspace of " +
                                             std::to_string(call.workspaceBytes) + " bytes, got " +
                                             std::to_string(workspaceBytes));
    }
    return std::move(calls.extract(found).mapped());
}

}  // namespace

aclnnStatus PrepareCall(const char* opType, std::initializer_list<const aclTensor*> inputs,
                        std::initializer_list<const void*> attrs,
                        std::initializer_list<const aclTensor*> outputs, uint64_t* workspaceSize,
                        aclOpExecutor** executor) {
    return StatusOf([&] {
        if (workspaceSize == nullptr || executor == nullptr) {
            throw Failure(kNullParameter,
                          std::string(opType) + ": workspaceSize and executor must not be null");
        }
        std::shared_ptr<aclOpExecutor> call = Prepare(opType, {inputs, attrs, outputs});
        *executor = call.get();
        *workspaceSize = call->plan->workspaceBytes;
        const std::lock_guard lock(ThePrepared().mutex);
        ThePrepared().calls.emplace(*executor, std::move(call));
    });
}

aclnnStatus LaunchCall(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream) {
    return StatusOf([&] {
        if (executor == nullptr) {
            throw Failure(kNullParameter, "the executor is null");
        }
        if (workspace == nullptr && workspaceSize != 0) {
            throw Failure(kNullParameter, "the workspace has a size but no address");
        }
        const std::shared_ptr<aclOpExecutor> call = TakeCall(executor, workspaceSize);
        if (call->plan->entry != nullptr) {
            Submit(stream, [call, workspace] { Run(*call, static_cast<uint8_t*>(workspace)); });
        }
    });
}

}  // namespace ascsim::host
