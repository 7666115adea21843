// Streams. Work runs on the thread that submits it, unless its stream is being captured into a graph.
#pragma once

#include <functional>

#include "acl/acl_base.h"
#include "ascsim/export.h"

namespace ascsim::host {

using Task = std::function<void()>;

ASCSIM_HOST_API void Submit(aclrtStream stream, Task task);

// Returns true after taking the task for later. The ACL runtime installs one when it is loaded.
using TaskInterceptor = bool (*)(aclrtStream stream, Task& task);
ASCSIM_HOST_API void InterceptTasks(TaskInterceptor interceptor);

}  // namespace ascsim::host
