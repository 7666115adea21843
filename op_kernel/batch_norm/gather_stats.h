// A batch's mean and inverse deviation, and new running statistics, from each rank's sums and count.
#ifndef NK_BATCH_NORM_GATHER_STATS_H
#define NK_BATCH_NORM_GATHER_STATS_H

#include "../common/column_ops.h"
#include "batch_norm_tiling.h"
#include "tile_reader.h"
#include "tile_share.h"

namespace nk {

struct GatherStatsAddresses {
    GM_ADDR totalSum;
    GM_ADDR totalSquareSum;
    GM_ADDR sampleCount;
    GM_ADDR mean;
    GM_ADDR variance;
    GM_ADDR batchMean;
    GM_ADDR batchInvstd;
    GM_ADDR newMean;
    GM_ADDR newVariance;
};

// dst = 1 / sqrt(variance + epsilon). The chip's Rsqrt is good to about three digits only.
// Unlike a row's InverseRoot, this gives 0 for an infinite variance, as PyTorch's batch norm does.
__aicore__ inline void InverseDeviation(const Floats& dst, const Floats& variance, float epsilon,
                                        const Floats& ones, uint32_t count) {
    Offset(dst, variance, epsilon, count);
    AscendC::Sqrt(dst, dst, static_cast<int32_t>(count));
    AscendC::PipeBarrier<PIPE_V>();
    Compute<Op::kDiv>(dst, ones, dst, count);
}

// In 64 bits: the counts of many ranks can pass 2^31 together.
__aicore__ inline int64_t TotalCount(GM_ADDR sampleCount, int64_t ranks) {
    AscendC::GlobalTensor<int32_t> counts;
    counts.SetGlobalBuffer(reinterpret_cast<__gm__ int32_t*>(sampleCount));
    int64_t total = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) {
        total += counts.GetValue(rank);
    }
    return total;
}

// Each running value is read before its new one is written, so a caller may give one tensor for both.
class GatherStats {
public:
    __aicore__ inline GatherStats(const GatherStatsAddresses& at, const GatherStatsTiling& tiling,
                                  const UnifiedBuffer& ub)
        : tiling_(tiling),
          count_(TotalCount(at.sampleCount, tiling.ranks)),
          totalSum_(GlobalArray(at.totalSum, tiling.type), ub, tiling.totalSum),
          totalSquareSum_(GlobalArray(at.totalSquareSum, tiling.type), ub, tiling.totalSquareSum),
          mean_(GlobalArray(at.mean, tiling.type), ub, tiling.mean),
          variance_(GlobalArray(at.variance, tiling.type), ub, tiling.variance),
          batchMean_(GlobalArray(at.batchMean, tiling.type), ub, tiling.batchMean),
          batchInvstd_(GlobalArray(at.batchInvstd, tiling.type), ub, tiling.batchInvstd),
          newMean_(GlobalArray(at.newMean, tiling.type), ub, tiling.newMean),
          newVariance_(GlobalArray(at.newVariance, tiling.type), ub, tiling.newVariance),
          work_(ub.FloatsAt(tiling.work)),
          constant_(ub.FloatsAt(tiling.constant)),
          sums_(ub.FloatsAt(tiling.sums), tiling.tileRanks),
          squareSums_(ub.FloatsAt(tiling.squareSums), tiling.tileRanks) {}

    __aicore__ inline void Run() {
        const TileShare share(CeilDiv<int64_t>(tiling_.channels, tiling_.tileChannels));
        for (int64_t index = share.first; index < share.end; ++index) {
            const Tile tile =
                ClippedTile(index * tiling_.tileChannels, tiling_.tileChannels, tiling_.channels);
            StartOne(mean_, tile);
            StartOne(variance_, tile);
            sums_.Clear(tile.pitch);
            squareSums_.Clear(tile.pitch);
            if (count_ > 0) {
                Measure(tile);
            }
            Store(tile, sums_.FirstRow(), squareSums_.FirstRow());
        }
    }

private:
    // Leaves the means in sums_, and the variances in squareSums_.
    __aicore__ inline void Measure(const Tile& tile) {
        const TileWalk walk{Tile{tile.offset, tiling_.channels, tiling_.tileRanks, tile.columns, tile.pitch},
                            tiling_.ranks};
        totalSum_.Start(walk);
        totalSquareSum_.Start(walk);
        for (int64_t rank = 0; rank < tiling_.ranks; rank += tiling_.tileRanks) {
            totalSum_.Next(work_);
            sums_.Accumulate(work_, TileAt(walk, rank));
            totalSquareSum_.Next(work_);
            squareSums_.Accumulate(work_, TileAt(walk, rank));
        }
        const Floats& mean = sums_.Total(tile.pitch);
        const Floats& variance = squareSums_.Total(tile.pitch);
        Fill(constant_, static_cast<float>(count_), tile.pitch);
        Update<Op::kDiv>(mean, constant_, tile.pitch);
        Update<Op::kDiv>(variance, constant_, tile.pitch);
        Compute<Op::kMul>(work_, mean, mean, tile.pitch);
        Update<Op::kSub>(variance, work_, tile.pitch);
        // Rounding can leave the difference below zero. A NaN stays one.
        Fill(constant_, 0.0F, tile.pitch);
        Update<Op::kMax>(variance, constant_, tile.pitch);
    }

    // No sample says nothing of the mean, and one says nothing of the variance.
    __aicore__ inline void Store(const Tile& tile, const Floats& mean, const Floats& variance) {
        batchMean_.Put(mean, tile);
        Fill(constant_, 1.0F, tile.pitch);
        InverseDeviation(work_, variance, tiling_.epsilon, constant_, tile.pitch);
        batchInvstd_.Put(work_, tile);

        mean_.Next(work_);
        if (count_ > 0) {
            MoveTowards(mean, 1.0F, tile.pitch);
        }
        newMean_.Put(work_, tile);

        variance_.Next(work_);
        if (count_ > 1) {
            MoveTowards(variance, static_cast<float>(count_) / static_cast<float>(count_ - 1), tile.pitch);
        }
        newVariance_.Put(work_, tile);
    }

    // work_ = (1 - momentum) * work_ + momentum * correction * batch. `batch` is overwritten.
    __aicore__ inline void MoveTowards(const Floats& batch, float correction, uint32_t lanes) const {
        Scale(work_, work_, 1.0F - tiling_.momentum, lanes);
        Scale(batch, batch, tiling_.momentum * correction, lanes);
        Update<Op::kAdd>(work_, batch, lanes);
    }

    const GatherStatsTiling& tiling_;
    int64_t count_;
    TileReader totalSum_;
    TileReader totalSquareSum_;
    TileReader mean_;
    TileReader variance_;
    TileWriter batchMean_;
    TileWriter batchInvstd_;
    TileWriter newMean_;
    TileWriter newVariance_;
    Floats work_;
    Floats constant_;
    ColumnVector sums_;
    ColumnVector squareSums_;
};

__aicore__ inline void RunGatherStats(const GatherStatsAddresses& at, const GatherStatsTiling& tiling) {
    AscendC::TPipe pipe;
    const UnifiedBuffer ub(pipe, tiling.totalBytes);
    GatherStats kernel(at, tiling, ub);
    kernel.Run();
}

}  // namespace nk

#endif  // NK_BATCH_NORM_GATHER_STATS_H
