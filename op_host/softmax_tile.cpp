#include "softmax_tile.h"

#include <algorithm>

#include "../op_kernel/softmax/slab_pitch.h"
#include "cost.h"

namespace nk {
namespace {

// SlabOps adds the rows of a tile one after another. This many keep the error of a sum under 4e-6.
constexpr int64_t kMaxSerialRows = 128;

// The largest tile as the kernel shapes it: see SoftmaxSchedule.
struct Extent {
    int64_t bursts;
    int64_t burstElements;
    int64_t burstStride;
    int64_t burstPitch;
    int64_t slabPitch;  // not in kRows
    int64_t results;

    int64_t Lanes() const { return bursts * burstPitch; }
};

Extent ExtentOf(const SoftmaxProblem& problem, const SoftmaxTile& tile) {
    if (tile.layout == AxisLayout::kRows) {
        return {tile.slabs, tile.rows, problem.axis, PitchFor(tile.rows), 0, tile.slabs};
    }
    if (tile.layout == AxisLayout::kColumns) {
        const int64_t pitch = ColumnsPitch(tile.columns);
        return {tile.slabs * tile.rows, tile.columns, problem.inner, pitch, pitch, tile.slabs * pitch};
    }
    const bool bySlabs = tile.layout == AxisLayout::kSlabLines;
    const int64_t length = tile.slabs * tile.rows * tile.columns;
    const int64_t slabPitch = tile.columns * tile.lines;
    return {tile.lines,        length,    bySlabs ? tile.slabs * problem.axis * tile.columns : length,
            LinePitch(length), slabPitch, bySlabs ? tile.slabs * ResultPitch(slabPitch) : tile.columns};
}

bool IsNarrow(const Extent& extent) {
    return extent.slabPitch > 0 && extent.slabPitch <= kWidestNarrowPitch;
}

bool IsSliced(const SoftmaxProblem& problem, const SoftmaxTile& tile) {
    return tile.layout == AxisLayout::kAxisLines || tile.rows < problem.axis;
}

Cut CutOf(int64_t length, int64_t each, int64_t lines) {
    const int64_t body = length / lines * lines;
    return Cut{length, CeilDiv64(body, each * lines) + (body < length ? 1 : 0),
               static_cast<uint32_t>(each * lines), static_cast<uint32_t>(lines)};
}

constexpr double kCacheSpeedUp = 3.4;  // L2's rate over a 910B1's memory

double Repeats(int64_t lanes) {
    return Real(CeilDiv64(lanes, kRepeatFloats));
}

// One reduction and one broadcast.
double AxisCycles(const SoftmaxTile& tile, const Extent& extent) {
    constexpr double kWholeReduce = 7;
    const double slabs = Real(tile.slabs);
    if (tile.layout == AxisLayout::kRows) {
        const double stripes = Repeats(extent.burstPitch);
        return slabs * (2.8 * stripes + kWholeReduce) + kInstructionCycles * (std::min(slabs, stripes) + 8);
    }
    const bool narrow = IsNarrow(extent);
    const double rows = narrow ? Repeats(tile.rows * extent.slabPitch) : Real(tile.rows);
    const double stripes = Repeats(extent.slabPitch);
    const double instructions = std::min(rows * std::min(slabs, stripes), slabs * std::min(rows, stripes));
    const double sweep = 1.5 * slabs * rows * stripes + kInstructionCycles * instructions;
    const double finish =
        narrow ? (extent.slabPitch == kShortPitchStep ? 5 : 2) * (kInstructionCycles + slabs) : 0;
    const bool byLine = tile.layout == AxisLayout::kAxisLines;
    return 2 * sweep - 1.5 * slabs * stripes + finish +
           (byLine ? (kWholeReduce + 2) * Real(tile.columns) + 6 * kInstructionCycles : 0);
}

double VectorCycles(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Extent& extent) {
    const SoftmaxNeeds& needs = problem.needs;
    const double repeats = Repeats(extent.Lanes());
    double stream = repeats + kInstructionCycles;
    if (tile.lines > 1) {
        // With 64 lines the transposed blocks fall in few bank groups.
        const bool converts = problem.in != ElementType::kFloat32;
        stream = (converts ? stream : 0) + repeats * (converts ? 0.5 : 1) * (tile.lines == 64 ? 2 : 1) +
                 kInstructionCycles * Real(tile.lines / kTransposedLines);
    }
    const double once = Real(needs.inputs + 1) * stream + needs.plainPasses * repeats +
                        Real(needs.totalArrays) * (AxisCycles(tile, extent) + 3 * Repeats(extent.results));
    return IsSliced(problem, tile)
               ? 1.5 * once + 5 * Real(needs.totalArrays) * (kInstructionCycles + Repeats(extent.results))
               : once;
}

// Short bursts mostly hit the L2 cache.
double TileBytes(const Extent& extent, ElementType type) {
    const int64_t bytes = extent.burstElements * BytesOf(type);
    if (extent.burstStride == extent.burstElements && bytes % kBlockBytes == 0) {
        return Real(extent.bursts * bytes + 512);
    }
    const double each = RequestedBytes(bytes, extent.burstStride * BytesOf(type));
    return Real(extent.bursts) * (bytes < 128 ? 2.2 * Real(bytes) + each / kCacheSpeedUp : each);
}

double UnalignedBursts(const Extent& extent, ElementType type) {
    const bool aligned = (extent.burstElements | extent.burstStride) * BytesOf(type) % kBlockBytes == 0;
    return aligned ? 0 : Real(extent.bursts);
}

// Counted in calls. A transposition takes many, since it first lists 32 addresses.
double ScalarCycles(const SoftmaxProblem& problem, const SoftmaxTile& tile) {
    constexpr double kStepCalls = 60;
    constexpr double kTransposeCalls = 25;
    const double transpositions = Real((problem.needs.inputs + 1) * (tile.lines / kTransposedLines));
    return (kStepCalls + transpositions * kTransposeCalls) * kCallCycles;
}

}  // namespace

SoftmaxPartition PartitionOf(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip) {
    SoftmaxPartition partition{};
    partition.runs = problem.runs;
    partition.slabs =
        CutOf(problem.slabs, tile.slabs, tile.layout == AxisLayout::kSlabLines ? tile.lines : 1);
    partition.axis = CutOf(problem.axis, tile.rows, tile.layout == AxisLayout::kAxisLines ? tile.lines : 1);
    partition.columns = CutOf(problem.inner, tile.columns, 1);
    const int64_t groups = std::clamp<int64_t>(partition.axis.pieces, 1, tile.groups);
    partition.shares = problem.runs * partition.slabs.pieces * partition.columns.pieces * groups;
    partition.groups = static_cast<uint32_t>(groups);
    partition.cores = static_cast<uint32_t>(std::clamp<int64_t>(partition.shares, 1, chip.cores));
    partition.lines = static_cast<uint32_t>(tile.lines);
    partition.layout = tile.layout;
    return partition;
}

SoftmaxLayout LayOut(const SoftmaxProblem& problem, const SoftmaxTile& tile, int64_t idleBytes) {
    const SoftmaxNeeds& needs = problem.needs;
    const Extent extent = ExtentOf(problem, tile);
    const int64_t lanes = extent.Lanes();
    const int64_t resultLanes =
        tile.layout == AxisLayout::kRows ? PitchFor(extent.results) : RoundUp64(extent.results, kBlockFloats);
    const bool byLine = tile.layout == AxisLayout::kAxisLines;

    // What the work buffers are converted from or combined with comes last, to be in another 64 KiB. Idle
    // memory goes between the two, and so does the part of the table that the work buffers do not cover.
    UbAllocator ub;
    SoftmaxLayout layout{};
    layout.values = ub.Floats(lanes, BankHalf::kLow);
    layout.temporary = ub.Floats(needs.usesTemporary ? lanes : 0);
    layout.other = ub.Floats(needs.inputs > 1 ? lanes : 0, BankHalf::kHigh);
    const int64_t table =
        tile.groups > 1 ? (needs.totalArrays * tile.groups + tile.groups / 2) * resultLanes : 0;
    const auto uncovered = table - static_cast<int64_t>(ub.Bytes() / sizeof(float));
    ub.Floats(std::max<int64_t>(uncovered, 0) + idleBytes / kBlockBytes * kBlockFloats);
    layout.out = ub.Stage(problem.out, lanes, 1);
    // The temporary is idle during a transposition.
    const bool converts = tile.lines > 1 && problem.in != ElementType::kFloat32;
    layout.transposed = needs.usesTemporary ? layout.temporary : ub.Floats(converts ? lanes / 2 : 0);
    layout.otherIn = ub.Stage(needs.inputs > 1 ? problem.in : ElementType::kAbsent, lanes, 1);
    layout.valuesIn = ub.Stage(problem.in, lanes, 1);
    layout.partialResults = ub.Floats(IsNarrow(extent) ? resultLanes : 0);
    layout.lineResults = ub.Floats(byLine ? extent.slabPitch : 0);
    if (byLine || tile.layout == AxisLayout::kRows) {
        layout.scratch =
            byLine ? ub.Scratch(tile.columns, tile.lines) : ub.Scratch(tile.slabs, extent.burstPitch);
    }
    layout.totals =
        ub.Floats((IsSliced(problem, tile) ? kSlicedTotalSets : 1) * needs.totalArrays * resultLanes);
    layout.spare = ub.Floats(resultLanes);
    layout.resultLanes = static_cast<uint32_t>(resultLanes);
    layout.totalBytes = static_cast<uint32_t>(ub.Bytes());
    return layout;
}

bool Fits(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip) {
    const Extent extent = ExtentOf(problem, tile);
    if (extent.Lanes() > static_cast<int64_t>(chip.unifiedBufferBytes / sizeof(float)) ||
        extent.bursts > kMaxBursts || extent.burstStride > kMaxSoftmaxStride || tile.slabs > kMaxRepeats) {
        return false;
    }
    const bool hasFields =
        tile.layout == AxisLayout::kRows
            ? extent.Lanes() <= kMaxInstructionLanes
            : tile.rows <= kMaxSerialRows * (IsNarrow(extent) ? kRepeatFloats / extent.slabPitch : 1);
    const bool transposes = tile.lines == 1 || (extent.burstElements <= int64_t{kMaxRepeats} * kBlockFloats &&
                                                tile.columns <= kMaxRepeats);
    // AxisOps does not repeat the results of lines, as narrow slabs would need.
    const bool isServed = tile.layout != AxisLayout::kAxisLines || !IsNarrow(extent);
    return hasFields && transposes && isServed &&
           LayOut(problem, tile, 0).totalBytes <= chip.unifiedBufferBytes;
}

double SketchCycles(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip) {
    const SoftmaxPartition partition = PartitionOf(problem, tile, chip);
    const Extent extent = ExtentOf(problem, tile);
    const double rounds = Real(CeilDiv64(partition.shares, partition.cores));
    const double steps = rounds * Real(CeilDiv64(partition.axis.pieces, partition.groups));

    const double reads = Real(problem.needs.inputs) * TileBytes(extent, problem.in);
    const double bytes =
        reads * (IsSliced(problem, tile) ? 1 + 1 / kCacheSpeedUp : 1) + TileBytes(extent, problem.out);
    const double allSteps = Real(partition.shares) * Real(partition.axis.pieces) / partition.groups;
    const double table = Repeats(partition.groups * extent.results) * Real(problem.needs.totalArrays);
    const double exchange =
        partition.groups > 1 ? kSyncAllCycles + rounds * (3 * kCopyLatency + 12 * table) : 0;
    Work work;
    work.tiles = steps;
    work.vectorCycles = steps * VectorCycles(problem, tile, extent);
    work.scalarCycles = steps * ScalarCycles(problem, tile);
    work.unalignedBursts = steps * (Real(problem.needs.inputs) * (IsSliced(problem, tile) ? 2 : 1) + 1) *
                           UnalignedBursts(extent, problem.in);
    work.coreBytes = steps * bytes;
    work.memoryBytes = allSteps * bytes;
    work.serialCycles = exchange;
    return EstimateCycles(work, chip);
}

}  // namespace nk
