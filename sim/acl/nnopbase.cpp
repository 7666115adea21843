// libnnopbase: this, and the handles of host/acl_meta.cpp.
#include "acl/acl.h"
#include "aclnn/acl_meta.h"
#include "errors.h"
#include "registry.h"
#include "tensor.h"

uint32_t ascsim::host::UsableCores() {
    uint32_t cores = 0;
    if (aclrtGetResInCurrentThread(ACL_RT_DEV_RES_VECTOR_CORE, &cores) != ACL_SUCCESS) {
        throw Failure(kRuntimeError, "phase one needs a device, for its number of cores");
    }
    return cores;
}

// In CANN the first operator of a process, whoever's it is, does this too.
extern "C" ACL_FUNC_VISIBILITY aclnnStatus aclnnInit(const char* /*configPath*/) {
    return ascsim::host::StatusOf(ascsim::host::LoadPackagesFromEnvironment);
}
