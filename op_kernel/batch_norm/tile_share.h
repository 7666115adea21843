// Work for kernels whose tiles do not depend on each other.
#ifndef NK_BATCH_NORM_TILE_SHARE_H
#define NK_BATCH_NORM_TILE_SHARE_H

#include "../common/global_array.h"

namespace nk {

// This core's run of the tiles.
struct TileShare {
    __aicore__ inline explicit TileShare(int64_t tiles)
        : first(tiles * AscendC::GetBlockIdx() / AscendC::GetBlockNum()),
          end(tiles * (AscendC::GetBlockIdx() + 1) / AscendC::GetBlockNum()) {}

    int64_t first;
    int64_t end;
};

// The tile that starts at `offset` and stops at `end` if it gets that far.
__aicore__ inline Tile ClippedTile(int64_t offset, uint32_t mostElements, int64_t end) {
    return RowTile(offset, static_cast<uint32_t>(Smaller<int64_t>(mostElements, end - offset)));
}

}  // namespace nk

#endif  // NK_BATCH_NORM_TILE_SHARE_H
