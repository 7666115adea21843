// Reductions, in the chip's order: a tree of neighbouring pairs within a block or a repeat.
#include <algorithm>
#include <cstring>
#include <limits>

#include "arithmetic.h"
#include "ascsim/float16.h"
#include "chip.h"
#include "conversion.h"
#include "fault.h"
#include "vector_shape.h"

namespace ascsim {
namespace {

constexpr int64_t kMostLanes = 128;
constexpr StrideLimits kLimits = {UINT16_MAX, UINT16_MAX};

enum class Fold : uint8_t { kSum, kMax, kMin };

bool IsPerBlock(Op op) {
    return op < Op::kWholeReduceSum;
}

Fold FoldOf(Op op) {
    return static_cast<Fold>((static_cast<int>(op) - static_cast<int>(Op::kBlockReduceSum)) % 3);
}

float RoundTo(Type type, float value) {
    return type == Type::kHalf ? HalfToFloat(FloatToHalf(value)) : value;
}

// One repeat's lanes as floats. Those masked off hold the fold's identity.
class RepeatLanes {
public:
    RepeatLanes(const UnifiedBuffer& ub, const Footprint& repeat, Element element, Fold fold,
                bool mayBeTainted)
        : type_(element.type), fold_(fold), count_(kRepeatBytes / element.bytes) {
        constexpr float kInfinity = std::numeric_limits<float>::infinity();
        const float identity = fold == Fold::kSum ? -0.0F : fold == Fold::kMax ? -kInfinity : kInfinity;
        const int64_t size = element.bytes;
        const int64_t reach = repeat.bytes / size;
        const int64_t step = repeat.blockStride == kBlockBytes ? kRepeatBytes : kBlockBytes;
        for (int64_t byte = 0; byte < repeat.bytes; byte += step) {
            Widen(type_, &ub.data[repeat.base + repeat.OffsetOf(byte)], &values_[byte / size],
                  std::min(step, repeat.bytes - byte) / size);
        }
        std::fill(values_.begin() + reach, values_.begin() + count_, identity);
        for (int64_t lane = 0; lane < reach && (mayBeTainted || repeat.laneBytes != 0); ++lane) {
            if (repeat.laneBytes != 0 && !repeat.HasLane(lane)) {
                values_[lane] = identity;
                continue;
            }
            const Taint* first = &ub.taint[repeat.base + repeat.OffsetOf(lane * size)];
            Taint& block = blockTaint_[lane * size / kBlockBytes];
            block = std::max(block, *std::max_element(first, first + size));
        }
    }

    // Folds neighbours until `results` values remain.
    const float* FoldTo(int64_t results) {
        const float* from = values_.data();
        float* to = folded_.data();
        for (int64_t count = count_ / 2; count >= results; count /= 2) {
            if (fold_ == Fold::kSum && type_ == Type::kFloat) {
                for (int64_t i = 0; i < count; ++i) {
                    to[i] = from[2 * i] + from[2 * i + 1];
                }
            } else {
                for (int64_t i = 0; i < count; ++i) {
                    to[i] = Combine(from[2 * i], from[2 * i + 1]);
                }
            }
            from = to;
            to += count;
        }
        return from;
    }

    uint32_t IndexOf(float extreme, const Footprint& repeat) const {
        uint32_t lane = 0;
        while ((repeat.laneBytes != 0 && !repeat.HasLane(lane)) ||
               (values_[lane] != extreme && values_[lane] == values_[lane])) {
            ++lane;
        }
        return lane;
    }

    Taint BlockTaint(int64_t block) const { return blockTaint_[block]; }
    Taint WorstTaint() const { return *std::max_element(blockTaint_.begin(), blockTaint_.end()); }

private:
    float Combine(float a, float b) const {
        return fold_ == Fold::kSum   ? RoundTo(type_, a + b)
               : fold_ == Fold::kMax ? Larger(a, b)
                                     : Smaller(a, b);
    }

