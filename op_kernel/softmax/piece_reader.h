// Reads pieces into the work buffers, transposing them or repeating a broadcast input on the way.
#ifndef NK_SOFTMAX_PIECE_READER_H
#define NK_SOFTMAX_PIECE_READER_H

#include "../common/tile_stream.h"
#include "axis_ops.h"
#include "transposer.h"

namespace nk {

class PieceReader {
public:
    __aicore__ inline PieceReader(const GlobalArray& array, const Broadcasting& broadcasting,
                                  const UnifiedBuffer& ub, const Staging& staging)
        : array_(array), broadcasting_(broadcasting), ring_(ub, staging) {}

    // The piece must be taken before the next is started.
    __aicore__ inline void Start(const Piece& piece) {
        started_ = broadcasting_.isBroadcast ? StoredPart(piece) : piece.tile;
        array_.CopyIn(ring_.BeginFill(), started_);
        ring_.EndFill();
    }

    // Only kRows has broadcast inputs. `spare` has a lane for each of its rows.
    __aicore__ inline void Take(const Floats& dst, const Piece& piece, const Transposer& transposer,
                                const AxisOps& ops, const Floats& spare) {
        const bool spreads = broadcasting_.isBroadcast && !broadcasting_.spansAxis;
        if (transposer.IsUsed()) {
            transposer.Widen(array_, dst, ring_.BeginDrain(), started_);
        } else {
            array_.Widen(spreads ? spare : dst, ring_.BeginDrain(), Lanes(started_));
        }
        ring_.EndDrain();
        if (spreads) {
            ops.Spread(dst, spare, Tile{0, 0, StoredRows(piece), piece.tile.columns, piece.tile.pitch});
        }
        if (broadcasting_.isBroadcast && broadcasting_.slabStride == 0) {
            RepeatRow(dst, piece.tile.rows, piece.tile.pitch);
        }
    }

private:
    __aicore__ inline uint32_t StoredRows(const Piece& piece) const {
        return broadcasting_.slabStride == 0 ? 1 : piece.tile.rows;
    }

    __aicore__ inline Tile StoredPart(const Piece& piece) const {
        int64_t offset = piece.firstSlab * broadcasting_.slabStride;
        int64_t run = piece.run;
        for (uint32_t index = 0; index < broadcasting_.runAxisCount; ++index) {
            const RunAxis& axis = broadcasting_.runAxes[index];
            offset += run % axis.size * axis.stride;
            run /= axis.size;
        }
        if (!broadcasting_.spansAxis) {
            return RowTile(offset, StoredRows(piece));
        }
        return Tile{offset + piece.firstRow, broadcasting_.slabStride, StoredRows(piece), piece.tile.columns,
                    piece.tile.pitch};
    }

    GlobalArray array_;
    const Broadcasting& broadcasting_;
    SlotRing<HardEvent::MTE2_V, HardEvent::V_MTE2> ring_;
    Tile started_ = {};
};

}  // namespace nk

#endif  // NK_SOFTMAX_PIECE_READER_H
