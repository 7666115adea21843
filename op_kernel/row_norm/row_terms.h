// The backward's steps that take one number a row, and the statistics that they come from.
//
// With centred = x - mean and grad = rstd * dy * multiplier:
//     pd_x = grad - mean_H(grad) - centred * rstd^2 * mean_H(dy * z * multiplier)
// On long rows each number is an instruction's scalar operand, which saves a pass (Axpy) and the bank
// conflicts of a broadcast. Short rows broadcast.
#ifndef NK_ROW_NORM_ROW_TERMS_H
#define NK_ROW_NORM_ROW_TERMS_H

#include "../common/row_ops.h"
#include "row_schedule.h"

namespace nk {

class RowTerms {
public:
    __aicore__ inline RowTerms(GM_ADDR mean, GM_ADDR spread, const RowNormGradTiling& tiling,
                               const RowOps& rowOps, const UnifiedBuffer& ub)
        : gradSums(ub.FloatsAt(tiling.layout.rowSums)),
          productSums(gradSums[tiling.partition.blockSlots]),
          tiling_(tiling),
          rowOps_(rowOps),
          byScalars_(tiling.partition.tileRows <=
                     Smaller(kMaxScalarRows, tiling.partition.sliceWidth / kColumnsPerScalarRow)),
          globalMean_(mean, ElementType::kFloat32),
          globalSpread_(spread, ElementType::kFloat32),
          mean_(ub.FloatsAt(tiling.layout.mean)),
          rstd_(ub.FloatsAt(tiling.layout.rstd)),
          coefficients_(ub.FloatsAt(tiling.layout.coefficients)),
          productSumsReady_(GetTPipePtr()->AllocEventID<HardEvent::V_S>()),
          gradSumsReady_(GetTPipePtr()->AllocEventID<HardEvent::V_S>()) {}

    __aicore__ inline ~RowTerms() {
        GetTPipePtr()->ReleaseEventID<HardEvent::V_S>(productSumsReady_);
        GetTPipePtr()->ReleaseEventID<HardEvent::V_S>(gradSumsReady_);
    }

    __aicore__ inline void FetchStatistics(const RowSchedule& schedule, const RowRange& block) const {
        Fence<HardEvent::V_MTE2>();
        if (tiling_.centred) {
            schedule.CopyStatistics<true>(globalMean_, mean_, block);
        }
        schedule.CopyStatistics<true>(globalSpread_, rstd_, block);
    }

    __aicore__ inline void AwaitStatistics() const {
        Fence<HardEvent::MTE2_V>();
        if (tiling_.loadsVariance) {
            const Floats& ones = gradSums;
            Fill(ones, 1.0F, tiling_.partition.blockSlots);
            InverseDeviation(rstd_, rstd_, tiling_.epsilon, ones, tiling_.partition.blockSlots);
        }
        if (byScalars_) {
            Fence<HardEvent::V_S>();
        }
    }

