#include "softmax_tile.h"

#include <algorithm>
#include <cmath>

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
    int64_t results;
    int64_t slabLanes = 0;  // these two not in kRows
    int64_t resultPitch = 0;
    bool isNarrow = false;

    int64_t Lanes() const { return bursts * burstPitch; }
};

Extent ExtentOf(const SoftmaxProblem& problem, const SoftmaxTile& tile) {
    if (tile.layout == AxisLayout::kRows) {
        return {tile.slabs, tile.rows, problem.axis, PitchFor(tile.rows), tile.slabs};
    }
    if (tile.layout == AxisLayout::kColumns) {
        const int64_t pitch = ColumnsPitch(tile.columns);
        return {tile.slabs * tile.rows, tile.columns,      problem.inner, pitch,
                tile.slabs * pitch,     tile.rows * pitch, pitch};
    }
    const int64_t length = tile.slabs * tile.rows * tile.columns;
    if (tile.layout == AxisLayout::kDense) {
        const int64_t pitch = tile.abreast * tile.columns;
        return {1, length, length, RoundUp64(length, kShortPitchStep), pitch, length, pitch};
    }
    const int64_t pitch = tile.columns * tile.lines;
    const int64_t resultPitch = ResultPitch(pitch);
    return {tile.lines,
            length,
            tile.slabs * problem.axis * tile.columns,
            LinePitch(length),
            tile.slabs * resultPitch,
            tile.rows * pitch,
            resultPitch,
            resultPitch != pitch};
}

bool IsSliced(const SoftmaxProblem& problem, const SoftmaxTile& tile) {
    return tile.layout == AxisLayout::kDense || tile.rows < problem.axis;
}

int64_t TableLanes(const SoftmaxTile& tile, const Extent& extent) {
    return RoundUp64(tile.layout == AxisLayout::kDense ? tile.columns : extent.results, kBlockFloats);
}

Cut CutOf(int64_t length, int64_t each, int64_t lines) {
    const int64_t body = length / lines * lines;
    return Cut{length, CeilDiv64(body, each * lines) + (body < length ? 1 : 0),
               static_cast<uint32_t>(each * lines), static_cast<uint32_t>(lines)};
}

double Repeats(int64_t lanes) {
    return Real(CeilDiv64(lanes, kRepeatFloats));
}

// What a core's vector and scalar units spend.
struct Cycles {
    double vector = 0;
    double scalar = 0;

    Cycles operator+(const Cycles& other) const { return {vector + other.vector, scalar + other.scalar}; }
    Cycles operator*(double times) const { return {vector * times, scalar * times}; }
};

Cycles Instructions(double count, double repeatCycles) {
    constexpr double kScalarCycles = 1.5 * kCallCycles;  // most are in loops
    return {count * kInstructionCycles + repeatCycles, count * kScalarCycles};
}

// A reduction or a broadcast. Most of its repeats meet a bank conflict.
Cycles Sweep(const SoftmaxTile& tile, const Extent& extent) {
    const double slabs = Real(tile.slabs);
    if (tile.layout == AxisLayout::kRows) {
        const double stripes = Repeats(extent.burstPitch);
        return Instructions(std::min(slabs, stripes) / 2 + 4, slabs * (1.4 * stripes + 3.5));
    }
    const double rows = Real(CeilDiv64(extent.slabLanes, extent.resultPitch));
    const int64_t stripes = CeilDiv64(extent.resultPitch, kRepeatFloats);
    const bool goesAcross = GoesAcrossSlabs(tile.slabs, stripes, extent.slabLanes);
    const bool goesDown =
        GoesDownRows(tile.slabs, extent.slabLanes / extent.resultPitch, extent.resultPitch, goesAcross);
    const double count = goesDown ? slabs * Real(stripes) : rows * (goesAcross ? Real(stripes) : slabs);
    const double narrowing = extent.isNarrow ? 2 : 0;
    return Instructions(0.8 * count + 1 + narrowing, slabs * ((1.8 * rows + 1) * Real(stripes) + narrowing));
}

