// The backward's loop over rows: pd_x, and each unit's column sums of dy and of dy * z.
#ifndef NK_ROW_NORM_BACKWARD_ROWS_H
#define NK_ROW_NORM_BACKWARD_ROWS_H

#include "modulation_grad.h"
#include "row_terms.h"

namespace nk {

struct RowNormGradAddresses {
    GM_ADDR dy;
    GM_ADDR x;
    GM_ADDR spread;  // rstd, or the variance
    GM_ADDR mean;
    ParameterAddresses parameters;
    GM_ADDR dx;
    ParameterAddresses gradients;
    GM_ADDR workspace;
};

class RowNormBackward {
public:
    __aicore__ inline RowNormBackward(const RowNormGradAddresses& at, const Parameters& parameters,
                                      const Parameters& gradients, const RowNormGradTiling& tiling,
                                      const UnifiedBuffer& ub)
        : tiling_(tiling),
          schedule_(tiling.partition),
          rowOps_(ub, tiling.layout.scratch),
          terms_(at.mean, at.spread, tiling, rowOps_, ub),
          factors_(tiling.perToken ? parameters.AffineOnly() : parameters.MultipliersOnly(),
                   tiling.scaleOffset, ub, tiling.layout.factors),
          sums_(ub, tiling.layout.sums),
          token_(tiling.perToken ? parameters.scale : GlobalArray(), tiling.scaleOffset,
                 tiling.perToken ? gradients : Parameters(), factors_, sums_, ub, tiling.layout.token),
          x_(GlobalArray(at.x, tiling.xType), ub, tiling.layout.x),
          dy_(GlobalArray(at.dy, tiling.dyType), ub, tiling.layout.dy),
          dx_(GlobalArray(at.dx, tiling.dxType), ub, tiling.layout.dx),
          workspace_(at.workspace, ElementType::kFloat32),
          table_(ub.FloatsAt(tiling.layout.table)),
          grad_(ub.FloatsAt(tiling.layout.grad)),
          centred_(ub.FloatsAt(tiling.layout.centred)),
          product_(ub.FloatsAt(tiling.layout.product)),
          sliceSums_(ub.FloatsAt(tiling.layout.sliceSums)) {}

    template <bool kSliced>
    __aicore__ inline void Run() {
        for (int64_t index = schedule_.FirstUnit(); index < schedule_.EndUnit(); ++index) {
            if constexpr (kSliced) {
                RunSlicedRows(schedule_.UnitAt(index));
            } else {
                RunWholeRows(index);
            }
        }
    }

private:
    // Each tile is read once, and finished while it is here.
    __aicore__ inline void RunWholeRows(int64_t index) {
        const Unit unit = schedule_.UnitAt(index);
        const Slice slice = schedule_.SliceAt(0);
        const TileWalk walk = schedule_.Walk(unit.rows, slice);
        // The statistics share their round trip with the factors, which are built while the first tile loads.
        terms_.FetchStatistics(schedule_, schedule_.BlockAt(unit, 0));
        BuildFactors(unit, slice);
        schedule_.KeepReading(x_, index, slice);
        schedule_.KeepReading(dy_, index, slice);
        token_.Start(walk);
        StartColumnSums(slice);
        for (int64_t done = 0; done < unit.rows.count; done += tiling_.partition.blockRows) {
            const RowRange block = schedule_.BlockAt(unit, done);
            if (done > 0) {
                terms_.FetchStatistics(schedule_, block);
            }
            terms_.AwaitStatistics();
            for (uint32_t row = 0; row < block.count; row += tiling_.partition.tileRows) {
                const Tile tile = TileAt(walk, done + row);
                const uint32_t slot = schedule_.SlotOf(row);
                SumColumns(tile, slot);
                if (dx_.Present()) {
                    SumProductRows(tile, terms_.productSums[slot]);
                    terms_.AnnounceProductSums();
                    SumGradRows(tile, terms_.gradSums[slot]);
                    terms_.AnnounceGradSums();
                    terms_.Project(centred_, grad_, tile, slot);
                    dx_.Put(grad_, tile);
                }
            }
        }
        StoreColumnSums(unit, slice);
    }

    // Each tile is read twice: for all the sums, then for pd_x. A unit with no rows still stores zeros.
    __aicore__ inline void RunSlicedRows(const Unit& unit) {
        for (int64_t done = 0; done == 0 || done < unit.rows.count; done += tiling_.partition.blockRows) {
            const RowRange block = schedule_.BlockAt(unit, done);
            terms_.FetchStatistics(schedule_, block);
            terms_.AwaitStatistics();
            SumSlices(unit, block, done > 0);
            if (dx_.Present()) {
                ShareRowSums();
                ProjectSlices(unit, block);
            }
        }
    }

    __aicore__ inline void SumSlices(const Unit& unit, const RowRange& block, bool resume) {
        const uint32_t slots = tiling_.partition.blockSlots;
        Fill(terms_.gradSums, 0.0F, kRowSumArrays * slots);
        Fill(sliceSums_, 0.0F, kRowSumArrays * slots);
        for (uint32_t index = schedule_.FirstSlice(); index < schedule_.EndSlice(); ++index) {
            const Slice slice = schedule_.SliceAt(index);
            const TileWalk walk = schedule_.Walk(block, slice);
            StartReading(walk);
            BuildFactors(unit, slice);
            StartColumnSums(slice);
            if (resume) {
                ResumeColumnSums(unit, slice);
            }
            for (uint32_t row = 0; row < block.count; row += tiling_.partition.tileRows) {
                const Tile tile = TileAt(walk, row);
                const uint32_t slot = schedule_.SlotOf(row);
                SumColumns(tile, slot);
                if (dx_.Present()) {
                    SumProductRows(tile, sliceSums_[slots + slot]);
                    SumGradRows(tile, sliceSums_[slot]);
                }
            }
            Update<Op::kAdd>(terms_.gradSums, sliceSums_, kRowSumArrays * slots);
            StoreColumnSums(unit, slice);
        }
    }

