// The middle step: z = (x - mean) * rstd, where RMS has no mean.
//
// Everything runs on the vector unit, so the scalar unit never waits for it. A band's statistics lie densely,
// as they do in global memory, and leave in one copy each.
#ifndef NK_ROW_NORM_STEPS_NORM_H
#define NK_ROW_NORM_STEPS_NORM_H

#include "../row_totals.h"

namespace nk {

// dst = 1 / sqrt(variance + epsilon), as root / square: the chip's Rsqrt is good to about three digits only,
// and this way a variance that has overflowed gives NaN, not a zero that would pass for a result.
__aicore__ inline void InverseRoot(const Floats& dst, const Floats& variance, const Floats& spare,
                                   float epsilon, const Repeats& repeats) {
    Offset(spare, variance, epsilon, repeats);
    AscendC::Sqrt(dst, spare, repeats.mask, repeats.count, AscendC::UnaryRepeatParams());
    AscendC::PipeBarrier<PIPE_V>();
    Update<Op::kDiv>(dst, spare, repeats);
}

template <bool kSliced>
class Norm {
public:
    __aicore__ inline explicit Norm(const Workbench& bench)
        : bench_(bench), tiling_(bench.tiling), at_(bench.tiling.rowValues), totals_(bench) {}

    __aicore__ inline void Open(const Visit& visit, bool band, bool columns) const {
        if (band) {
            // The last band's statistics were copied out straight from these arrays.
            Fence<HardEvent::MTE3_V>();
        }
        if (columns && tiling_.centrings > 0) {
            const RowPartition& cut = tiling_.partition;
            Fill(bench_.At(at_.widths), CountAsFloat(visit.tile.columns),
                 RoundUp(cut.tileInner * cut.tileOuter + kBlockFloats, kRepeatFloats));
        }
        if (kSliced && visit.pass == kMeasurePass && tiling_.centrings > 0) {
            Fill(totals_.At(kOffset, visit.level), 0.0F, BandLanes());
            Fill(totals_.At(kCount, visit.level), CountAsFloat(visit.tile.columns), BandLanes());
        }
    }

    // Leaves the values centred. A float32 sum of float32 values is rounded, which would turn a constant row
    // into noise, so the plan may ask for a second centring.
    __aicore__ inline void Measure(const Visit& visit) const {
        const Floats values = bench_.Values();
        const Floats moments = totals_.At(kSquares, kSliced ? visit.level : 0);
        const uint32_t lane = visit.lane;
        const Window window = WindowAround(lane, visit.tile.rows);
        for (uint32_t round = 0;; ++round) {
            const bool centred = round == tiling_.centrings;
            if (centred) {
                Compute<Op::kMul>(bench_.Spare(), values, values, RepeatsOver(visit.tile));
            }
            const Floats sums = centred ? moments : bench_.At(at_.sums)[round * BandLanes()];
            bench_.rowOps.Reduce<Op::kAdd>(sums, centred ? bench_.Spare() : values, visit.tile, lane);
            if (centred) {
                return;
            }
            const Floats means = moments[(round + 1) * BandLanes()];
            Compute<Op::kDiv>(means[window.first], sums[window.first], bench_.At(at_.widths),
                              RepeatsOver(window));
            bench_.rowOps.Broadcast<Op::kSub>(values, means, visit.tile, lane);
        }
    }

    __aicore__ inline void MergeSlice(const Visit& visit, uint32_t merges, bool last) const {
        totals_.Merge(visit, merges, last);
        if (last) {
            if (tiling_.centrings > 0) {
                Update<Op::kAdd>(Means(), totals_.At(kOffset), RepeatsOver(Window{0, BandLanes()}));
            }
            FindRstd(Window{0, BandLanes()});
        }
    }

    // Call once for each tile that is to be finished, before the two below.
    __aicore__ inline void Conclude(const Visit& visit) const {
        if constexpr (!kSliced) {
            FindRstd(WindowAround(visit.lane, visit.tile.rows));
        }
    }

    // For a tile that Measure() has not centred.
    __aicore__ inline void Centre(const Floats& data, const Visit& visit) const {
        if (tiling_.centrings > 0) {
            bench_.rowOps.Broadcast<Op::kSub>(data, Means(), visit.tile, visit.lane);
        }
    }

    __aicore__ inline void Normalise(const Floats& data, const Visit& visit) const {
        bench_.rowOps.Broadcast<Op::kMul>(data, bench_.At(at_.rstd), visit.tile, visit.lane);
    }

    __aicore__ inline void StoreBand(const Visit& visit) const {
        const Tile place = bench_.BandOf(visit);
        if (!kSliced && tiling_.centrings > 1) {
            Update<Op::kAdd>(Means(), totals_.At(kOffset), RepeatsOver(Window{0, BandLanes()}));
        }
        // A sliced band goes on using its rstd and means after this, but not its sums of squares.
        const Floats variance = totals_.At(kSquares);
        if (tiling_.spreadIsVariance) {
            Scale(variance, variance, tiling_.inverseWidth, BandLanes());
        }
        Fence<HardEvent::V_MTE3>();
        if (tiling_.centrings > 0) {
            bench_.operands[kMean].CopyOut(Means(), place);
        }
        bench_.operands[kSpread].CopyOut(tiling_.spreadIsVariance ? variance : bench_.At(at_.rstd), place);
    }

private:
    __aicore__ inline uint32_t BandLanes() const { return tiling_.partition.bandLanes; }
    __aicore__ inline Floats Means() const { return totals_.At(kPivot); }

    __aicore__ inline void FindRstd(const Window& window) const {
        const Floats spare = bench_.At(at_.spare);
        Scale(spare, totals_.At(kSquares)[window.first], tiling_.inverseWidth, RepeatsOver(window));
        InverseRoot(bench_.At(at_.rstd)[window.first], spare, spare, tiling_.epsilon, RepeatsOver(window));
    }

    const Workbench& bench_;
    const RowTiling& tiling_;
    const RowValues& at_;
    RowTotals<true> totals_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_NORM_H
