#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>

#include "devices.h"
#include "stream.h"

using namespace ascsim::host;

namespace {

constexpr size_t kAlignment = 512;

aclError Allocate(void** memory, size_t bytes) {
    return StatusOf([&] {
        if (bytes == 0) {
            throw Failure(ACL_ERROR_INVALID_PARAM, "cannot allocate 0 bytes");
        }
        if (posix_memalign(memory, kAlignment, bytes) != 0) {
            throw Failure(kOutOfMemory,
                          "the host has no " + std::to_string(bytes) + " bytes for the virtual NPU");
        }
    });
}

void CheckFits(size_t count, size_t capacity) {
    if (count > capacity) {
        throw Failure(ACL_ERROR_INVALID_PARAM,
                      std::to_string(count) + " bytes do not fit in " + std::to_string(capacity));
    }
}

}  // namespace

aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy /*policy*/) {
    return Allocate(devPtr, size);
}
ACL_API aclError aclrtMallocAlign32(void** devPtr, size_t size, aclrtMemMallocPolicy /*policy*/) {
    return Allocate(devPtr, size);
}
ACL_API aclError aclrtMallocHost(void** hostPtr, size_t size) {
    return Allocate(hostPtr, size);
}

aclError aclrtFree(void* devPtr) {
    std::free(devPtr);
    return ACL_SUCCESS;
}
ACL_API aclError aclrtFreeHost(void* hostPtr) {
    return aclrtFree(hostPtr);
}

ACL_API aclError aclrtGetMemInfo(int /*kind*/, size_t* free, size_t* total) {
    *free = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
    *total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind /*kind*/) {
    return StatusOf([&] {
        CheckFits(count, destMax);
        std::memmove(dst, src, count);
    });
}

ACL_API aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                                  aclrtMemcpyKind /*kind*/, aclrtStream stream) {
    return StatusOf([&] {
        CheckFits(count, destMax);
        Submit(stream, [=] { std::memmove(dst, src, count); });
    });
}

ACL_API aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count) {
    return StatusOf([&] {
        CheckFits(count, maxCount);
        std::memset(devPtr, value, count);
    });
}