    Type type_;
    Fold fold_;
    int64_t count_;
    std::array<float, kMostLanes> values_;
    std::array<float, kMostLanes> folded_;
    std::array<Taint, kBlocksPerRepeat> blockTaint_ = {};
};

void Store(Core& core, int64_t address, Element element, float value, Taint taint) {
    Narrow(element.type, &value, &core.ub.data[address], 1);
    std::memset(&core.ub.taint[address], Inherit(core, taint), element.bytes);
}

// On A2, one result for each block that has an active lane; the others leave dst as it was.
Footprint ActiveBlockResults(const VectorCall& call, const Footprint& source) {
    const int64_t size = call.dst.element.bytes;
    const auto resultBytes = [&](int64_t bytes) { return RoundUpToBlock(bytes) / kBlockBytes * size; };
    Footprint dst{call.dst.at.address,
                  source.repeats,
                  call.dst.repeatStride * kBlocksPerRepeat * size,
                  kBlockBytes,
                  resultBytes(source.bytes),
                  resultBytes(source.lastBytes)};
    dst.laneBytes = source.laneBytes;
    for (int64_t lane = 0; source.laneBytes != 0 && lane * size < source.bytes; ++lane) {
        dst.laneBits[0] |= source.HasLane(lane) ? uint64_t{1} << (lane * size / kBlockBytes) : 0;
    }
    return dst;
}

int64_t WholeResultBytes(const VectorCall& call) {
    const int64_t size = call.dst.element.bytes;
    return call.layout == ReduceLayout::kValue ? size : call.layout == ReduceLayout::kIndex ? 4 : 2 * size;
}

void StoreWhole(Core& core, const VectorCall& call, int64_t address, RepeatLanes& lanes,
                const Footprint& repeat) {
    const Element element = call.dst.element;
    const float value = *lanes.FoldTo(1);
    if (call.layout != ReduceLayout::kIndex) {
        Store(core, address + (call.layout == ReduceLayout::kIndexValue ? element.bytes : 0), element, value,
              lanes.WorstTaint());
    }
    if (call.layout != ReduceLayout::kValue) {
        const uint32_t index = lanes.IndexOf(value, repeat);
        const int64_t at = address + (call.layout == ReduceLayout::kValueIndex ? element.bytes : 0);
        const int64_t bytes = call.layout == ReduceLayout::kIndex ? sizeof(index) : element.bytes;
        std::memcpy(&core.ub.data[at], &index, bytes);
        std::memset(&core.ub.taint[at], Inherit(core, lanes.WorstTaint()), bytes);
    }
}

void RunReduction(Core& core, const VectorCall& call) {
    core.modes.accumulator.reset();
    const Element element = call.dst.element;
    const ActiveLanes active = ApplyMask(core, call.lanes, element.bytes);
    if (IsNoOp(core, active)) {
        return;
    }
    const Footprint source = FootprintOf(core, call.src0, active, kLimits, "src");
    RequireField("dstRepStride", call.dst.repeatStride, kLimits.repeat);
    const bool isPerBlock = IsPerBlock(call.op);
    const int64_t unit = isPerBlock ? kBlocksPerRepeat * element.bytes : WholeResultBytes(call);
    const bool skipsMaskedBlocks = isPerBlock && !Is950(core);  // the 950 writes the fold's identity
    const Footprint dst = skipsMaskedBlocks ? ActiveBlockResults(call, source)
                                            : Footprint::Bursts(call.dst.at.address, active.repeats, unit,
                                                                call.dst.repeatStride * unit);
    core.RequireValid(call.dst.at, dst, "dst", unit);
    CheckOverlap(dst, source, Overlap::kInPlace, "src");
    IssueVector(core, call.op, dst, &source, 1);
    if (core.settings.timingOnly) {
        return;
    }

    const bool mayBeTainted = core.ub.AnyTaint(source.base, source.End());
    for (int64_t repeat = 0; repeat < source.repeats; ++repeat) {
        const Footprint read = source.Repeat(repeat);
        RepeatLanes lanes(core.ub, read, element, FoldOf(call.op), mayBeTainted);
        const int64_t address = dst.base + repeat * dst.repeatStride;
        if (!isPerBlock) {
            StoreWhole(core, call, address, lanes, read);
            continue;
        }
        const float* results = lanes.FoldTo(kBlocksPerRepeat);
        if (!mayBeTainted && dst.laneBytes == 0) {
            Narrow(element.type, results, &core.ub.data[address], dst.BytesOf(repeat) / element.bytes);
            std::memset(&core.ub.taint[address], kClean, dst.BytesOf(repeat));
            continue;
        }
        for (int64_t block = 0; block * element.bytes < dst.BytesOf(repeat); ++block) {
            if (dst.laneBytes == 0 || dst.HasLane(block)) {
                Store(core, address + block * element.bytes, element, results[block],
                      lanes.BlockTaint(block));
            }
        }
    }
}

// The flags inside ReduceSum come from FetchEventID, so they can clash with ones picked by hand.
void FetchedHandoff(Core& core, Event event) {
    const int id = core.buffers.FetchEventId(event, false);
    core.SetFlag(event, id);
    core.WaitFlag(event, id);
}

}  // namespace

void Reduce(const VectorCall& call, Site site) {
    OnCore(NameOf(call.op), site, [&](Core& core) { RunReduction(core, call); });
}

// The vector unit adds the repeats' sums one after another into a register, and the scalar unit stores it.
void ReduceSumOfCount(const VectorCall& call, Site site) {
    OnCore("ReduceSum", site, [&](Core& core) {
        const Element element = call.dst.element;
        const ActiveLanes active = ApplyMask(core, call.lanes, element.bytes);
        if (IsNoOp(core, active)) {
            return;
        }
        const Footprint source = FootprintOf(core, call.src0, active, kLimits, "src");
        const Footprint dst = Footprint::Range(call.dst.at.address, element.bytes);
        core.RequireValid(call.dst.at, dst, "dst", element.bytes);
        const Settings& settings = core.settings;
        core.Execute(core.Issue(Pipe::kVector, {source, false}),
                     settings.whole_sum_fixed_cycles +
                         settings.whole_reduce_repeat_cycles * static_cast<double>(source.repeats));
        float sum = -0.0F;
        Taint taint = kClean;
        const bool mayBeTainted = core.ub.AnyTaint(source.base, source.End());
        for (int64_t repeat = 0; repeat < source.repeats && !settings.timingOnly; ++repeat) {
            RepeatLanes lanes(core.ub, source.Repeat(repeat), element, Fold::kSum, mayBeTainted);
            sum = RoundTo(element.type, sum + *lanes.FoldTo(1));
            taint = std::max(taint, lanes.WorstTaint());
        }
        FetchedHandoff(core, {Pipe::kVector, Pipe::kScalar});
        core.Execute(core.Issue(Pipe::kScalar, {dst, true}), settings.scalar_access_cycles);
        Store(core, dst.base, element, sum, taint);
        core.modes.accumulator.reset();
        if (taint == kClean) {
            core.modes.accumulator = element.type == Type::kHalf ? FloatToHalf(sum) : BitCast<uint32_t>(sum);
        }
        FetchedHandoff(core, {Pipe::kScalar, Pipe::kVector});
        FetchedHandoff(core, {Pipe::kScalar, Pipe::kCopyOut});
    });
}

uint64_t ReadAccumulator(Site site) {
    return OnCore("GetAccVal", site, [](Core& core) {
        if (!core.modes.accumulator) {
            Refuse(Check::kUnwritten,
                   "the last reduction was not a ReduceSum of a count of written elements");
        }
        return *core.modes.accumulator;
    });
}

// One sum per repeat goes to the work buffer, and those are summed in the same way until one is left.
void ReduceSumOfRepeats(const VectorCall& call, Site site) {
    OnCore("ReduceSum", site, [&](Core& core) {
        RequireNormalMode(core);
        const Operand& work = call.src1;
        const int64_t size = call.dst.element.bytes;
        const int64_t repeats = call.lanes.repeats;
        RequireField("repeatTime", repeats, kMostUnifiedBufferBytes / size);
        for (int64_t done = 0; done < repeats; done += UINT8_MAX) {
            VectorCall part = call;
            part.lanes.repeats = std::min<int64_t>(UINT8_MAX, repeats - done);
            part.src0.at.address += done * call.src0.repeatStride * kBlockBytes;
            part.dst.at = work.at;
            part.dst.at.address += done * size;
            RunReduction(core, part);
        }
        for (int64_t sums = repeats; sums > 0;) {
            const int64_t next = (sums * size + kRepeatBytes - 1) / kRepeatBytes;
            VectorCall rest{call.op, {MaskForm::kCount, static_cast<uint64_t>(sums), 0, 1}, call.dst, work};
            rest.dst.at = next == 1 ? call.dst.at : work.at;
            core.Barrier(Pipe::kVector);
            RunReduction(core, rest);
            sums = next == 1 ? 0 : next;
        }
    });
}

}  // namespace ascsim
