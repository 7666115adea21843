// How many cores a device or a stream may use. Tiling sees the limit of the stream that its thread last
// named to aclrtUseStreamResInCurrentThread, whichever stream the launch then goes to.
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "devices.h"
#include "registry.h"

using namespace ascsim::host;

namespace {

// A device, or a stream. The default stream is null, so its device tells it from the others'.
using Owner = std::pair<int32_t, std::optional<aclrtStream>>;

Owner OwnerOf(aclrtStream stream) {
    return {DeviceOf(stream), stream};
}

std::mutex limitsMutex;
std::map<std::pair<Owner, aclrtDevResLimitType>, uint32_t> limits;
thread_local std::optional<Owner> namedStream;

uint32_t AllCores(aclrtDevResLimitType type) {
    if (type != ACL_RT_DEV_RES_CUBE_CORE && type != ACL_RT_DEV_RES_VECTOR_CORE) {
        throw Failure(ACL_ERROR_INVALID_PARAM, "a core limit is of cube cores or of vector cores");
    }
    return SelectedChip().vectorCores / (type == ACL_RT_DEV_RES_CUBE_CORE ? 2 : 1);
}

// A stream's own limit holds even where its device's is lower.
uint32_t Limit(const Owner& owner, aclrtDevResLimitType type) {
    const std::lock_guard lock(limitsMutex);
    for (const Owner& candidate : {owner, Owner{owner.first, std::nullopt}}) {
        if (const auto found = limits.find({candidate, type}); found != limits.end()) {
            return found->second;
        }
    }
    return AllCores(type);
}

void SetLimit(const Owner& owner, aclrtDevResLimitType type, uint32_t cores) {
    if (cores > AllCores(type)) {
        throw Failure(ACL_ERROR_INVALID_PARAM, "a limit of " + std::to_string(cores) +
                                                   " cores is above the chip's " +
                                                   std::to_string(AllCores(type)));
    }
    const std::lock_guard lock(limitsMutex);
    limits[{owner, type}] = cores;
}

void ResetLimits(const Owner& owner) {
    const std::lock_guard lock(limitsMutex);
    limits.erase({owner, ACL_RT_DEV_RES_CUBE_CORE});
    limits.erase({owner, ACL_RT_DEV_RES_VECTOR_CORE});
}

}  // namespace

ACL_API aclError aclrtGetDeviceResLimit(int32_t deviceId, aclrtDevResLimitType type, uint32_t* value) {
    return StatusOf([&] { *value = Limit({deviceId, std::nullopt}, type); });
}
ACL_API aclError aclrtSetDeviceResLimit(int32_t deviceId, aclrtDevResLimitType type, uint32_t value) {
    return StatusOf([&] { SetLimit({deviceId, std::nullopt}, type, value); });
}
ACL_API aclError aclrtResetDeviceResLimit(int32_t deviceId) {
    return StatusOf([&] { ResetLimits({deviceId, std::nullopt}); });
}

ACL_API aclError aclrtGetStreamResLimit(aclrtStream stream, aclrtDevResLimitType type, uint32_t* value) {
    return StatusOf([&] { *value = Limit(OwnerOf(stream), type); });
}
ACL_API aclError aclrtSetStreamResLimit(aclrtStream stream, aclrtDevResLimitType type, uint32_t value) {
    return StatusOf([&] { SetLimit(OwnerOf(stream), type, value); });
}
ACL_API aclError aclrtResetStreamResLimit(aclrtStream stream) {
    return StatusOf([&] { ResetLimits(OwnerOf(stream)); });
}

ACL_API aclError aclrtUseStreamResInCurrentThread(aclrtStream stream) {
    return StatusOf([&] { namedStream = OwnerOf(stream); });
}
ACL_API aclError aclrtUnuseStreamResInCurrentThread(aclrtStream stream) {
    return StatusOf([&] {
        if (namedStream == OwnerOf(stream)) {
            namedStream.reset();
        }
    });
}
aclError aclrtGetResInCurrentThread(aclrtDevResLimitType type, uint32_t* value) {
    return StatusOf(
        [&] { *value = Limit(namedStream.value_or(Owner{CurrentDevice(), std::nullopt}), type); });
}
