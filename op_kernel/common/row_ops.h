// Between a tile and one value for each of its rows: reductions and broadcasts, all on the vector unit.
#ifndef NK_COMMON_ROW_OPS_H
#define NK_COMMON_ROW_OPS_H

#include "global_array.h"

namespace nk {

// The whole blocks around a run of lanes. Vector instructions start on a block, so arithmetic on the run
// covers all of these; done out of place, it gives the earlier lanes the values that they already had.
struct Window {
    uint32_t first;
    uint32_t lanes;
};

__aicore__ inline Window WindowAround(uint32_t at, uint32_t lanes) {
    const uint32_t first = at / kBlockFloats * kBlockFloats;
    return Window{first, RoundUp(at + lanes, kBlockFloats) - first};
}

// Over one repeat, a window runs on to the end of its last: see Repeats.
__aicore__ inline Repeats RepeatsOver(const Window& window) {
    return Repeats{Smaller(window.lanes, kRepeatFloats), RepeatsOver(window.lanes).count};
}

class RowOps {
public:
    __aicore__ inline RowOps(const UnifiedBuffer& ub, const RowScratch& scratch)
        : results_{ub.FloatsAt(scratch.blockResults), ub.FloatsAt(scratch.repeatResults)},
          rowBlocks_(ub.FloatsAt(scratch.rowBlocks)) {}

    // dst[at + row] = the sum (kAdd) or maximum (kMax) of that row. The rest of the last block of dst may
    // get garbage. Block reductions take a cycle for 64 lanes and whole-repeat reductions seven, so the
    // latter do at most the last step.
    //
    // The order of a sum follows from the tile's columns alone. With `inPairs` it is a tree of neighbouring
    // pairs, which may take an instruction or two more.
    template <Op kOp>
    __aicore__ inline void Reduce(const Floats& dst, const Floats& data, const Tile& tile, uint32_t at = 0,
                                  bool inPairs = false) const {
        Rows left{data, tile.rows, tile.columns, tile.pitch};
        for (uint32_t level = 0; left.columns > kRepeatFloats; ++level) {
            // Folding overwrites its input, so it is for scratch only.
            if ((level > 0) & !inPairs & FoldsCheaply(left)) {
                FoldStripes<kOp>(left);
                break;
            }
            // The scratch has room for a lone row's last repeat, which saves an instruction.
            const bool isAlone = (level > 0) & (left.count == 1) & (left.columns % kBlockFloats == 0);
            left.pitch = Choose(isAlone, RoundUp(left.pitch, kRepeatFloats), left.pitch);
            ShrinkByBlocks<kOp>(left, results_[level % 2]);
        }
        // A block reduction can only write from the start of a block.
        const uint32_t unaligned = RoundUp(at, kBlockFloats) - at;
        const uint32_t singly = Choose(left.count < unaligned + kLeastRowsForBlocks, left.count, unaligned);
        if (singly > 0) {
            ReduceRepeats<kOp>(dst[at], Rows{left.data, singly, left.columns, left.pitch});
        }
        if (singly < left.count) {
            FinishByBlocks<kOp>(dst[at + singly], Rows{left.data[singly * left.pitch], left.count - singly,
                                                       left.columns, left.pitch});
        }
    }

    // data[row, :] = data[row, :] op values[at + row]
    template <Op kOp>
    __aicore__ inline void Broadcast(const Floats& data, const Floats& values, const Tile& tile,
                                     uint32_t at = 0) const {
        Broadcast<kOp>(data, data, values, tile, at);
    }

