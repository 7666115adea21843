// What the call path asks of a device. The NPU's launcher is in a library of its own, which links torch_npu.
#pragma once

#include <ATen/core/Tensor.h>

#include "call.h"

#define NK_NATIVE_API extern "C" __attribute__((visibility("default")))

namespace nk {

// One operator on one kind of device. A launcher is never freed: a launch thread may use it until the end.
class Launcher {
public:
    virtual ~Launcher() = default;

    // Asked before any work is done for a call.
    virtual bool IsOn() const { return true; }

    // `tensors` has the inputs and then the outputs of a call that has passed the description's checks. An
    // absent input is undefined, and no other is empty. An output of shape [0] may be undefined. Returns
    // false, with nothing launched, to leave the call to Python.
    virtual bool Launch(const Call& call, at::TensorList tensors) const = 0;
};

}  // namespace nk
