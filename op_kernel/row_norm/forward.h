// out = (x - mean) * rstd * multiplier + addend, with the statistics of each row.
//
// Everything runs on the vector unit, so the scalar unit never waits for it.
#ifndef NK_ROW_NORM_FORWARD_H
#define NK_ROW_NORM_FORWARD_H

#include "../common/row_ops.h"
#include "column_factors.h"
#include "moments.h"

namespace nk {

struct RowNormAddresses {
    GM_ADDR x;
    ParameterAddresses parameters;
    GM_ADDR out;
    GM_ADDR mean;
    GM_ADDR spread;  // rstd, or the variance
    GM_ADDR workspace;
};

class RowNormForward {
public:
    __aicore__ inline RowNormForward(const RowNormAddresses& at, const Parameters& parameters,
                                     const RowNormTiling& tiling, const UnifiedBuffer& ub)
        : tiling_(tiling),
          schedule_(tiling.partition),
          rowOps_(ub, tiling.layout.scratch),
          factors_(tiling.perToken ? parameters.AffineOnly() : parameters, tiling.scaleOffset, ub,
                   tiling.layout.factors),
          x_(GlobalArray(at.x, tiling.xType), ub, tiling.layout.x),
          tokenScale_(tiling.perToken ? parameters.scale : GlobalArray(), ub, tiling.layout.scale),
          tokenShift_(tiling.perToken ? parameters.shift : GlobalArray(), ub, tiling.layout.shift),
          out_(GlobalArray(at.out, tiling.outType), ub, tiling.layout.out),
          mean_(at.mean, ElementType::kFloat32),
          spread_(at.spread, ElementType::kFloat32),
          workspace_(at.workspace, ElementType::kFloat32),
          table_(ub.FloatsAt(tiling.layout.table)),
          values_(ub.FloatsAt(tiling.layout.values)),
          squares_(ub.FloatsAt(tiling.layout.squares)),
          rstd_(ub.FloatsAt(tiling.layout.rstd)),
          ones_(ub.FloatsAt(tiling.layout.ones)),
          moments_(ub.FloatsAt(tiling.layout.moments), tiling.partition.blockSlots),
          sliceMoments_(ub.FloatsAt(tiling.layout.sliceMoments), tiling.partition.blockSlots) {}

    template <bool kSliced>
    __aicore__ inline void Run() {
        Fill(ones_, 1.0F, tiling_.partition.blockSlots);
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
        PrepareOutput(unit, slice, walk);
        schedule_.KeepReading(x_, index, slice);
        for (int64_t done = 0; done < unit.rows.count; done += tiling_.partition.blockRows) {
            const RowRange block = schedule_.BlockAt(unit, done);
            AwaitStoredStatistics();
            moments_.Reset(slice.columns);
            for (uint32_t row = 0; row < block.count; row += tiling_.partition.tileRows) {
                const Tile tile = TileAt(walk, done + row);
                const uint32_t slot = schedule_.SlotOf(row);
                x_.Next(values_);
                CentreAndMeasure(tile, moments_.From(slot));
                FinishSpread(slot, tile.rows);
                WriteOutput(tile, slot);
            }
            FinishMean();
            StoreStatistics(block);
        }
    }

    // Each tile is read twice: for the statistics, then for the output.
    __aicore__ inline void RunSlicedRows(const Unit& unit) {
        for (int64_t done = 0; done < unit.rows.count; done += tiling_.partition.blockRows) {
            const RowRange block = schedule_.BlockAt(unit, done);
            AwaitStoredStatistics();
            MeasureSlices(block);
            for (uint32_t index = schedule_.FirstSlice(); index < schedule_.EndSlice(); ++index) {
                const Slice slice = schedule_.SliceAt(index);
                const TileWalk walk = schedule_.Walk(block, slice);
                x_.Start(walk);
                PrepareOutput(unit, slice, walk);
                for (uint32_t row = 0; row < block.count; row += tiling_.partition.tileRows) {
                    const Tile tile = TileAt(walk, row);
                    const uint32_t slot = schedule_.SlotOf(row);
                    x_.Next(values_);
                    if (tiling_.centred) {
                        rowOps_.Broadcast<Op::kSub>(values_, moments_.pivot[slot], tile);
                    }
                    WriteOutput(tile, slot);
                }
            }
            if (schedule_.LeadsRowGroup()) {
                StoreStatistics(block);
            }
        }
    }

