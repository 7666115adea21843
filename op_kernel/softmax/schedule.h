// One core's share of a SoftmaxPartition, as a sequence of steps of one tile each.
#ifndef NK_SOFTMAX_SCHEDULE_H
#define NK_SOFTMAX_SCHEDULE_H

#include "../common/global_array.h"
#include "slab_pitch.h"
#include "softmax_tiling.h"

namespace nk {

// `count` slabs end to end in the Unified Buffer, each reduced over its rows. The last row may be shorter.
struct Slabs {
    uint32_t count;
    uint32_t lanes;  // of each
    uint32_t pitch;  // of a row
    uint32_t resultPitch;
};

struct Piece {
    Tile tile;         // as it is copied
    Slabs slabs;       // as it is worked on, in every layout but kRows
    uint32_t lanes;    // of the work buffers
    uint32_t results;  // lanes of each array of totals
    int64_t run;
    int64_t firstSlab;  // of the run
    int64_t firstRow;   // of the axis
};

// A whole axis is measured and written in one step. A sliced one is read twice.
struct Step {
    int64_t share;
    int64_t slice;
    int64_t firstSlice;  // of the share
    int64_t endSlice;
    bool measures;  // or else it writes
};

class SoftmaxSchedule {
public:
    __aicore__ inline explicit SoftmaxSchedule(const SoftmaxPartition& partition)
        : partition_(partition),
          firstShare_(FirstShareOf(AscendC::GetBlockIdx())),
          endShare_(FirstShareOf(AscendC::GetBlockIdx() + 1)) {}

    __aicore__ inline Step First() const { return StartOf(firstShare_, true); }
    __aicore__ inline bool IsDone(const Step& step) const { return step.share == endShare_; }
    __aicore__ inline bool IsInFirstShare(const Step& step) const { return step.share == firstShare_; }

    __aicore__ inline bool StartsUnit(const Step& step) const {
        return step.slice == step.firstSlice && (step.slice == 0 || IsInFirstShare(step));
    }

    // A core's own unit is written straight after it is measured, while it is still in the L2 cache. Where
    // cores share units, every share must be measured before any is written.
    template <bool kSliced>
    __aicore__ inline Step After(Step step) const {
        if constexpr (!kSliced) {
            ++step.share;
            return step;
        }
        if (++step.slice < step.endSlice) {
            return step;
        }
        const int64_t next = step.share + 1;
        const bool turns = partition_.sharesUnits ? next == endShare_ : step.slice == partition_.axis.pieces;
        const int64_t back = partition_.sharesUnits ? endShare_ - firstShare_ : partition_.groups;
        return StartOf(turns && step.measures ? next - back : next, turns != step.measures);
    }

    __aicore__ inline Piece PieceOf(const Step& step) const {
        const int64_t unit = step.share / partition_.groups;
        const int64_t slabPiece = unit / partition_.columns.pieces;
        const int64_t run = slabPiece / partition_.slabs.pieces;
        const Span columns = SpanAt(partition_.columns, unit - slabPiece * partition_.columns.pieces);
        const Span slabs = SpanAt(partition_.slabs, slabPiece - run * partition_.slabs.pieces);
        const Span rows = SpanAt(partition_.axis, step.slice);
        Piece piece = Shaped(slabs, rows, columns.each);
        const int64_t slab = run * partition_.slabs.length + slabs.first;
        piece.tile.offset =
            (slab * partition_.axis.length + rows.first) * partition_.columns.length + columns.first;
        piece.run = run;
        piece.firstSlab = slabs.first;
        piece.firstRow = rows.first;
        return piece;
    }

private:
    struct Span {
        int64_t first;
        uint32_t lines;
        uint32_t each;
    };

    __aicore__ inline int64_t FirstShareOf(int64_t core) const {
        const int64_t together = partition_.sharesUnits ? 1 : partition_.groups;
        return partition_.shares / together * core / partition_.cores * together;
    }

    __aicore__ static inline Span SpanAt(const Cut& cut, int64_t index) {
        const int64_t body = cut.length / cut.lines * cut.lines;
        const int64_t first = index * cut.step;
        if (first >= body) {
            return Span{body, static_cast<uint32_t>(cut.length - body), 1};
        }
        return Span{first, cut.lines,
                    static_cast<uint32_t>(Smaller<int64_t>(cut.step, body - first)) / cut.lines};
    }

    __aicore__ inline Step StartOf(int64_t share, bool measures) const {
        const int64_t groups = partition_.groups;
        const int64_t first = partition_.axis.pieces * (share % groups) / groups;
        return Step{share, first, first, partition_.axis.pieces * (share % groups + 1) / groups, measures};
    }

    __aicore__ inline Piece Shaped(const Span& slabs, const Span& rows, uint32_t columns) const {
        const int64_t axis = partition_.axis.length;
        Piece piece{};
        if (partition_.layout == AxisLayout::kRows) {
            piece.tile = Tile{0, axis, slabs.each, rows.each, PitchFor(rows.each)};
            piece.lanes = Lanes(piece.tile);
            piece.results = slabs.each;
            return piece;
        }
        if (partition_.layout == AxisLayout::kColumns) {
            const uint32_t pitch = ColumnsPitch(columns);
            piece.tile = Tile{0, partition_.columns.length, slabs.each * rows.each, columns, pitch};
            piece.slabs = Slabs{slabs.each, rows.each * pitch, pitch, pitch};
        } else if (partition_.layout == AxisLayout::kDense) {
            const uint32_t length = rows.each * columns;
            const uint32_t pitch = partition_.abreast * columns;
            piece.tile = Tile{0, length, 1, length, RoundUp(length, kShortPitchStep)};
            piece.slabs = Slabs{1, length, pitch, pitch};
        } else {
            const uint32_t length = slabs.each * rows.each * columns;
            const uint32_t pitch = columns * partition_.lines;
            piece.tile = Tile{0, slabs.each * axis * columns, slabs.lines, length, LinePitch(length)};
            piece.slabs = Slabs{slabs.each, rows.each * pitch, pitch, ResultPitch(pitch)};
        }
        piece.lanes = piece.slabs.count * piece.slabs.lanes;
        piece.results = piece.slabs.count * piece.slabs.resultPitch;
        return piece;
    }

    const SoftmaxPartition& partition_;
    int64_t firstShare_;
    int64_t endShare_;
};

}  // namespace nk

#endif  // NK_SOFTMAX_SCHEDULE_H
