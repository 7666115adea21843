// The backward kernel's Unified Buffer layouts, one for each of its two phases, and its plan.
#include <algorithm>

#include "row_norm_plan.h"

namespace nk {
namespace {

constexpr ElementType kNone = ElementType::kAbsent;

class GradPlanner {
public:
    GradPlanner(const RowNormProblem& problem, ElementType dx, const ParameterTypes& gradients,
                const Chip& chip)
        : problem_(problem),
          given_(problem.parameters),
          dx_(dx),
          wanted_(gradients),
          chip_(chip),
          perToken_(IsPerToken(problem)),
          sumsDy_(
              Present(wanted_.beta) ||
              (!perToken_ && (Present(wanted_.shift) || (Present(wanted_.scale) && Present(given_.beta))))),
          sumsProduct_(Present(wanted_.gamma) || (!perToken_ && Present(wanted_.scale))) {}

    Plan<RowNormGradTiling> Make() const {
        const RowPlan rows = PartitionRows(
            KernelGeometry(problem_), Costs(),
            [this](const TileShape& tile) {
                UbAllocator ub;
                LayOutRows(tile, ub);
                return ub.Bytes();
            },
            chip_);
        const RowPartition& partition = rows.partition;
        Plan<RowNormGradTiling> plan{};
        plan.cores = partition.rowGroups * partition.columnGroups;
        plan.key = rows.tile.sliced ? NK_KEY_SLICED_ROWS : NK_KEY_WHOLE_ROWS;
        plan.synchronisesCores = sumsDy_ || sumsProduct_ || partition.columnGroups > 1;

        RowNormGradTiling& tiling = plan.tiling;
        UbAllocator rowsUb;
        UbAllocator finishUb;
        tiling.partition = partition;
        tiling.layout = LayOutRows(rows.tile, rowsUb);
        tiling.finish = PlanFinish(partition, plan.cores, finishUb);
        tiling.totalBytes = static_cast<uint32_t>(std::max(rowsUb.Bytes(), finishUb.Bytes()));

        constexpr int64_t kAlignedFloats = 128;
        const int64_t partialSums =
            RoundUp64(partition.parts * partition.batches * partition.width, kAlignedFloats);
        tiling.productSumsAt = sumsDy_ ? partialSums : 0;
        tiling.exchangeAt = tiling.productSumsAt + (sumsProduct_ ? partialSums : 0);
        plan.workspaceBytes =
            (tiling.exchangeAt + kRowSumArrays * rows.tile.tableSlots * partition.rowGroups) * sizeof(float);

        tiling.xType = problem_.x;
        tiling.dyType = problem_.out;
        tiling.dxType = dx_;
        tiling.parameters = given_;
        tiling.gradients = wanted_;
        tiling.centred = problem_.centred;
        tiling.perToken = perToken_;
        tiling.loadsVariance = problem_.spreadIsVariance;
        tiling.epsilon = problem_.epsilon;
        tiling.scaleOffset = problem_.scaleOffset;
        tiling.inverseWidth = InverseWidth(problem_.geometry);
        return plan;
    }

private:
    // `grad` and `product` are updated in place from every other buffer, or added into it. So they come
    // first and in the low bank half, and the others last, in another 64 KiB and in the high half.
    RowNormGradLayout LayOutRows(const TileShape& tile, UbAllocator& ub) const {
        const int64_t lanes = tile.rows * tile.pitch;
        const int64_t columnLanes = tile.copies * tile.pitch;
        const int64_t sumLanes = tile.sumCopies * tile.pitch;
        const bool hasMultiplier = Present(given_.gamma) || (Present(given_.scale) && !perToken_);
        RowNormGradLayout layout{};
        layout.grad = ub.Floats(lanes, BankHalf::kLow);
        layout.product = ub.Floats(lanes, BankHalf::kLow);
        layout.x = ub.Stage(problem_.x, lanes, tile.slots);
        layout.mean = ub.Floats(problem_.centred ? tile.blockSlots : 0);
        layout.rstd = ub.Floats(tile.blockSlots);
        layout.rowSums = ub.Floats(kRowSumArrays * tile.blockSlots);
        layout.sliceSums = ub.Floats(tile.sliced ? kRowSumArrays * tile.blockSlots : 0);
        layout.coefficients = ub.Floats(tile.rows);
        layout.dx = ub.Stage(dx_, lanes, tile.slots);
        layout.dy = ub.Stage(problem_.out, lanes, tile.slots);
        if (perToken_) {
            // One slot each: a second would need the two event ids that CANN keeps for itself.
            layout.token = LayOutModulation(given_.scale, lanes, ub);
        }
        layout.table = ub.Overlay(kRowSumArrays * tile.tableSlots);
        layout.sums.dy = ub.Floats(sumsDy_ ? sumLanes : 0, BankHalf::kHigh);
        layout.sums.product = ub.Floats(sumsProduct_ ? sumLanes : 0, BankHalf::kHigh);
        layout.sums.copies = static_cast<uint32_t>(tile.sumCopies);
        layout.sums.sumsDy = sumsDy_;
        layout.sums.sumsProduct = sumsProduct_;
        layout.factors.multiplier = ub.Floats(hasMultiplier ? columnLanes : 0, BankHalf::kHigh);
        layout.factors.addend =
            ub.Floats(perToken_ && Present(given_.beta) ? columnLanes : 0, BankHalf::kHigh);
        layout.factors.copies = static_cast<uint32_t>(tile.copies);
        layout.centred = ub.Floats(lanes, BankHalf::kHigh);
        layout.scratch = ub.Scratch(tile.rows, tile.pitch);
        return layout;
    }

