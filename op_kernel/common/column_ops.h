// Between a tile and one value for each of its columns.
//
// An instruction costs about 24 cycles before its first lane. So a column vector is kept as several equal
// rows, and one instruction covers that many rows of the tile.
#ifndef NK_COMMON_COLUMN_OPS_H
#define NK_COMMON_COLUMN_OPS_H

#include "global_array.h"

namespace nk {

// A tile, seen as runs of rows.
struct Runs {
    uint32_t count;
    uint32_t rows;
    uint32_t columns;
};

// A buffer that is laid out as some Runs are. With a row pitch of 0 each run has one row for all its rows.
struct RunView {
    Floats data;
    uint32_t runPitch;
    uint32_t rowPitch;
};

// How IssueByRun moves through a view: between its lines, the instructions of a line, and their repeats.
struct RunWalk {
    uint32_t line;
    uint32_t step;
    uint32_t repeatBlocks;
};

__aicore__ inline RunWalk WalkOf(const RunView& view, bool alongRuns, bool alongStripes) {
    const uint32_t pitch = Choose(alongRuns, view.runPitch, view.rowPitch);
    return RunWalk{view.runPitch + view.rowPitch - pitch, Choose(alongStripes, pitch, kRepeatFloats),
                   Choose(alongStripes, kRepeatFloats, pitch) / kBlockFloats};
}

// dst = a op b, with no barrier after it. Each instruction repeats along the runs, their rows or their
// stripes of 64 columns, whichever are most. With kSums, dst is b and has a row pitch of 0.
template <Op kOp, bool kSums = false>
__aicore__ inline void IssueByRun(const RunView& dst, const RunView& a, const RunView& b, const Runs& runs) {
    const bool runsAreNear = (dst.runPitch | a.runPitch | b.runPitch) <= kMaxStrideBlocks * kBlockFloats;
    const bool alongRuns = runsAreNear & (runs.count > runs.rows);
    const uint32_t lines = Choose(alongRuns, runs.rows, runs.count);
    const uint32_t repeats = Choose(alongRuns, runs.count, runs.rows);
    const bool alongStripes = (repeats * kRepeatFloats < runs.columns) & (runs.columns % kRepeatFloats == 0);
    const uint32_t steps = Choose(alongStripes, repeats, CeilDiv(runs.columns, kRepeatFloats));
    const RunWalk dstWalk = WalkOf(dst, alongRuns, alongStripes);
    const RunWalk aWalk = WalkOf(a, alongRuns, alongStripes);
    const RunWalk bWalk = WalkOf(b, alongRuns, alongStripes);
    const auto count = static_cast<uint8_t>(Choose(alongStripes, runs.columns / kRepeatFloats, repeats));
    const AscendC::BinaryRepeatParams strides(1, 1, 1, dstWalk.repeatBlocks, aWalk.repeatBlocks,
                                              bWalk.repeatBlocks);
    const uint32_t stepColumns = Choose(alongStripes, 0U, kRepeatFloats);
    uint32_t line = 0;
    uint32_t step = 0;
    do {
        Issue<kOp>(dst.data[line * dstWalk.line + step * dstWalk.step],
                   a.data[line * aWalk.line + step * aWalk.step],
                   b.data[line * bWalk.line + step * bWalk.step],
                   uint64_t{Smaller(runs.columns - step * stepColumns, kRepeatFloats)}, count, strides);
        if constexpr (kSums) {
            AscendC::PipeBarrier<PIPE_V>();
        }
        const bool endsLine = ++step == steps;
        step = Choose(endsLine, 0U, step);
        line += endsLine;
    } while (line < lines);
}

class ColumnVector {
public:
    __aicore__ inline ColumnVector(const Floats& data, uint32_t copies) : data_(data), copies_(copies) {}

    __aicore__ inline const Floats& FirstRow() const { return data_; }

    // Call once the first row is written.
    __aicore__ inline void Repeat(uint32_t pitch) const { RepeatRow(data_, copies_, pitch); }

    // dst[row, :] = src[row, :] op this
    template <Op kOp>
    __aicore__ inline void Apply(const Floats& dst, const Floats& src, const Tile& tile) const {
        uint32_t row = 0;
        do {
            const uint32_t at = row * tile.pitch;
            Issue<kOp>(dst[at], src[at], data_, static_cast<int32_t>(LanesFrom(row, tile)));
        } while ((row += copies_) < tile.rows);
        AscendC::PipeBarrier<PIPE_V>();
    }

    // As a running sum over rows, each copy takes a share of them, and Total() adds the copies.
    __aicore__ inline void Clear(uint32_t pitch) const { Fill(data_, 0.0F, copies_ * pitch); }

    __aicore__ inline void Accumulate(const Floats& src, const Tile& tile) const {
        uint32_t row = 0;
        do {
            Issue<Op::kAdd>(data_, data_, src[row * tile.pitch], static_cast<int32_t>(LanesFrom(row, tile)));
            AscendC::PipeBarrier<PIPE_V>();
        } while ((row += copies_) < tile.rows);
    }

    __aicore__ inline const Floats& Total(uint32_t pitch) const {
        FoldRows<Op::kAdd>(data_, copies_, pitch);
        return data_;
    }

private:
    __aicore__ inline uint32_t LanesFrom(uint32_t row, const Tile& tile) const {
        return Smaller(copies_, tile.rows - row) * tile.pitch;
    }

    Floats data_;
    uint32_t copies_;
};

}  // namespace nk

#endif  // NK_COMMON_COLUMN_OPS_H
