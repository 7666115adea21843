// A row operator's whole plan: its steps, how its rows are dealt out, and its workspace.
#include <algorithm>
#include <numeric>

#include "row_steps.h"

namespace nk {
namespace {

class Workspace {
public:
    uint32_t Take(int64_t bytes) {
        const int64_t start = steps_;
        steps_ += CeilDiv64(bytes, kWorkspaceStep);
        Require(steps_ <= UINT32_MAX, "the sums of this call would need a workspace of over 2 TiB");
        return static_cast<uint32_t>(start);
    }

    uint64_t Bytes() const { return static_cast<uint64_t>(steps_ * kWorkspaceStep); }

private:
    int64_t steps_ = 0;
};

// Whether a tile of one row fits, whole or as a slice of `columns`.
bool RowFits(const RowProblem& problem, bool backward, int64_t columns, const Chip& chip) {
    const bool isWhole = columns == problem.width;
    const bool hasLaps = problem.laps > 1 && problem.width <= kWidestSharedRow;
    const int64_t band = isWhole ? kLeastBandRows : kLeastSlicedBandRows;
    const int64_t lanes = hasLaps ? kMaxLaps * kBlockFloats : band;
    TileShape row{1, 1, PitchFor(columns), 1, 1, 1, band, lanes, 1, 0, false};
    row.sliced = !isWhole && !problem.keepsRows;
    // A row of more slices than these levels take has shorter bands, to stay in the cache.
    row.levels = isWhole ? 1 : hasLaps ? 5 : 8;
    row.keptPitch = problem.keepsRows ? PitchFor(problem.width) : 0;
    RowSteps steps = ChooseSteps(problem, backward);
    ColumnSumPlan sums{};
    return LayOut(problem, row, steps, sums) <= chip.unifiedBufferBytes;
}

// The same rows in the batch that takes the most room: every operand that can be is streamed in laps, and its
// gradient leaves as float32 terms.
RowProblem InHeaviestBatch(RowProblem problem) {
    problem.sizes = {1, 1, 1, 2};
    problem.sharesRuns = false;
    problem.laps = problem.activation || problem.rotation ? 1 : 2;
    for (const Role role : kModulationRoles) {
        problem.operands[role].strides = {0, 0, 0, problem.Has(role) ? problem.width : 0};
        problem.operands[role].elements = 0;
    }
    return problem;
}

// The next count of slices that teams can fill 48 cores with, in runs that are a power of two long.
int64_t SharableCount(int64_t slices) {
    int64_t count = 12;
    while (count < slices) {
        count *= 2;
    }
    return slices <= 8 ? slices : count;
}

// The widest slices that fit, in whole steps.
int64_t WidestSlice(const RowProblem& problem, bool backward, int64_t step, int64_t most, const Chip& chip) {
    return step * LargestFitting(std::min(most, problem.width) / step, [&](int64_t steps) {
               return RowFits(problem, backward, steps * step, chip);
           });
}

// The width of a row's slices, or 0 if it is whole. That sets the order of its sums, so it follows from the
// row's width and its operands' types alone. So does whether the row is kept, which this notes.
int64_t SliceWidth(RowProblem& given, bool backward, const Chip& chip) {
    constexpr int64_t kWidestSummedSlice = 6144;  // wider ones would leave a team few to share
    RowProblem problem = given;
    // A shift of x's shape needs no gradient from the kernel, and every shift of a lone row is one.
    problem.operands[kGradShift].type =
        problem.shifts ? ElementType::kFloat32 : problem.operands[kGradShift].type;
    int64_t step = kCopyStep;
    int64_t widest = kMaxInstructionLanes;
    if (problem.rotation && problem.rotation->acrossHeads) {
        // A slice is whole heads, each of which must start on a block. An instruction runs along all of them.
        step = problem.rotation->headWidth;
        widest = step % kBlockFloats == 0 ? std::min(widest, step * kMaxRepeats) : step;
    }
    problem.holdsAll = true;
    if (problem.width <= widest &&
        (problem.width <= kNeverSlicedWidth || RowFits(problem, backward, problem.width, chip))) {
        return 0;
    }
    problem.holdsAll = false;
    problem = InHeaviestBatch(problem);
    if (!problem.Has(kSpread)) {
        return WidestSlice(problem, backward, step, widest, chip);
    }
    // A gate or a rotation is too much work to do twice, unless keeping the row leaves only narrow slices.
    problem.keepsRows = backward && (problem.activation || problem.rotation) && problem.width <= widest;
    const int64_t keptStep = std::lcm<int64_t>(step, kRepeatFloats);
    int64_t most = problem.keepsRows ? WidestSlice(problem, backward, keptStep, widest, chip) : 0;
    given.keepsRows = problem.keepsRows = most >= kNeverSlicedWidth;
    step = problem.keepsRows ? keptStep : step;
    most = problem.keepsRows
               ? most
               : WidestSlice(problem, backward, step, std::min(widest, kWidestSummedSlice), chip);
    Require(most > 0, "no slice of these rows fits the Unified Buffer");
    const int64_t slices = CeilDiv64(problem.width, most);
    return RoundUp64(CeilDiv64(problem.width, SharableCount(slices)), step);
}

// Settles the problem's axes and shares, and returns SliceWidth().
int64_t Arrange(RowProblem& problem, bool backward, const Chip& chip) {
    problem.MergeAxes();
    if (problem.activation && !problem.Has(kSpread)) {
        problem.JoinRows();
    }
    const int64_t sliceWidth = SliceWidth(problem, backward, chip);
    RowProblem shared = problem;
    shared.FindShares(chip);
    // A whole row is sure to fit only with its operands held. Where streaming them takes too much room, the
    // forward holds them row by row. The backward takes slices that give the same bits, or else no shares.
    const int64_t columns = backward ? std::min<int64_t>(problem.width, kNeverSlicedWidth) : problem.width;
    if (sliceWidth > 0 || columns <= kLongestShortRow || RowFits(shared, backward, columns, chip)) {
        problem = shared;
    } else {
        problem.holdsAll = !backward;
    }
    return sliceWidth;
}

RowGeometry GeometryOf(const RowProblem& problem, const RowSteps& steps, int64_t sliceWidth) {
    RowGeometry geometry{};
    geometry.groups = problem.Rows(0, steps.groupAxes);
    geometry.groupRows = problem.Rows(steps.groupAxes);
    geometry.innerRows = problem.sizes.back();
    geometry.laps = problem.laps;
    geometry.sharesRuns = problem.sharesRuns;
    geometry.width = problem.width;
    geometry.pitch = steps.pitch;
    geometry.stacksRuns =
        problem.sharesRuns || (sliceWidth == 0 && !(problem.rotation && problem.rotation->acrossHeads));
    geometry.hasStatistics = steps.normalises;
    // A gated residual or a gate alone is compiled only with slices, which cost it nothing.
    geometry.alwaysSliced = !steps.normalises && !problem.rotation;
    geometry.keepsRows = problem.keepsRows;
    geometry.mayBeWhole = sliceWidth == 0;
    geometry.sliceWidth = sliceWidth > 0 ? sliceWidth : kNeverSlicedWidth;
    return geometry;
}

// No tile is visited. Only rows with no columns leave anything to do: their statistics are zero.
void PlanNoTiles(const RowProblem& problem, RowSteps& steps) {
    constexpr uint32_t kZeroRows = 4096;
    RowPartition& cut = steps.tiling.partition;
    cut.groupRows = problem.Has(kSpread) ? problem.Rows() : 0;
    cut.grain = cut.parts = cut.teams = cut.teamCores = cut.slices = cut.slicesPerCore = 1;
    cut.bandRows = kZeroRows;
    steps.key = problem.activation ? kKeyGating : problem.rotation ? kKeyRotation : kKeyTokenModulation;
    steps.tiling.period = 0;
    steps.tiling.totalBytes = kZeroRows * sizeof(float);
}

// Each key takes seconds to compile. Per-token modulation costs a few branches when nothing is streamed, so
// only the plainest key is also compiled without it.
uint32_t CompiledKey(uint32_t key) {
    return key == 0 || (key & (kKeyRotation | kKeyNoNorm | kKeyGating)) != 0 ? key
                                                                             : key | kKeyTokenModulation;
}

Plan<RowGradTiling> MakePlan(RowProblem& problem, const Chip& chip, bool backward) {
    const bool hasTiles = problem.Rows() * problem.width > 0;
    const int64_t sliceWidth = hasTiles ? Arrange(problem, backward, chip) : 0;
    RowSteps steps = ChooseSteps(problem, backward);
    RowTiling& rows = steps.tiling;
    RowPartition& cut = rows.partition;
    Plan<RowGradTiling> plan{};
    ColumnSumPlan& sums = plan.tiling.columnSums;
    Workspace workspace;
    constexpr int64_t kFloatBytes = sizeof(float);
    if (hasTiles) {
        const auto bytesFor = [&](const TileShape& tile) { return LayOut(problem, tile, steps, sums); };
        const TileShape tile = PartitionRows(GeometryOf(problem, steps, sliceWidth), CostsOf(problem, steps),
                                             bytesFor, chip, cut);
        std::copy(problem.sizes.begin(), problem.sizes.end(), cut.sizes);
        rows.totalBytes = static_cast<uint32_t>(
            LayOut(problem, tile, steps, sums, chip.unifiedBufferBytes - bytesFor(tile)));
        steps.key |= (tile.sliced ? kKeySliced : 0) | (problem.keepsRows ? kKeyKeptRows : 0);

        // The teams exchange their row values at its start.
        workspace.Take(rows.rowValues.arrays * tile.tableLanes * cut.teams * kFloatBytes);
        for (size_t sum = 0; sum < kColumnSums; ++sum) {
            sums.workspaceAt[sum] =
                workspace.Take(steps.sums[sum] ? cut.parts * cut.groups * cut.width * kFloatBytes : 0);
        }
        for (const RowArray& array : rows.arrays) {
            if (array.workspace > 0) {
                const int64_t elements = array.streamed ? problem.SharedElements() : problem.width;
                rows.workspaceAt[array.workspace - 1] = workspace.Take(elements * BytesOf(array.type));
            }
        }
    } else {
        PlanNoTiles(problem, steps);
    }
    plan.tiling.rows = rows;
    if (backward) {
        plan.tiling.rows.totalBytes = static_cast<uint32_t>(
            std::max<uint64_t>(rows.totalBytes, PlanParameterSums(problem, steps, plan.tiling)));
    }
    plan.cores = cut.teams * cut.teamCores;
    plan.key = CompiledKey(steps.key);
    plan.workspaceBytes = workspace.Bytes();
    plan.synchronisesCores =
        plan.tiling.gradients.jobCount > 0 || rows.period > 0 || (cut.teamCores > 1 && steps.normalises);
    return plan;
}

}  // namespace

Plan<RowTiling> PlanRows(RowProblem problem, const Chip& chip) {
    const Plan<RowGradTiling> plan = MakePlan(problem, chip, false);
    return {plan.tiling.rows, plan.cores, plan.key, plan.workspaceBytes, plan.synchronisesCores};
}

Plan<RowGradTiling> PlanRowGrads(RowProblem problem, const Chip& chip) {
    return MakePlan(problem, chip, true);
}

}  // namespace nk