    // centred -= mean, and grad *= rstd.
    __aicore__ inline void CentreAndScale(const Floats& centred, const Floats& grad, const Tile& tile,
                                          uint32_t slot) const {
        if (!byScalars_) {
            if (tiling_.centred) {
                rowOps_.Broadcast<Op::kSub>(centred, mean_[slot], tile);
            }
            rowOps_.Broadcast<Op::kMul>(grad, rstd_[slot], tile);
            return;
        }
        float rstd[kMaxScalarRows];
        ReadScalars(rstd, rstd_[slot], tile.rows);
        for (uint32_t row = 0; row < tile.rows; ++row) {
            const Floats lanes = grad[row * tile.pitch];
            AscendC::Muls(lanes, lanes, rstd[row], static_cast<int32_t>(tile.pitch));
        }
        if (tiling_.centred) {
            SubtractScalars(centred, mean_[slot], 1.0F, tile);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    // Each sum is announced as soon as it is issued, and other vector work is queued before Project()
    // waits for it: the scalar unit's round trip then stalls nothing.
    __aicore__ inline void AnnounceProductSums() const {
        if (byScalars_) {
            AscendC::SetFlag<HardEvent::V_S>(productSumsReady_);
        }
    }

    __aicore__ inline void AnnounceGradSums() const {
        if (byScalars_ && tiling_.centred) {
            AscendC::SetFlag<HardEvent::V_S>(gradSumsReady_);
        }
    }

    // Turns grad into pd_x. `centred` may be overwritten.
    __aicore__ inline void Project(const Floats& centred, const Floats& grad, const Tile& tile,
                                   uint32_t slot) const {
        if (byScalars_) {
            ProjectByScalars(centred, grad, tile, slot);
        } else {
            ProjectByBroadcast(centred, grad, tile, slot);
        }
    }

    // Row sums of grad, then of dy * z * multiplier: adjacent arrays of blockSlots.
    Floats gradSums;
    Floats productSums;

private:
    __aicore__ static inline void ReadScalars(float* dst, const Floats& src, uint32_t count) {
        for (uint32_t index = 0; index < count; ++index) {
            dst[index] = src.GetValue(index);
        }
        Fence<HardEvent::S_V>();
    }

    // data[row, :] -= values[row] * factor, with no barrier.
    __aicore__ static inline void SubtractScalars(const Floats& data, const Floats& values, float factor,
                                                  const Tile& tile) {
        float scalars[kMaxScalarRows];
        ReadScalars(scalars, values, tile.rows);
        for (uint32_t row = 0; row < tile.rows; ++row) {
            const Floats lanes = data[row * tile.pitch];
            AscendC::Adds(lanes, lanes, -scalars[row] * factor, static_cast<int32_t>(tile.pitch));
        }
    }

    __aicore__ inline void ProjectByScalars(const Floats& centred, const Floats& grad, const Tile& tile,
                                            uint32_t slot) const {
        float rstd[kMaxScalarRows];
        float sums[kMaxScalarRows];
        ReadScalars(rstd, rstd_[slot], tile.rows);
        AscendC::WaitFlag<HardEvent::V_S>(productSumsReady_);
        ReadScalars(sums, productSums[slot], tile.rows);
        for (uint32_t row = 0; row < tile.rows; ++row) {
            const float slope = -sums[row] * tiling_.inverseWidth * rstd[row] * rstd[row];
            AscendC::Axpy(grad[row * tile.pitch], centred[row * tile.pitch], slope,
                          static_cast<int32_t>(tile.pitch));
        }
        AscendC::PipeBarrier<PIPE_V>();
        if (tiling_.centred) {
            AscendC::WaitFlag<HardEvent::V_S>(gradSumsReady_);
            SubtractScalars(grad, gradSums[slot], tiling_.inverseWidth, tile);
            AscendC::PipeBarrier<PIPE_V>();
        }
    }

    __aicore__ inline void ProjectByBroadcast(const Floats& centred, const Floats& grad, const Tile& tile,
                                              uint32_t slot) const {
        Scale(coefficients_, productSums[slot], tiling_.inverseWidth, tile.rows);
        Update<Op::kMul>(coefficients_, rstd_[slot], tile.rows);
        Update<Op::kMul>(coefficients_, rstd_[slot], tile.rows);
        rowOps_.Broadcast<Op::kMul>(centred, coefficients_, tile);
        Update<Op::kSub>(grad, centred, Lanes(tile));
        if (tiling_.centred) {
            Scale(coefficients_, gradSums[slot], tiling_.inverseWidth, tile.rows);
            rowOps_.Broadcast<Op::kSub>(grad, coefficients_, tile);
        }
    }

    const RowNormGradTiling& tiling_;
    const RowOps& rowOps_;
    bool byScalars_;
    GlobalArray globalMean_;
    GlobalArray globalSpread_;
    Floats mean_;
    Floats rstd_;
    Floats coefficients_;
    AscendC::TEventID productSumsReady_;
    AscendC::TEventID gradSumsReady_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_ROW_TERMS_H
