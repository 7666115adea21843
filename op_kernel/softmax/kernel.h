// The one kernel of the softmax family: it runs a formula over the steps of a schedule.
//
// Everything runs on the vector unit, so the scalar unit never waits for it.
#ifndef NK_SOFTMAX_KERNEL_H
#define NK_SOFTMAX_KERNEL_H

#include "formulas.h"
#include "piece_reader.h"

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
          schedule_(tiling.partition),
          ops_(tiling, ub),
          transposer_(tiling, ub),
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

    __aicore__ inline void Run() {
        Step step = schedule_.First();
        if (schedule_.IsDone(step)) {
            return;
        }
        Piece piece = schedule_.PieceOf(step);
        Prefetch(step, piece);
        while (!schedule_.IsDone(step)) {
            if (kSliced && step.writes && step.slice == step.firstSlice) {
                CompleteTotals(step, piece.results);
            }
            valuesIn_.Take(values_, piece, transposer_, ops_, spare_);
            if (ReadsOther(step)) {
                otherIn_.Take(other_, piece, transposer_, ops_, spare_);
            }
            const Step nextStep = schedule_.After(step);
            Piece nextPiece{};
            if (!schedule_.IsDone(nextStep)) {
                nextPiece = schedule_.PieceOf(nextStep);
                Prefetch(nextStep, nextPiece);
            }
            Process(step, Work{ops_, piece, values_, other_, temporary_, kSliced});
            step = nextStep;
            piece = nextPiece;
        }
    }

private:
    // Slices are totalled this many at a time, so that rounding errors do not pile up along a long axis.
    static constexpr int64_t kRecentSlices = 16;

    __aicore__ static inline bool ReadsOther(const Step& step) {
        return (Formula::kMeasuresOther && step.measures) || (Formula::kAppliesOther && step.writes);
    }

    __aicore__ inline void Prefetch(const Step& step, const Piece& piece) {
        valuesIn_.Start(piece);
        if (ReadsOther(step)) {
            otherIn_.Start(piece);
        }
    }

    __aicore__ inline void Process(const Step& step, const Work& work) {
        if constexpr (kSliced) {
            if (step.measures) {
                MeasureSlice(step, work);
                return;
            }
            Formula::Recall(work, totals_);
        } else {
            Formula::Measure(work, totals_);
            Formula::Finish(totals_, spare_, work.piece.results);
        }
        Formula::Apply(work, totals_);
        if (transposer_.IsUsed()) {
            out_.Put(values_, work.piece.tile, transposer_);
        } else {
            out_.Put(values_, work.piece.tile);
        }
    }

    __aicore__ inline void MeasureSlice(const Step& step, const Work& work) const {
        const int64_t done = step.slice - step.firstSlice;
        const bool startsRecent = done % kRecentSlices == 0;
        const bool isLast = step.slice + 1 == step.endSlice;
        const uint32_t set = Formula::kArrays * totals_.stride;
        const Totals recent = totals_.From(done < kRecentSlices ? 0 : set);
        const Totals slice = startsRecent ? recent : totals_.From(2 * set);
        Formula::Measure(work, slice);
        if (!startsRecent) {
            Formula::Merge(recent, slice, spare_, work.piece.results);
        }
        if (done >= kRecentSlices && (isLast || (done + 1) % kRecentSlices == 0)) {
            Formula::Merge(totals_, recent, spare_, work.piece.results);
        }
        if (isLast && groups_ > 1) {
            Publish(step.share);
        }
    }

    // The workspace has a table for each unit: [array][group][lane].
    __aicore__ inline int64_t TableOf(int64_t share) const {
        return share / groups_ * Formula::kArrays * groups_ * totals_.stride;
    }

    __aicore__ inline void Publish(int64_t share) const {
        const uint32_t lanes = totals_.stride;
        Fence<HardEvent::V_MTE3>();
        workspace_.CopyOut(
            totals_.sum, Tile{TableOf(share) + share % groups_ * lanes, static_cast<int64_t>(groups_) * lanes,
                              Formula::kArrays, lanes, lanes});
        // The next share is measured into the same arrays.
        Fence<HardEvent::MTE3_V>();
    }

    __aicore__ inline void CompleteTotals(const Step& step, uint32_t lanes) const {
        if (groups_ > 1) {
            if (schedule_.IsInFirstShare(step)) {
                AscendC::SyncAll();
            }
            MergeGroups(step.share);
        }
        Formula::Finish(totals_, spare_, lanes);
    }

    // Every core merges a table in the same tree, so the parts of a row agree on its totals.
    __aicore__ inline void MergeGroups(int64_t share) const {
        const uint32_t lanes = totals_.stride;
        const Totals all{table_, groups_ * lanes};
        Fence<HardEvent::V_MTE2>();
        workspace_.CopyIn(table_, RowTile(TableOf(share), Formula::kArrays * all.stride));
        Fence<HardEvent::MTE2_V>();
        for (uint32_t left = groups_; left > 1; left = CeilDiv(left, 2U)) {
            const uint32_t kept = CeilDiv(left, 2U);
            Formula::Merge(all, all.From(kept * lanes), table_[Formula::kArrays * all.stride],
                           (left - kept) * lanes);
        }
        for (uint32_t array = 0; array < Formula::kArrays; ++array) {
            Assign(totals_.sum[array * lanes], table_[array * all.stride], lanes);
        }
    }

    uint32_t groups_;
    SoftmaxSchedule schedule_;
    AxisOps ops_;
    Transposer transposer_;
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
