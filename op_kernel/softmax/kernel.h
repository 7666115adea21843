// The one kernel of the softmax family: it runs a formula over the steps of a schedule.
//
// Everything runs on the vector unit, so the scalar unit never waits for it.
#ifndef NK_SOFTMAX_KERNEL_H
#define NK_SOFTMAX_KERNEL_H

#include "formulas.h"
#include "piece_reader.h"
#include "side_by_side.h"

namespace nk {

struct SoftmaxAddresses {
    GM_ADDR values;
    GM_ADDR other;
    GM_ADDR out;
    GM_ADDR workspace;
};

template <class Formula, bool kSliced>
class SoftmaxKernel {
public:
    __aicore__ inline SoftmaxKernel(const SoftmaxAddresses& at, const SoftmaxTiling& tiling,
                                    const UnifiedBuffer& ub)
        : groups_(tiling.partition.groups),
          tableLanes_(tiling.layout.tableLanes),
          mergedLanes_(tiling.layout.mergedLanes),
          sharesUnits_(tiling.partition.sharesUnits),
          schedule_(tiling.partition),
          ops_(tiling, ub),
          transposer_(tiling, ub),
          sideBySide_(tiling, ub),
          valuesIn_(GlobalArray(at.values, tiling.inType), tiling.values, ub, tiling.layout.valuesIn),
          otherIn_(GlobalArray(at.other, tiling.inType), tiling.other, ub, tiling.layout.otherIn),
          out_(GlobalArray(at.out, tiling.outType), ub, tiling.layout.out),
          workspace_(at.workspace, ElementType::kFloat32),
          table_(ub.FloatsAt(tiling.layout.values)),
          values_(ub.FloatsAt(tiling.layout.values)),
          other_(ub.FloatsAt(tiling.layout.other)),
          temporary_(ub.FloatsAt(tiling.layout.temporary)),
          spare_(ub.FloatsAt(tiling.layout.spare)),
          totals_{ub.FloatsAt(tiling.layout.totals), tiling.layout.resultLanes} {}

    // Each round starts to copy one piece and works on the one before. Code that runs for the first time is
    // slow, so the first piece takes the same path as the others.
    __aicore__ inline void Run() {
        Step next = schedule_.First();
        Step step{};
        Piece piece{};
        for (bool hasPiece = false; hasPiece || !schedule_.IsDone(next);) {
            if (hasPiece) {
                Take(step, piece);
            }
            const bool hasNext = !schedule_.IsDone(next);
            Piece nextPiece{};
            if (hasNext) {
                nextPiece = schedule_.PieceOf(next);
                Prefetch(next, nextPiece);
            }
            if (hasPiece) {
                Process(step, Work{ops_, piece, values_, other_, temporary_, kSliced});
            } else if (kSliced && sideBySide_.IsUsed()) {
                sideBySide_.ListOffsets(spare_);
            }
            hasPiece = hasNext;
            step = next;
            piece = nextPiece;
            if (hasNext) {
                next = schedule_.After<kSliced>(next);
            }
        }
    }

private:
    __aicore__ static inline bool ReadsOther(const Step& step) {
        return (Formula::kMeasuresOther && step.measures) ||
               (Formula::kAppliesOther && !(kSliced && step.measures));
    }

    __aicore__ inline void Prefetch(const Step& step, const Piece& piece) {
        valuesIn_.Start(piece);
        if (ReadsOther(step)) {
            otherIn_.Start(piece);
        }
    }

    __aicore__ inline void Take(const Step& step, const Piece& piece) {
        if (kSliced && !step.measures && schedule_.StartsUnit(step)) {
            CompleteTotals(step, piece.results);
        }
        valuesIn_.Take(values_, piece, transposer_, ops_, spare_);
        if (ReadsOther(step)) {
            otherIn_.Take(other_, piece, transposer_, ops_, spare_);
        }
    }

    __aicore__ inline void Process(const Step& step, const Work& work) {
        const bool measures = !kSliced || step.measures;
        const Totals totals = kSliced && step.measures ? TotalsOfSlice(step) : totals_;
        if (measures) {
            Formula::FindShift(work, totals);
        }
        Formula::Shift(work, totals);
        if (measures) {
            Formula::Sum(work, totals);
        }
        if constexpr (!kSliced) {
            Formula::Finish(totals_, spare_, work.piece.results);
        } else if (measures) {
            AddSlice(step, work.piece.results);
            return;
        }
        Formula::Apply(work, totals_);
        if (transposer_.IsUsed()) {
            out_.Put(values_, work.piece.tile, transposer_);
        } else {
            out_.Put(values_, work.piece.tile);
        }
    }

    // Set 0 is of all slices so far, 1 of the last and 2 of the recent ones. The first of a set is measured
    // into it.
    __aicore__ inline Totals Set(uint32_t index) const {
        return totals_.From(index * Formula::kArrays * totals_.stride);
    }

    __aicore__ inline Totals TotalsOfSlice(const Step& step) const {
        const int64_t done = step.slice - step.firstSlice;
        return Set(done % kRecentSlices != 0 ? 1 : 2 * static_cast<uint32_t>(done > 0));
    }

