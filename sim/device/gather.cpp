// Gather and GatherMask. Each lists the address of every element that it picks, and then moves them.
#include <algorithm>
#include <cstring>
#include <iterator>

#include "chip.h"
#include "fault.h"
#include "vector_shape.h"

namespace ascsim {
namespace {

void Issue(Core& core, const LocalAccess* accesses, size_t count, double cycles) {
    const double fixed = core.settings.vector_fixed_cycles;
    IssueVector(core, accesses, count, {fixed + cycles, fixed, 0});
}

// What steers a gather is like an address: an unwritten one is a fault at once.
void RequireDefined(Core& core, const uint8_t* taint, int64_t bytes, const char* name) {
    if (const Taint worst = *std::max_element(taint, taint + bytes); worst != kClean) {
        Refuse(Check::kUnwritten, Text(name, " depends on ", core.chip.origins.Describe(worst)));
    }
}

template <typename Word>
void Move(Core& core, const Footprint& dst, const std::vector<int64_t>& addresses) {
    std::vector<Word> picked(addresses.size());
    for (uint8_t* plane : {core.ub.data.data(), core.ub.taint.data()}) {
        for (size_t index = 0; index < addresses.size(); ++index) {
            std::memcpy(&picked[index], plane + addresses[index], sizeof(Word));
        }
        Scatter(plane, dst, reinterpret_cast<const uint8_t*>(picked.data()));
    }
}

bool PicksFromEarlierRepeat(const Footprint& dst, const std::vector<int64_t>& addresses) {
    const int64_t lanes = static_cast<int64_t>(addresses.size()) / dst.repeats;
    for (int64_t index = 0; index < lanes * dst.repeats; ++index) {
        if (addresses[index] < dst.base + index / lanes * dst.repeatStride) {
            return true;
        }
    }
    return false;
}

void RunGather(Core& core, const VectorCall& call) {
    const int64_t size = call.dst.element.bytes;
    RequireNormalMode(core);
    const ActiveLanes active = ApplyMask(core, call.lanes, size);
    if (IsNoOp(core, active)) {
        return;
    }
    const Footprint dst = FootprintOf(core, call.dst, active, {1, UINT16_MAX}, "dst");
    Operand table = call.src1;
    table.repeatStride = active.perRepeat * table.element.bytes / kBlockBytes;
    const Footprint offsets = FootprintOf(core, table, active, {1, UINT8_MAX}, "srcOffset");
    const auto base = static_cast<int64_t>(call.scalar);
    RequireField("srcBaseAddr", base, UINT32_MAX);
    const int64_t count = dst.ActiveBytes() / size;
    const double cycles = static_cast<double>(count) / core.settings.gather_elements_per_cycle;
    if (core.settings.timingOnly) {
        const LocalAccess known[] = {{offsets, false}, {dst, true}};
        return Issue(core, known, std::size(known), cycles);
    }

    static std::vector<uint8_t> spare;
    RequireDefined(core, Gather(core.ub.taint.data(), offsets, spare), offsets.ActiveBytes(), "srcOffset");
    const auto* first = reinterpret_cast<const uint32_t*>(Gather(core.ub.data.data(), offsets, spare));
    std::vector<int64_t> addresses(first, first + count);
    for (int64_t& address : addresses) {
        if (((base | address) & (size - 1)) != 0) {
            Refuse(Check::kAlignment, Text("srcBaseAddr ", base, " and the offset ", address,
                                           " must be multiples of the ", size, "-byte element"));
        }
        address += call.src0.at.address + base;
    }
    // The bytes between the picked elements count as read too.
    const auto [lowest, highest] = std::minmax_element(addresses.begin(), addresses.end());
    const Footprint source = Footprint::Range(*lowest, *highest + size - *lowest);
    core.RequireValid(call.src0.at, Footprint::Range(call.src0.at.address, size), "src");
    core.RequireValid(call.src0.at, source, "src", size);
    if (call.dst.at.address == call.src0.at.address && !PicksFromEarlierRepeat(dst, addresses)) {
        Warn(Check::kOverlap, "dst and src overlap, which the manual does not allow");
    } else {
        CheckOverlap(dst, source, Overlap::kNever, "src");
    }
    CheckOverlap(dst, offsets, Overlap::kNever, "srcOffset");

    const LocalAccess accesses[] = {{source, false}, {offsets, false}, {dst, true}};
    Issue(core, accesses, std::size(accesses), cycles);
    (size == 2 ? Move<uint16_t> : Move<uint32_t>)(core, dst, addresses);
}

uint64_t RunGatherMask(Core& core, const VectorCall& call, bool isCounter) {
    constexpr uint8_t kBuiltIn[] = {0, 0x55, 0xAA, 0x11, 0x22, 0x44, 0x88, 0xFF};
    const bool isBuiltIn = call.src1.element.bytes == 0;
    if (isBuiltIn && (call.scalar == 0 || call.scalar >= std::size(kBuiltIn))) {
        Refuse(Check::kField, Text("src1Pattern is ", call.scalar, ", and the built-in patterns are 1 to 7"));
    }
    const int64_t size = call.dst.element.bytes;
    const int64_t lanes = isCounter ? static_cast<int64_t>(call.lanes.low) : kRepeatBytes / size;
    const int64_t repeats = call.lanes.repeats;
    RequireField("mask", lanes, UINT32_MAX);
    RequireField("repeatTimes", repeats, UINT16_MAX);
    if (lanes == 0) {
        Refuse(Check::kField, "mask is 0, and counter mode needs at least 1");
    }
    core.modes.isCounter = false;
    core.modes.mask = {call.lanes.low, 0};
    if (IsNoOp(core, ActiveLanes::Whole(repeats, lanes))) {
        return 0;
    }
    const int64_t passes = repeats * ((lanes * size + kRepeatBytes - 1) / kRepeatBytes);
    const double cycles = core.settings.gather_mask_repeat_cycles * static_cast<double>(passes);
    if (core.settings.timingOnly) {
        Issue(core, nullptr, 0, cycles);
        return 0;
    }
    const Footprint source =
        FootprintOf(core, call.src0, ActiveLanes::Whole(repeats, lanes), {UINT8_MAX, UINT16_MAX}, "src0");
    std::vector<LocalAccess> accesses = {{source, false}};
    Footprint bits;
    if (!isBuiltIn) {
        const int64_t words = (lanes + 8 * size - 1) / (8 * size);
        bits =
            FootprintOf(core, call.src1, ActiveLanes::Whole(repeats, words), {1, UINT8_MAX}, "src1Pattern");
        static std::vector<uint8_t> spare;
        RequireDefined(core, Gather(core.ub.taint.data(), bits, spare), bits.ActiveBytes(), "src1Pattern");
        accesses.push_back({bits, false});
    }

    std::vector<int64_t> addresses;
    bool overtakes = false;  // whether, in place, an element is overwritten before it is read
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        const uint8_t* pattern = &core.ub.data[bits.base + repeat * bits.repeatStride];
        for (int64_t lane = 0; lane < lanes; ++lane) {
            if ((((isBuiltIn ? kBuiltIn[call.scalar] : pattern[lane / 8]) >> (lane % 8)) & 1) != 0) {
                const int64_t offset = repeat * source.repeatStride + source.OffsetOf(lane * size);
                overtakes = overtakes || offset < static_cast<int64_t>(addresses.size()) * size;
                addresses.push_back(source.base + offset);
            }
        }
    }
    const Footprint dst =
        Footprint::Range(call.dst.at.address, static_cast<int64_t>(addresses.size()) * size);
    core.RequireValid(call.dst.at, dst, "dst");
    if (dst.base != source.base || overtakes) {
        CheckOverlap(dst, source, Overlap::kNever, "src0");
    }
    CheckOverlap(dst, bits, Overlap::kNever, "src1Pattern");
    accesses.push_back({dst, true});
    Issue(core, accesses.data(), accesses.size(), cycles);
    (size == 2 ? Move<uint16_t> : Move<uint32_t>)(core, dst, addresses);
    return addresses.size();
}

}  // namespace

void GatherByOffset(const VectorCall& call, Site site) {
    OnCore("Gather", site, [&](Core& core) { RunGather(core, call); });
}

uint64_t GatherByPattern(const VectorCall& call, bool isCounter, Site site) {
    return OnCore("GatherMask", site, [&](Core& core) { return RunGatherMask(core, call, isCounter); });
}

}  // namespace ascsim