    ModulationGradLayout LayOutModulation(ElementType scale, int64_t lanes, UbAllocator& ub) const {
        ModulationGradLayout layout{};
        layout.modulation = ub.Floats(Present(scale) ? lanes : 0, BankHalf::kHigh);
        layout.spare = ub.Floats(Present(given_.gamma) || Present(given_.beta) ? lanes : 0, BankHalf::kLow);
        layout.scale = ub.Stage(scale, lanes, 1);
        layout.gradScale = ub.Stage(wanted_.scale, lanes, 1);
        layout.gradShift = ub.Stage(wanted_.shift, lanes, 1);
        return layout;
    }

    // As many columns as give each core one tile, then as many batches as fit.
    PartialSumPlan PlanFinish(const RowPartition& partition, int64_t cores, UbAllocator& ub) const {
        constexpr int64_t kColumnStep = 32;  // 128 bytes, the shortest request to global memory
        const auto fits = [&](int64_t batches, int64_t columns) {
            UbAllocator trial;
            LayOutFinish(partition, batches, columns, trial);
            return trial.Bytes() <= chip_.unifiedBufferBytes;
        };
        const int64_t share = std::max<int64_t>(CeilDiv64(partition.period, cores * kColumnStep), 1);
        const int64_t columns =
            kColumnStep * LargestFitting(share, [&](int64_t steps) { return fits(1, steps * kColumnStep); });
        const int64_t most = std::clamp<int64_t>(SummedBatches(partition), 1, kMaxBursts / partition.parts);
        return LayOutFinish(partition,
                            LargestFitting(most, [&](int64_t batches) { return fits(batches, columns); }),
                            columns, ub);
    }

    // Where gamma repeats along a row, each period of the row counts as one more batch.
    static int64_t SummedBatches(const RowPartition& partition) {
        return partition.period == 0 ? 0 : partition.batches * (partition.width / partition.period);
    }

    PartialSumPlan LayOutFinish(const RowPartition& partition, int64_t batches, int64_t columns,
                                UbAllocator& ub) const {
        const int64_t pitch = PitchFor(columns);
        const int64_t lanes = batches * pitch;
        const bool wantsAffine = Present(wanted_.gamma) || Present(wanted_.beta);
        PartialSumPlan plan{};
        plan.batches = SummedBatches(partition);
        plan.width = partition.period;
        plan.tileBatches = static_cast<uint32_t>(batches);
        plan.tileColumns = static_cast<uint32_t>(columns);
        plan.dySums = ub.Floats(sumsDy_ ? partition.parts * lanes : 0, BankHalf::kLow);
        plan.productSums = ub.Floats(sumsProduct_ ? partition.parts * lanes : 0, BankHalf::kLow);
        plan.totals.sumsDy = Present(wanted_.beta);
        plan.totals.sumsProduct = Present(wanted_.gamma);
        plan.totals.dy = ub.Floats(plan.totals.sumsDy ? lanes : 0, BankHalf::kHigh);
        plan.totals.product = ub.Floats(plan.totals.sumsProduct ? lanes : 0, BankHalf::kHigh);
        plan.totals.copies = static_cast<uint32_t>(batches);
        plan.factors.copies = plan.totals.copies;
        if (!perToken_ && problem_.modulated) {
            plan.landing = ub.Floats(kFinishLandingRows * pitch);
            plan.factors.multiplier = ub.Floats(Present(given_.gamma) ? lanes : 0, BankHalf::kHigh);
            plan.factors.addend = ub.Floats(Present(given_.beta) ? lanes : 0, BankHalf::kHigh);
            plan.modulation = LayOutModulation(wantsAffine ? given_.scale : kNone, lanes, ub);
        }
        plan.gradGamma = ub.Stage(wanted_.gamma, pitch, 1);
        plan.gradBeta = ub.Stage(wanted_.beta, pitch, 1);
        return plan;
    }

    KernelCosts Costs() const {
        const int64_t sums = static_cast<int64_t>(sumsDy_) + static_cast<int64_t>(sumsProduct_);
        const int64_t tokenBytes = BytesOf(given_.scale) + BytesOf(wanted_.scale) + BytesOf(wanted_.shift);
        KernelCosts costs{};
        costs.perRepeat = perToken_ ? 18 : 14.5;
        costs.perRow = 96;
        costs.perChunk = 48;
        costs.perSumChunk = 24 * static_cast<double>(sums);
        costs.perTile = 450;
        costs.setUpPasses = 1 + 2 * static_cast<double>(sums);
        costs.elementBytes = static_cast<double>(BytesOf(problem_.x) + BytesOf(problem_.out) + BytesOf(dx_) +
                                                 (perToken_ ? tokenBytes : 0));
        // Partial sums are written, then read.
        costs.columnBytes = static_cast<double>(BytesOf(given_.scale) + BytesOf(given_.gamma) +
                                                2 * sums * BytesOf(ElementType::kFloat32));
        costs.exchangeBytes = kRowSumArrays * sizeof(float);
        return costs;
    }

    const RowNormProblem& problem_;
    const ParameterTypes& given_;
    ElementType dx_;
    const ParameterTypes& wanted_;
    const Chip& chip_;
    bool perToken_;
    bool sumsDy_;
    bool sumsProduct_;
};

}  // namespace

Plan<RowNormGradTiling> PlanRowNormGrad(RowNormProblem problem, ElementType dx,
                                        const ParameterTypes& gradients, const Chip& chip) {
    if (problem.geometry.width == 0) {
        problem.geometry.batches = 0;  // no gradient has an element, so no row is visited
    }
    return GradPlanner(problem, dx, gradients, chip).Make();
}

}  // namespace nk