    // The same, into dst.
    template <Op kOp>
    __aicore__ inline void Broadcast(const Floats& dst, const Floats& data, const Floats& values,
                                     const Tile& tile, uint32_t at) const {
        const Window window = WindowAround(at, tile.rows);
        // A row of two repeats is taken as two rows. In place, a stride of two repeats would read the bank
        // that it has just written.
        const uint32_t halves = Choose(tile.pitch == 2 * kRepeatFloats, 2U, 1U);
        uint32_t part = 0;
        do {
            AscendC::Brcb(rowBlocks_[part * kBlockFloats], values[window.first],
                          static_cast<uint8_t>(window.lanes / kBlockFloats),
                          AscendC::BrcbRepeatParams(halves, halves * kBlockFloats));
        } while (++part < halves);
        AscendC::PipeBarrier<PIPE_V>();
        const Floats blocks = rowBlocks_[(at - window.first) * halves * kBlockFloats];
        const uint32_t pitch = tile.pitch / halves;
        const uint32_t stripes = CeilDiv(pitch, kRepeatFloats);
        if ((pitch % kRepeatFloats != 0) | (stripes == 1)) {
            const uint32_t pitchBlocks = pitch / kBlockFloats;
            const AscendC::BinaryRepeatParams downRows(1, 1, 0, pitchBlocks, pitchBlocks, 1);
            uint32_t column = 0;
            do {
                const uint64_t mask = Smaller(pitch - column, kRepeatFloats);
                Issue<kOp>(dst[column], data[column], blocks, mask, static_cast<uint8_t>(tile.rows * halves),
                           downRows);
            } while ((column += kRepeatFloats) < pitch);
        } else if (SpreadsRowValues(tile.rows, stripes)) {
            SpreadOverStripes(blocks, tile.rows, stripes);
            Issue<kOp>(dst, data, results_[0], uint64_t{kRepeatFloats},
                       static_cast<uint8_t>(tile.rows * stripes),
                       AscendC::BinaryRepeatParams(1, 1, 0, kBlockFloats, kBlockFloats, 1));
        } else {
            const AscendC::BinaryRepeatParams alongRow(1, 1, 0, kBlockFloats, kBlockFloats, 0);
            for (uint32_t row = 0; row < tile.rows; ++row) {
                Issue<kOp>(dst[row * tile.pitch], data[row * tile.pitch], blocks[row * kBlockFloats],
                           uint64_t{kRepeatFloats}, static_cast<uint8_t>(stripes), alongRow);
            }
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

private:
    // From this many rows on, two block reductions are quicker than one of whole repeats.
    static constexpr uint32_t kLeastRowsForBlocks = 6;

    // What is left to reduce.
    struct Rows {
        Floats data;
        uint32_t count;
        uint32_t columns;
        uint32_t pitch;
    };

    // Gives each repeat of the tile a block with its row's value, so that one instruction covers all the
    // rows.
    __aicore__ inline void SpreadOverStripes(const Floats& blocks, uint32_t rows, uint32_t stripes) const {
        const AscendC::UnaryRepeatParams downRows(1, 0, static_cast<uint8_t>(stripes), 1);
        for (uint32_t stripe = 0; stripe < stripes; stripe += kBlockFloats) {
            const uint64_t mask = Smaller(stripes - stripe, kBlockFloats) * kBlockFloats;
            AscendC::Muls(results_[0][stripe * kBlockFloats], blocks, 1.0F, mask, static_cast<uint8_t>(rows),
                          downRows);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    // Folding takes an instruction for each further stripe of 64 columns. Shrinking takes one if the pitch is
    // whole stripes, and else up to one for each.
    __aicore__ static inline bool FoldsCheaply(const Rows& rows) {
        return rows.columns <= Choose(rows.pitch % kRepeatFloats == 0, 2U, 4U) * kRepeatFloats;
    }

    template <Op kOp>
    __aicore__ static inline void FoldStripes(Rows& rows) {
        const uint32_t pitchBlocks = rows.pitch / kBlockFloats;
        const AscendC::BinaryRepeatParams downRows(1, 1, 1, pitchBlocks, pitchBlocks, pitchBlocks);
        for (uint32_t column = kRepeatFloats; column < rows.columns; column += kRepeatFloats) {
            const uint64_t mask = Smaller(rows.columns - column, kRepeatFloats);
            Issue<kOp>(rows.data, rows.data, rows.data[column], mask, static_cast<uint8_t>(rows.count),
                       downRows);
            AscendC::PipeBarrier<PIPE_V>();
        }
        rows.columns = kRepeatFloats;
    }

    // For rows of at most one repeat: into a block for each row, of which only the first lanes are
    // written, and from those lanes into one.
    template <Op kOp>
    __aicore__ inline void FinishByBlocks(const Floats& dst, const Rows& rows) const {
        ReduceBlocks<kOp>(rowBlocks_, rows.data, rows.count, static_cast<int32_t>(rows.columns), 1,
                          rows.pitch / kBlockFloats);
        constexpr uint64_t kFirstLaneOfEachBlock = 0x0101010101010101;
        const uint64_t lanes = (uint64_t{1} << CeilDiv(rows.columns, kBlockFloats)) - 1;
        const uint64_t mask[] = {lanes * kFirstLaneOfEachBlock, 0};
        ReduceBlocks<kOp>(dst, rowBlocks_, CeilDiv(rows.count, kBlockFloats), mask, 1, kBlockFloats);
    }

    // Leaves an eighth of the columns, in as few instructions as the pitch allows.
    template <Op kOp>
    __aicore__ static inline void ShrinkByBlocks(Rows& rows, const Floats& dst) {
        constexpr int32_t kAllLanes = kRepeatFloats;
        const uint32_t repeats = CeilDiv(rows.pitch, kRepeatFloats);
        const uint32_t pitch = repeats * kBlockFloats;
        uint32_t done = 0;
        if (rows.pitch % kRepeatFloats == 0) {
            // Whole blocks of padding give results beyond the new width. A block that mixes data with
            // padding is redone below.
            ReduceBlocks<kOp>(dst, rows.data, rows.count * repeats, kAllLanes, 1, kBlockFloats);
            done = Choose(rows.columns % kBlockFloats == 0, rows.columns,
                          rows.columns / kRepeatFloats * kRepeatFloats);
        } else if (rows.count < rows.columns / kRepeatFloats) {
            for (uint32_t row = 0; row < rows.count; ++row) {
                ReduceBlocks<kOp>(dst[row * pitch], rows.data[row * rows.pitch], rows.columns / kRepeatFloats,
                                  kAllLanes, 1, kBlockFloats);
            }
            done = rows.columns / kRepeatFloats * kRepeatFloats;
        }
        for (; done < rows.columns; done += kRepeatFloats) {
            const auto mask = static_cast<int32_t>(Smaller(rows.columns - done, kRepeatFloats));
            ReduceBlocks<kOp>(dst[done / kBlockFloats], rows.data[done], rows.count, mask, repeats,
                              rows.pitch / kBlockFloats);
        }
        rows.data = dst;
        rows.columns = CeilDiv(rows.columns, kBlockFloats);
        rows.pitch = pitch;
    }

    // The mask is a count of lanes, or a bit for each.
    template <Op kOp, class Mask>
    __aicore__ static inline void ReduceBlocks(const Floats& dst, const Floats& src, int32_t repeats,
                                               Mask mask, int32_t dstStrideBlocks, int32_t srcStrideBlocks) {
        if constexpr (kOp == Op::kAdd) {
            AscendC::BlockReduceSum(dst, src, repeats, mask, dstStrideBlocks, 1, srcStrideBlocks);
        } else {
            AscendC::BlockReduceMax(dst, src, repeats, mask, dstStrideBlocks, 1, srcStrideBlocks);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    template <Op kOp>
    __aicore__ static inline void ReduceRepeats(const Floats& dst, const Rows& rows) {
        const auto mask = static_cast<int32_t>(rows.columns);
        const auto repeats = static_cast<int32_t>(rows.count);
        const auto pitchBlocks = static_cast<int32_t>(rows.pitch / kBlockFloats);
        if constexpr (kOp == Op::kAdd) {
            AscendC::WholeReduceSum(dst, rows.data, mask, repeats, 1, 1, pitchBlocks);
        } else {
            AscendC::WholeReduceMax(dst, rows.data, mask, repeats, 1, 1, pitchBlocks,
                                    AscendC::ReduceOrder::ORDER_ONLY_VALUE);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    Floats results_[2];  // of blocks, then of blocks of those
    Floats rowBlocks_;
};

}  // namespace nk

#endif  // NK_COMMON_ROW_OPS_H
