// Reductions and broadcasts along the softmax axis, whatever the layout of the tile.
#ifndef NK_SOFTMAX_AXIS_OPS_H
#define NK_SOFTMAX_AXIS_OPS_H

#include "../common/row_ops.h"
#include "slab_ops.h"

namespace nk {

class AxisOps {
public:
    __aicore__ inline AxisOps(const SoftmaxTiling& tiling, const UnifiedBuffer& ub)
        : layout_(tiling.partition.layout),
          lines_(tiling.partition.lines),
          rowOps_(ub, tiling.layout.scratch),
          slabOps_(ub.FloatsAt(tiling.layout.partialResults)),
          lineResults_(ub.FloatsAt(tiling.layout.lineResults)) {}

    template <Op kOp>
    __aicore__ inline void Reduce(const Floats& dst, const Floats& data, const Piece& piece) const {
        const bool byLine = layout_ == AxisLayout::kAxisLines;
        if (layout_ != AxisLayout::kRows) {
            slabOps_.Reduce<kOp>(byLine ? lineResults_ : dst, data, piece.slabs);
            if (!byLine) {
                return;
            }
        }
        rowOps_.Reduce<kOp>(dst, byLine ? lineResults_ : data, byLine ? LineResults(piece) : piece.tile);
    }

    template <Op kOp>
    __aicore__ inline void Broadcast(const Floats& data, const Floats& values, const Piece& piece) const {
        if (layout_ == AxisLayout::kRows) {
            rowOps_.Broadcast<kOp>(data, values, piece.tile);
            return;
        }
        const bool byLine = layout_ == AxisLayout::kAxisLines;
        if (byLine) {
            Spread(lineResults_, values, LineResults(piece));
        }
        SlabOps::Broadcast<kOp>(data, byLine ? lineResults_ : values, piece.slabs);
    }

    // dst[row, :] = values[row]
    __aicore__ inline void Spread(const Floats& dst, const Floats& values, const Tile& tile) const {
        Fill(dst, 1.0F, Lanes(tile));
        rowOps_.Broadcast<Op::kMul>(dst, values, tile);
    }

private:
    // [inner][lines], of which only the lines that were copied count.
    __aicore__ inline Tile LineResults(const Piece& piece) const {
        return Tile{0, 0, piece.results, piece.tile.rows, lines_};
    }

    AxisLayout layout_;
    uint32_t lines_;
    RowOps rowOps_;
    SlabOps slabOps_;
    Floats lineResults_;
};

}  // namespace nk

#endif  // NK_SOFTMAX_AXIS_OPS_H
