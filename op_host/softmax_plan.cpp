// Searches the layouts and tiles of a softmax for the fastest.
#include "softmax_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "../op_kernel/softmax/slab_pitch.h"
#include "cost.h"
#include "softmax_tile.h"

namespace nk {
namespace {

// Rows and inner axes from this length on copy and compute well as they are.
constexpr int64_t kLongLine = 1024;
// A row has the same bits in any batch, so the order of its sums must suit them all. It is judged on batches
// of about these many elements.
constexpr int64_t kTypicalElements[] = {500'000,    2'100'000,  4'300'000,  6'700'000, 8'900'000,
                                        11'300'000, 14'900'000, 19'700'000, 37'000'000};

constexpr int64_t kFewGroups = 6;
constexpr int64_t kMostWorkspaceBytes = int64_t{8} << 20;
// Of any launch, with the fetching of its code.
constexpr double kStartCycles = 20000;

// How many partial sums run down a whole axis, or 0 for RowOps' tree. Nothing else decides their order.
int64_t Strands(const SoftmaxTile& tile) {
    if (tile.layout == AxisLayout::kSlabLines) {
        return ResultPitch(tile.columns * tile.lines) / (tile.columns * tile.lines);
    }
    return tile.layout == AxisLayout::kRows ? 0 : 1;
}

// Each layout that could serve, as a tile of one slab with all of its axis. None depends on the batch.
std::vector<SoftmaxTile> LayoutsFor(const SoftmaxProblem& problem) {
    std::vector<SoftmaxTile> layouts;
    const int64_t inner = problem.inner;
    const auto add = [&](AxisLayout layout, int64_t lines, int64_t columns, int64_t abreast = 1) {
        layouts.push_back({layout, lines, columns, 1, problem.axis, 1, abreast});
    };
    if (inner == 1) {
        add(AxisLayout::kRows, 1, 1);
    }
    // Equal pieces of the columns, unless powers of two would start every burst where copies are fastest.
    const int64_t widest = inner == 1 ? 0 : std::clamp<int64_t>(2 * inner - 1, kRepeatFloats, 4 * kLongLine);
    for (int64_t most = kRepeatFloats; most <= widest; most *= 2) {
        const int64_t equal = RoundUp64(CeilDiv64(inner, CeilDiv64(inner, most)), kRepeatFloats);
        add(AxisLayout::kColumns, 1, std::min(inner % kCopyStep == 0 ? most : equal, inner));
    }
    const bool isBroadcast = problem.values.isBroadcast || problem.other.isBroadcast;
    if (!isBroadcast && (inner > 1 ? inner : problem.axis) < kLongLine) {
        for (int64_t lines = kTransposedLines; lines <= kRepeatFloats; lines *= 2) {
            add(AxisLayout::kSlabLines, lines, inner);
        }
    }
    // Rows abreast must fill whole blocks. Few of them leave lanes idle, and many take long to merge.
    const int64_t least = kBlockFloats / std::gcd<int64_t>(inner, kBlockFloats);
    for (const int64_t times : {1, 2, 3, 4, 6, 8, 12, 16}) {
        if (inner > 1 && (times == 1 ? inner < 2 * kLongLine : times * least * inner <= kLongLine / 2)) {
            add(AxisLayout::kDense, 1, inner, times * least);
        }
    }
    return layouts;
}

// The tallest tile for each of the fewest rounds, so that no core has much more to do than another.
template <class Visit>
void ForEachHeight(const SoftmaxProblem& problem, SoftmaxTile tile, const Chip& chip, const Visit& visit) {
    const int64_t slabs = std::max<int64_t>(problem.slabs / tile.lines, 1);
    const int64_t most = std::min(slabs, tile.slabs);
    tile.slabs = most;
    visit(tile);
    const int64_t sideBySide = problem.runs * CeilDiv64(problem.inner, tile.columns);
    const int64_t fewest = CeilDiv64(PartitionOf(problem, tile, chip).shares, chip.cores);
    for (const int64_t rounds : {fewest, fewest + 1, 2 * fewest, 4 * fewest}) {
        const int64_t leftOver = problem.slabs % tile.lines != 0 ? 1 : 0;
        const int64_t pieces = std::max<int64_t>(rounds * chip.cores / sideBySide - leftOver, 1);
        tile.slabs = std::min(CeilDiv64(slabs, pieces), most);
        visit(tile);
    }
    // Lines of whole blocks are copied as one dense run.
    for (int64_t step = 2; tile.lines > 1 && step <= kShortPitchStep && step <= most; step *= 2) {
        tile.slabs = most / step * step;
        visit(tile);
    }
}

struct Choice {
    SoftmaxTile tile{};
    double cycles = std::numeric_limits<double>::infinity();
};

// The fastest tile for this batch, of those that add a row up as `order` does.
Choice FastestLike(SoftmaxTile order, const std::vector<SoftmaxTile>& wholes, const SoftmaxProblem& problem,
                   const Chip& chip) {
    Choice best;
    const auto consider = [&](const SoftmaxTile& tile) {
        if (const double cycles = SketchCycles(problem, tile, chip); cycles < best.cycles) {
            best = {tile, cycles};
        }
    };
    if (order.rows < problem.axis) {
        consider(order);
        order.sharesUnits = true;
        if (order.groups > 1 && WorkspaceBytes(problem, order, chip) <= kMostWorkspaceBytes) {
            consider(order);
        }
        return best;
    }
    for (const SoftmaxTile& whole : wholes) {
        if (Strands(whole) == Strands(order)) {
            ForEachHeight(problem, whole, chip, consider);
        }
    }
    return best;
}

// The layouts that hold a whole axis, each with as many slabs as fit.
std::vector<SoftmaxTile> WholeLayouts(const SoftmaxProblem& problem, const Chip& chip) {
    std::vector<SoftmaxTile> wholes;
    for (SoftmaxTile tile : LayoutsFor(problem)) {
        tile.slabs = LargestFitting(kMaxRepeats, [&](int64_t count) {
            tile.slabs = count;
            return Fits(problem, tile, chip);
        });
        if (tile.slabs > 0 && tile.layout != AxisLayout::kDense) {
            wholes.push_back(tile);
        }
    }
    return wholes;
}

// Equal slices, as many for each group. The groups are few, or spread evenly over the cores.
void AddSlicings(const SoftmaxProblem& problem, SoftmaxTile tile, const Chip& chip,
                 std::vector<SoftmaxTile>& orders) {
    const int64_t step = tile.layout == AxisLayout::kRows ? kCopyStep : tile.abreast;
    const int64_t steps = CeilDiv64(problem.axis, step);
    for (tile.groups = 1; tile.groups <= std::min<int64_t>(steps, chip.cores); ++tile.groups) {
        if (tile.groups > kFewGroups && chip.cores % tile.groups != 0) {
            continue;
        }
        const int64_t most = LargestFitting(std::min<int64_t>(steps - 1, kLongLine), [&](int64_t count) {
            tile.rows = count * step;
            return Fits(problem, tile, chip);
        });
        if (most > 0) {
            tile.rows = step * CeilDiv64(steps, RoundUp64(CeilDiv64(steps, most), tile.groups));
            if (Fits(problem, tile, chip) && WorkspaceBytes(problem, tile, chip) <= kMostWorkspaceBytes) {
                orders.push_back(tile);
            }
        }
    }
}

// A tile for each order in which a row could be added up.
std::vector<SoftmaxTile> Orders(const std::vector<SoftmaxTile>& wholes, const SoftmaxProblem& problem,
                                const Chip& chip) {
    std::vector<SoftmaxTile> orders;
    for (const SoftmaxTile& whole : wholes) {
        if (orders.empty() || Strands(orders.back()) != Strands(whole)) {
            orders.push_back(whole);
        }
    }
    // Reading twice does not pay for a small unit that fits.
    for (const SoftmaxTile& layout : LayoutsFor(problem)) {
        const int64_t unitElements = layout.lines * layout.columns * problem.axis;
        if (unitElements * chip.cores > kTypicalElements[0] || !Fits(problem, layout, chip)) {
            AddSlicings(problem, layout, chip, orders);
        }
    }
    return orders;
}

// Each typical batch counts by a high power of its time over memory's, so that none is left far behind.
SoftmaxTile BestTile(const SoftmaxProblem& problem, const Chip& chip) {
    const std::vector<SoftmaxTile> wholes = WholeLayouts(problem, chip);
    const int64_t slabElements = problem.axis * problem.inner;
    const int64_t elementBytes = problem.needs.inputs * BytesOf(problem.in) + BytesOf(problem.out);
    const double slabCycles = Real(slabElements) * Real(elementBytes) / MemoryBytesPerCycle(chip);
    SoftmaxProblem typical = problem;
    typical.runs = 1;
    SoftmaxTile best{};
    double leastPenalty = std::numeric_limits<double>::infinity();
    for (const SoftmaxTile& order : Orders(wholes, problem, chip)) {
        double penalty = 0;
        for (size_t batch = 0; batch < std::size(kTypicalElements) && penalty < leastPenalty; ++batch) {
            typical.slabs = CeilDiv64(kTypicalElements[batch], slabElements);
            const double cycles = FastestLike(order, wholes, typical, chip).cycles;
            penalty +=
                std::pow((cycles + kStartCycles) / (Real(typical.slabs) * slabCycles + kStartCycles), 6);
        }
        if (penalty < leastPenalty) {
            best = order;
            leastPenalty = penalty;
        }
    }
    return FastestLike(best, wholes, problem, chip).tile;
}

}  // namespace

Plan<SoftmaxTiling> PlanSoftmax(const SoftmaxProblem& problem, const Chip& chip) {
    // An empty tensor is planned as no runs of one element.
    SoftmaxProblem planned = problem;
    const bool isEmpty = problem.runs == 0 || problem.slabs == 0 || problem.axis == 0 || problem.inner == 0;
    if (isEmpty) {
        planned.runs = planned.slabs = planned.axis = planned.inner = 1;
    }
    const SoftmaxTile tile = BestTile(planned, chip);
    planned.runs = isEmpty ? 0 : planned.runs;

    Plan<SoftmaxTiling> plan{};
    const SoftmaxPartition partition = PartitionOf(planned, tile, chip);
    const uint64_t idleBytes = chip.unifiedBufferBytes - LayOut(planned, tile, 0).totalBytes;
    const SoftmaxLayout layout = LayOut(planned, tile, static_cast<int64_t>(idleBytes));
    plan.tiling = SoftmaxTiling{partition, layout, problem.values, problem.other, problem.in, problem.out};
    plan.cores = partition.cores;
    plan.key = partition.axis.pieces > 1 ? NK_KEY_SLICED_AXIS : NK_KEY_WHOLE_AXIS;
    plan.synchronisesCores = partition.sharesUnits;
    plan.workspaceBytes = WorkspaceBytes(planned, tile, chip);
    return plan;
}

}  // namespace nk
