// The forward's one pass over the logits. With d = (logits - maximum) / temperature, it leaves each piece's
// own maximum, total = sum(exp(d)), moment = sum(d * exp(d)) and target's logit in the workspace.
#ifndef NK_LOSS_MEASURE_H
#define NK_LOSS_MEASURE_H

#include "pieces.h"

namespace nk::loss {

template <bool kWithEntropy>
class PieceMeasurer {
public:
    __aicore__ inline PieceMeasurer(const LossTiling& plan, const UnifiedBuffer& ub, GM_ADDR workspace)
        : plan_(plan),
          workspace_(workspace, ElementType::kFloat32),
          shifted_(ub.FloatsAt(plan.shifted)),
          exponentials_(ub.FloatsAt(plan.exponentials)),
          sumBlocks_(ub.FloatsAt(plan.measure.sumBlocks)),
          maximumBlocks_(ub.FloatsAt(plan.measure.maximumBlocks)),
          repeatResults_(ub.FloatsAt(plan.measure.repeatResults)),
          maxima_(ub.FloatsAt(plan.measure.partials)),
          sums_(maxima_[kBlockFloats]),
          findings_(ub.FloatsAt(plan.measure.findings)),
          firstMomentLane_(kWithEntropy ? RoundUp(plan.sliceWidth, kLanesPerPartial) : 0) {}

    // The maximum goes through the scalar unit, since a scalar operand meets no bank conflict and a broadcast
    // block does. While it is on its way, the vector unit finishes the sums of the piece before.
    __aicore__ inline void Run(PieceReader<false>& reader) {
        if constexpr (kWithEntropy) {
            Fill(sumBlocks_, 0.0F, firstMomentLane_ / kBlockFloats);
        }
        Measured earlier{};
        while (reader.HasNext() || earlier.piece.columns > 0) {
            Measured current{};
            if (reader.HasNext()) {
                current.piece = reader.Next(shifted_);
                Reduce<Op::kMax, false>(maximumBlocks_, shifted_, current.piece.columns);
                Finish<Op::kMax>(maxima_, maximumBlocks_, current.piece.columns);
            }
            const AscendC::TEventID toScalar = GetTPipePtr()->FetchEventID(HardEvent::V_S);
            AscendC::SetFlag<HardEvent::V_S>(toScalar);
            if (earlier.piece.columns > 0) {
                Finish<Op::kAdd>(sums_, sumBlocks_, firstMomentLane_ + earlier.piece.columns);
            }
            AscendC::WaitFlag<HardEvent::V_S>(toScalar);
            AscendC::SetFlag<HardEvent::V_S>(toScalar);
            if (current.piece.columns > 0) {
                StartSums(current);
            }
            AscendC::WaitFlag<HardEvent::V_S>(toScalar);
            if (earlier.piece.columns > 0) {
                Record(earlier);
            }
            earlier = current;
        }
    }

private:
    struct Measured {
        Piece piece;
        float maximum;
        float targetLogit;  // 0 in the row's other pieces
    };

    // A result for each block, or for each repeat. Counter mode takes any count in one instruction.
    template <Op kOp, bool kWholeRepeats>
    __aicore__ static inline void Reduce(const Floats& dst, const Floats& src, uint32_t count) {
        constexpr int32_t kUnusedMask = 0;
        AscendC::SetMaskCount();
        AscendC::SetVectorMask<float, AscendC::MaskMode::COUNTER>(0, count);
        if constexpr (kWholeRepeats && kOp == Op::kAdd) {
            AscendC::WholeReduceSum<float, false>(dst, src, kUnusedMask, 1, 1, 1, kBlockFloats);
        } else if constexpr (kWholeRepeats) {
            AscendC::WholeReduceMax<float, false>(dst, src, kUnusedMask, 1, 1, 1, kBlockFloats,
                                                  AscendC::ReduceOrder::ORDER_ONLY_VALUE);
        } else if constexpr (kOp == Op::kAdd) {
            AscendC::BlockReduceSum<float, false>(dst, src, 1, kUnusedMask, 1, 1, kBlockFloats);
        } else {
            AscendC::BlockReduceMax<float, false>(dst, src, 1, kUnusedMask, 1, 1, kBlockFloats);
        }
        AscendC::SetMaskNorm();
        AscendC::ResetMask();
        AscendC::PipeBarrier<PIPE_V>();
    }

