// One vector core. Instructions take effect in program order; the core works out in which orders the
// chip might have run them, and when.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "buffer_pool.h"
#include "ordering.h"
#include "timeline.h"
#include "unified_buffer.h"

namespace ascsim {

class Chip;

// Registers that outlast an instruction, and a kernel too.
struct Modes {
    bool isCounter = false;
    std::array<uint64_t, 2> mask = {UINT64_MAX, UINT64_MAX};
    Element atomicAdd = {Type::kOther, 0};
    std::optional<uint32_t> accumulator;  // the bits of ReduceSum's last sum
    Site counterSite = Site("", 0);
    Site atomicSite = Site("", 0);
};

struct Core {
    Core(Chip& owner, uint16_t number, UnifiedBuffer& memory);

    // Refuses an operand that is not held, not aligned or not within its buffer.
    void RequireValid(const LocalRef& tensor, const Footprint& footprint, const char* operand,
                      int64_t alignment = kBlockBytes);

    // Starts an instruction, checking its accesses to the Unified Buffer against all earlier ones.
    Stamp Issue(Pipe pipe, const LocalAccess* accesses, size_t count);
    Stamp Issue(Pipe pipe, const LocalAccess& access) { return Issue(pipe, &access, 1); }
    bool Follows(Pipe pipe, const Stamp& earlier) const;

    // Charges for one basic block of the kernel's own code.
    void EnterBlock(const void* address);
    void SpendScalar(double cycles);
    // Runs an issued instruction: for a known time, or as Timeline::Occupy does.
    void Execute(const Stamp& stamp, double cycles);
    void Occupy(const Stamp& stamp, double start, double free, double landed, double conflictCycles = 0);

    // With `orders` false the sync keeps its place in the pairing but vouches for nothing.
    void SetFlag(Event event, int64_t id, bool orders = true);
    void WaitFlag(Event event, int64_t id, bool orders = true);
    void Barrier(Pipe pipe);
    void Handoff(Event event);  // a set and its wait, on a flag of their own

    // The checks at the kernel's end.
    void Finish();

    Chip& chip;
    const Settings& settings;
    const uint16_t index;
    UnifiedBuffer& ub;
    Site site = Site("the kernel", 0);
    const char* call = "";
    Modes modes;
    BufferPool buffers;
    Ordering ordering;
    Timeline timeline;
    std::vector<Clock> seenOfCores;  // through cross-core flags
    std::optional<bool> mayCrossSync;
    bool typeIsForKey = false;
    std::map<std::tuple<Pipe, Pipe, int64_t>, std::string> flagSetters;  // while listing syncs
    uintptr_t polledAddress = 0;
    uint64_t polls = 0;
    int tilingReads = 0;

private:
    struct Flag {
        Clock clock;
        double fires;
        Site site;
    };

    Flag Raise(Event event);
    void Lower(Event event, const Flag& flag);
    void CheckAgainst(Pipe other, Pipe pipe, const LocalAccess& access);

    std::array<std::array<std::array<std::optional<Flag>, kEventIds>, kPipes>, kPipes> flags_;
    std::unordered_set<const void*> fetchedBlocks_;
    bool isFetching_ = false;
};

}  // namespace ascsim