    __aicore__ inline void MeasureSlices(const RowRange& block) {
        const uint32_t slots = tiling_.partition.blockSlots;
        if (tiling_.partition.width == 0) {
            moments_.Reset(0);
            Fill(rstd_, 0.0F, slots);
            return;
        }
        for (uint32_t index = schedule_.FirstSlice(); index < schedule_.EndSlice(); ++index) {
            const bool first = index == schedule_.FirstSlice();
            const Moments& measured = first ? moments_ : sliceMoments_;
            const Slice slice = schedule_.SliceAt(index);
            const TileWalk walk = schedule_.Walk(block, slice);
            x_.Start(walk);
            measured.Reset(slice.columns);
            for (uint32_t row = 0; row < block.count; row += tiling_.partition.tileRows) {
                x_.Next(values_);
                CentreAndMeasure(TileAt(walk, row), measured.From(schedule_.SlotOf(row)));
            }
            if (!first) {
                moments_.Absorb(sliceMoments_, slots);
            }
        }
        const uint32_t groups = tiling_.partition.columnGroups;
        if (groups > 1) {
            schedule_.Exchange(workspace_, 0, moments_.count, kMomentArrays, table_);
            const Moments all(table_, groups * slots);
            all.Fold(groups, slots);
            moments_.CopyFrom(all, slots);
        }
        FinishMean();
        FinishSpread(0, slots);
    }

    __aicore__ inline void PrepareOutput(const Unit& unit, const Slice& slice, const TileWalk& walk) {
        factors_.Build(unit.batch * tiling_.partition.width, slice,
                       BorrowedBuffers{values_, tiling_.partition.tileRows, squares_});
        tokenScale_.Start(walk);
        tokenShift_.Start(walk);
    }

    __aicore__ inline void CentreAndMeasure(const Tile& tile, const Moments& moments) const {
        if (tiling_.centred) {
            SubtractMeans(tile, moments.pivot, moments.count);
            // A float32 sum of float32 values is rounded, which would turn a constant row into noise.
            // Sums of 16-bit values have bits to spare, but a float32 output shows their mean's rounding.
            if (tiling_.xType == ElementType::kFloat32 || tiling_.outType == ElementType::kFloat32) {
                SubtractMeans(tile, moments.offset, moments.count);
            }
        }
        Compute<Op::kMul>(squares_, values_, values_, Lanes(tile));
        rowOps_.Reduce<Op::kAdd>(moments.squares, squares_, tile);
    }

    __aicore__ inline void SubtractMeans(const Tile& tile, const Floats& means, const Floats& counts) const {
        rowOps_.Reduce<Op::kAdd>(means, values_, tile);
        Update<Op::kDiv>(means, counts, tile.rows);
        rowOps_.Broadcast<Op::kSub>(values_, means, tile);
    }

    // From here on the pivots are the means.
    __aicore__ inline void FinishMean() const {
        Update<Op::kAdd>(moments_.pivot, moments_.offset, tiling_.partition.blockSlots);
    }

    // From here on the sums of squares are the variances.
    __aicore__ inline void FinishSpread(uint32_t slot, uint32_t count) const {
        const Floats variance = moments_.squares[slot];
        Scale(variance, variance, tiling_.inverseWidth, count);
        InverseDeviation(rstd_[slot], variance, tiling_.epsilon, ones_, count);
    }

    __aicore__ inline void WriteOutput(const Tile& tile, uint32_t slot) {
        rowOps_.Broadcast<Op::kMul>(values_, rstd_[slot], tile);
        factors_.Multiply(values_, tile);
        factors_.Add(values_, tile);
        if (tokenScale_.Present()) {
            tokenScale_.Next(squares_);
            Offset(squares_, squares_, tiling_.scaleOffset, Lanes(tile));
            Update<Op::kMul>(values_, squares_, Lanes(tile));
        }
        if (tokenShift_.Present()) {
            tokenShift_.Next(squares_);
            Update<Op::kAdd>(values_, squares_, Lanes(tile));
        }
        out_.Put(values_, tile);
    }

    __aicore__ inline void StoreStatistics(const RowRange& block) const {
        Fence<HardEvent::V_MTE3>();
        if (tiling_.centred) {
            schedule_.CopyStatistics<false>(mean_, moments_.pivot, block);
        }
        schedule_.CopyStatistics<false>(spread_, tiling_.storesVariance ? moments_.squares : rstd_, block);
    }

    // The last block's statistics are copied straight from the arrays that the next block overwrites.
    __aicore__ static inline void AwaitStoredStatistics() { Fence<HardEvent::MTE3_V>(); }

    const RowNormTiling& tiling_;
    RowSchedule schedule_;
    RowOps rowOps_;
    ColumnFactors factors_;
    TileReader x_;
    TileReader tokenScale_;
    TileReader tokenShift_;
    TileWriter out_;
    GlobalArray mean_;
    GlobalArray spread_;
    GlobalArray workspace_;
    Floats table_;
    Floats values_;
    Floats squares_;
    Floats rstd_;
    Floats ones_;
    Moments moments_;
    Moments sliceMoments_;
};

template <bool kSliced>
__aicore__ inline void RunRowNorm(const RowNormAddresses& at, const RowNormTiling& tiling) {
    AscendC::TPipe pipe;
    const UnifiedBuffer ub(pipe, tiling.layout.totalBytes);
    RowNormForward kernel(at, Parameters(at.parameters, tiling.parameters), tiling, ub);
    kernel.Run<kSliced>();
}

}  // namespace nk

#endif  // NK_ROW_NORM_FORWARD_H
