// Moves between global memory, the Unified Buffer and the scalar unit.
#include <algorithm>
#include <cstring>

#include "arithmetic.h"
#include "chip.h"
#include "fault.h"
#include "vector_cost.h"

namespace ascsim {
namespace {

// A copy's shape in bytes.
struct Bursts {
    int64_t count;
    int64_t bytes;
    int64_t sourceGap;
    int64_t targetGap;

    bool IsEmpty() const { return count == 0 || bytes == 0; }
};

bool IsPadded(const CopyShape& shape) {
    return shape.form == CopyForm::kPadded16 || shape.form == CopyForm::kPadded32;
}

const char* CallOf(const CopyShape& shape) {
    return IsPadded(shape) ? "DataCopyPad" : "DataCopy";
}

Bursts Decode(const CopyShape& shape, bool sourceIsGlobal, bool targetIsGlobal) {
    if (shape.form == CopyForm::kCount) {
        RequireField("count", shape.length, UINT16_MAX * kBlockBytes / shape.element.bytes);
        // The chip drops a tail shorter than a block, and says nothing.
        return {1, shape.length * shape.element.bytes / kBlockBytes * kBlockBytes, 0, 0};
    }
    constexpr int64_t kMostBursts = 4095;
    constexpr int64_t kMostBytes = 2097151;
    const bool isWide = shape.form == CopyForm::kPadded32;
    RequireField("blockCount", shape.bursts, kMostBursts);
    RequireField("blockLen", shape.length, isWide ? kMostBytes : UINT16_MAX);
    if (IsPadded(shape) && shape.length % shape.element.bytes != 0) {
        Refuse(Check::kAlignment,
               Text("blockLen is ", shape.length, " bytes, not a whole number of elements"));
    }
    const int64_t bytes = shape.length * (IsPadded(shape) ? 1 : kBlockBytes);
    if (shape.bursts == 1) {
        return {1, bytes, 0, 0};
    }
    RequireField("srcStride", shape.sourceGap, isWide ? UINT32_MAX : UINT16_MAX);
    RequireField("dstStride", shape.targetGap, isWide ? UINT32_MAX : UINT16_MAX);
    const auto unit = [&](bool isGlobal) { return isGlobal && IsPadded(shape) ? 1 : kBlockBytes; };
    return {shape.bursts, bytes, shape.sourceGap * unit(sourceIsGlobal),
            shape.targetGap * unit(targetIsGlobal)};
}

void RequireAligned(const GlobalSpan& span, int64_t elementBytes) {
    if (span.offset % elementBytes != 0) {
        Refuse(Check::kAlignment,
               Text("the global address is not a multiple of the ", elementBytes, "-byte element"));
    }
}

// A core that reads one address for ever is waiting for another, which the simulator cannot see.
void NoteGlobalRead(Core& core, const GlobalRef& at) {
    constexpr uint64_t kMostPolls = 200000;
    core.polls = at.address == core.polledAddress ? core.polls + 1 : 0;
    core.polledAddress = at.address;
    if (core.polls > kMostPolls) {
        Refuse(Check::kDeadlock,
               Text("has read one global address ", kMostPolls, " times running; sync with SyncAll"));
    }
}

void Transfer(Core& core, const Stamp& stamp, GlobalSpan span, bool bypassL2) {
    Chip& chip = core.chip;
    chip.report.globalBytes += span.count * span.bytes;
    if (span.pitch == span.bytes && span.bytes % kBlockBytes == 0) {
        span = {span.region, span.offset, 1, span.count * span.bytes, 0};
    }
    const double start = core.timeline.Enqueue(stamp.pipe);
    chip.AwaitTurn(start);
    const auto timing = chip.timing.Transfer(span, stamp.pipe == Pipe::kCopyOut, bypassL2, start);
    core.Occupy(stamp, start, timing.free, timing.landed);
}

void OrderCopy(Chip& chip, size_t region, int64_t offset, int64_t bytes, GlobalUse use, const Stamp& stamp) {
    if (chip.memory.IsWritable(region)) {
        chip.scalarCaches.NoteCopy(region, offset, offset + bytes, use != GlobalUse::kRead, stamp);
        chip.memory.Order(region, offset, offset + bytes, use, stamp);
    }
}

void Poison(Core& core, int64_t address, int64_t bytes, const char* origin) {
    if (bytes > 0) {
        std::memset(&core.ub.data[address], kPoison, bytes);
        std::memset(&core.ub.taint[address], core.chip.origins.Add(origin, core.site), bytes);
    }
}

// Fills the `bytes` at `address` that a DataCopyPad adds around a burst whose data starts at `first`.
void Pad(Core& core, int64_t address, int64_t bytes, int64_t first, int64_t elementBytes,
         const Padding& padding) {
    UnifiedBuffer& ub = core.ub;
    const bool repeatsFirst = padding.left == 0 && padding.right == 0;
    if (!repeatsFirst && !padding.useValue) {
        Poison(core, address, bytes, "padding with isPad false");
        return;
    }
    for (int64_t at = address; at < address + bytes; at += elementBytes) {
        std::memcpy(&ub.data[at], repeatsFirst ? static_cast<const void*>(&ub.data[first]) : &padding.value,
                    elementBytes);
        std::memset(&ub.taint[at], repeatsFirst ? ub.taint[first] : kClean, elementBytes);
    }
}

void RequireClean(Core& core, const Taint* taint, uint32_t bytes) {
    if (const Taint worst = *std::max_element(taint, taint + bytes);
        worst != kClean && !core.settings.timingOnly) {
        Alarm(Check::kUnwritten, Text("the value depends on ", core.chip.origins.Describe(worst)));
    }
}

void AccessLocal(Core& core, const LocalRef& at, uint32_t bytes, bool isWrite) {
    const Footprint footprint = Footprint::Range(at.address, bytes);
    core.RequireValid(at, footprint, "the element", bytes);
    core.Execute(core.Issue(Pipe::kScalar, {footprint, isWrite}), core.settings.scalar_access_cycles);
}

GlobalSpan AccessGlobal(Core& core, const GlobalRef& at, uint32_t bytes, bool isWrite) {
    Chip& chip = core.chip;
    const GlobalSpan span = chip.memory.Locate(at, 1, bytes, 0, isWrite);
    RequireAligned(span, bytes);
    const Stamp stamp = core.Issue(Pipe::kScalar, nullptr, 0);
    if (chip.scalarCaches.Access(span, isWrite, stamp)) {
        Transfer(core, stamp, span, at.bypassL2);
        core.timeline.Enqueue(Pipe::kScalar, core.timeline.Finished(Pipe::kScalar));
    } else {
        chip.report.globalBytes += bytes;
        core.Execute(stamp, core.settings.scalar_access_cycles);
    }
    return span;
}

}  // namespace

void CopyIn(const LocalRef& dst, const GlobalRef& src, const CopyShape& shape, const Padding& padding,
            Site site) {
    OnCore(CallOf(shape), site, [&](Core& core) {
        const Bursts bursts = Decode(shape, true, false);
        const int64_t elementBytes = shape.element.bytes;
        RequireField("leftPadding", padding.left, kBlockBytes / elementBytes);
        RequireField("rightPadding", padding.right, kBlockBytes / elementBytes);
        if (bursts.IsEmpty()) {
            return;
        }
        const int64_t left = padding.left * elementBytes;
        const int64_t padded = RoundUpToBlock(left + bursts.bytes + padding.right * elementBytes);
        const auto target = Footprint::Bursts(dst.address, bursts.count, padded, padded + bursts.targetGap);
        core.RequireValid(dst, target, "dst");
        GlobalMemory& memory = core.chip.memory;
        const GlobalSpan span =
            memory.Locate(src, bursts.count, bursts.bytes, bursts.bytes + bursts.sourceGap, false, true);
        RequireAligned(span, IsPadded(shape) ? 1 : elementBytes);
        NoteGlobalRead(core, src);

        const Stamp stamp = core.Issue(Pipe::kCopyIn, {target, true});
        Transfer(core, stamp, span, src.bypassL2);
        if (!core.settings.ChecksOrder()) {
            return;
        }
        for (int64_t burst = 0; burst < span.count; ++burst) {
            const int64_t from = span.offset + burst * span.pitch;
            const int64_t to = target.base + burst * target.repeatStride + left;
            const int64_t inside = std::clamp<int64_t>(memory.Bytes(span.region) - from, 0, span.bytes);
            if (inside > 0) {
                OrderCopy(core.chip, span.region, from, inside, GlobalUse::kRead, stamp);
            }
            if (core.settings.timingOnly) {
                continue;
            }
            if (inside > 0) {
                std::memcpy(&core.ub.data[to], memory.Data(span.region) + from, inside);
                memory.LoadTaint(span.region, from, from + inside, &core.ub.taint[to]);
            }
            Poison(core, to + inside, span.bytes - inside, "bytes past the end of an argument, read");
            Pad(core, to - left, left, to, elementBytes, padding);
            Pad(core, to + span.bytes, padded - left - span.bytes, to, elementBytes, padding);
        }
    });
}

void CopyOut(const GlobalRef& dst, const LocalRef& src, const CopyShape& shape, Site site) {
    OnCore(CallOf(shape), site, [&](Core& core) {
        const Bursts bursts = Decode(shape, false, true);
        if (bursts.IsEmpty()) {
            return;
        }
        // The chip reads whole blocks, but what lies past blockLen goes nowhere and cannot race.
        const int64_t pitch = RoundUpToBlock(bursts.bytes) + bursts.sourceGap;
        const auto source = Footprint::Bursts(src.address, bursts.count, bursts.bytes, pitch);
        core.RequireValid(src, source, "src");
        GlobalMemory& memory = core.chip.memory;
        const GlobalSpan span =
            memory.Locate(dst, bursts.count, bursts.bytes, bursts.bytes + bursts.targetGap, true);
        const Element atomic = core.modes.atomicAdd;
        const bool isAtomic = atomic.type != Type::kOther;
        if (isAtomic && atomic.type != shape.element.type) {
            Refuse(Check::kDtype,
                   Text("copies ", shape.element.type, " while atomic add is on for ", atomic.type));
        }
        RequireAligned(span, IsPadded(shape) && !isAtomic ? 1 : shape.element.bytes);
        core.polls = 0;

        const Stamp stamp = core.Issue(Pipe::kCopyOut, {source, false});
        Transfer(core, stamp, span, dst.bypassL2);
        if (!core.settings.ChecksOrder()) {
            return;
        }
        for (int64_t burst = 0; burst < span.count; ++burst) {
            const int64_t from = source.base + burst * pitch;
            const int64_t to = span.offset + burst * span.pitch;
            uint8_t* target = memory.Data(span.region) + to;
            OrderCopy(core.chip, span.region, to, span.bytes,
                      isAtomic ? GlobalUse::kAtomic : GlobalUse::kWrite, stamp);
            if (core.settings.timingOnly) {
                continue;
            }
            const Taint* taint = &core.ub.taint[from];
            if (isAtomic) {
                static std::vector<Taint> sum;
                memory.LoadTaint(span.region, to, to + span.bytes, AtLeast(sum, span.bytes));
                std::transform(taint, taint + span.bytes, sum.begin(), sum.begin(),
                               [](Taint a, Taint b) { return std::max(a, b); });
                memory.StoreTaint(span.region, to, to + span.bytes, sum.data());
                AddInPlace(atomic, target, &core.ub.data[from], span.bytes / atomic.bytes);
            } else {
                memory.StoreTaint(span.region, to, to + span.bytes,
                                  core.ub.AnyTaint(from, from + span.bytes) ? taint : nullptr);
                std::memcpy(target, &core.ub.data[from], span.bytes);
            }
        }
    });
}

void CopyLocal(const LocalRef& dst, const LocalRef& src, const CopyShape& shape, Site site) {
    OnCore("DataCopy", site, [&](Core& core) {
        const Bursts bursts = Decode(shape, false, false);
        if (bursts.IsEmpty()) {
            return;
        }
        const auto source =
            Footprint::Bursts(src.address, bursts.count, bursts.bytes, bursts.bytes + bursts.sourceGap);
        const auto target =
            Footprint::Bursts(dst.address, bursts.count, bursts.bytes, bursts.bytes + bursts.targetGap);
        core.RequireValid(src, source, "src");
        core.RequireValid(dst, target, "dst");
        if (source.Key() != target.Key() && FirstSharedByte(source, target)) {
            Alarm(Check::kOverlap, "dst and src overlap in part");
        }
        const LocalAccess accesses[] = {{source, false}, {target, true}};
        core.Execute(core.Issue(Pipe::kVector, accesses, 2),
                     LocalCopyCycles(core.settings, bursts.count, bursts.bytes));
        static std::vector<uint8_t> spare;
        for (uint8_t* plane : {core.ub.data.data(), core.ub.taint.data()}) {
            Scatter(plane, target, Gather(plane, source, spare));
        }
    });
}

void SetAtomicAdd(Element element, Site site) {
    Core& core = RunningCore();
    core.modes.atomicAdd = element;
    core.modes.atomicSite = site;
    core.SpendScalar(core.settings.sync_issue_cycles);
}

uint64_t ReadLocal(const LocalRef& at, uint32_t bytes, Site site) {
    return OnCore("GetValue", site, [&](Core& core) {
        AccessLocal(core, at, bytes, false);
        RequireClean(core, &core.ub.taint[at.address], bytes);
        uint64_t bits = 0;
        std::memcpy(&bits, &core.ub.data[at.address], bytes);
        return bits;
    });
}

void WriteLocal(const LocalRef& at, uint32_t bytes, uint64_t bits, Site site) {
    OnCore("SetValue", site, [&](Core& core) {
        AccessLocal(core, at, bytes, true);
        std::memcpy(&core.ub.data[at.address], &bits, bytes);
        std::memset(&core.ub.taint[at.address], kClean, bytes);
    });
}

uint64_t ReadGlobal(const GlobalRef& at, uint32_t bytes, Site site) {
    return OnCore("GetValue", site, [&](Core& core) {
        NoteGlobalRead(core, at);
        const GlobalSpan span = AccessGlobal(core, at, bytes, false);
        Taint taint[sizeof(uint64_t)];
        core.chip.memory.LoadTaint(span.region, span.offset, span.offset + bytes, taint);
        RequireClean(core, taint, bytes);
        uint64_t bits = 0;
        std::memcpy(&bits, core.chip.memory.Data(span.region) + span.offset, bytes);
        return bits;
    });
}

void WriteGlobal(const GlobalRef& at, uint32_t bytes, uint64_t bits, Site site) {
    OnCore("SetValue", site, [&](Core& core) {
        const GlobalSpan span = AccessGlobal(core, at, bytes, true);
        core.polls = 0;
        core.chip.memory.StoreTaint(span.region, span.offset, span.offset + bytes, nullptr);
        std::memcpy(core.chip.memory.Data(span.region) + span.offset, &bits, bytes);
    });
}

void FlushScalarCache(const GlobalRef& at, bool wholeCache, Site site) {
    OnCore("DataCacheCleanAndInvalid", site, [&](Core& core) {
        const Stamp stamp = core.Issue(Pipe::kScalar, nullptr, 0);
        Chip& chip = core.chip;
        chip.scalarCaches.Flush(
            wholeCache ? std::nullopt : std::optional(chip.memory.Locate(at, 1, 1, 0, false)), stamp);
        core.Execute(stamp, core.settings.write_latency_ns * chip.model.gigahertz);
    });
}

}  // namespace ascsim
