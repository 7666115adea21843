// Reductions and broadcasts along the softmax axis, whatever the layout of the tile.
#ifndef NK_SOFTMAX_AXIS_OPS_H
#define NK_SOFTMAX_AXIS_OPS_H

#include "../common/row_ops.h"
#include "slab_ops.h"

namespace nk {

class AxisOps {
public:
    __aicore__ inline AxisOps(const SoftmaxTiling& tiling, const UnifiedBuffer& ub)
        : isRows_(tiling.partition.layout == AxisLayout::kRows),
          rowOps_(ub, tiling.layout.scratch),
          slabOps_(ub.FloatsAt(tiling.layout.partialResults)) {}

    template <Op kOp>
    __aicore__ inline void Reduce(const Floats& dst, const Floats& data, const Piece& piece) const {
        if (isRows_) {
            rowOps_.Reduce<kOp>(dst, data, piece.tile);
        } else {
            slabOps_.Reduce<kOp>(dst, data, piece.slabs);
        }
    }

    template <Op kOp>
    __aicore__ inline void Broadcast(const Floats& data, const Floats& values, const Piece& piece) const {
        if (isRows_) {
            rowOps_.Broadcast<kOp>(data, values, piece.tile);
        } else {
            SlabOps::Broadcast<kOp>(data, values, piece.slabs);
        }
    }

    // dst[row, :] = values[row]
    __aicore__ inline void Spread(const Floats& dst, const Floats& values, const Tile& tile) const {
        Fill(dst, 1.0F, Lanes(tile));
        rowOps_.Broadcast<Op::kMul>(dst, values, tile);
    }

private:
    bool isRows_;
    RowOps rowOps_;
    SlabOps slabOps_;
};

}  // namespace nk

#endif  // NK_SOFTMAX_AXIS_OPS_H
