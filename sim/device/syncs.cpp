// A kernel's explicit syncs, and the names by which the mutation run drops them.
#include <cstdlib>

#include "call_stack.h"
#include "chip.h"
#include "fault.h"

namespace ascsim {
namespace {

constexpr int kSyncAllFlag = 14;

// Naming a flag walks the stack, so only the first and last cores do. The run reports a line that they miss.
bool IsListing(const Core& core) {
    return core.settings.listSyncs && (core.index == 0 || core.index + 1U == core.chip.launch.blockDim);
}

// A name starts with "file:line ". Wording one for every barrier would take most of the mutation run's time.
bool MayName(const std::string& name, const Site& site) {
    return !name.empty() && std::strtol(&name[name.find(':') + 1], nullptr, 10) == site.line;
}

// The current call's name in the mutation run; empty outside one. Flags are told apart by their caller
// too, since kernels set and wait for them through one small helper.
template <typename Detail>
std::string NameSync(Core& core, Detail detail) {
    const std::string& dropped = core.settings.droppedSync;
    const bool lists = IsListing(core);
    if (!lists && !MayName(dropped, core.site)) {
        return {};
    }
    std::string name = Text(core.site, " ", core.call, " ", detail);
    if (std::is_same_v<Detail, Event> && (lists || dropped.rfind(name, 0) == 0)) {
        const std::vector<std::string> callers = CallersOf(core.site);
        name += callers.empty() ? "" : " from " + callers[0];
    }
    if (lists) {
        core.chip.report.syncs.insert(name);
    }
    return name;
}

bool IsKept(const Core& core, const std::string& name) {
    return name.empty() || name != core.settings.droppedSync;
}

template <typename Detail>
bool Orders(Core& core, Detail detail) {
    return IsKept(core, NameSync(core, detail));
}

void UseFlag(Core& core, Event event, int64_t id, bool isWait) {
    const std::string name = NameSync(core, event);
    if (IsListing(core)) {
        std::string& setter = core.flagSetters[{event.source, event.target, id}];
        if (isWait) {
            core.chip.report.syncs.insert(setter + " => " + name);
        } else {
            setter = name;
        }
    }
    const bool orders = IsKept(core, name);
    if (orders || !core.settings.dropOutright) {
        isWait ? core.WaitFlag(event, id, orders) : core.SetFlag(event, id, orders);
    }
}

void RequireCrossCoreSync(Core& core) {
    // With no declaration, CANN finds the sync in the compiled code and picks the kernel type itself.
    if (core.mayCrossSync == false) {
        Alarm(Check::kLaunch,
              "a KERNEL_TYPE_AIV_ONLY kernel cannot sync across cores: use KERNEL_TYPE_MIX_AIV_1_0");
    }
    const KernelArgument* workspace = core.chip.launch.Workspace();
    if (workspace == nullptr || workspace->bytes == 0) {
        Alarm(Check::kLaunch, "syncing across cores needs a workspace, and tiling asked for none");
    }
    if (!core.chip.launch.batchMode) {
        Alarm(Check::kLaunch, "two streams can deadlock here unless tiling calls SetScheduleMode(1)");
    }
}

void Arrive(Core& core, Pipe pipe, int64_t flag, bool orders) {
    core.SpendScalar(core.settings.sync_issue_cycles);
    core.timeline.Enqueue(pipe);
    core.chip.Arrive(core, flag, orders ? core.ordering.Release(pipe) : Clock{},
                     core.timeline.Finished(pipe));
}

void Meet(Core& core) {
    const bool orders = Orders(core, Pipe::kAll);
    if (orders) {
        core.Barrier(Pipe::kAll);
    }
    Arrive(core, Pipe::kCopyOut, kSyncAllFlag, orders);
    core.chip.AwaitAll(core, kSyncAllFlag, orders);
}

}  // namespace

void SetFlag(Event event, int64_t id, Site site) {
    OnCore("SetFlag", site, [&](Core& core) { UseFlag(core, event, id, false); });
}

void WaitFlag(Event event, int64_t id, Site site) {
    OnCore("WaitFlag", site, [&](Core& core) { UseFlag(core, event, id, true); });
}

void PipeBarrier(Pipe pipe, Site site) {
    OnCore("PipeBarrier", site, [&](Core& core) {
        if (Orders(core, pipe)) {
            core.Barrier(pipe);
        }
    });
}

void SyncAll(Site site) {
    OnCore("SyncAll", site, [](Core& core) {
        RequireCrossCoreSync(core);
        Meet(core);
    });
}

void SoftSyncAll(int32_t counter, Site site) {
    OnCore("SyncAll", site, [&](Core& core) {
        if (counter != 0 && !core.settings.timingOnly) {
            Alarm(Check::kState, Text("gmWorkspace must start as zeros, and holds ", counter));
        }
        Meet(core);
    });
}

void CrossCoreSet(Pipe pipe, int64_t flag, Site site) {
    OnCore("CrossCoreSetFlag", site, [&](Core& core) {
        RequireField("flagId", flag, Chip::kCrossCoreFlags - 1);
        RequireCrossCoreSync(core);
        Arrive(core, pipe, flag, Orders(core, pipe));
    });
}

void CrossCoreWait(int64_t flag, Site site) {
    OnCore("CrossCoreWaitFlag", site, [&](Core& core) {
        RequireField("flagId", flag, Chip::kCrossCoreFlags - 1);
        core.chip.AwaitAll(core, flag, Orders(core, Pipe::kScalar));
    });
}

}  // namespace ascsim
