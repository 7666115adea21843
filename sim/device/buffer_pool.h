// The state behind TPipe, TQue and TBuf on one core.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ascsim/engine.h"
#include "ordering.h"

namespace ascsim {

struct Core;

class BufferPool {
public:
    void Open(Core& core, void* pipe);
    void Close(Core& core, const void* pipe);
    void Reset(Core& core);
    void* LivePipe() const;  // refuses if there is none

    QueueRef AddQueue(Event filled, int64_t depth, int64_t buffers, int64_t bytes);
    LocalRef AddScratch(int64_t bytes);
    LocalRef Unclaimed() const;

    LocalRef Alloc(Core& core, QueueRef ref);
    void Enqueue(Core& core, QueueRef ref, const LocalRef& tensor);
    LocalRef Dequeue(Core& core, QueueRef ref);
    void Free(Core& core, QueueRef ref, const LocalRef& tensor);

    // Refuses a tensor that is unset or stale, or whose buffer the kernel does not hold.
    // An instruction's operand that was freed is only warned of: the hazard check sees any race for it.
    void RequireHeld(const LocalRef& tensor, const char* operand, bool isOperand = true) const;

    int FetchEventId(Event event, bool reserve);
    void ReleaseEventId(Event event, int64_t id);
    bool IsHandedOut(Event event, int64_t id) const;

private:
    enum class State : uint8_t { kScratch, kFree, kHeld, kQueued };

    struct Buffer {
        int64_t address;
        int64_t bytes;
        State state;
        Site changed = Site("", 0);
        int eventId = -1;  // of the flag that the last EnQue or FreeTensor set
    };

    struct Queue {
        Event filled;
        int64_t depth;
        int first;
        int count;
        int cursor = 0;
        std::vector<int> queued = {};

        Event Emptied() const { return {filled.target, filled.source}; }
    };

    int AddBuffer(int64_t bytes, State state);
    LocalRef RefTo(int buffer) const;
    Queue& Find(QueueRef ref);
    Buffer& HeldBuffer(const Queue& queue, const LocalRef& tensor);
    void Signal(Core& core, Buffer& buffer, Event event, State state);
    void Await(Core& core, Buffer& buffer, Event event);

    void* pipe_ = nullptr;
    Site opened_ = Site("", 0);
    uint16_t generation_ = 0;
    int64_t top_ = 0;
    std::vector<Buffer> buffers_;
    std::vector<Queue> queues_;
    std::array<std::array<uint8_t, kPipes>, kPipes> reservedIds_ = {};
};

}  // namespace ascsim
