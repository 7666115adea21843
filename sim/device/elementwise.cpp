// Vector instructions in which each lane of dst depends on the same lane of the sources, and Brcb.
#include <algorithm>
#include <cstring>

#include "arithmetic.h"
#include "chip.h"
#include "conversion.h"
#include "fault.h"
#include "vector_shape.h"

namespace ascsim {
namespace {

bool HasTwoSources(Op op) {
    return op <= Op::kFusedMulAdd;
}

bool ReadsDst(Op op) {
    return op == Op::kMulAddDst || op == Op::kFusedMulAdd || op == Op::kAxpy;
}

// On the 950 these take a subnormal for zero, and give zero for one.
bool FlushesOn950(Op op) {
    return op == Op::kDiv || (op >= Op::kSqrt && op <= Op::kLn);
}

StrideLimits LimitsOf(Op op) {
    constexpr int64_t kMostCopyRepeatStride = 4095;
    return {HasTwoSources(op) ? UINT8_MAX : UINT16_MAX, op == Op::kCopy ? kMostCopyRepeatStride : UINT8_MAX};
}

bool MayAccumulate(const VectorCall& call) {
    const bool isListed = call.op <= Op::kMin && call.op != Op::kDiv && call.dst.element.type != Type::kInt16;
    return isListed && (call.src1.repeatStride == 0 || call.dst.repeatStride == 0);
}

void RequireDistinctBlocks(const Footprint& dst) {
    if (dst.blockStride == 0) {
        Refuse(Check::kField, "dstBlkStride is 0, for which the result is undefined");
    }
}

// src0, src1 and dst as it was, as far as the instruction has them.
struct Sources {
    std::array<Footprint, 3> footprints;
    std::array<int64_t, 3> elementBytes;
    size_t count = 0;

