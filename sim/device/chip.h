// One launch: its cores, the memory that they share, and the order in which they are simulated.
#pragma once

#include <array>
#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core.h"
#include "exclusive_use.h"
#include "fiber.h"
#include "global_memory.h"
#include "launch.h"
#include "report.h"
#include "scalar_cache.h"

namespace ascsim {

class Chip {
public:
    Chip(const KernelLaunch& kernel, Settings chosen);
    Chip(const Chip&) = delete;
    Chip& operator=(const Chip&) = delete;
    ~Chip();

    void Run();

    // Pauses the running core until no other is much earlier than `time`, so that cores book shared
    // bandwidth in the order in which the chip would see their requests.
    void AwaitTurn(double time);

    // The two halves of a barrier among all cores.
    void Arrive(Core& core, int64_t flag, const Clock& clock, double time);
    void AwaitAll(Core& core, int64_t flag, bool orders);

    void Fail(const char* message) { fault_ = message; }
    [[noreturn]] void Abandon();

    const KernelLaunch& launch;
    const ChipInfo& model;
    const Settings settings;
    MemorySystem timing;
    GlobalMemory memory;
    ScalarCaches scalarCaches;
    TaintOrigins origins;
    Report report;
    Stamp unordered;  // the earlier instruction of the hazard that ended the launch
    Stamp sought;     // in a replay: the instruction at which to stop and name the callers
    bool keyWasTested = false;
    bool keyWasMatched = false;

    static constexpr int kCrossCoreFlags = 16;

private:
    enum class Status : uint8_t { kRunnable, kWaiting, kDone };

    struct Slot {
        std::unique_ptr<Core> core;
        Fiber* fiber;
        Status status = Status::kRunnable;
        double time = 0;
        std::array<uint64_t, kCrossCoreFlags> arrivals = {};
        std::array<uint64_t, kCrossCoreFlags> waits = {};
    };

    struct Round {
        std::vector<Clock> clocks;
        size_t arrived = 0;
        size_t left = 0;
        double time = 0;
        Site site = Site("", 0);
    };

    struct CrossCoreFlag {
        uint64_t firstRound = 0;
        std::deque<Round> rounds;
    };

    static void RunCore();
    Slot* PickNext();
    Round& RoundOf(int64_t flag, uint64_t number);
    void CheckEnd();
    void AlarmAtEnd(Check check, const std::string& reason);

    std::vector<uint8_t*> addresses_;
    std::vector<Slot> slots_;
    std::array<CrossCoreFlag, kCrossCoreFlags> flags_;
    double turnEnds_ = 0;
    std::optional<std::string> fault_;
};

Core& RunningCore();

// Every call from a kernel comes through here. A fault leaves by abandoning the core's stack, since an
// exception could not pass a kernel's destructors.
template <typename Action>
auto OnCore(const char* call, const Site& site, Action&& action) {
    Core& core = RunningCore();
    core.call = call;
    core.site = site;
    try {
        ExclusiveUse::Poll();
        return action(core);
    } catch (const std::exception& fault) {
        core.chip.Fail(fault.what());
    }
    core.chip.Abandon();
}

}  // namespace ascsim
