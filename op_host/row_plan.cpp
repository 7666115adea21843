// A row operator's whole plan: its steps, how its rows are dealt out, and its workspace.
#include <algorithm>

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

// Whether one row of `columns` fits a tile, with the shared operands all held or, with `inAnyBatch`, also
// with any of them streamed.
bool RowFits(RowProblem problem, bool backward, int64_t columns, bool inAnyBatch, const Chip& chip) {
    constexpr Role kShared[][2] = {{kGate, kGradGate}, {kScale, kGradScale}, {kShift, kGradShift}};
    const bool sliced = columns < problem.width;
    const int64_t levels = sliced ? 6 : 1;  // a row of more slices has shorter bands
    const TileShape row{1, 1,     PitchFor(columns), 1, 1, 1, kLeastBandRows, kLeastBandRows, levels,
                        0, sliced};
    problem.sizes = {1, 1, 1, 2};
    for (uint32_t streamed = 0; streamed < (inAnyBatch ? 1U << std::size(kShared) : 1); ++streamed) {
        for (size_t index = 0; index < std::size(kShared); ++index) {
            for (const Role role : kShared[index]) {
                const bool varies = (streamed >> index & 1U) != 0 && problem.Has(role);
                problem.operands[role].strides = {0, 0, 0, varies ? problem.width : 0};
                problem.operands[role].elements = 0;  // so a streamed gradient takes float32 terms
            }
        }
        RowSteps steps = ChooseSteps(problem, backward);
        ColumnSumPlan sums{};
        if (LayOut(problem, row, steps, sums) > chip.unifiedBufferBytes) {
            return false;
        }
    }
    return true;
}

// Slices set the order of a row's sums, so they follow from its width and its operands' types alone.
void ChooseSlices(const RowProblem& problem, const RowSteps& steps, const Chip& chip, RowGeometry& geometry) {
    constexpr int64_t kWidestSummedSlice = 6144;  // wider ones would leave a team few to share
    int64_t step = kCopyStep;
    int64_t widest = kMaxInstructionLanes;
    if (problem.rotation && problem.rotation->acrossHeads) {
        // A slice is whole heads, each of which must start on a block. An instruction runs along all of them.
        step = problem.rotation->headWidth;
        widest = step % kBlockFloats == 0 ? std::min(widest, step * kMaxRepeats) : step;
    }
    // The backward's whole rows need only fit while its operands are held. If streaming them then takes too
    // much room, slices of a power of two give the same bits.
    geometry.sliceWidth = kNeverSlicedWidth;
    geometry.mayBeWhole = problem.width <= widest && (problem.width <= kNeverSlicedWidth ||
                                                      RowFits(problem, steps.backward, problem.width,
                                                              !steps.backward || !steps.normalises, chip));
    if (!geometry.mayBeWhole) {
        widest = std::min(widest, steps.normalises ? kWidestSummedSlice : widest);
        const int64_t most = LargestFitting(std::min(widest, problem.width) / step, [&](int64_t count) {
            return RowFits(problem, steps.backward, count * step, true, chip);
        });
        const int64_t all = CeilDiv64(problem.width, step);
        geometry.sliceWidth = step * (steps.normalises ? CeilDiv64(all, CeilDiv64(all, most)) : most);
    }
}

RowGeometry GeometryOf(const RowProblem& problem, const RowSteps& steps, const Chip& chip) {
    RowGeometry geometry{};
    geometry.groups = problem.Rows(0, steps.groupAxes);
    geometry.groupRows = problem.Rows(steps.groupAxes);
    geometry.innerRows = problem.sizes.back();
    geometry.width = problem.width;
    geometry.pitch = steps.pitch;
    geometry.stacksRuns = !problem.rotation || !problem.rotation->acrossHeads;
    geometry.hasStatistics = steps.normalises;
    // A gated residual or a gate alone is compiled only with slices, which cost it nothing.
    geometry.alwaysSliced = !steps.normalises && !problem.rotation;
    ChooseSlices(problem, steps, chip, geometry);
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
    if (hasTiles) {
        problem.MergeAxes();
        if (problem.activation && !problem.Has(kSpread)) {
            problem.JoinRows();
        }
    }
    RowSteps steps = ChooseSteps(problem, backward);
    RowTiling& rows = steps.tiling;
    RowPartition& cut = rows.partition;
    Plan<RowGradTiling> plan{};
    ColumnSumPlan& sums = plan.tiling.columnSums;
    Workspace workspace;
    constexpr int64_t kFloatBytes = sizeof(float);
    if (hasTiles) {
        const auto bytesFor = [&](const TileShape& tile) { return LayOut(problem, tile, steps, sums); };
        const TileShape tile =
            PartitionRows(GeometryOf(problem, steps, chip), CostsOf(problem, steps), bytesFor, chip, cut);
        std::copy(problem.sizes.begin(), problem.sizes.end(), cut.sizes);
        rows.totalBytes = static_cast<uint32_t>(
            LayOut(problem, tile, steps, sums, chip.unifiedBufferBytes - bytesFor(tile)));
        steps.key |= tile.sliced ? kKeySliced : 0;

        // The teams exchange their row values at its start.
        workspace.Take(rows.rowValues.arrays * tile.tableLanes * cut.teams * kFloatBytes);
        for (size_t sum = 0; sum < kColumnSums; ++sum) {
            sums.workspaceAt[sum] =
                workspace.Take(steps.sums[sum] ? cut.parts * cut.groups * cut.width * kFloatBytes : 0);
        }
        for (const RowArray& array : rows.arrays) {
            if (array.workspace > 0) {
                const int64_t elements = (array.streamed ? problem.Rows() : 1) * problem.width;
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