    void Add(const Footprint& footprint, const Operand& operand) {
        footprints[count] = footprint;
        elementBytes[count++] = operand.element.bytes;
    }
};

std::array<std::vector<uint8_t>, 4> spares;

template <typename Word>
void MergeTaint(const uint8_t* bytes, Taint* lanes, int64_t count) {
    for (int64_t lane = 0; lane < count; ++lane) {
        if (reinterpret_cast<const Word*>(bytes)[lane] != 0) {
            const uint8_t* first = bytes + lane * sizeof(Word);
            lanes[lane] = std::max(lanes[lane], *std::max_element(first, first + sizeof(Word)));
        }
    }
}

void SpreadTaint(Core& core, const Footprint& dst, int64_t dstBytes, const Sources& sources, int64_t count) {
    UnifiedBuffer& ub = core.ub;
    Taint* lanes = nullptr;
    for (size_t index = 0; index < sources.count; ++index) {
        const Footprint& source = sources.footprints[index];
        if (ub.AnyTaint(source.base, source.End())) {
            if (lanes == nullptr) {
                lanes = AtLeast(spares[1], count);
                std::memset(lanes, kClean, count);
            }
            const uint8_t* bytes = Gather(ub.taint.data(), source, spares[0]);
            (sources.elementBytes[index] == 2 ? MergeTaint<uint16_t> : MergeTaint<uint32_t>)(bytes, lanes,
                                                                                             count);
        }
    }
    if (lanes == nullptr) {
        ub.ClearTaint(dst);
        return;
    }
    uint8_t* bytes = AtLeast(spares[0], count * dstBytes);
    std::memset(bytes, kClean, count * dstBytes);
    Taint named = kClean;
    for (int64_t lane = 0; lane < count; ++lane) {
        if (lanes[lane] == kNeverWritten && named == kClean) {
            named = Inherit(core, kNeverWritten);
        }
        if (lanes[lane] != kClean) {
            std::memset(bytes + lane * dstBytes, lanes[lane] == kNeverWritten ? named : lanes[lane],
                        dstBytes);
        }
    }
    Scatter(ub.taint.data(), dst, bytes);
}

void Apply(Core& core, const VectorCall& call, const Footprint& dst, const Sources& sources) {
    const int64_t bytes = dst.ActiveBytes();
    const int64_t count = bytes / call.dst.element.bytes;
    const bool flushes = Is950(core) && FlushesOn950(call.op);
    std::array<const uint8_t*, 3> packed = {};
    for (size_t index = 0; index < sources.count; ++index) {
        packed[index] = Gather(core.ub.data.data(), sources.footprints[index], spares[index]);
        if (flushes) {
            packed[index] =
                FlushSubnormals(call.dst.element, packed[index], AtLeast(spares[index], bytes), count);
        }
    }
    const PackedLanes lanes{count, packed[0], HasTwoSources(call.op) ? packed[1] : nullptr,
                            ReadsDst(call.op) ? packed[sources.count - 1] : nullptr,
                            AtLeast(spares[3], bytes)};
    Compute(call, lanes, core.settings.fuseMultiplyAdd);
    if (flushes) {
        FlushSubnormals(call.dst.element, lanes.result, lanes.result, count);
    }
    Scatter(core.ub.data.data(), dst, lanes.result);
    SpreadTaint(core, dst, call.dst.element.bytes, sources, count);
}

// A repeat of more than eight blocks costs as much as the repeats that it could be cut into.
void IssueLongCopy(Core& core, const Footprint& dst, const Footprint& source) {
    const auto cut = [](Footprint footprint) {
        if (footprint.bytes > kRepeatBytes) {
            footprint.repeats *= (footprint.bytes + kRepeatBytes - 1) / kRepeatBytes;
            footprint.repeatStride = kBlocksPerRepeat * footprint.blockStride;
            footprint.bytes = footprint.lastBytes = kRepeatBytes;
        }
        return footprint;
    };
    const Footprint cutSource = cut(source);
    const LocalAccess accesses[] = {{source, false}, {dst, true}};
    IssueVector(core, accesses, 2, CostOf(core.settings, Op::kCopy, cut(dst), &cutSource, 1));
}

void RunElementwise(Core& core, const VectorCall& call) {
    if (call.op == Op::kCast) {
        RequireCast(call.dst.element.type, call.src0.element.type, call.rounding);
    } else if (IsShift(call.op)) {
        RequireField("the shift", static_cast<int64_t>(call.scalar), int64_t{8} * call.dst.element.bytes);
    }
    ActiveLanes active =
        ApplyMask(core, call.lanes, std::max(call.dst.element.bytes, call.src0.element.bytes));
    // In counter mode Copy alone keeps its repeats, and moves the whole count in each.
    const bool countsEachRepeat = call.op == Op::kCopy && core.modes.isCounter;
    if (countsEachRepeat) {
        RequireField("repeatTime", call.lanes.repeats, UINT8_MAX);
        active = ActiveLanes::Whole(call.lanes.repeats, static_cast<int64_t>(core.modes.mask[0]));
    }
    if (IsNoOp(core, active)) {
        return;
    }
    const StrideLimits limits = LimitsOf(call.op);
    const Footprint dst = FootprintOf(core, call.dst, active, limits, "dst");
    RequireDistinctBlocks(dst);

    const bool widens = call.dst.element.bytes > call.src0.element.bytes;
    const Overlap usual = !widens             ? Overlap::kInPlace
                          : ReadsDst(call.op) ? Overlap::kNever
                                              : Overlap::kWidening;
    Sources sources;
    bool isSerial = false;
    const auto read = [&](const Operand& operand, const char* name, Overlap allowed) {
        const Footprint footprint = FootprintOf(core, operand, active, limits, name);
        isSerial = CheckOverlap(dst, footprint, allowed, name) || isSerial;
        sources.Add(footprint, operand);
    };
    if (call.op != Op::kDuplicate) {
        read(call.src0, HasTwoSources(call.op) ? "src0" : "src", usual);
    }
    if (HasTwoSources(call.op)) {
        read(call.src1, "src1", MayAccumulate(call) ? Overlap::kAccumulating : usual);
    }
    if (ReadsDst(call.op)) {
        read(call.dst, "dst", Overlap::kInPlace);
    }

    if (countsEachRepeat) {
        IssueLongCopy(core, dst, sources.footprints[0]);
    } else {
        IssueVector(core, call.op, dst, sources.footprints.data(), sources.count);
    }
    if (core.settings.timingOnly) {
        return;
    }
    if (!isSerial) {
        Apply(core, call, dst, sources);
        return;
    }
    for (int64_t repeat = 0; repeat < dst.repeats; ++repeat) {
        Sources one = sources;
        for (size_t index = 0; index < sources.count; ++index) {
            one.footprints[index] = sources.footprints[index].Repeat(repeat);
        }
        Apply(core, call, dst.Repeat(repeat), one);
    }
}

}  // namespace

void Elementwise(const VectorCall& call, Site site) {
    OnCore(NameOf(call.op), site, [&](Core& core) { RunElementwise(core, call); });
}

void Broadcast(const VectorCall& call, Site site) {
    OnCore("Brcb", site, [&](Core& core) {
        // It fills whole blocks in either mask mode. CANN resets the mask first, and leaves the mode.
        core.modes.mask = {UINT64_MAX, UINT64_MAX};
        RequireField("repeatTime", call.lanes.repeats, UINT8_MAX);
        const int64_t size = call.dst.element.bytes;
        const auto active = ActiveLanes::Whole(call.lanes.repeats, kRepeatBytes / size);
        if (IsNoOp(core, active)) {
            return;
        }
        const Footprint dst = FootprintOf(core, call.dst, active, {UINT16_MAX, UINT16_MAX}, "dst");
        RequireDistinctBlocks(dst);
        const int64_t step = kBlocksPerRepeat * size;
        const Footprint source = Footprint::Bursts(call.src0.at.address, active.repeats, step, step);
        core.RequireValid(call.src0.at, source, "src0");
        CheckOverlap(dst, source, Overlap::kNever, "src0");
        IssueVector(core, call.op, dst, &source, 1);
        if (core.settings.timingOnly) {
            return;
        }

        uint8_t* spread = AtLeast(spares[0], dst.ActiveBytes());
        for (uint8_t* plane : {core.ub.data.data(), core.ub.taint.data()}) {
            for (int64_t byte = 0; byte < dst.ActiveBytes(); ++byte) {
                spread[byte] = plane[source.base + byte / kBlockBytes * size + (byte & (size - 1))];
            }
            Scatter(plane, dst, spread);
        }
    });
}

}  // namespace ascsim