// Converting one operand into its work buffer, or out of it. A transposition first lists 32 addresses.
Cycles Conversion(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Extent& extent) {
    constexpr double kCopyCalls = 10;
    constexpr double kTransposeCalls = 16;
    const double repeats = Repeats(extent.Lanes());
    const Cycles copy{0, kCopyCalls * kCallCycles};
    if (tile.lines == 1) {
        return copy + Instructions(1, repeats);
    }
    // With 64 lines the transposed blocks fall in few bank groups.
    const bool converts = problem.in != ElementType::kFloat32;
    const double transpositions = Real(tile.lines / kTransposedLines);
    return copy + Instructions(converts ? 1 : 0, converts ? repeats : 0) +
           Instructions(transpositions, repeats * (converts ? 0.5 : 1) * (tile.lines == 64 ? 2 : 1)) +
           Cycles{0, (transpositions + 1) * kTransposeCalls * kCallCycles};
}

// Merges `count` sets of totals in a tree.
Cycles Merging(const SoftmaxNeeds& needs, int64_t count, int64_t lanes) {
    const double instructions = needs.totalArrays == kForwardTotalArrays ? 9 : 1;
    return Instructions(std::ceil(std::log2(Real(count))), 1.5 * Repeats((count - 1) * lanes)) * instructions;
}

Cycles Gathering(const SoftmaxNeeds& needs, double count, int64_t lanes) {
    constexpr double kLanesPerCycle = 5;
    return Instructions(2 * count, Real(lanes) / kLanesPerCycle) * Real(needs.totalArrays);
}

// What L2 is asked for, and what of it reaches memory. Short bursts mostly hit.
struct TileBytes {
    double requested;
    double missed;
};

TileBytes BytesOfTile(const Extent& extent, ElementType type) {
    const int64_t bytes = extent.burstElements * BytesOf(type);
    const double bursts = Real(extent.bursts);
    if (extent.burstStride == extent.burstElements && bytes % kBlockBytes == 0) {
        const double dense = RequestedBytes(extent.bursts * bytes, extent.bursts * bytes);
        return {dense, dense};
    }
    const double each = RequestedBytes(bytes, extent.burstStride * BytesOf(type));
    const bool areAdjacent = extent.burstStride == extent.burstElements;
    return {bursts * each, bursts * (areAdjacent && bytes < 128 ? std::min(each, 2.2 * Real(bytes)) : each)};
}

double UnalignedBursts(const Extent& extent, ElementType type) {
    const bool aligned = (extent.burstElements | extent.burstStride) * BytesOf(type) % kBlockBytes == 0;
    return aligned ? 0 : Real(extent.bursts);
}

}  // namespace

