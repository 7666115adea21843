// Streams, events and graph capture. A task is done when the call that submits it returns, so there is never
// anything to wait for, and a missing wait between two streams goes unnoticed.
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <string>
#include <vector>

#include "devices.h"
#include "stream.h"

using namespace ascsim::host;

namespace {

struct Graph {
    std::vector<Task> tasks;
    bool capturing = true;
};

// Streams and graphs are never freed: events and other streams may still point at them.
struct Stream {
    int32_t device;
    std::atomic<uint64_t> taskCount{0};
    std::atomic<pthread_t> lastSubmitter{};
    Graph* graph = nullptr;

    Graph* Capture() const { return graph != nullptr && graph->capturing ? graph : nullptr; }
};

struct Event {
    std::chrono::steady_clock::time_point recorded;
    Graph* graph = nullptr;
};

// Null is the device's default stream.
Stream& StreamOf(aclrtStream stream) {
    thread_local Stream defaultStream{};
    if (stream == nullptr) {
        defaultStream.device = CurrentDevice();
        return defaultStream;
    }
    return *static_cast<Stream*>(stream);
}

std::atomic<bool> droppingTasks{false};

bool Intercept(aclrtStream handle, Task& task) {
    if (handle == nullptr) {
        return false;  // also how the simulator is called on CPU tensors, with no device set
    }
    Stream& stream = StreamOf(handle);
    if (stream.device != CurrentDevice()) {
        throw Failure(kWrongContext, "the stream belongs to device " + std::to_string(stream.device) +
                                         ", but the current device is " + std::to_string(CurrentDevice()));
    }
    ++stream.taskCount;
    stream.lastSubmitter = pthread_self();
    if (stream.Capture() == nullptr) {
        return droppingTasks;
    }
    stream.graph->tasks.push_back(std::move(task));
    return true;
}

[[maybe_unused]] const bool kIntercepting = (InterceptTasks(Intercept), true);

}  // namespace

int32_t ascsim::host::DeviceOf(aclrtStream stream) {
    return StreamOf(stream).device;
}

aclError aclrtCreateStream(aclrtStream* stream) {
    return StatusOf([&] { *stream = new Stream{CurrentDevice()}; });
}
ACL_API aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t /*priority*/, uint32_t /*flags*/) {
    return aclrtCreateStream(stream);
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
    return StatusOf([&] {
        if (StreamOf(stream).Capture() != nullptr) {
            throw Failure(ACL_ERROR_API_NOT_SUPPORT,
                          "a stream cannot be synchronised while it is being captured");
        }
    });
}
ACL_API aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t /*timeout*/) {
    return aclrtSynchronizeStream(stream);
}

ACL_API aclError aclrtStreamQuery(aclrtStream /*stream*/, int* status) {
    *status = 0;  // complete
    return ACL_SUCCESS;
}

ACL_API aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t /*flags*/) {
    *event = new Event;
    return ACL_SUCCESS;
}
ACL_API aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flags) {
    return aclrtCreateEventWithFlag(event, flags);
}

ACL_API aclError aclrtDestroyEvent(aclrtEvent event) {
    delete static_cast<Event*>(event);
    return ACL_SUCCESS;
}

ACL_API aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
    return StatusOf([&] {
        *static_cast<Event*>(event) = {std::chrono::steady_clock::now(), StreamOf(stream).Capture()};
    });
}

// Waiting for an event of a captured stream joins the capture.
ACL_API aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
    return StatusOf([&] {
        if (Graph* graph = static_cast<Event*>(event)->graph; graph != nullptr && graph->capturing) {
            StreamOf(stream).graph = graph;
        }
    });
}

ACL_API aclError aclrtQueryEventStatus(aclrtEvent /*event*/, int* status) {
    *status = 1;  // complete
    return ACL_SUCCESS;
}

// The host's time, which says nothing about an NPU's.
ACL_API aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
    const auto elapsed = static_cast<Event*>(end)->recorded - static_cast<Event*>(start)->recorded;
    *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
    return ACL_SUCCESS;
}

ACL_API aclError aclmdlRICaptureBegin(aclrtStream stream, int /*mode*/) {
    return StatusOf([&] {
        if (stream == nullptr || StreamOf(stream).Capture() != nullptr) {
            throw Failure(ACL_ERROR_INVALID_PARAM,
                          "the default stream, or one that is being captured, cannot be captured");
        }
        StreamOf(stream).graph = new Graph;
    });
}

ACL_API aclError aclmdlRICaptureGetInfo(aclrtStream stream, int* status, void** graph) {
    Graph* capture = stream != nullptr ? StreamOf(stream).Capture() : nullptr;
    if (status != nullptr) {
        *status = capture != nullptr ? 1 : 0;
    }
    if (graph != nullptr) {
        *graph = capture;
    }
    return ACL_SUCCESS;
}

ACL_API aclError aclmdlRICaptureEnd(aclrtStream stream, void** graph) {
    return StatusOf([&] {
        Graph* capture = StreamOf(stream).Capture();
        if (capture == nullptr) {
            throw Failure(ACL_ERROR_INVALID_PARAM, "the stream is not being captured");
        }
        capture->capturing = false;
        *graph = capture;
    });
}

ACL_API aclError aclmdlRIExecuteAsync(void* graph, aclrtStream stream) {
    return StatusOf([&] {
        Submit(stream, [graph] {
            for (const Task& task : static_cast<Graph*>(graph)->tasks) {
                task();
            }
        });
    });
}

ACL_API aclError aclmdlRIDestroy(void* graph) {
    static_cast<Graph*>(graph)->tasks = {};
    return ACL_SUCCESS;
}

// The stand-in's own. `task` returns null, or the reason why it failed.
ACL_API aclError ascsim_acl_submit(aclrtStream stream, const char* (*task)(int64_t), int64_t argument) {
    return StatusOf([&] {
        Submit(stream, [task, argument] {
            if (const char* reason = task(argument)) {
                throw Failure(kRuntimeError, reason);
            }
        });
    });
}

// While this is on, no task runs, so that the host's share of a launch can be timed.
ACL_API void ascsim_acl_drop_tasks(bool dropping) {
    droppingTasks = dropping;
}

ACL_API uint64_t ascsim_acl_task_count(aclrtStream stream) {
    return stream != nullptr ? StreamOf(stream).taskCount.load() : 0;
}

ACL_API pthread_t ascsim_acl_last_submitter(aclrtStream stream) {
    return stream != nullptr ? StreamOf(stream).lastSubmitter.load() : pthread_t{};
}
