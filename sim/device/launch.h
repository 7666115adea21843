// The one door between the stand-in runtime and the simulated chip: run a kernel, get a report.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace ascsim {

// Which instructions a chip has, and how they behave. CANN numbers these 2201 and 3510.
enum class Architecture { kA2, k950 };

// Everything that tells one chip from another.
struct ChipInfo {
    const char* socName;      // "Ascend910B1"
    const char* computeUnit;  // "ascend910b", as OpDef::AICore().AddConfig() spells it
    Architecture architecture;
    uint32_t vectorCores;
    uint64_t unifiedBufferBytes;
    uint64_t reservedBufferBytes;  // of those, what CANN does not report to tiling
    int64_t bankGroups;            // of the Unified Buffer, interleaved by 32-byte block
    int64_t bankSpanBytes;         // a group has one bank in each span of this size
    uint64_t l2Bytes;
    uint64_t systemWorkspaceBytes;
    double gigahertz;
    double hbmGbPerSecond;
    double coreInGbPerSecond;
    double coreOutGbPerSecond;

    // No cycle costs are public for the 950. Its launches need a clock to order the cores, but report none.
    bool IsTimed() const { return architecture == Architecture::kA2; }
};

// Throws std::invalid_argument, listing the known chips, for any other name.
const ChipInfo& FindChip(const std::string& socName);

// The chip that this thread has chosen for itself, or null.
const ChipInfo* ThreadChip();

enum class ArgumentRole { kInput, kOutput, kInPlace, kWorkspace, kTiling };

// One kernel argument, and the only global memory that the kernel may reach through it.
struct KernelArgument {
    std::string name;
    ArgumentRole role;
    uint8_t* data;  // null for an absent optional operand
    uint64_t bytes;
};

// Calls the kernel's entry symbol with one address per argument.
using KernelEntry = void (*)(uint8_t* const* addresses);

struct KernelLaunch {
    std::string opType;
    const ChipInfo* chip;
    KernelEntry entry;
    std::vector<KernelArgument> arguments;  // inputs, outputs, workspace (system part first), tiling
    uint32_t blockDim;
    uint64_t tilingKey;
    bool batchMode;  // tiling called SetScheduleMode(1)

    const KernelArgument* Workspace() const {
        for (const KernelArgument& argument : arguments) {
            if (argument.role == ArgumentRole::kWorkspace) {
                return &argument;
            }
        }
        return nullptr;
    }
};

// A broken rule of the chip. The message names the kernel's file and line, and the core.
class KernelFault : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

// Poisons outputs and workspace, then runs the kernel on every core. Throws KernelFault.
// Safe to call from several threads.
void RunKernel(const KernelLaunch& launch);

// Records the launch with which CANN makes a strided input contiguous, in the workspace.
void RecordCopy(const ChipInfo& chip, uint64_t readBytes, uint64_t writtenBytes);

}  // namespace ascsim
