// The stand-in ACL runtime: enough for torch_npu and for a C caller of aclnn. Device memory is host memory,
// and all virtual devices are the one simulated chip.
#pragma once

#include <cstdint>

#include "acl/acl.h"
#include "errors.h"

#define ACL_API extern "C" ACL_FUNC_VISIBILITY

namespace ascsim::host {

constexpr aclError kNoContext = 107002;
constexpr aclError kWrongContext = 107003;
constexpr aclError kOutOfMemory = 207001;

// Throws if this thread has set none.
int32_t CurrentDevice();
int32_t DeviceOf(aclrtStream stream);

}  // namespace ascsim::host
