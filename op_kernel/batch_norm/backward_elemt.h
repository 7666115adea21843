// dx = (dy - mean_dy - (x - mean) * invstd^2 * mean_dy_xmu) * invstd * weight, with one value of each vector
// for a channel.
#ifndef NK_BATCH_NORM_BACKWARD_ELEMT_H
#define NK_BATCH_NORM_BACKWARD_ELEMT_H

#include "channel_factors.h"
#include "tile_reader.h"
#include "tile_share.h"

namespace nk {

struct BackwardElemtAddresses {
    GM_ADDR dy;
    GM_ADDR x;
    ChannelVectorAddresses vectors;
    GM_ADDR dx;
    GM_ADDR workspace;
};

// The tile at `index` among those of its slice.
__aicore__ inline Tile SliceTile(const ChannelPartition& partition, int64_t slice, int64_t index) {
    const int64_t rowStart = index / partition.pieces * partition.rowElements;
    const int64_t sliceStart = rowStart + slice * partition.sliceElements;
    const int64_t rowEnd = Smaller(rowStart + partition.rowElements, partition.elements);
    return ClippedTile(sliceStart + index % partition.pieces * partition.tileElements, partition.tileElements,
                       Smaller(sliceStart + partition.sliceElements, rowEnd));
}

__aicore__ inline void RunBackwardElemt(const BackwardElemtAddresses& at, const BackwardElemtTiling& tiling) {
    AscendC::TPipe pipe;
    const UnifiedBuffer ub(pipe, tiling.totalBytes);
    TileReader x(GlobalArray(at.x, tiling.dataType), ub, tiling.x);
    TileReader dy(GlobalArray(at.dy, tiling.dataType), ub, tiling.dy);
    TileWriter dx(GlobalArray(at.dx, tiling.dataType), ub, tiling.dx);
    ChannelFactors factors(at.vectors, tiling.vectorType, at.workspace, tiling.factors, ub);
    const Floats deviation = ub.FloatsAt(tiling.deviation);
    const Floats gradient = ub.FloatsAt(tiling.gradient);

    // All tiles of a slice come together, since they share its factors.
    const ChannelPartition& partition = tiling.partition;
    const int64_t sliceTiles = partition.rows * partition.pieces;
    const TileShare share(partition.tiles);
    for (int64_t index = share.first; index < share.end; ++index) {
        const int64_t slice = index / sliceTiles;
        const Tile tile = SliceTile(partition, slice, index % sliceTiles);
        StartOne(x, tile);
        StartOne(dy, tile);
        if (index == share.first || index % sliceTiles == 0) {
            factors.Build(
                ClippedTile(slice * partition.sliceChannels, partition.sliceChannels, partition.channels),
                deviation);
        }
        x.Next(deviation);
        dy.Next(gradient);
        Update<Op::kSub>(deviation, factors.Mean(), tile.pitch);
        Update<Op::kMul>(deviation, factors.Slope(), tile.pitch);
        Update<Op::kSub>(gradient, factors.MeanDy(), tile.pitch);
        Compute<Op::kSub>(deviation, gradient, deviation, tile.pitch);
        Update<Op::kMul>(deviation, factors.Gain(), tile.pitch);
        dx.Put(deviation, tile);
    }
}

}  // namespace nk

#endif  // NK_BATCH_NORM_BACKWARD_ELEMT_H
