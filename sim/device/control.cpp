// The calls by which a kernel learns of its launch, and its explicit syncs.
#include <cstring>

#include "call_stack.h"
#include "chip.h"
#include "fault.h"

namespace ascsim {
namespace {

constexpr int kSyncAllFlag = 14;

const KernelArgument* FindArgument(const KernelLaunch& launch, ArgumentRole role) {
    for (const KernelArgument& argument : launch.arguments) {
        if (argument.role == role) {
            return &argument;
        }
    }
    return nullptr;
}

void Declare(Core& core, bool mayCrossSync, bool isVectorKernel) {
    if (!isVectorKernel) {
        Refuse(Check::kLaunch,
               "the simulator has vector cores only: use KERNEL_TYPE_AIV_ONLY or _MIX_AIV_1_0");
    }
    core.mayCrossSync = mayCrossSync;
}

// The current call's name in the mutation run; empty outside one. Flags are told apart by their caller
// too, since kernels set and wait for them through one small helper.
template <typename Detail>
std::string NameSync(Core& core, Detail detail) {
    const std::string& dropped = core.settings.droppedSync;
    if (!core.settings.listSyncs && dropped.empty()) {
        return {};
    }
    std::string name = Text(core.site, " ", core.call, " ", detail);
    if (std::is_same_v<Detail, Event> && (core.settings.listSyncs || dropped.rfind(name, 0) == 0)) {
        const std::vector<std::string> callers = CallersOf(core.site);
        name += callers.empty() ? "" : " from " + callers[0];
    }
    if (core.settings.listSyncs) {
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
    if (core.settings.listSyncs) {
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
    const KernelArgument* workspace = FindArgument(core.chip.launch, ArgumentRole::kWorkspace);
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

}  // namespace

int64_t BlockIndex() {
    return RunningCore().index;
}

int64_t BlockCount() {
    return RunningCore().chip.launch.blockDim;
}

bool MatchTilingKey(uint64_t key) {
    Chip& chip = RunningCore().chip;
    chip.keyWasTested = true;
    chip.keyWasMatched = chip.keyWasMatched || key == chip.launch.tilingKey;
    return key == chip.launch.tilingKey;
}

void DeclareKernelType(bool mayCrossSync, bool isVectorKernel, Site site) {
    OnCore("KERNEL_TASK_TYPE_DEFAULT", site, [&](Core& core) {
        if (!core.typeIsForKey) {
            Declare(core, mayCrossSync, isVectorKernel);
        }
    });
}

void DeclareKernelTypeForKey(uint64_t key, bool mayCrossSync, bool isVectorKernel, Site site) {
    OnCore("KERNEL_TASK_TYPE", site, [&](Core& core) {
        if (key == core.chip.launch.tilingKey) {
            core.typeIsForKey = true;
            Declare(core, mayCrossSync, isVectorKernel);
        }
    });
}

void LoadTiling(void* data, uint64_t bytes, uintptr_t tiling, Site site) {
    OnCore("GET_TILING_DATA", site, [&](Core& core) {
        core.chip.memory.Locate({tiling, tiling, false}, 1, static_cast<int64_t>(bytes), 0, false);
        std::memcpy(data, reinterpret_cast<const void*>(tiling), bytes);
    });
}

uintptr_t UserWorkspace(Site site) {
    return OnCore("GetUserWorkspace", site, [](Core& core) {
        const KernelArgument* workspace = FindArgument(core.chip.launch, ArgumentRole::kWorkspace);
        const bool exists = workspace != nullptr && workspace->data != nullptr;
        return exists
                   ? reinterpret_cast<uintptr_t>(workspace->data) + core.chip.model.info.systemWorkspaceBytes
                   : 0;
    });
}

void Trap(Site site) {
    OnCore("Trap", site, [](Core&) { Refuse(Check::kLaunch, "the kernel stopped itself"); });
}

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
        const bool orders = Orders(core, Pipe::kAll);
        if (orders) {
            core.Barrier(Pipe::kAll);
        }
        Arrive(core, Pipe::kCopyOut, kSyncAllFlag, orders);
        core.chip.AwaitAll(core, kSyncAllFlag, orders);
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
