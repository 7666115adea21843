// How many cores a device or a stream may use, which npugraph_ex asks before each replay. It is always all.
#include "devices.h"
#include "registry.h"

using namespace ascsim::host;

namespace {

constexpr int kCubeCores = 0;  // aclrtDevResLimitType
constexpr int kVectorCores = 1;

uint32_t CoreCount(int type) {
    if (type != kCubeCores && type != kVectorCores) {
        throw Failure(ACL_ERROR_INVALID_PARAM, "a core limit is of cube cores or of vector cores");
    }
    return SelectedChip().vectorCores / (type == kCubeCores ? 2 : 1);
}

}  // namespace

ACL_API aclError aclrtGetDeviceResLimit(int32_t /*deviceId*/, int type, uint32_t* value) {
    return StatusOf([&] { *value = CoreCount(type); });
}

ACL_API aclError aclrtGetStreamResLimit(aclrtStream /*stream*/, int type, uint32_t* value) {
    return StatusOf([&] { *value = CoreCount(type); });
}