SoftmaxPartition PartitionOf(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip) {
    SoftmaxPartition partition{};
    partition.runs = problem.runs;
    partition.slabs = CutOf(problem.slabs, tile.slabs, tile.lines);
    partition.axis = CutOf(problem.axis, tile.rows, 1);
    partition.columns = CutOf(problem.inner, tile.columns, 1);
    const int64_t groups = std::clamp<int64_t>(partition.axis.pieces, 1, tile.groups);
    partition.shares = problem.runs * partition.slabs.pieces * partition.columns.pieces * groups;
    partition.groups = static_cast<uint32_t>(groups);
    partition.sharesUnits = tile.sharesUnits && groups > 1;
    // Each core adds to the time of the launch, so there are no more than the busiest one's load needs.
    const int64_t dealt = std::max<int64_t>(partition.shares / (partition.sharesUnits ? 1 : groups), 1);
    partition.cores = static_cast<uint32_t>(CeilDiv64(dealt, CeilDiv64(dealt, chip.cores)));
    partition.abreast = static_cast<uint32_t>(tile.abreast);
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
    const int64_t tableLanes = TableLanes(tile, extent);

    // What the work buffers are converted from or combined with comes last, to be in another 64 KiB. Idle
    // memory goes between the two, and so does the part of the table that the work buffers do not cover.
    UbAllocator ub;
    SoftmaxLayout layout{};
    layout.values = ub.Floats(lanes, BankHalf::kLow);
    layout.temporary = ub.Floats(needs.usesTemporary ? lanes : 0);
    layout.other = ub.Floats(needs.inputs > 1 ? lanes : 0, BankHalf::kHigh);
    const int64_t tableRows = needs.totalArrays * tile.groups + tile.groups / 2;
    const auto workFloats = static_cast<int64_t>(ub.Bytes() / sizeof(float));
    const int64_t mergedLanes = std::max<int64_t>(workFloats / tableRows / kBlockFloats, 1) * kBlockFloats;
    layout.mergedLanes = static_cast<uint32_t>(mergedLanes);
    ub.Floats(std::max<int64_t>(tableRows * mergedLanes - workFloats, 0) +
              idleBytes / kBlockBytes * kBlockFloats);
    layout.out = ub.Stage(problem.out, lanes, 1);
    // The temporary is idle during a transposition.
    const bool converts = tile.lines > 1 && problem.in != ElementType::kFloat32;
    layout.transposed = needs.usesTemporary ? layout.temporary : ub.Floats(converts ? lanes / 2 : 0);
    layout.otherIn = ub.Stage(needs.inputs > 1 ? problem.in : ElementType::kAbsent, lanes, 1);
    layout.valuesIn = ub.Stage(problem.in, lanes, 1);
    layout.partialResults = ub.Floats(extent.isNarrow ? resultLanes : 0);
    layout.offsets = ub.Floats(tile.layout == AxisLayout::kDense ? 2 * resultLanes : 0);
    if (tile.layout == AxisLayout::kRows) {
        layout.scratch = ub.Scratch(tile.slabs, extent.burstPitch);
    }
    const bool isLong = problem.axis > kRecentSlices * tile.groups * tile.rows;
    layout.totals = ub.Floats((isLong                    ? 3
                               : IsSliced(problem, tile) ? 2
                                                         : 1) *
                              needs.totalArrays * resultLanes);
    layout.tableLanes = static_cast<uint32_t>(tableLanes);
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
    const bool hasFields = tile.layout == AxisLayout::kRows
                               ? extent.Lanes() <= kMaxInstructionLanes
                               : extent.slabLanes <= kMaxSerialRows * extent.resultPitch;
    const bool transposes = tile.lines == 1 || extent.burstElements <= int64_t{kMaxRepeats} * kBlockFloats;
    return hasFields && transposes && LayOut(problem, tile, 0).totalBytes <= chip.unifiedBufferBytes;
}

int64_t WorkspaceBytes(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip) {
    const SoftmaxPartition partition = PartitionOf(problem, tile, chip);
    if (partition.groups == 1) {
        return 0;
    }
    const int64_t shares = partition.sharesUnits ? partition.shares : int64_t{chip.cores} * partition.groups;
    return shares * problem.needs.totalArrays * TableLanes(tile, ExtentOf(problem, tile)) *
           BytesOf(ElementType::kFloat32);
}

