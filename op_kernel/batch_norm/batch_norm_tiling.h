// Tiling data of the three SyncBatchNorm operators. Buffer positions are byte offsets in the Unified Buffer.
#ifndef NK_BATCH_NORM_BATCH_NORM_TILING_H
#define NK_BATCH_NORM_BATCH_NORM_TILING_H

#include "../common/tiling_types.h"

// CANN finds tiling keys in the preprocessed text, so this must be a macro.
#define NK_KEY_BATCH_NORM 0

namespace nk {

struct GatherStatsTiling {
    int64_t ranks;
    int64_t channels;
    uint32_t tileRanks;
    uint32_t tileChannels;
    float momentum;
    float epsilon;
    ElementType type;

    uint32_t work;
    uint32_t sums;
    uint32_t squareSums;
    uint32_t constant;
    Staging totalSum;
    Staging totalSquareSum;
    Staging mean;
    Staging variance;
    Staging batchMean;
    Staging batchInvstd;
    Staging newMean;
    Staging newVariance;
    uint32_t totalBytes;
};

struct BackwardReduceTiling {
    int64_t elements;
    uint32_t tileElements;
    ElementType type;

    uint32_t result;
    uint32_t operand;
    Staging sumDy;
    Staging sumDyX;
    Staging mean;
    Staging invstd;
    Staging sumDyXmu;
    Staging y;
    uint32_t totalBytes;
};

constexpr uint32_t kChannelVectors = 5;  // mean, invstd, weight, mean_dy, mean_dy_xmu
constexpr uint32_t kChannelFactors = 4;  // what they come to: two to subtract and two to multiply by

// The data is rows of `channels * plane` elements. A row is cut into slices of whole channels, or, where a
// plane is longer than a tile, into one slice a channel and that into pieces. Rows much shorter than a tile
// are joined instead. Either way a tile is one run of memory.
struct ChannelPartition {
    int64_t elements;
    int64_t channels;
    int64_t rows;  // after joining, as are the next two
    int64_t rowElements;
    int64_t sliceElements;
    int64_t pieces;
    int64_t tiles;
    uint32_t sliceChannels;
    uint32_t tileElements;
};

// How a slice's values, one a channel, become values for each element of a tile. Pitches are in floats, from
// one factor to the next.
struct FactorPlan {
    uint32_t channelPitch;

    uint32_t channelLanes;   // a plane, or a piece of one; 1 means that there is nothing to spread
    uint32_t groupChannels;  // channels are spread in groups that start on a block
    uint32_t groupPitch;
    uint32_t spreadPitch;

    uint32_t rowLanes;
    bool packs;  // whether joined rows need the trip through the workspace
    uint32_t periodLanes;
    uint32_t periods;
    uint32_t pitch;

    Staging landing;
    uint32_t perChannel;
    uint32_t channelBlocks;
    uint32_t factors;
};

struct BackwardElemtTiling {
    ChannelPartition partition;
    FactorPlan factors;
    ElementType dataType;
    ElementType vectorType;

    uint32_t deviation;
    uint32_t gradient;
    Staging x;
    Staging dy;
    Staging dx;
    uint32_t totalBytes;
};

}  // namespace nk

#endif  // NK_BATCH_NORM_BATCH_NORM_TILING_H
