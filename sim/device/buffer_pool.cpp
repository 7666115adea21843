#include "buffer_pool.h"

#include "chip.h"
#include "fault.h"

namespace ascsim {
namespace {

constexpr size_t kMostBuffers = 64;

int64_t Capacity() {
    return static_cast<int64_t>(RunningCore().chip.model.unifiedBufferBytes);
}

template <typename Action>
auto OnQueue(const char* call, const Site& site, Action&& action) {
    return OnCore(call, site, [&](Core& core) {
        core.SpendScalar(core.settings.queue_call_cycles);
        return action(core);
    });
}

}  // namespace

void BufferPool::Open(Core& core, void* pipe) {
    if (pipe_ != nullptr) {
        Alarm(Check::kQueue,
              Text("a kernel may have one TPipe at a time, and the one from ", opened_, " lives"));
        Reset(core);  // the newer one hands out the same memory and event ids again
    }
    pipe_ = pipe;
    opened_ = core.site;
}

void BufferPool::Close(Core& core, const void* pipe) {
    if (pipe_ == pipe) {
        core.site = opened_;
        Reset(core);
        core.Barrier(Pipe::kAll);
        pipe_ = nullptr;
    }
}

void BufferPool::Reset(Core& core) {
    for (const Queue& queue : queues_) {
        for (int index = queue.first; index < queue.first + queue.count; ++index) {
            Buffer& buffer = buffers_[index];
            if (buffer.state == State::kFree) {
                Await(core, buffer, queue.Emptied());
            } else {
                Alarm(Check::kQueue,
                      Text("a buffer is leaked: it was last used at ", buffer.changed, " and never freed"),
                      buffer.changed);
            }
        }
    }
    buffers_.clear();
    queues_.clear();
    reservedIds_ = {};
    top_ = 0;
    ++generation_;
}

void* BufferPool::LivePipe() const {
    if (pipe_ == nullptr) {
        Refuse(Check::kQueue, "this needs a TPipe, and none is alive");
    }
    return pipe_;
}

int BufferPool::AddBuffer(int64_t bytes, State state) {
    LivePipe();
    if (bytes <= 0) {
        Alarm(Check::kField, Text("len is ", bytes, ", but a buffer must have at least one byte"));
    }
    bytes = RoundUpToBlock(std::max<int64_t>(bytes, 0));
    if (top_ + bytes > Capacity()) {
        Refuse(Check::kBounds,
               Text("the buffers need ", top_ + bytes, " bytes, and the Unified Buffer has ", Capacity()));
    }
    if (buffers_.size() == kMostBuffers) {
        Refuse(Check::kQueue, Text("a kernel may have at most ", kMostBuffers, " buffers"));
    }
    buffers_.push_back({top_, bytes, state});
    top_ += bytes;
    return static_cast<int>(buffers_.size()) - 1;
}

LocalRef BufferPool::RefTo(int buffer) const {
    const Buffer& found = buffers_[buffer];
    return {found.address, found.address, found.address + found.bytes, static_cast<int16_t>(buffer),
            generation_};
}

QueueRef BufferPool::AddQueue(Event filled, int64_t depth, int64_t buffers, int64_t bytes) {
    if (buffers < 1) {
        Refuse(Check::kField, Text("num is ", buffers, ", but a queue needs at least one buffer"));
    }
    queues_.push_back({filled, depth, static_cast<int>(buffers_.size()), static_cast<int>(buffers)});
    for (int64_t added = 0; added < buffers; ++added) {
        AddBuffer(bytes, State::kFree);
    }
    return {static_cast<int16_t>(queues_.size() - 1), generation_};
}

LocalRef BufferPool::AddScratch(int64_t bytes) {
    return RefTo(AddBuffer(bytes, State::kScratch));
}

LocalRef BufferPool::Unclaimed() const {
    const int64_t end = Capacity() - 128;  // CANN keeps a message slot at the top
    if (top_ >= end) {
        Refuse(Check::kBounds, "TPipe's buffers leave no room in the Unified Buffer for its scratch");
    }
    return {top_, top_, end, LocalRef::kNoBuffer, generation_};
}

BufferPool::Queue& BufferPool::Find(QueueRef ref) {
    if (ref.index < 0 || ref.generation != generation_) {
        Refuse(Check::kQueue, "the queue has no buffers: InitBuffer is missing, or its TPipe was reset");
    }
    return queues_[ref.index];
}

void BufferPool::RequireHeld(const LocalRef& tensor, const char* operand, bool isOperand) const {
    if (tensor.buffer == LocalRef::kUnset) {
        Refuse(Check::kQueue, Text(operand, " has no buffer: InitBuffer, AllocTensor or Get is missing"));
    }
    if (tensor.buffer == LocalRef::kNoBuffer) {
        return;
    }
    if (tensor.generation != generation_) {
        Alarm(Check::kQueue, Text(operand, " belongs to a TPipe that has since been reset or destroyed"));
        return;
    }
    const Buffer& buffer = buffers_[tensor.buffer];
    if (buffer.state == State::kFree || buffer.state == State::kQueued) {
        const bool isFree = buffer.state == State::kFree;
        (isFree && isOperand ? Warn : Alarm)(
            Check::kQueue,
            Text(operand, isFree ? " was freed at " : " has been in its queue since ", buffer.changed),
            buffer.changed);
    }
}

BufferPool::Buffer& BufferPool::HeldBuffer(const Queue& queue, const LocalRef& tensor) {
    if (tensor.generation != generation_ || tensor.buffer < queue.first ||
        tensor.buffer >= queue.first + queue.count) {
        Refuse(Check::kQueue, "the tensor is not from this queue");
    }
    RequireHeld(tensor, "the tensor", false);
    return buffers_[tensor.buffer];
}

void BufferPool::Signal(Core& core, Buffer& buffer, Event event, State state) {
    buffer.eventId = FetchEventId(event, true);
    buffer.state = state;
    buffer.changed = core.site;
    core.SetFlag(event, buffer.eventId);
}

void BufferPool::Await(Core& core, Buffer& buffer, Event event) {
    if (buffer.eventId >= 0) {
        core.WaitFlag(event, buffer.eventId);
        ReleaseEventId(event, buffer.eventId);
    }
    buffer.eventId = -1;
    buffer.state = State::kHeld;
    buffer.changed = core.site;
}

LocalRef BufferPool::Alloc(Core& core, QueueRef ref) {
    Queue& queue = Find(ref);
    for (int tried = 0; tried < queue.count; ++tried) {
        const int index = queue.first + queue.cursor;
        queue.cursor = (queue.cursor + 1) % queue.count;
        if (buffers_[index].state == State::kFree) {
            Await(core, buffers_[index], queue.Emptied());
            return RefTo(index);
        }
    }
    Refuse(Check::kDeadlock,
           Text("none of the queue's ", queue.count, " buffers is free, so it would spin for ever"));
}

void BufferPool::Enqueue(Core& core, QueueRef ref, const LocalRef& tensor) {
    Queue& queue = Find(ref);
    Buffer& buffer = HeldBuffer(queue, tensor);
    if (static_cast<int64_t>(queue.queued.size()) == queue.depth) {
        Refuse(Check::kQueue, Text("the queue is full: its depth is ", queue.depth));
    }
    queue.queued.push_back(tensor.buffer);
    Signal(core, buffer, queue.filled, State::kQueued);
}

LocalRef BufferPool::Dequeue(Core& core, QueueRef ref) {
    Queue& queue = Find(ref);
    if (queue.queued.empty()) {
        Refuse(Check::kQueue, "the queue is empty");
    }
    const int index = queue.queued.front();
    queue.queued.erase(queue.queued.begin());
    Await(core, buffers_[index], queue.filled);
    return RefTo(index);
}

void BufferPool::Free(Core& core, QueueRef ref, const LocalRef& tensor) {
    const Queue& queue = Find(ref);
    Signal(core, HeldBuffer(queue, tensor), queue.Emptied(), State::kFree);
}

int BufferPool::FetchEventId(Event event, bool reserve) {
    LivePipe();
    uint8_t& reserved = reservedIds_[Index(event.source)][Index(event.target)];
    const int id = __builtin_ctz(~static_cast<unsigned>(reserved));
    if (id >= kEventIds) {
        Refuse(Check::kEvent,
               Text("all ", kEventIds, " ids of ", event, " are taken, by queue buffers or AllocEventID"));
    }
    reserved |= (reserve ? 1U : 0U) << id;
    return id;
}

void BufferPool::ReleaseEventId(Event event, int64_t id) {
    RequireField("the event id", id, kEventIds - 1);
    uint8_t& reserved = reservedIds_[Index(event.source)][Index(event.target)];
    if (((reserved >> id) & 1U) == 0) {
        Alarm(Check::kEvent, Text("id ", id, " of ", event, " is not allocated"));
    }
    reserved &= ~(1U << id);
}

bool BufferPool::IsHandedOut(Event event, int64_t id) const {
    const unsigned reserved = reservedIds_[Index(event.source)][Index(event.target)];
    return ((reserved >> id) & 1U) != 0 || id == __builtin_ctz(~reserved);
}

void OpenPipe(void* pipe, Site site) {
    OnCore("TPipe", site, [&](Core& core) { core.buffers.Open(core, pipe); });
}

void ClosePipe(void* pipe) {
    OnCore("~TPipe", RunningCore().site, [&](Core& core) { core.buffers.Close(core, pipe); });
}

void ResetPipe(Site site) {
    OnQueue("Reset", site, [](Core& core) {
        core.buffers.Reset(core);
        core.modes = {};
    });
}

void* CurrentPipe(Site site) {
    return OnCore("GetTPipePtr", site, [](Core& core) { return core.buffers.LivePipe(); });
}

QueueRef InitQueue(Event filled, int64_t depth, int64_t buffers, int64_t bytes, Site site) {
    return OnQueue("InitBuffer", site,
                   [&](Core& core) { return core.buffers.AddQueue(filled, depth, buffers, bytes); });
}

LocalRef InitScratch(int64_t bytes, Site site) {
    return OnQueue("InitBuffer", site, [&](Core& core) { return core.buffers.AddScratch(bytes); });
}

LocalRef SliceScratch(const LocalRef& whole, int64_t offset, int64_t bytes, Site site) {
    return OnCore("Get", site, [&](Core& core) {
        core.buffers.RequireHeld(whole, "the TBuf");
        if (offset % kBlockBytes != 0) {
            Refuse(Check::kAlignment, Text("bufOffset is ", offset, ", not a multiple of 32 bytes"));
        }
        if (offset < 0 || bytes < 0 || offset + bytes > whole.end - whole.address) {
            Refuse(Check::kBounds, Text("asks for bytes ", offset, " to ", offset + bytes, " of a TBuf of ",
                                        whole.end - whole.address));
        }
        const int64_t address = whole.address + offset;
        return LocalRef{address, address, address + RoundUpToBlock(bytes), whole.buffer, whole.generation};
    });
}

LocalRef UnclaimedBuffer(const char* call, Site site) {
    return OnCore(call, site, [](Core& core) { return core.buffers.Unclaimed(); });
}

LocalRef AllocTensor(QueueRef queue, Site site) {
    return OnQueue("AllocTensor", site, [&](Core& core) { return core.buffers.Alloc(core, queue); });
}

void EnQue(QueueRef queue, const LocalRef& tensor, Site site) {
    OnQueue("EnQue", site, [&](Core& core) { core.buffers.Enqueue(core, queue, tensor); });
}

LocalRef DeQue(QueueRef queue, Site site) {
    return OnQueue("DeQue", site, [&](Core& core) { return core.buffers.Dequeue(core, queue); });
}

void FreeTensor(QueueRef queue, const LocalRef& tensor, Site site) {
    OnQueue("FreeTensor", site, [&](Core& core) { core.buffers.Free(core, queue, tensor); });
}

int8_t FetchEventId(Event event, bool reserve, Site site) {
    return OnCore(reserve ? "AllocEventID" : "FetchEventID", site,
                  [&](Core& core) { return static_cast<int8_t>(core.buffers.FetchEventId(event, reserve)); });
}

void ReleaseEventId(Event event, int64_t id, Site site) {
    OnCore("ReleaseEventID", site, [&](Core& core) { core.buffers.ReleaseEventId(event, id); });
}

}  // namespace ascsim
