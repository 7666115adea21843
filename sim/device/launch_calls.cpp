// The calls by which a kernel learns of its launch.
#include <cmath>
#include <cstring>

#include "chip.h"
#include "fault.h"

namespace ascsim {
namespace {

void Declare(Core& core, bool mayCrossSync, bool isVectorKernel) {
    if (!isVectorKernel) {
        Refuse(Check::kLaunch,
               "the simulator has vector cores only: use KERNEL_TYPE_AIV_ONLY or _MIX_AIV_1_0");
    }
    core.mayCrossSync = mayCrossSync;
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
        // CANN moves it from the Unified Buffer to the stack in words of 8 bytes. The launch covers its
        // fetch.
        const double cycles = std::ceil(static_cast<double>(bytes) / 8) * core.settings.scalar_access_cycles;
        core.timeline.Enqueue(Pipe::kScalar, core.timeline.Now() + cycles);
    });
}

uintptr_t UserWorkspace(Site site) {
    return OnCore("GetUserWorkspace", site, [](Core& core) {
        const KernelArgument* workspace = core.chip.launch.Workspace();
        const bool exists = workspace != nullptr && workspace->data != nullptr;
        return exists ? reinterpret_cast<uintptr_t>(workspace->data) + core.chip.model.systemWorkspaceBytes
                      : 0;
    });
}

void Trap(Site site) {
    OnCore("Trap", site, [](Core&) { Refuse(Check::kLaunch, "the kernel stopped itself"); });
}

}  // namespace ascsim
