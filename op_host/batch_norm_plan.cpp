#include "batch_norm_plan.h"

#include <algorithm>
#include <numeric>

namespace nk {
namespace {

constexpr int64_t kMostTileSteps = kMaxInstructionLanes / kCopyStep;

// The tiling with the longest tiles that fit, but no longer than it takes to use every core.
template <class Make>
auto WithLongestTiles(int64_t elements, const Chip& chip, const Make& make) {
    const int64_t most = std::clamp<int64_t>(CeilDiv64(elements, chip.cores * kCopyStep), 1, kMostTileSteps);
    const auto fits = [&](int64_t steps) {
        return make(steps * kCopyStep).totalBytes <= chip.unifiedBufferBytes;
    };
    return make(LargestFitting(most, fits) * kCopyStep);
}

template <class Tiling>
Plan<Tiling> DealOut(const Tiling& tiling, int64_t tiles, const Chip& chip) {
    return {tiling, static_cast<uint32_t>(std::clamp<int64_t>(tiles, 1, chip.cores)), NK_KEY_BATCH_NORM, 0,
            false};
}

// The size of the fewest near-equal parts, each a multiple of `step` and at most `most`, which is one too.
int64_t EvenPart(int64_t total, int64_t most, int64_t step) {
    return std::min(total, RoundUp64(CeilDiv64(total, CeilDiv64(total, most)), step));
}

int64_t SliceChannels(const BackwardElemtProblem& problem, int64_t lanes) {
    if (problem.plane == 1) {
        return EvenPart(problem.channels, lanes, kCopyStep);
    }
    // Spreading takes one repeat for each factor of each group of channels.
    constexpr int64_t kMostGroups = kMaxRepeats / kChannelFactors;
    const int64_t fitting = std::max<int64_t>(lanes / problem.plane, 1);
    const int64_t groups = std::min(fitting / kBlockFloats, kMostGroups);
    return groups > 0 ? EvenPart(problem.channels, groups * kBlockFloats, kBlockFloats)
                      : EvenPart(problem.channels, fitting, 1);
}

// Joined rows are `periods` copies of `periodRows` rows. A period that repeats must fill whole blocks.
struct Joining {
    int64_t periodRows = 1;
    int64_t periods = 1;

