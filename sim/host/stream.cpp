#include "stream.h"

#include <atomic>

namespace ascsim::host {
namespace {
std::atomic<TaskInterceptor> taskInterceptor{nullptr};
}

void InterceptTasks(TaskInterceptor interceptor) {
    taskInterceptor = interceptor;
}

void Submit(aclrtStream stream, Task task) {
    const TaskInterceptor interceptor = taskInterceptor;
    if (interceptor == nullptr || !interceptor(stream, task)) {
        task();
    }
}

}  // namespace ascsim::host
