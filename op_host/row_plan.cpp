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

RowGeometry GeometryOf(const RowProblem& problem, const RowSteps& steps) {
    RowGeometry geometry{};
    geometry.groups = problem.Rows(0, steps.groupAxes);
    geometry.groupRows = problem.Rows(steps.groupAxes);
    geometry.innerRows = problem.sizes.back();
    geometry.width = problem.width;
    geometry.pitch = steps.pitch;
    geometry.stacksRuns = true;
    geometry.sliceStep = kCopyStep;
    geometry.widestSlice = kMaxRowWidth;
    geometry.hasStatistics = steps.normalises;
    // A gated residual or a gate alone is compiled only with slices, which cost it nothing.
    geometry.alwaysSliced = !steps.normalises && !problem.rotation;
    if (problem.rotation && problem.rotation->acrossHeads) {
        // A slice is whole heads, each of which must start on a block. An instruction runs along all of them.
        const int64_t head = problem.rotation->headWidth;
        geometry.stacksRuns = false;
        geometry.sliceStep = head;
        geometry.widestSlice = head % kBlockFloats == 0 ? head * kMaxRepeats : head;
    }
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
            PartitionRows(GeometryOf(problem, steps), CostsOf(problem, steps), bytesFor, chip, cut);
        std::copy(problem.sizes.begin(), problem.sizes.end(), cut.sizes);
        rows.totalBytes = static_cast<uint32_t>(
            LayOut(problem, tile, steps, sums, chip.unifiedBufferBytes - bytesFor(tile)));
        rows.byScalars = backward && TakesScalars(tile);
        steps.key |= tile.sliced ? kKeySliced : 0;

        // The teams exchange their row values at its start.
        workspace.Take((backward ? kRowSumArrays : kMomentArrays) * tile.tableLanes * cut.teams *
                       kFloatBytes);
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