double SketchCycles(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip) {
    const SoftmaxPartition partition = PartitionOf(problem, tile, chip);
    const Extent extent = ExtentOf(problem, tile);
    const SoftmaxNeeds& needs = problem.needs;
    const int64_t groups = partition.groups;
    const int64_t units = partition.shares / groups;
    const int64_t shares = partition.sharesUnits ? CeilDiv64(partition.shares, partition.cores)
                                                 : CeilDiv64(units, partition.cores) * groups;
    // A run of shares may start and end inside units.
    const bool straddles = partition.sharesUnits && partition.cores % units != 0;
    const double ownUnits = Real(straddles ? CeilDiv64(shares - 1, groups) + 1 : CeilDiv64(shares, groups));
    const double steps = Real(CeilDiv64(shares * partition.axis.pieces, groups));
    // Tiles at the far end of an axis are smaller, so the traffic is reckoned from an average one.
    SoftmaxTile average = tile;
    average.columns = CeilDiv64(problem.inner, partition.columns.pieces);
    const double allSteps = Real(problem.runs * problem.slabs) * Real(problem.axis) *
                            Real(partition.columns.pieces) / Real(tile.lines * tile.slabs * tile.rows);

    constexpr double kStepCalls = 14;
    const double inputs = Real(needs.inputs);
    const double arrays = Real(needs.totalArrays);
    const Cycles conversion = Conversion(problem, tile, extent);
    const Cycles sweep = Sweep(tile, extent);
    const Cycles common = conversion * inputs + Instructions(1, needs.plainPasses * Repeats(extent.Lanes())) +
                          Cycles{0, kStepCalls * kCallCycles};
    const TileBytes read = BytesOfTile(ExtentOf(problem, average), problem.in);
    const TileBytes written = BytesOfTile(ExtentOf(problem, average), problem.out);
    const auto pass = [&](const Cycles& step, const Cycles& once, bool readsMemory, bool writes) {
        constexpr double kWriteCost = 1.4;
        const double requested = inputs * read.requested + (writes ? written.requested : 0);
        Work work;
        work.tiles = steps;
        work.vectorCycles = steps * step.vector + once.vector;
        work.scalarCycles = steps * step.scalar + once.scalar;
        work.unalignedBursts = steps * (inputs + (writes ? 1 : 0)) * UnalignedBursts(extent, problem.in);
        // A core reads from memory more slowly than from L2, while it writes.
        work.coreBytes =
            steps * (readsMemory ? std::max(inputs * read.requested, requested / 2) * 1.8 : requested);
        work.memoryBytes = allSteps * ((readsMemory ? inputs * read.missed : 0) +
                                       (writes ? kWriteCost * written.missed : 0));
        work.cachedBytes = allSteps * requested;
        return EstimateCycles(work, chip);
    };
    const Cycles finishing = Instructions(arrays, 3 * arrays * Repeats(extent.results));
    if (!IsSliced(problem, tile)) {
        return pass(common + conversion + sweep * (2 * arrays) + finishing, {}, true, true);
    }

    const Cycles roundTrip{groups > 1 ? kCopyLatency : 0, 0};
    Cycles eachShare = roundTrip * 0.5;
    Cycles eachUnit = finishing + roundTrip + Merging(needs, groups, TableLanes(tile, extent));
    eachUnit.vector += Real(groups > 1 ? groups * TableLanes(tile, extent) : 0) * arrays * sizeof(float) /
                       kCoreBytesPerCycle;
    if (tile.layout == AxisLayout::kDense) {
        eachShare = eachShare + Merging(needs, tile.abreast, tile.columns) +
                    Gathering(needs, std::log2(Real(tile.abreast)), extent.results);
        eachUnit = eachUnit + Gathering(needs, 1.5, extent.results);
    }
    const Cycles merges = Merging(needs, 2, extent.results) * (steps - Real(shares));
    const double betweenReads =
        (partition.sharesUnits ? allSteps : Real(partition.cores * partition.axis.pieces)) * inputs *
        read.missed;
    const bool staysInCache = 2 * betweenReads <= Real(static_cast<int64_t>(chip.cacheBytes));
    // Reading twice also runs more code, which must be fetched.
    constexpr double kMoreCodeCycles = 5000;
    return pass(common + sweep * (2 * arrays - 1), merges + eachShare * Real(shares), true, false) +
           pass(common + conversion + sweep * arrays, {}, !staysInCache, true) +
           ownUnits * std::max(eachUnit.vector, eachUnit.scalar) +
           (partition.sharesUnits ? kSyncAllCycles : 0) + kMoreCodeCycles;
}

}  // namespace nk
