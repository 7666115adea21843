// What is measured of each row of a band, and how the results of a row's slices merge.
//
// Slices merge as a tree of neighbouring pairs, whichever cores take them. A core's run of slices
// starts at a multiple of a power of two and is at most that long, so it is one branch of the tree.
#ifndef NK_ROW_NORM_ROW_TOTALS_H
#define NK_ROW_NORM_ROW_TOTALS_H

#include "workbench.h"

namespace nk {

// The arrays of a centred forward. The mean is pivot + offset: kept apart, the small corrections of later
// slices are not rounded away against a large mean.
enum Moment : uint8_t { kSquares, kPivot, kOffset, kCount };

// A stack of levels, each of some arrays of bandLanes. A slice is measured into the level that its visit
// names, and the row's totals end in level 0. The arrays are plain sums, unless they are all the moments.
template <bool kMayBeMoments>
class RowTotals {
public:
    __aicore__ inline explicit RowTotals(const Workbench& bench)
        : bench_(bench), arrays_(bench.tiling.rowValues.arrays), lanes_(bench.tiling.partition.bandLanes) {}

    __aicore__ inline Floats At(uint32_t array, uint32_t level = 0) const {
        return bench_.At(bench_.tiling.rowValues.totals)[(level * arrays_ + array) * lanes_];
    }

    // Call when a slice is measured. Every core of the launch must reach its last.
    __aicore__ inline void Merge(const Visit& visit, uint32_t merges, bool last) const {
        for (uint32_t level = visit.level; level > visit.level - merges; --level) {
            Absorb(At(0, level - 1), At(0, level), lanes_, lanes_);
        }
        if (last && bench_.tiling.partition.teamCores > 1) {
            MergeTeam();
        }
    }

private:
    // A table holds the totals of the team's cores, in an order that lets one instruction merge all the pairs
    // of a round. An even number lie as [right ones][left ones]. An odd number lie as [the last][left ones]
    // [right ones]. Either way the results lie together, and in the order of the next round.
    __aicore__ inline void MergeTeam() const {
        const uint32_t cores = bench_.tiling.partition.teamCores;
        const uint32_t pitch = cores * lanes_;
        const auto core = static_cast<uint32_t>(AscendC::GetBlockIdx());
        const int64_t tableAt = static_cast<int64_t>(core / cores) * arrays_ * pitch;
        int64_t ownAt = tableAt;
        for (uint32_t count = cores, member = core % cores; count > 1; count -= count / 2, member /= 2) {
            ownAt += member % 2 == count % 2 ? count / 2 * lanes_ : 0;
        }
        const GlobalArray workspace = bench_.operands.Workspace(0);
        Floats table = bench_.At(bench_.tiling.rowValues.table);
        Fence<HardEvent::V_MTE3>();
        workspace.CopyOut(At(0), Tile{ownAt, pitch, arrays_, lanes_, lanes_});
        AscendC::SyncAll();
        workspace.CopyIn(table, RowTile(tableAt, arrays_ * pitch));
        Fence<HardEvent::MTE2_V>();
        for (uint32_t count = cores; count > 1; count -= count / 2) {
            const uint32_t paired = count / 2 * lanes_;
            const bool odd = count % 2 != 0;
            Absorb(table[odd ? lanes_ : paired], table[odd ? lanes_ + paired : 0], pitch, paired);
            table = table[odd ? 0 : paired];
        }
        for (uint32_t array = 0; array < arrays_; ++array) {
            Assign(At(array), table[array * pitch], lanes_);
        }
    }

    // Both have their arrays `pitch` apart. `right` may be overwritten.
    __aicore__ inline void Absorb(const Floats& left, const Floats& right, uint32_t pitch,
                                  uint32_t lanes) const {
        const bool areMoments = kMayBeMoments && arrays_ == kMomentArrays;
        if (areMoments) {
            // The pairwise update of Chan, Golub and LeVeque.
            const Floats delta = right[kPivot * pitch];
            const Floats offset = left[kOffset * pitch];
            const Floats count = left[kCount * pitch];
            const Floats spare = right[kOffset * pitch];
            Step<Op::kSub>(delta, delta, left[kPivot * pitch], lanes);
            Step<Op::kSub>(spare, spare, offset, lanes);
            Step<Op::kAdd>(delta, delta, spare, lanes);

            const Floats step = right[kCount * pitch];  // of the mean: delta * right's count / both counts
            Step<Op::kMul>(spare, delta, count, lanes);
            Step<Op::kAdd>(count, count, step, lanes);
            Step<Op::kDiv>(step, step, count, lanes);
            Step<Op::kMul>(step, step, delta, lanes);
            Step<Op::kAdd>(offset, offset, step, lanes);
            Step<Op::kMul>(spare, spare, step, lanes);
            Step<Op::kAdd>(right, right, spare, lanes);
        }
        for (uint32_t array = 0; array < (areMoments ? 1 : arrays_); ++array) {
            Step<Op::kAdd>(left[array * pitch], left[array * pitch], right[array * pitch], lanes);
        }
    }

    template <Op kOp>
    __aicore__ static inline void Step(const Floats& dst, const Floats& a, const Floats& b, uint32_t lanes) {
        Issue<kOp>(dst, a, b, static_cast<int32_t>(lanes));
        AscendC::PipeBarrier<PIPE_V>();
    }

    const Workbench& bench_;
    uint32_t arrays_;
    uint32_t lanes_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_ROW_TOTALS_H
