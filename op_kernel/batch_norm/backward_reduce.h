// sum_dy_xmu = sum_dy_dx_pad - mean * sum_dy, and y = sum_dy_xmu * invert_std, element by element.
#ifndef NK_BATCH_NORM_BACKWARD_REDUCE_H
#define NK_BATCH_NORM_BACKWARD_REDUCE_H

#include "batch_norm_tiling.h"
#include "tile_reader.h"
#include "tile_share.h"

namespace nk {

struct BackwardReduceAddresses {
    GM_ADDR sumDy;
    GM_ADDR sumDyX;
    GM_ADDR mean;
    GM_ADDR invstd;
    GM_ADDR sumDyXmu;
    GM_ADDR y;
};

__aicore__ inline void RunBackwardReduce(const BackwardReduceAddresses& at,
                                         const BackwardReduceTiling& tiling) {
    AscendC::TPipe pipe;
    const UnifiedBuffer ub(pipe, tiling.totalBytes);
    TileReader sumDy(GlobalArray(at.sumDy, tiling.type), ub, tiling.sumDy);
    TileReader sumDyX(GlobalArray(at.sumDyX, tiling.type), ub, tiling.sumDyX);
    TileReader mean(GlobalArray(at.mean, tiling.type), ub, tiling.mean);
    TileReader invstd(GlobalArray(at.invstd, tiling.type), ub, tiling.invstd);
    TileWriter sumDyXmu(GlobalArray(at.sumDyXmu, tiling.type), ub, tiling.sumDyXmu);
    TileWriter y(GlobalArray(at.y, tiling.type), ub, tiling.y);
    const Floats result = ub.FloatsAt(tiling.result);
    const Floats operand = ub.FloatsAt(tiling.operand);

    const TileShare share(CeilDiv<int64_t>(tiling.elements, tiling.tileElements));
    for (int64_t index = share.first; index < share.end; ++index) {
        const Tile tile = ClippedTile(index * tiling.tileElements, tiling.tileElements, tiling.elements);
        StartOne(mean, tile);
        StartOne(sumDy, tile);
        StartOne(sumDyX, tile);
        StartOne(invstd, tile);

        mean.Next(operand);
        sumDy.Next(result);
        Update<Op::kMul>(operand, result, tile.pitch);
        sumDyX.Next(result);
        Update<Op::kSub>(result, operand, tile.pitch);
        sumDyXmu.Put(result, tile);
        invstd.Next(operand);
        Update<Op::kMul>(result, operand, tile.pitch);
        y.Put(result, tile);
    }
}

}  // namespace nk

#endif  // NK_BATCH_NORM_BACKWARD_REDUCE_H