    __aicore__ inline void AddSlice(const Step& step, uint32_t lanes) const {
        const int64_t done = step.slice - step.firstSlice;
        const bool isLast = step.slice + 1 == step.endSlice;
        if (done % kRecentSlices != 0) {
            Formula::Merge(Set(2 * static_cast<uint32_t>(done >= kRecentSlices)), Set(1), spare_, lanes);
        }
        if (done >= kRecentSlices && (isLast || (done + 1) % kRecentSlices == 0)) {
            Formula::Merge(totals_, Set(2), spare_, lanes);
        }
        if (isLast && sideBySide_.IsUsed()) {
            MergeRowsAbreast(Set(1));
        }
        if (isLast && groups_ > 1) {
            Publish(step.share);
        }
    }

    // Leaves the totals in the first row.
    __aicore__ inline void MergeRowsAbreast(const Totals& taken) const {
        for (uint32_t left = sideBySide_.Rows(); left > 1; left = CeilDiv(left, 2U)) {
            const uint32_t kept = CeilDiv(left, 2U);
            for (uint32_t lane = 0; lane < Formula::kArrays * totals_.stride; lane += totals_.stride) {
                sideBySide_.TakeRows(taken.sum[lane], totals_.sum[lane], kept, left - kept);
            }
            Formula::Merge(totals_, taken, spare_, (left - kept) * sideBySide_.Columns());
        }
    }

    // The workspace has a table, [array][group][lane], for each unit that cores share, or else for each core.
    __aicore__ inline int64_t TableOf(int64_t share) const {
        const int64_t table = sharesUnits_ ? share / groups_ : AscendC::GetBlockIdx();
        return table * Formula::kArrays * groups_ * tableLanes_;
    }

    __aicore__ inline void Publish(int64_t share) const {
        const int64_t lanes = tableLanes_;
        Fence<HardEvent::V_MTE3>();
        workspace_.CopyOut(totals_.sum, Tile{TableOf(share) + share % groups_ * lanes, groups_ * lanes,
                                             Formula::kArrays, tableLanes_, totals_.stride});
        // The next share is measured into the same arrays.
        Fence<HardEvent::MTE3_V>();
    }

    __aicore__ inline void CompleteTotals(const Step& step, uint32_t lanes) const {
        if (sharesUnits_ && schedule_.IsInFirstShare(step)) {
            AscendC::SyncAll();
        }
        for (uint32_t first = 0; groups_ > 1 && first < tableLanes_; first += mergedLanes_) {
            MergeGroups(step.share, first, Smaller(mergedLanes_, tableLanes_ - first));
        }
        if (sideBySide_.IsUsed()) {
            for (uint32_t array = 0; array < Formula::kArrays; ++array) {
                sideBySide_.RepeatFirstRow(totals_.sum[array * totals_.stride], spare_);
            }
        }
        Formula::Finish(totals_, spare_, lanes);
    }

    // Every core merges a table in the same tree, so the parts of a row agree on its totals.
    __aicore__ inline void MergeGroups(int64_t share, uint32_t first, uint32_t lanes) const {
        const Totals all{table_, groups_ * lanes};
        Fence<HardEvent::V_MTE2>();
        workspace_.CopyIn(
            table_, Tile{TableOf(share) + first, tableLanes_, Formula::kArrays * groups_, lanes, lanes});
        Fence<HardEvent::MTE2_V>();
        for (uint32_t left = groups_; left > 1; left = CeilDiv(left, 2U)) {
            const uint32_t kept = CeilDiv(left, 2U);
            Formula::Merge(all, all.From(kept * lanes), table_[Formula::kArrays * all.stride],
                           (left - kept) * lanes);
        }
        for (uint32_t array = 0; array < Formula::kArrays; ++array) {
            Assign(totals_.sum[array * totals_.stride + first], table_[array * all.stride], lanes);
        }
    }

    uint32_t groups_;
    uint32_t tableLanes_;
    uint32_t mergedLanes_;
    bool sharesUnits_;
    SoftmaxSchedule schedule_;
    AxisOps ops_;
    Transposer transposer_;
    SideBySide sideBySide_;
    PieceReader valuesIn_;
    PieceReader otherIn_;
    TileWriter out_;
    GlobalArray workspace_;
    Floats table_;  // overlays the work buffers, which are idle between two steps; half an array is spare
    Floats values_;
    Floats other_;
    Floats temporary_;
    Floats spare_;
    Totals totals_;
};

template <class Formula, bool kSliced>
__aicore__ inline void RunSoftmax(const SoftmaxAddresses& at, const SoftmaxTiling& tiling) {
    AscendC::TPipe pipe;
    const UnifiedBuffer ub(pipe, tiling.layout.totalBytes);
    SoftmaxKernel<Formula, kSliced> kernel(at, tiling, ub);
    kernel.Run();
}

}  // namespace nk

#endif  // NK_SOFTMAX_KERNEL_H
