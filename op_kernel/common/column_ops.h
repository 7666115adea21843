// Between a tile and one value for each of its columns.
//
// An instruction costs about 24 cycles before its first lane. So a column vector is kept as several equal
// rows, and one instruction covers that many rows of the tile.
#ifndef NK_COMMON_COLUMN_OPS_H
#define NK_COMMON_COLUMN_OPS_H

#include "global_array.h"

namespace nk {

class ColumnVector {
public:
    __aicore__ inline ColumnVector(const Floats& data, uint32_t copies) : data_(data), copies_(copies) {}

    __aicore__ inline const Floats& FirstRow() const { return data_; }

    // Call once the first row is written.
    __aicore__ inline void Repeat(uint32_t pitch) const { RepeatRow(data_, copies_, pitch); }

    // dst[row, :] = src[row, :] op this
    template <Op kOp>
    __aicore__ inline void Apply(const Floats& dst, const Floats& src, const Tile& tile) const {
        for (uint32_t row = 0; row < tile.rows; row += copies_) {
            const uint32_t at = row * tile.pitch;
            Issue<kOp>(dst[at], src[at], data_, static_cast<int32_t>(LanesFrom(row, tile)));
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    // As a running sum over rows, each copy takes a share of them, and Total() adds the copies.
    __aicore__ inline void Clear(uint32_t pitch) const { Fill(data_, 0.0F, copies_ * pitch); }

    __aicore__ inline void Accumulate(const Floats& src, const Tile& tile) const {
        for (uint32_t row = 0; row < tile.rows; row += copies_) {
            Issue<Op::kAdd>(data_, data_, src[row * tile.pitch], static_cast<int32_t>(LanesFrom(row, tile)));
            AscendC::PipeBarrier<PIPE_V>();
        }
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
