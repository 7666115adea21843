// Searches the layouts and tiles of a softmax for the fastest.
#include "softmax_plan.h"

#include <algorithm>
#include <limits>

#include "softmax_tile.h"

namespace nk {
namespace {

// Rows and inner axes from this length on copy and compute well as they are.
constexpr int64_t kLongLine = 1024;
// A core takes up to this many shares where cores share units. More even out the load, and each costs a
// round trip to the workspace.
constexpr int64_t kMaxRounds = 8;

class Search {
public:
    Search(const SoftmaxProblem& problem, const Chip& chip) : problem_(problem), chip_(chip) {}

    SoftmaxTile Best() {
        if (problem_.inner == 1) {
            TryLayout(AxisLayout::kRows, 1, 1);
        } else {
            for (int64_t columns = kRepeatFloats; columns <= 4 * kLongLine; columns *= 2) {
                TryLayout(AxisLayout::kColumns, 1, std::min(columns, problem_.inner));
                if (columns >= problem_.inner) {
                    break;
                }
            }
        }
        const bool isBroadcast = problem_.values.isBroadcast || problem_.other.isBroadcast;
        if (!isBroadcast && (problem_.inner > 1 ? problem_.inner : problem_.axis) < kLongLine) {
            for (int64_t lines = kTransposedLines; lines <= kRepeatFloats; lines *= 2) {
                TryLayout(AxisLayout::kSlabLines, lines, problem_.inner);
                if (problem_.inner > 1 && problem_.axis > lines) {
                    TryLayout(AxisLayout::kAxisLines, lines, problem_.inner);
                }
            }
        }
        return best_;
    }

private:
    void TryLayout(AxisLayout layout, int64_t lines, int64_t columns) {
        const SoftmaxTile whole{layout, lines, columns, 1, problem_.axis, 1};
        const bool fits = layout != AxisLayout::kAxisLines && Fits(problem_, whole, chip_);
        if (fits) {
            TryWhole(whole);
        }
        if (!fits || Units(whole) < chip_.cores) {
            TrySliced(whole);
        }
    }

    // The tallest tile for each of the fewest rounds, so that no core has much more to do than another.
    void TryWhole(SoftmaxTile tile) {
        const int64_t slabs = std::max<int64_t>(problem_.slabs / tile.lines, 1);
        const int64_t most = LargestFitting(std::min<int64_t>(slabs, kMaxRepeats), [&](int64_t count) {
            tile.slabs = count;
            return Fits(problem_, tile, chip_);
        });
        tile.slabs = most;
        Try(tile);
        const int64_t sideBySide = problem_.runs * CeilDiv64(problem_.inner, tile.columns);
        const int64_t fewest = CeilDiv64(Units(tile), chip_.cores);
        for (const int64_t rounds : {fewest, fewest + 1, 2 * fewest, 4 * fewest}) {
            const int64_t leftOver = problem_.slabs % tile.lines != 0 ? 1 : 0;
            const int64_t pieces = std::max<int64_t>(rounds * chip_.cores / sideBySide - leftOver, 1);
            tile.slabs = std::min(CeilDiv64(slabs, pieces), most);
            Try(tile);
        }
        // Lines of whole blocks are copied as one dense run.
        for (int64_t step = 2; tile.lines > 1 && step <= kShortPitchStep && step <= most; step *= 2) {
            tile.slabs = most / step * step;
            Try(tile);
        }
    }

    void TrySliced(SoftmaxTile tile) {
        const int64_t units = Units(tile);
        TryGroups(tile);
        for (int64_t rounds = 1; rounds <= kMaxRounds; ++rounds) {
            const int64_t groups = std::min<int64_t>(rounds * chip_.cores / units, chip_.cores);
            if (groups > tile.groups) {
                tile.groups = groups;
                TryGroups(tile);
            }
        }
    }

    // Equal slices, as many for each group.
    void TryGroups(SoftmaxTile tile) {
        const bool byLine = tile.layout == AxisLayout::kAxisLines;
        const int64_t step = tile.layout == AxisLayout::kRows ? kCopyStep : 1;
        const int64_t steps = byLine ? problem_.axis / tile.lines : CeilDiv64(problem_.axis, step);
        const int64_t most = LargestFitting(std::min<int64_t>(steps - 1, kLongLine), [&](int64_t count) {
            tile.rows = count * step;
            return Fits(problem_, tile, chip_);
        });
        if (most == 0) {
            return;
        }
        tile.rows = step * CeilDiv64(steps, RoundUp64(CeilDiv64(steps, most), tile.groups));
        Try(tile);
        if (byLine && most >= kShortPitchStep) {
            tile.rows =
                std::min(RoundUp64(tile.rows, kShortPitchStep), most / kShortPitchStep * kShortPitchStep);
            Try(tile);
        }
    }

    void Try(const SoftmaxTile& tile) {
        const double cycles = SketchCycles(problem_, tile, chip_);
        if (cycles < bestCycles_ && Fits(problem_, tile, chip_)) {
            best_ = tile;
            bestCycles_ = cycles;
        }
    }

    int64_t Units(const SoftmaxTile& tile) const {
        const SoftmaxPartition partition = PartitionOf(problem_, tile, chip_);
        return partition.shares / partition.groups;
    }

    const SoftmaxProblem& problem_;
    const Chip& chip_;
    SoftmaxTile best_{};
    double bestCycles_ = std::numeric_limits<double>::infinity();
};

}  // namespace

Plan<SoftmaxTiling> PlanSoftmax(const SoftmaxProblem& problem, const Chip& chip) {
    // An empty tensor is planned as no runs of one element.
    SoftmaxProblem planned = problem;
    const bool isEmpty = problem.runs == 0 || problem.slabs == 0 || problem.axis == 0 || problem.inner == 0;
    if (isEmpty) {
        planned.runs = planned.slabs = planned.axis = planned.inner = 1;
    }
    const SoftmaxTile tile = Search(planned, chip).Best();
    planned.runs = isEmpty ? 0 : planned.runs;

    Plan<SoftmaxTiling> plan{};
    const SoftmaxPartition partition = PartitionOf(planned, tile, chip);
    const uint64_t idleBytes = chip.unifiedBufferBytes - LayOut(planned, tile, 0).totalBytes;
    const SoftmaxLayout layout = LayOut(planned, tile, static_cast<int64_t>(idleBytes));
    plan.tiling = SoftmaxTiling{partition, layout, problem.values, problem.other, problem.in, problem.out};
    plan.cores = partition.cores;
    plan.key = partition.axis.pieces > 1 ? NK_KEY_SLICED_AXIS : NK_KEY_WHOLE_AXIS;
    plan.synchronisesCores = partition.groups > 1;
    if (plan.synchronisesCores) {
        plan.workspaceBytes =
            partition.shares * problem.needs.totalArrays * layout.resultLanes * sizeof(float);
    }
    return plan;
}

}  // namespace nk
