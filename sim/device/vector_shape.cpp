#include "vector_shape.h"

#include <iterator>

#include "chip.h"
#include "fault.h"
#include "vector_cost.h"

namespace ascsim {
namespace {

constexpr uint64_t LowBits(int64_t count) {
    return count <= 0 ? 0 : count >= 64 ? UINT64_MAX : (uint64_t{1} << count) - 1;
}

void WriteMask(Core& core, const Lanes& lanes, int64_t perRepeat) {
    if (lanes.form == MaskForm::kBits) {
        core.modes.mask = {lanes.low, lanes.high};
    } else if (lanes.form == MaskForm::kLeading) {
        if (core.modes.isCounter) {
            Refuse(Check::kState,
                   "a number of lanes becomes a bit mask, which counter mode would read as a count: "
                   "missing SetMaskNorm, or use SetVectorMask<T, MaskMode::COUNTER> and isSetMask false");
        }
        const auto leading = static_cast<int64_t>(lanes.low);
        RequireField("mask", leading, perRepeat);
        core.modes.mask = {LowBits(leading), LowBits(leading - 64)};
    }
}

ActiveLanes Counted(int64_t count, int64_t perRepeat) {
    constexpr int64_t kMostCounted = int64_t{1} << 24;  // far beyond the Unified Buffer
    RequireField("count", count, kMostCounted);
    const int64_t repeats = (count + perRepeat - 1) / perRepeat;
    const int64_t lastLanes = count - (repeats - 1) * perRepeat;
    return {perRepeat, repeats, repeats > 1 ? perRepeat : lastLanes, lastLanes};
}

}  // namespace

const char* NameOf(Op op) {
    // clang-format off
    constexpr const char* kNames[] = {
        "Add", "Sub", "Mul", "Div", "Max", "Min", "And", "Or", "MulAddDst", "FusedMulAdd",
        "Adds", "Muls", "Maxs", "Mins", "ShiftLeft", "ShiftRight", "Axpy",
        "Abs", "Relu", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Ln", "Cast", "Copy", "Duplicate", "Brcb",
        "BlockReduceSum", "BlockReduceMax", "BlockReduceMin", "WholeReduceSum", "WholeReduceMax", "WholeReduceMin",
    };
    // clang-format on
    static_assert(std::size(kNames) == static_cast<size_t>(Op::kWholeReduceMin) + 1);
    return kNames[static_cast<int>(op)];
}

ActiveLanes ApplyMask(Core& core, const Lanes& lanes, int64_t elementBytes) {
    const int64_t perRepeat = kRepeatBytes / elementBytes;
    if (lanes.form == MaskForm::kCount) {
        core.modes.isCounter = false;
        core.modes.mask = {UINT64_MAX, UINT64_MAX};
        ActiveLanes active = Counted(static_cast<int64_t>(lanes.low), perRepeat);
        active.isPacked = true;
        return active;
    }
    WriteMask(core, lanes, perRepeat);
    if (core.modes.isCounter) {
        return Counted(static_cast<int64_t>(core.modes.mask[0]), perRepeat);
    }
    RequireField("repeatTime", lanes.repeats, UINT8_MAX);
    const uint64_t low = core.modes.mask[0];
    const uint64_t high = perRepeat > 64 ? core.modes.mask[1] : 0;
    const int64_t reach = high != 0 ? 128 - __builtin_clzll(high) : low != 0 ? 64 - __builtin_clzll(low) : 0;
    const bool hasHoles = __builtin_popcountll(low) + __builtin_popcountll(high) != reach;
    return {perRepeat, lanes.repeats, reach, reach, hasHoles, {low, high}};
}

bool Is950(const Core& core) {
    return core.chip.model.architecture == Architecture::k950;
}

bool IsNoOp(const Core& core, const ActiveLanes& active) {
    const bool isEmpty = active.repeats == 0 || active.lanes == 0;
    if (isEmpty && Is950(core)) {
        Alarm(Check::kField,
              "the count, mask or repeatTime is 0, which an Ascend 950 may not take as a no-op");
    }
    return isEmpty;
}

void RequireNormalMode(const Core& core) {
    if (core.modes.isCounter) {
        Refuse(Check::kState, "this form has no counter mode: missing SetMaskNorm");
    }
}

Footprint FootprintOf(Core& core, const Operand& operand, const ActiveLanes& active, StrideLimits limits,
                      const char* name) {
    const int64_t size = operand.element.bytes;
    const auto require = [&](const char* field, int64_t value, int64_t most) {
        if (value < 0 || value > most) {
            RequireField(Text(name, field).c_str(), value, most);
        }
    };
    Footprint footprint{operand.at.address, active.repeats,      0,
                        kBlockBytes,        active.lanes * size, active.lastLanes * size};
    if (footprint.bytes > kBlockBytes) {
        require("BlkStride", operand.blockStride, limits.block);
        footprint.blockStride = operand.blockStride * kBlockBytes;
    }
    if (active.repeats > 1) {
        require("RepStride", operand.repeatStride, limits.repeat);
        footprint.repeatStride =
            active.isPacked ? active.perRepeat * size : operand.repeatStride * kBlockBytes;
    }
    if (active.hasHoles) {
        footprint.laneBytes = size;
        footprint.laneBits = active.bits;
    }
    core.RequireValid(operand.at, footprint, name);
    return footprint;
}

bool CheckOverlap(const Footprint& dst, const Footprint& source, Overlap allowed, const char* name) {
    if (dst.base >= source.End() || source.base >= dst.End()) {
        return false;
    }
    if (allowed == Overlap::kNever) {
        if (FirstSharedByte(dst, source)) {
            Alarm(Check::kOverlap, Text("dst and ", name, " overlap, which this instruction does not allow"));
        }
        return false;
    }
    if (dst.Key() == source.Key() && dst.Repeat(0).End() <= dst.base + dst.repeatStride) {
        return false;
    }
    for (int64_t repeat = 0; repeat < dst.repeats; ++repeat) {
        const Footprint written = dst.Repeat(repeat);
        const Footprint read = source.Repeat(repeat);
        const bool isInPlace = written.base == read.base && written.bytes <= read.bytes &&
                               (written.blockStride == read.blockStride || written.bytes < read.bytes);
        if (!isInPlace && FirstSharedByte(written, read)) {
            const std::string reason = Text("dst and ", name, " overlap in part within repeat ", repeat);
            if (allowed == Overlap::kWidening) {
                Warn(Check::kOverlap, reason);
                break;
            }
            Alarm(Check::kOverlap, reason);
            return false;
        }
    }
    ByteSet written;
    for (int64_t repeat = 1; repeat < dst.repeats; ++repeat) {
        written.Add(dst.Repeat(repeat - 1));
        if (written.FirstShared(source.Repeat(repeat))) {
            if (allowed != Overlap::kAccumulating) {
                Alarm(Check::kOverlap,
                      Text("repeat ", repeat, " reads, as ", name,
                           ", what an earlier repeat wrote. Only "
                           "Add, Sub, Mul, Max and Min may, through src1 with a repeat stride of 0"));
            }
            return true;
        }
    }
    return false;
}

void IssueVector(Core& core, Op op, const Footprint& dst, const Footprint* sources, size_t count) {
    std::array<LocalAccess, 4> accesses;
    for (size_t source = 0; source < count; ++source) {
        accesses[source] = {sources[source], false};
    }
    accesses[count] = {dst, true};
    IssueVector(core, accesses.data(), count + 1, CostOf(core.settings, op, dst, sources, count));
}

void IssueVector(Core& core, const LocalAccess* accesses, size_t count, const VectorCost& cost) {
    const Stamp stamp = core.Issue(Pipe::kVector, accesses, count);
    const double start = core.timeline.Enqueue(Pipe::kVector);
    const double landed = start + cost.cycles;
    const double hidden = std::max(0.0, cost.fixedCycles - core.settings.vector_start_cycles);
    core.Occupy(stamp, start, landed - hidden, landed, cost.conflictCycles);
}

Taint Inherit(Core& core, Taint taint) {
    return taint == kNeverWritten
               ? core.chip.origins.Add("Unified Buffer bytes that nothing wrote, read", core.site)
               : taint;
}

void SetCounterMode(bool on, Site site) {
    Core& core = RunningCore();
    core.modes.isCounter = on;
    core.modes.counterSite = site;
    core.SpendScalar(core.settings.sync_issue_cycles);
}

void SetMask(const Lanes& lanes, Element element, Site site) {
    OnCore("SetVectorMask", site, [&](Core& core) {
        WriteMask(core, lanes, kRepeatBytes / element.bytes);
        core.SpendScalar(core.settings.sync_issue_cycles);
    });
}

}  // namespace ascsim
