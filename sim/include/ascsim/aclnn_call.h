// What the generated aclnn entry points call.
#pragma once

#include <initializer_list>

#include "aclnn/acl_meta.h"
#include "ascsim/export.h"

namespace ascsim::host {

// Operands and attributes are in OpDef order. An attribute is a pointer to an int64_t, a double or a bool, a
// C string, or an acl array; null stands for its default.
ASCSIM_HOST_API aclnnStatus PrepareCall(const char* opType, std::initializer_list<const aclTensor*> inputs,
                                        std::initializer_list<const void*> attrs,
                                        std::initializer_list<const aclTensor*> outputs,
                                        uint64_t* workspaceSize, aclOpExecutor** executor);

// Consumes the executor, unless it refuses the workspace.
ASCSIM_HOST_API aclnnStatus LaunchCall(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                       aclrtStream stream);

}  // namespace ascsim::host