    int64_t Rows() const { return periodRows * periods; }
};

Joining JoinRows(int64_t rowElements, int64_t mostRows) {
    const int64_t periodRows =
        std::min(kBlockFloats / std::gcd<int64_t>(rowElements, kBlockFloats), mostRows);
    return {periodRows, mostRows / periodRows};
}

ChannelPartition Partition(const BackwardElemtProblem& problem, int64_t sliceChannels, int64_t joinedRows,
                           int64_t lanes) {
    ChannelPartition partition{};
    partition.elements = problem.rows * problem.channels * problem.plane;
    partition.channels = problem.channels;
    partition.rows = CeilDiv64(problem.rows, joinedRows);
    partition.rowElements = joinedRows * problem.channels * problem.plane;
    partition.sliceElements = joinedRows * sliceChannels * problem.plane;
    partition.sliceChannels = static_cast<uint32_t>(sliceChannels);
    partition.tileElements = static_cast<uint32_t>(EvenPart(partition.sliceElements, lanes, kCopyStep));
    partition.pieces = CeilDiv64(partition.sliceElements, partition.tileElements);
    partition.tiles = CeilDiv64(problem.channels, sliceChannels) * partition.rows * partition.pieces;
    return partition;
}

// All but the places in the Unified Buffer.
FactorPlan ShapeFactors(const ChannelPartition& partition, int64_t plane, const Joining& joining) {
    // Factors this many floats apart start in the same half of the banks.
    constexpr int64_t kBankCycle = int64_t{2} * kRepeatFloats;
    const auto tilePitch = static_cast<uint32_t>(RoundUp64(partition.tileElements, kBankCycle));
    const uint32_t channels = partition.sliceChannels;
    FactorPlan plan{};
    plan.channelLanes = static_cast<uint32_t>(std::min<int64_t>(plane, partition.tileElements));
    plan.rowLanes = channels * plan.channelLanes;
    plan.channelPitch = tilePitch;
    plan.spreadPitch = tilePitch;
    if (plane > 1) {
        plan.channelPitch = static_cast<uint32_t>(RoundUp64(channels, kBlockFloats));
        plan.groupChannels = std::min(channels, kBlockFloats);
        plan.groupPitch = channels > kBlockFloats ? kBlockFloats * plan.channelLanes : tilePitch;
        plan.spreadPitch = plan.channelPitch / kBlockFloats * plan.groupPitch;
    }
    plan.pitch = joining.Rows() > 1 ? tilePitch : plan.spreadPitch;
    plan.packs = joining.periodRows > 1 || plan.pitch != plan.spreadPitch;
    plan.periodLanes = static_cast<uint32_t>(joining.periodRows) * plan.rowLanes;
    plan.periods = static_cast<uint32_t>(joining.periods);
    return plan;
}

BackwardElemtTiling TileBackwardElemt(const BackwardElemtProblem& problem, int64_t mostLanes) {
    const int64_t channels = SliceChannels(problem, mostLanes);
    const int64_t rowElements = problem.channels * problem.plane;
    const bool joins = channels == problem.channels && rowElements <= mostLanes;
    const Joining joining =
        joins ? JoinRows(rowElements, std::min(mostLanes / rowElements, problem.rows)) : Joining{};

    BackwardElemtTiling tiling{};
    tiling.partition = Partition(problem, channels, joining.Rows(), mostLanes);
    tiling.dataType = problem.dataType;
    tiling.vectorType = problem.vectorType;
    FactorPlan& factors = tiling.factors;
    factors = ShapeFactors(tiling.partition, problem.plane, joining);

    const int64_t lanes = PitchFor(tiling.partition.tileElements);
    const int64_t spreadValues = problem.plane > 1 ? int64_t{kChannelFactors} * factors.channelPitch : 0;
    UbAllocator ub;
    tiling.deviation = ub.Floats(lanes, BankHalf::kLow);
    tiling.gradient = ub.Floats(lanes, BankHalf::kHigh);
    // Arithmetic runs over whole repeats, and so past the end of the last factor.
    const int64_t factorLanes = int64_t{kChannelFactors} * std::max(factors.pitch, factors.spreadPitch);
    factors.factors = ub.Floats(factorLanes + kRepeatFloats, BankHalf::kHigh);
    factors.perChannel = spreadValues > 0 ? ub.Floats(spreadValues) : factors.factors;
    factors.channelBlocks = ub.Floats(spreadValues * kBlockFloats);
    factors.landing = ub.Stage(problem.vectorType, kChannelVectors * PitchFor(channels), 1);
    tiling.x = ub.Stage(problem.dataType, lanes, kMaxStagingSlots);
    tiling.dy = ub.Stage(problem.dataType, lanes, kMaxStagingSlots);
    tiling.dx = ub.Stage(problem.dataType, lanes, kMaxStagingSlots);
    tiling.totalBytes = static_cast<uint32_t>(ub.Bytes());
    return tiling;
}

}  // namespace

Plan<GatherStatsTiling> PlanGatherStats(const GatherStatsProblem& problem, const Chip& chip) {
    // The shortest tile of this many ranks fits the smallest Unified Buffer.
    constexpr int64_t kMostTileRanks = 16;
    // A copy steps from one rank to the next with a 32-bit count of bytes.
    const bool canStep = problem.channels * BytesOf(problem.type) <= UINT32_MAX;
    const int64_t ranks = std::clamp<int64_t>(problem.ranks, 1, canStep ? kMostTileRanks : 1);
    const GatherStatsTiling best = WithLongestTiles(problem.channels, chip, [&](int64_t channels) {
        GatherStatsTiling tiling{};
        tiling.ranks = problem.ranks;
        tiling.channels = problem.channels;
        tiling.tileRanks = static_cast<uint32_t>(ranks);
        tiling.tileChannels = static_cast<uint32_t>(channels);
        tiling.momentum = problem.momentum;
        tiling.epsilon = problem.epsilon;
        tiling.type = problem.type;
        UbAllocator ub;
        tiling.work = ub.Floats(ranks * channels, BankHalf::kLow);
        tiling.sums = ub.Floats(ranks * channels, BankHalf::kHigh);
        tiling.squareSums = ub.Floats(ranks * channels, BankHalf::kHigh);
        tiling.constant = ub.Floats(channels, BankHalf::kLow);
        tiling.totalSum = ub.Stage(problem.type, ranks * channels, 1);
        tiling.totalSquareSum = ub.Stage(problem.type, ranks * channels, 1);
        for (Staging* vector : {&tiling.mean, &tiling.variance, &tiling.batchMean, &tiling.batchInvstd,
                                &tiling.newMean, &tiling.newVariance}) {
            *vector = ub.Stage(problem.type, channels, 1);
        }
        tiling.totalBytes = static_cast<uint32_t>(ub.Bytes());
        return tiling;
    });
    return DealOut(best, CeilDiv64(problem.channels, best.tileChannels), chip);
}

Plan<BackwardReduceTiling> PlanBackwardReduce(int64_t elements, ElementType type, const Chip& chip) {
    const BackwardReduceTiling best = WithLongestTiles(elements, chip, [&](int64_t lanes) {
        BackwardReduceTiling tiling{};
        tiling.elements = elements;
        tiling.tileElements = static_cast<uint32_t>(lanes);
        tiling.type = type;
        UbAllocator ub;
        tiling.result = ub.Floats(lanes, BankHalf::kLow);
        tiling.operand = ub.Floats(lanes, BankHalf::kHigh);
        for (Staging* vector :
             {&tiling.sumDy, &tiling.sumDyX, &tiling.mean, &tiling.invstd, &tiling.sumDyXmu, &tiling.y}) {
            *vector = ub.Stage(type, lanes, 1);
        }
        tiling.totalBytes = static_cast<uint32_t>(ub.Bytes());
        return tiling;
    });
    return DealOut(best, CeilDiv64(elements, best.tileElements), chip);
}

Plan<BackwardElemtTiling> PlanBackwardElemt(const BackwardElemtProblem& problem, const Chip& chip) {
    const int64_t elements = problem.rows * problem.channels * problem.plane;
    if (elements == 0) {
        BackwardElemtTiling idle =
            TileBackwardElemt({1, 1, 1, problem.dataType, problem.vectorType}, kCopyStep);
        idle.partition.tiles = 0;
        return DealOut(idle, 0, chip);
    }
    const BackwardElemtTiling best =
        WithLongestTiles(elements, chip, [&](int64_t lanes) { return TileBackwardElemt(problem, lanes); });
    Plan<BackwardElemtTiling> plan = DealOut(best, best.partition.tiles, chip);
    if (best.factors.packs) {
        plan.workspaceBytes = sizeof(float) * plan.cores * kChannelFactors * best.factors.pitch;
    }
    return plan;
}

}  // namespace nk
