// libnnopbase: this, and the handles of host/acl_meta.cpp.
#include "aclnn/acl_meta.h"
#include "errors.h"
#include "registry.h"

// In CANN the first operator of a process, whoever's it is, does this too.
extern "C" ACL_FUNC_VISIBILITY aclnnStatus aclnnInit(const char* /*configPath*/) {
    return ascsim::host::StatusOf(ascsim::host::LoadPackagesFromEnvironment);
}
