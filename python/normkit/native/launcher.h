// What the call path asks of a device. The NPU's launcher is in a library of its own, which links torch_npu.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "call.h"

#define NK_NATIVE_API extern "C" __attribute__((visibility("default")))

namespace nk {

constexpr size_t kMostOperands = 20;

// Where an operand lies, in elements. An absent input and an output of shape [0] have no storage.
struct Memory {
    void* storage = nullptr;
    int64_t offset = 0;
    int64_t storageElements = 0;
};

// A call that has passed its description's checks, and has no empty input.
struct Work {
    std::shared_ptr<const Call> call;
    c10::SmallVector<Memory, kMostOperands> memory;  // of the inputs and then the outputs

    const Operand& OperandAt(size_t index) const {
        return index < call->inputs.size() ? call->inputs[index] : call->outputs[index - call->inputs.size()];
    }
};

// One operator on one kind of device. A launcher is never freed: a launch thread may use it until the end.
class Launcher {
public:
    virtual ~Launcher() = default;

    // Asked before any work is done for a call.
    virtual bool IsOn() const { return true; }

    virtual bool CanRead(const at::Tensor& /*input*/) const { return true; }

    // Runs on the current device, whose allocator is given. Returns false, with nothing launched, to leave
    // the call to Python.
    virtual bool Launch(const Work& work, c10::Allocator& allocator) const = 0;
};

}  // namespace nk
