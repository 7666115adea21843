// Reads a walk of tiles into a float32 work buffer, one copy ahead.
#ifndef NK_BATCH_NORM_TILE_READER_H
#define NK_BATCH_NORM_TILE_READER_H

#include "../common/tile_stream.h"

namespace nk {

// `rows` rows cut into tiles like `first`; the last one may be shorter.
struct TileWalk {
    Tile first;
    int64_t rows;
};

// The tile that starts `row` rows into the walk.
__aicore__ inline Tile TileAt(const TileWalk& walk, int64_t row) {
    Tile tile = walk.first;
    tile.offset += row * tile.stride;
    tile.rows = static_cast<uint32_t>(Smaller<int64_t>(tile.rows, walk.rows - row));
    return tile;
}

class TileReader {
public:
    __aicore__ inline TileReader(const GlobalArray& array, const UnifiedBuffer& ub, const Staging& staging)
        : array_(array), ring_(ub, staging) {}

    // Starts the first copy. Every tile of the walk must then be taken with Next().
    __aicore__ inline void Start(const TileWalk& walk) {
        walk_ = walk;
        row_ = 0;
        Prefetch();
    }

    __aicore__ inline void Next(const Floats& dst) {
        array_.Widen(dst, ring_.BeginDrain(), Lanes(TileAt(walk_, row_)));
        ring_.EndDrain();
        row_ += walk_.first.rows;
        Prefetch();
    }

private:
    __aicore__ inline void Prefetch() {
        if (row_ < walk_.rows) {
            array_.CopyIn(ring_.BeginFill(), TileAt(walk_, row_));
            ring_.EndFill();
        }
    }

    GlobalArray array_;
    SlotRing<HardEvent::MTE2_V, HardEvent::V_MTE2> ring_;
    TileWalk walk_ = {};
    int64_t row_ = 0;
};

// The scalar unit runs ahead of the vector unit, so the copy still overlaps the arithmetic before it.
__aicore__ inline void StartOne(TileReader& reader, const Tile& tile) {
    reader.Start(TileWalk{tile, 1});
}

}  // namespace nk

#endif  // NK_BATCH_NORM_TILE_READER_H