    __aicore__ inline void ShareRowSums() const {
        const uint32_t groups = tiling_.partition.columnGroups;
        const uint32_t slots = tiling_.partition.blockSlots;
        if (groups == 1) {
            return;
        }
        schedule_.Exchange(workspace_, tiling_.exchangeAt, terms_.gradSums, kRowSumArrays, table_);
        for (uint32_t array = 0; array < kRowSumArrays; ++array) {
            const Floats shares = table_[array * groups * slots];
            FoldRows<Op::kAdd>(shares, groups, slots);
            Assign(terms_.gradSums[array * slots], shares, slots);
        }
    }

    __aicore__ inline void ProjectSlices(const Unit& unit, const RowRange& block) {
        for (uint32_t index = schedule_.FirstSlice(); index < schedule_.EndSlice(); ++index) {
            const Slice slice = schedule_.SliceAt(index);
            const TileWalk walk = schedule_.Walk(block, slice);
            StartReading(walk);
            BuildFactors(unit, slice);
            for (uint32_t row = 0; row < block.count; row += tiling_.partition.tileRows) {
                const Tile tile = TileAt(walk, row);
                const uint32_t slot = schedule_.SlotOf(row);
                terms_.AnnounceProductSums();
                terms_.AnnounceGradSums();
                LoadTile(tile);
                terms_.CentreAndScale(centred_, grad_, tile, slot);
                token_.Modulate(grad_, tile);
                factors_.Multiply(grad_, tile);
                terms_.Project(centred_, grad_, tile, slot);
                dx_.Put(grad_, tile);
            }
        }
    }

    __aicore__ inline void StartReading(const TileWalk& walk) {
        x_.Start(walk);
        dy_.Start(walk);
        token_.Start(walk);
    }

    __aicore__ inline void BuildFactors(const Unit& unit, const Slice& slice) const {
        factors_.Build(unit.batch * tiling_.partition.width, slice,
                       BorrowedBuffers{product_, tiling_.partition.tileRows, centred_});
    }

    __aicore__ inline void LoadTile(const Tile& tile) {
        x_.Next(centred_);
        dy_.Next(grad_);
        token_.NextTile(tile);
    }

    // Leaves centred = x - mean, grad = rstd * dy, and product = dy * z times any per-token modulation.
    __aicore__ inline void SumColumns(const Tile& tile, uint32_t slot) {
        LoadTile(tile);
        token_.TakeDySums(grad_, tile);
        terms_.CentreAndScale(centred_, grad_, tile, slot);
        Compute<Op::kMul>(product_, grad_, centred_, Lanes(tile));
        token_.TakeProductSums(product_, tile);
    }

    __aicore__ inline void SumProductRows(const Tile& tile, const Floats& sums) const {
        factors_.Multiply(product_, tile);
        rowOps_.Reduce<Op::kAdd>(sums, product_, tile);
    }

    __aicore__ inline void SumGradRows(const Tile& tile, const Floats& sums) const {
        token_.Modulate(grad_, tile);
        factors_.Multiply(grad_, tile);
        if (tiling_.centred) {
            rowOps_.Reduce<Op::kAdd>(sums, grad_, tile);
        }
    }

    __aicore__ inline void StartColumnSums(const Slice& slice) const {
        // The last sums are copied out straight from these buffers.
        Fence<HardEvent::MTE3_V>();
        sums_.Clear(slice.pitch);
    }

    // Carries on from the unit's earlier blocks, so that the workspace does not grow with its rows.
    __aicore__ inline void ResumeColumnSums(const Unit& unit, const Slice& slice) const {
        Fence<HardEvent::V_MTE2>();
        if (sums_.sumsDy) {
            workspace_.CopyIn(sums_.dy.FirstRow(), PartialSums(0, unit, slice));
        }
        if (sums_.sumsProduct) {
            workspace_.CopyIn(sums_.product.FirstRow(), PartialSums(tiling_.productSumsAt, unit, slice));
        }
        Fence<HardEvent::MTE2_V>();
    }

    __aicore__ inline void StoreColumnSums(const Unit& unit, const Slice& slice) const {
        if (sums_.sumsDy) {
            StoreTotal(sums_.dy, PartialSums(0, unit, slice));
        }
        if (sums_.sumsProduct) {
            StoreTotal(sums_.product, PartialSums(tiling_.productSumsAt, unit, slice));
        }
    }

    __aicore__ inline void StoreTotal(const ColumnVector& sums, const Tile& place) const {
        const Floats& total = sums.Total(place.pitch);
        Fence<HardEvent::V_MTE3>();
        workspace_.CopyOut(total, place);
    }

    __aicore__ inline Tile PartialSums(int64_t start, const Unit& unit, const Slice& slice) const {
        const RowPartition& partition = tiling_.partition;
        return RowTile(start + (unit.part * partition.batches + unit.batch) * partition.width + slice.column,
                       slice.columns);
    }

    const RowNormGradTiling& tiling_;
    RowSchedule schedule_;
    RowOps rowOps_;
    RowTerms terms_;
    ColumnFactors factors_;
    ColumnSums sums_;
    ModulationGrad token_;
    TileReader x_;
    TileReader dy_;
    TileWriter dx_;
    GlobalArray workspace_;
    Floats table_;
    Floats grad_;
    Floats centred_;
    Floats product_;
    Floats sliceSums_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_BACKWARD_ROWS_H
