// The middle step of the backward. With centred = x - mean and grad = rstd * dy * multiplier:
//
//     pd_x = grad - mean_H(grad) - centred * rstd^2 * mean_H(dy * z * multiplier)
//
// On long rows each row's number is an instruction's scalar operand, which saves the bank conflicts of a
// broadcast. Short rows broadcast. The chip may round the two differently, so the width alone decides.
// As in CANN's own RmsNorm, no S_V flag follows a GetValue: the value reaches the instruction in a register.
// grad is in the values tile, and centred in the spare one.
#ifndef NK_ROW_NORM_STEPS_NORM_GRAD_H
#define NK_ROW_NORM_STEPS_NORM_GRAD_H

#include "norm.h"

namespace nk {

// The two arrays of row sums.
enum RowSum : uint8_t { kOfProduct, kOfGrad };

template <bool kSliced>
class NormGrad {
public:
    __aicore__ inline explicit NormGrad(const Workbench& bench)
        : bench_(bench), tiling_(bench.tiling), at_(bench.tiling.rowValues), totals_(bench) {
        for (AscendC::TEventID& event : summed_) {
            event = GetTPipePtr()->AllocEventID<HardEvent::V_S>();
        }
    }

    __aicore__ inline ~NormGrad() {
        for (const AscendC::TEventID event : summed_) {
            GetTPipePtr()->ReleaseEventID<HardEvent::V_S>(event);
        }
    }

    __aicore__ inline uint32_t RowSums() const { return at_.arrays; }

    __aicore__ inline void RequestBand(const Visit& visit) const {
        const Tile place = bench_.BandOf(visit);
        if (Centred()) {
            bench_.operands[kMean].CopyIn(bench_.At(at_.mean), place);
        }
        bench_.operands[kSpread].CopyIn(Rstd(), place);
    }

    __aicore__ inline void OpenBand(const Visit& visit) const {
        if (tiling_.spreadIsVariance) {
            InverseRoot(Rstd(), Rstd(), Sums(kOfProduct), tiling_.epsilon,
                        RepeatsOver(Window{0, BandLanes()}));
        }
        if (tiling_.byScalars) {
            Fence<HardEvent::V_S>();
        }
    }

    // x becomes centred, and dy is multiplied by rstd.
    __aicore__ inline void CentreAndScale(const Visit& visit) const {
        const Tile& tile = visit.tile;
        const uint32_t lane = visit.lane;
        if (!tiling_.byScalars) {
            bench_.rowOps.Broadcast<Op::kMul>(bench_.Values(), Rstd(), tile, lane);
            if (Centred()) {
                bench_.rowOps.Broadcast<Op::kSub>(bench_.Spare(), bench_.At(at_.mean), tile, lane);
            }
            return;
        }
        for (uint32_t row = 0; row < tile.rows; ++row) {
            const Floats dy = bench_.Values()[row * tile.pitch];
            AscendC::Muls(dy, dy, Rstd().GetValue(lane + row), static_cast<int32_t>(tile.pitch));
            if (Centred()) {
                const Floats x = bench_.Spare()[row * tile.pitch];
                AscendC::Adds(x, x, -bench_.At(at_.mean).GetValue(lane + row),
                              static_cast<int32_t>(tile.pitch));
            }
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    __aicore__ inline void SumRows(uint32_t sum, const Floats& terms, const Visit& visit) const {
        bench_.rowOps.Reduce<Op::kAdd>(totals_.At(sum, kSliced ? visit.level : 0), terms, visit.tile,
                                       visit.lane, tiling_.partition.width > kNeverSlicedWidth);
    }

    // Each sum is announced as soon as it is issued, and other vector work is queued before Project() waits
    // for it: the scalar unit's round trip then stalls nothing.
    __aicore__ inline void Announce(uint32_t sum) const {
        if (tiling_.byScalars) {
            AscendC::SetFlag<HardEvent::V_S>(summed_[sum]);
        }
    }

    __aicore__ inline void MergeSlice(const Visit& visit, uint32_t merges, bool last) const {
        totals_.Merge(visit, merges, last);
    }

    // Turns grad into pd_x.
    __aicore__ inline void Project(const Visit& visit) const {
        if (tiling_.byScalars) {
            ProjectByScalars(visit.tile, visit.lane);
        } else {
            ProjectByBroadcast(visit.tile, visit.lane);
        }
    }

private:
    __aicore__ inline bool Centred() const { return tiling_.centrings > 0; }
    __aicore__ inline uint32_t BandLanes() const { return tiling_.partition.bandLanes; }
    __aicore__ inline Floats Rstd() const { return bench_.At(at_.rstd); }
    __aicore__ inline Floats Sums(RowSum sum) const { return totals_.At(sum); }

    __aicore__ inline void ProjectByScalars(const Tile& tile, uint32_t lane) const {
        const auto count = static_cast<int32_t>(tile.pitch);
        AscendC::WaitFlag<HardEvent::V_S>(summed_[kOfProduct]);
        for (uint32_t row = 0; row < tile.rows; ++row) {
            const float rstd = Rstd().GetValue(lane + row);
            const float slope = -Sums(kOfProduct).GetValue(lane + row) * tiling_.inverseWidth * rstd * rstd;
            AscendC::Axpy(bench_.Values()[row * tile.pitch], bench_.Spare()[row * tile.pitch], slope, count);
        }
        AscendC::PipeBarrier<PIPE_V>();
        if (Centred()) {
            AscendC::WaitFlag<HardEvent::V_S>(summed_[kOfGrad]);
            for (uint32_t row = 0; row < tile.rows; ++row) {
                const Floats grad = bench_.Values()[row * tile.pitch];
                AscendC::Adds(grad, grad, -Sums(kOfGrad).GetValue(lane + row) * tiling_.inverseWidth, count);
            }
            AscendC::PipeBarrier<PIPE_V>();
        }
    }

    __aicore__ inline void ProjectByBroadcast(const Tile& tile, uint32_t lane) const {
        const Window window = WindowAround(lane, tile.rows);
        const Floats factors = bench_.At(at_.spare);
        Scale(factors, Sums(kOfProduct)[window.first], -tiling_.inverseWidth, RepeatsOver(window));
        for (uint32_t power = 0; power < 2; ++power) {
            Update<Op::kMul>(factors, Rstd()[window.first], RepeatsOver(window));
        }
        bench_.rowOps.Broadcast<Op::kMulAdd>(bench_.Values(), bench_.Spare(), factors, tile,
                                             lane - window.first);
        if (Centred()) {
            Scale(factors, Sums(kOfGrad)[window.first], tiling_.inverseWidth, RepeatsOver(window));
            bench_.rowOps.Broadcast<Op::kSub>(bench_.Values(), factors, tile, lane - window.first);
        }
    }

    const Workbench& bench_;
    const RowTiling& tiling_;
    const RowValues& at_;
    RowTotals<false> totals_;
    AscendC::TEventID summed_[kRowSumArrays];
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_NORM_GRAD_H
