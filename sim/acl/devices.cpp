#include "devices.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "registry.h"

namespace ascsim::host {
namespace {

constexpr int32_t kMaxDevices = 16;
constexpr int32_t kNoDevice = -1;

thread_local int32_t threadDevice = kNoDevice;
char contexts[kMaxDevices];  // a device's context is the address of its entry

int32_t DeviceCount() {
    const char* variable = std::getenv("ASCSIM_DEVICES");
    return std::clamp(variable != nullptr ? std::atoi(variable) : 1, 0, kMaxDevices);
}

}  // namespace

int32_t CurrentDevice() {
    if (threadDevice == kNoDevice) {
        throw Failure(kNoContext, "this thread has not set a device");
    }
    return threadDevice;
}

}  // namespace ascsim::host

using namespace ascsim::host;

const char* aclGetRecentErrMsg() {
    return TakeErrors();
}
const char* aclrtGetSocName() {
    return SelectedSoc();
}

aclError aclrtGetDeviceCount(uint32_t* count) {
    *count = DeviceCount();
    return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t deviceId) {
    return StatusOf([&] {
        if (deviceId < 0 || deviceId >= DeviceCount()) {
            throw Failure(ACL_ERROR_INVALID_PARAM, "there is no virtual device " + std::to_string(deviceId) +
                                                       ", only " + std::to_string(DeviceCount()));
        }
        threadDevice = deviceId;
    });
}

// torch_npu asks before it has set a device, so that is not reported as an error.
aclError aclrtGetDevice(int32_t* deviceId) {
    if (threadDevice == kNoDevice) {
        return kNoContext;
    }
    *deviceId = threadDevice;
    return ACL_SUCCESS;
}

ACL_API aclError aclrtGetCurrentContext(aclrtContext* context) {
    return StatusOf([&] { *context = &contexts[CurrentDevice()]; });
}

ACL_API aclError aclrtSetCurrentContext(aclrtContext context) {
    return aclrtSetDevice(context == nullptr ? kNoDevice
                                             : static_cast<int32_t>(static_cast<char*>(context) - contexts));
}

ACL_API aclError aclrtGetSysParamOpt(int /*option*/, int64_t* value) {
    *value = 0;
    return ACL_SUCCESS;
}
