// The forward kernel's Unified Buffer layout and plan.
#include "row_norm_plan.h"

namespace nk {
namespace {

RowNormLayout LayOut(const RowNormProblem& problem, const TileShape& tile) {
    const bool perToken = IsPerToken(problem);
    const ParameterTypes& given = problem.parameters;
    const bool hasMultiplier = Present(given.gamma) || (Present(given.scale) && !perToken);
    const bool hasAddend = Present(given.beta) || (Present(given.shift) && !perToken);
    const int64_t lanes = tile.rows * tile.pitch;
    const int64_t columnLanes = tile.copies * tile.pitch;

    // Every pass writes `values` or reads only that. What it is combined with or converted from comes
    // last, in another 64 KiB.
    UbAllocator ub;
    RowNormLayout layout{};
    layout.values = ub.Floats(lanes, BankHalf::kLow);
    layout.squares = ub.Floats(lanes, BankHalf::kHigh);
    layout.moments = ub.Floats(kMomentArrays * tile.blockSlots);
    layout.sliceMoments = ub.Floats(tile.sliced ? kMomentArrays * tile.blockSlots : 0);
    layout.rstd = ub.Floats(tile.blockSlots);
    layout.ones = ub.Floats(tile.blockSlots);
    layout.x = ub.Stage(problem.x, lanes, tile.slots);
    layout.out = ub.Stage(problem.out, lanes, tile.slots);
    // One slot each: a second would need the two event ids that CANN keeps for itself.
    layout.scale = ub.Stage(perToken ? given.scale : ElementType::kAbsent, lanes, 1);
    layout.shift = ub.Stage(perToken ? given.shift : ElementType::kAbsent, lanes, 1);
    layout.table = ub.Overlay(kMomentArrays * tile.tableSlots);
    layout.factors.multiplier = ub.Floats(hasMultiplier ? columnLanes : 0, BankHalf::kHigh);
    layout.factors.addend = ub.Floats(hasAddend ? columnLanes : 0, BankHalf::kHigh);
    layout.factors.copies = static_cast<uint32_t>(tile.copies);
    layout.scratch = ub.Scratch(tile.rows, tile.pitch);
    layout.totalBytes = static_cast<uint32_t>(ub.Bytes());
    return layout;
}

KernelCosts CostsOf(const RowNormProblem& problem) {
    const ParameterTypes& given = problem.parameters;
    const auto modulationBytes = static_cast<double>(BytesOf(given.scale) + BytesOf(given.shift));
    const bool perToken = IsPerToken(problem);
    const bool centresTwice =
        problem.centred && (problem.x == ElementType::kFloat32 || problem.out == ElementType::kFloat32);
    KernelCosts costs{};
    costs.perRepeat = 10.5 + (perToken ? 3 : 0) + (centresTwice ? 2.5 : 0);
    costs.perRow = centresTwice ? 72 : 48;
    costs.perChunk = 48;
    costs.perTile = centresTwice ? 850 : 650;
    costs.setUpPasses = 2;
    costs.elementBytes =
        static_cast<double>(BytesOf(problem.x) + BytesOf(problem.out)) + (perToken ? modulationBytes : 0);
    costs.columnBytes =
        static_cast<double>(BytesOf(given.gamma) + BytesOf(given.beta)) + (perToken ? 0 : modulationBytes);
    costs.exchangeBytes = kMomentArrays * sizeof(float);
    return costs;
}

}  // namespace

Plan<RowNormTiling> PlanRowNorm(const RowNormProblem& problem, const Chip& chip) {
    const RowPlan rows = PartitionRows(
        KernelGeometry(problem), CostsOf(problem),
        [&problem](const TileShape& tile) { return LayOut(problem, tile).totalBytes; }, chip);
    Plan<RowNormTiling> plan{};
    RowNormTiling& tiling = plan.tiling;
    tiling.partition = rows.partition;
    tiling.layout = LayOut(problem, rows.tile);
    tiling.xType = problem.x;
    tiling.outType = problem.out;
    tiling.parameters = problem.parameters;
    tiling.centred = problem.centred;
    tiling.perToken = IsPerToken(problem);
    tiling.storesVariance = problem.spreadIsVariance;
    tiling.epsilon = problem.epsilon;
    tiling.scaleOffset = problem.scaleOffset;
    tiling.inverseWidth = InverseWidth(problem.geometry);
    plan.cores = rows.partition.rowGroups * rows.partition.columnGroups;
    plan.key = rows.tile.sliced ? NK_KEY_SLICED_ROWS : NK_KEY_WHOLE_ROWS;
    plan.workspaceBytes = kMomentArrays * rows.tile.tableSlots * rows.partition.rowGroups * sizeof(float);
    plan.synchronisesCores = rows.partition.columnGroups > 1;
    return plan;
}

}  // namespace nk
