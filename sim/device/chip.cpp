#include "chip.h"

#include <cfenv>
#include <cstdlib>
#include <limits>
#include <optional>
#include <utility>

#include "fault.h"
#include "session.h"

namespace ascsim {
namespace {

constexpr double kTurnCycles = 256;
constexpr double kNever = std::numeric_limits<double>::infinity();

// What is too costly to make anew for each launch. One launch runs at a time.
struct Hardware {
    Fiber fiber;
    UnifiedBuffer ub;
};

std::vector<std::unique_ptr<Hardware>> hardware;
Core* running = nullptr;

// Keeping every instruction's call stack would be slow. Launches repeat exactly, so the one that
// matters is found by running again up to it.
std::string CallersOfUnordered(const Chip& failed) {
    if (failed.unordered.serial == 0) {
        return {};
    }
    try {
        Chip replay(failed.launch, failed.settings);
        replay.sought = failed.unordered;
        replay.Run();
    } catch (const KernelFault& found) {
        return found.what()[0] == '\n' ? found.what() : "";
    }
    return {};
}

}  // namespace

Core& RunningCore() {
    return *running;
}

Chip::Chip(const KernelLaunch& kernel, Settings chosen)
    : launch(kernel),
      model(*kernel.chip),
      settings(std::move(chosen)),
      timing(model, settings, kernel.blockDim),
      memory(kernel, timing, !settings.timingOnly),
      scalarCaches(memory) {
    for (const KernelArgument& argument : launch.arguments) {
        addresses_.push_back(argument.data);
    }
    // Blocks beyond the physical cores would run in later waves, which is neither modelled nor fast.
    if (launch.blockDim == 0 || launch.blockDim > model.vectorCores) {
        throw KernelFault(Text("launch: blockDim is ", launch.blockDim, ", and ", model.socName, " has 1 to ",
                               model.vectorCores, " vector cores"));
    }
    for (uint32_t index = 0; index < launch.blockDim; ++index) {
        if (index == hardware.size()) {
            hardware.emplace_back(new Hardware);  // not zeroed, so untouched pages cost nothing
        }
        hardware[index]->fiber.Load(RunCore);
        slots_.push_back(
            {std::make_unique<Core>(*this, index, hardware[index]->ub), &hardware[index]->fiber});
    }
}

Chip::~Chip() {
    running = nullptr;
}

void Chip::RunCore() {
    // A fiber has its own floating-point modes, which start as the caller's and may flush subnormals.
    std::fesetenv(FE_DFL_ENV);
    Core& self = *running;
    self.chip.launch.entry(self.chip.addresses_.data());
    OnCore("", self.site, [](Core& core) { core.Finish(); });
    self.chip.slots_[self.index].status = Status::kDone;
}

Chip::Slot* Chip::PickNext() {
    Slot* next = nullptr;
    double runnerUp = kNever;
    for (Slot& slot : slots_) {
        if (slot.status != Status::kRunnable) {
            continue;
        }
        if (next == nullptr || slot.time < next->time) {
            runnerUp = next == nullptr ? kNever : next->time;
            next = &slot;
        } else {
            runnerUp = std::min(runnerUp, slot.time);
        }
    }
    turnEnds_ = runnerUp + kTurnCycles;
    return next;
}

void Chip::Run() {
    while (Slot* slot = PickNext()) {
        running = slot->core.get();
        slot->fiber->Resume();
        if (fault_) {
            throw KernelFault(*fault_);
        }
    }
    CheckEnd();
    for (const Slot& slot : slots_) {
        const Timeline& timeline = slot.core->timeline;
        report.cycles = std::max(report.cycles, timeline.AllFinished());
        for (int pipe = 0; pipe < kPipes; ++pipe) {
            report.busyCycles[pipe] =
                std::max(report.busyCycles[pipe], timeline.Busy(static_cast<Pipe>(pipe)));
        }
    }
    report.hbmBusyCycles = timing.HbmBusyCycles();
}

void Chip::AlarmAtEnd(Check check, const std::string& reason) {
    const std::string message = Text(check, ": ", reason);
    if (!settings.keepGoing) {
        throw KernelFault(message);
    }
    report.AddAlarm(check, Site("", 0), Site("", 0), message);
}

void Chip::CheckEnd() {
    for (const Slot& waiter : slots_) {
        if (waiter.status != Status::kWaiting) {
            continue;
        }
        running = waiter.core.get();
        for (const Slot& slot : slots_) {
            for (int flag = 0; flag < kCrossCoreFlags; ++flag) {
                if (slot.arrivals[flag] < waiter.waits[flag]) {
                    Refuse(Check::kDeadlock,
                           Text("it waits for core ", slot.core->index, ", which ",
                                slot.status == Status::kDone ? "has ended"
                                                             : Text("waits at ", slot.core->site)));
                }
            }
        }
    }
    if (keyWasTested ? !keyWasMatched : launch.tilingKey != 0) {
        throw KernelFault(
            Text("launch: no TILING_KEY_IS in the kernel matches tiling key ", launch.tilingKey));
    }
    for (const CrossCoreFlag& flag : flags_) {
        if (!flag.rounds.empty()) {
            AlarmAtEnd(Check::kEvent,
                       Text("not every core waits for the cross-core flag set at ", flag.rounds[0].site));
        }
    }
    if (const std::string gap = memory.FindUnwrittenOutput(); !gap.empty() && !settings.timingOnly) {
        AlarmAtEnd(Check::kUnwritten, gap);
    }
}

void Chip::AwaitTurn(double time) {
    if (time > turnEnds_) {
        Slot& slot = slots_[running->index];
        slot.time = time;
        slot.fiber->Pause();
    }
}

void Chip::Abandon() {
    slots_[running->index].fiber->Pause();
    std::abort();  // a failed launch resumes no core
}

Chip::Round& Chip::RoundOf(int64_t flag, uint64_t number) {
    CrossCoreFlag& state = flags_[flag];
    if (number - state.firstRound == state.rounds.size()) {
        state.rounds.push_back({std::vector<Clock>(slots_.size())});
    }
    return state.rounds[number - state.firstRound];
}

void Chip::Arrive(Core& core, int64_t flag, const Clock& clock, double time) {
    Round& round = RoundOf(flag, slots_[core.index].arrivals[flag]++);
    round.clocks[core.index] = clock;
    round.time = std::max(round.time, time + settings.sync_all_ns * model.gigahertz);
    round.site = core.site;
    if (++round.arrived < slots_.size()) {
        return;
    }
    for (Slot& slot : slots_) {
        if (slot.status == Status::kWaiting) {
            slot.status = Status::kRunnable;
            slot.time = round.time;
        }
    }
    turnEnds_ = std::min(turnEnds_, round.time + kTurnCycles);
}

void Chip::AwaitAll(Core& core, int64_t flag, bool orders) {
    Slot& slot = slots_[core.index];
    Round& round = RoundOf(flag, slot.waits[flag]++);
    while (round.arrived < slots_.size()) {
        slot.status = Status::kWaiting;
        slot.fiber->Pause();
    }
    core.timeline.Enqueue(Pipe::kScalar, round.time);
    if (orders) {
        core.ordering.Acquire(Pipe::kScalar, round.clocks[core.index]);
        for (size_t other = 0; other < slots_.size(); ++other) {
            Join(core.seenOfCores[other], round.clocks[other]);
        }
    }
    if (++round.left == slots_.size()) {
        flags_[flag].rounds.pop_front();
        ++flags_[flag].firstRound;
    }
}

void RunKernel(const KernelLaunch& launch) {
    std::optional<ExclusiveUse> use;
    std::optional<Chip> chip;
    try {
        use.emplace();
        chip.emplace(launch, CurrentSettings());
        chip->Run();
    } catch (const std::exception& fault) {
        throw KernelFault(launch.opType + ": " + fault.what() + (chip ? CallersOfUnordered(*chip) : ""));
    }
    if (chip->settings.record) {
        LogLaunch(chip->settings, chip->report.ToJson(launch, chip->settings));
    } else {
        chip->report.PrintAlarms(launch.opType);
    }
}

void RecordCopy(const ChipInfo& chip, uint64_t readBytes, uint64_t writtenBytes) {
    if (const Settings settings = CurrentSettings(); settings.record) {
        LogLaunch(settings, CopyToJson(chip, settings, readBytes, writtenBytes));
    }
}

}  // namespace ascsim

// Kernels are compiled with -fsanitize-coverage=trace-pc, which calls this in every basic block that is left
// after inlining and optimising.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" __attribute__((visibility("default"))) void __sanitizer_cov_trace_pc() {
    using namespace ascsim;
    if (running == nullptr) {
        return;  // a static initialiser, as the kernel's library is loaded
    }
    running->EnterBlock(__builtin_return_address(0));
    // A long loop with no call to Ascend C must be open to interruption too.
    static uint16_t blocks = 0;
    if (++blocks == 0) {
        OnCore(running->call, running->site, [](Core&) {});
    }
}
