// TransDataTo5HD: each repeat reads 16 blocks as the rows of a matrix, and writes its transpose to 16 others.
#include <algorithm>
#include <cstring>

#include "chip.h"
#include "fault.h"
#include "vector_shape.h"

namespace ascsim {
namespace {

constexpr int64_t kBlocks = TransposeCall::kBlocks;

// The sources, then the destinations.
using Accesses = std::array<LocalAccess, 2 * kBlocks>;

Accesses AccessesOf(Core& core, const TransposeCall& call) {
    Accesses accesses;
    ByteSet touched;
    for (int64_t index = 0; index < 2 * kBlocks; ++index) {
        const bool isWrite = index >= kBlocks;
        const LocalRef& at = (isWrite ? call.dst : call.src)[index % kBlocks];
        const int64_t stride = (isWrite ? call.dstStride : call.srcStride) * kBlockBytes;
        accesses[index] = {Footprint::Bursts(at.address, call.repeats, kBlockBytes, stride), isWrite};
        core.RequireValid(at, accesses[index].footprint, isWrite ? "dstList" : "srcList");
        if (isWrite && touched.FirstShared(accesses[index].footprint)) {
            Alarm(Check::kOverlap,
                  Text("dstList[", index - kBlocks, "] overlaps a source or another destination"));
        }
        touched.Add(accesses[index].footprint);
    }
    return accesses;
}

// The most blocks of one list in one bank group. All move by one stride, so every repeat has as many.
double DeepestGroup(const LocalRef* list) {
    std::array<int, kBankGroups> counts = {};
    for (const LocalRef* at = list; at != list + kBlocks; ++at) {
        ++counts[at->address / kBlockBytes % kBankGroups];
    }
    return *std::max_element(counts.begin(), counts.end());
}

template <typename Word>
void TransposePlane(uint8_t* plane, const TransposeCall& call) {
    constexpr int64_t kLanes = kBlockBytes / sizeof(Word);
    for (int64_t repeat = 0; repeat < call.repeats; ++repeat) {
        Word transposed[kLanes * kBlocks];
        for (int64_t block = 0; block < kBlocks; ++block) {
            const uint8_t* row = plane + call.src[block].address + repeat * call.srcStride * kBlockBytes;
            for (int64_t lane = 0; lane < kLanes; ++lane) {
                std::memcpy(&transposed[lane * kBlocks + block], row + lane * sizeof(Word), sizeof(Word));
            }
        }
        for (int64_t block = 0; block < kBlocks; ++block) {
            std::memcpy(plane + call.dst[block].address + repeat * call.dstStride * kBlockBytes,
                        &transposed[block * kLanes], kBlockBytes);
        }
    }
}

}  // namespace

void Transpose(const TransposeCall& call, Site site) {
    OnCore("TransDataTo5HD", site, [&](Core& core) {
        RequireField("repeatTimes", call.repeats, UINT8_MAX);
        RequireField("dstRepStride", call.dstStride, UINT16_MAX);
        RequireField("srcRepStride", call.srcStride, UINT16_MAX);
        if (call.repeats == 1 && (call.dstStride != 0 || call.srcStride != 0)) {
            Refuse(Check::kField,
                   "with one repeat the chip adds the strides to the lists first: make both 0");
        }
        if (IsNoOp(core, ActiveLanes::Whole(call.repeats, kBlocks))) {
            return;
        }
        const Accesses accesses = AccessesOf(core, call);
        const Settings& settings = core.settings;
        const double perRepeat =
            std::max({settings.transpose_repeat_cycles, DeepestGroup(call.src), DeepestGroup(call.dst)});
        const auto repeats = static_cast<double>(call.repeats);
        core.SpendScalar(settings.address_list_cycles);
        IssueVector(core, accesses.data(), accesses.size(),
                    {settings.vector_fixed_cycles + perRepeat * repeats, settings.vector_fixed_cycles,
                     (perRepeat - settings.transpose_repeat_cycles) * repeats});
        if (settings.timingOnly) {
            return;
        }
        for (uint8_t* plane : {core.ub.data.data(), core.ub.taint.data()}) {
            (call.elementBytes == 2 ? TransposePlane<uint16_t> : TransposePlane<uint32_t>)(plane, call);
        }
    });
}

}  // namespace ascsim
