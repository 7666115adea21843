// The calls by which a kernel learns of its launch.
#include <cmath>
#include <cstring>

#include "chip.h"
#include "fault.h"

namespace ascsim {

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

void DeclareKernelType(bool mayCrossSync, Site site) {
    OnCore("KERNEL_TASK_TYPE_DEFAULT", site, [&](Core& core) {
        if (!core.typeIsForKey) {
            core.mayCrossSync = mayCrossSync;
        }
    });
}

void DeclareKernelTypeForKey(uint64_t key, bool mayCrossSync, Site site) {
    OnCore("KERNEL_TASK_TYPE", site, [&](Core& core) {
        if (key == core.chip.launch.tilingKey) {
            core.typeIsForKey = true;
            core.mayCrossSync = mayCrossSync;
        }
    });
}

void LoadTiling(void* data, uint64_t bytes, uintptr_t tiling, Site site) {
    OnCore("GET_TILING_DATA", site, [&](Core& core) {
        core.chip.memory.Locate({tiling, tiling, false}, 1, static_cast<int64_t>(bytes), 0, false);
        std::memcpy(data, reinterpret_cast<const void*>(tiling), bytes);
        // The launch is charged for the copy to the Unified Buffer. From there CANN moves words of 8 bytes.
        core.chip.report.tilingReads = std::max(core.chip.report.tilingReads, ++core.tilingReads);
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