    // From the results of a piece's blocks to its few partial results.
    template <Op kOp>
    __aicore__ inline void Finish(const Floats& partials, const Floats& blocks, uint32_t columns) const {
        Reduce<kOp, false>(repeatResults_, blocks, CeilDiv(columns, kBlockFloats));
        Reduce<kOp, true>(partials, repeatResults_, CeilDiv(columns, kRepeatFloats));
    }

    __aicore__ inline void StartSums(Measured& current) const {
        const Piece& piece = current.piece;
        // A piece of nothing but -inf then sums to 0. Its true maximum would give NaN, and spoil its row.
        current.maximum = kLowestFloat;
        for (uint32_t lane = 0; lane < CeilDiv(piece.columns, kLanesPerPartial); ++lane) {
            const float partial = maxima_.GetValue(lane);
            current.maximum = partial > current.maximum ? partial : current.maximum;
        }
        current.targetLogit = piece.HoldsTarget() ? shifted_.GetValue(piece.TargetLane()) : 0.0F;
        Fence<HardEvent::S_V>();  // the vector unit now overwrites what the scalar unit has read
        Shift(shifted_, current.maximum, plan_, piece.columns);
        Exponentiate(exponentials_, shifted_, piece.columns);
        if (kWithEntropy && piece.columns < plan_.sliceWidth) {
            // A wider piece may have left terms where this one needs zeros.
            const uint32_t first = piece.columns / kRepeatFloats * kBlockFloats;
            Fill(sumBlocks_[first], 0.0F, plan_.sliceWidth / kBlockFloats - first);
        }
        Reduce<Op::kAdd, false>(sumBlocks_, exponentials_, piece.columns);
        if constexpr (kWithEntropy) {
            MakeFinite(shifted_, piece.columns);
            Update<Op::kMul>(shifted_, exponentials_, RoundUp(piece.columns, kRepeatFloats));
            Reduce<Op::kAdd, false>(sumBlocks_[firstMomentLane_ / kBlockFloats], shifted_, piece.columns);
        }
    }

    __aicore__ inline float SumOf(uint32_t firstLane, uint32_t columns) const {
        float sum = 0.0F;
        for (uint32_t lane = 0; lane < CeilDiv(columns, kLanesPerPartial); ++lane) {
            sum += sums_.GetValue(firstLane / kLanesPerPartial + lane);
        }
        return sum;
    }

    __aicore__ inline void Record(const Measured& measured) const {
        const Piece& piece = measured.piece;
        // Waiting here, and not after the copy, lets a whole piece's work hide its latency.
        Fence<HardEvent::MTE3_S>();
        findings_.SetValue(kFoundMaximum * kBlockFloats, measured.maximum);
        findings_.SetValue(kFoundTargetLogit * kBlockFloats, measured.targetLogit);
        if (piece.target >= 0 && piece.target < plan_.classes) {
            findings_.SetValue(kFoundTotal * kBlockFloats, SumOf(0, piece.columns));
        } else {
            // Both results and the whole gradient follow from the total.
            constexpr uint32_t kNanBits = 0x7FC00000;
            findings_.ReinterpretCast<uint32_t>().SetValue(kFoundTotal * kBlockFloats, kNanBits);
        }
        if constexpr (kWithEntropy) {
            findings_.SetValue(kFoundMoment * kBlockFloats, SumOf(firstMomentLane_, piece.columns));
        }
        Fence<HardEvent::S_MTE3>();
        const int64_t pitch = plan_.merge.slicePitch;
        workspace_.CopyOut(findings_, Tile{piece.row * kFindings * pitch + piece.slice, pitch,
                                           kFindingCount<kWithEntropy>, 1, kBlockFloats});
    }

    const LossTiling& plan_;
    GlobalArray workspace_;
    Floats shifted_;
    Floats exponentials_;
    Floats sumBlocks_;
    Floats maximumBlocks_;
    Floats repeatResults_;
    Floats maxima_;
    Floats sums_;
    Floats findings_;
    // The two sums are finished as one row, which halves the fixed costs: the total's terms, zeros up to this
    // lane, and the moment's terms.
    uint32_t firstMomentLane_;
};

}  // namespace nk::loss

#endif  // NK_LOSS_MEASURE_H
