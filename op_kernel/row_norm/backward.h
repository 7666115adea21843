// The backward in one launch: the loop over rows, a barrier, then the partial sums in a fixed order.
#ifndef NK_ROW_NORM_BACKWARD_H
#define NK_ROW_NORM_BACKWARD_H

#include "backward_rows.h"

namespace nk {

// Adds the units' column sums and writes the parameter gradients. Cores share out the columns, so each
// element has one writer and one order of summation.
class PartialSumReducer {
public:
    __aicore__ inline PartialSumReducer(GM_ADDR workspace, const Parameters& parameters,
                                        const Parameters& gradients, const RowNormGradTiling& tiling,
                                        const UnifiedBuffer& ub)
        : tiling_(tiling),
          plan_(tiling.finish),
          workspace_(workspace, ElementType::kFloat32),
          affine_(plan_.modulation.gradScale.slots > 0 ? parameters.AffineOnly() : Parameters(), 0.0F, ub,
                  plan_.factors),
          totals_(ub, plan_.totals),
          modulation_(plan_.modulation.scale.slots > 0 ? parameters.scale : GlobalArray(), tiling.scaleOffset,
                      tiling.perToken ? Parameters() : gradients, affine_, totals_, ub, plan_.modulation),
          gradGamma_(gradients.gamma.UnlessNull(), ub, plan_.gradGamma),
          gradBeta_(gradients.beta.UnlessNull(), ub, plan_.gradBeta),
          dySums_(ub.FloatsAt(plan_.dySums)),
          productSums_(ub.FloatsAt(plan_.productSums)),
          landing_(ub.FloatsAt(plan_.landing)) {}

    __aicore__ inline void Run() {
        const int64_t step = AscendC::GetBlockNum() * plan_.tileColumns;
        for (int64_t column = AscendC::GetBlockIdx() * plan_.tileColumns; column < plan_.width;
             column += step) {
            const auto first = static_cast<uint32_t>(column);
            const uint32_t columns = Smaller(plan_.tileColumns, plan_.width - first);
            ReduceColumns(Slice{first, first, columns, PitchFor(columns)});
        }
    }

private:
    __aicore__ inline void ReduceColumns(const Slice& slice) {
        const TileWalk walk{Tile{slice.column, plan_.width, plan_.tileBatches, slice.columns, slice.pitch},
                            plan_.batches};
        modulation_.Start(walk);
        affine_.Build(0, slice, BorrowedBuffers{landing_, kFinishLandingRows, landing_});
        totals_.Clear(slice.pitch);
        for (int64_t batch = 0; batch < plan_.batches; batch += plan_.tileBatches) {
            const Tile tile = TileAt(walk, batch);
            FetchSums(tile);
            modulation_.NextTile(tile);
            Fence<HardEvent::MTE2_V>();
            if (tiling_.layout.sums.sumsDy) {
                FoldRows<Op::kAdd>(dySums_, tiling_.partition.parts, Lanes(tile));
                modulation_.TakeDySums(dySums_, tile);
            }
            if (tiling_.layout.sums.sumsProduct) {
                FoldRows<Op::kAdd>(productSums_, tiling_.partition.parts, Lanes(tile));
                modulation_.TakeProductSums(productSums_, tile);
            }
            // The next sums land on these. The first ones need not wait, and load while the factors are
            // built.
            Fence<HardEvent::V_MTE2>();
        }
        const Tile row = RowTile(slice.column, slice.columns);
        if (gradGamma_.Present()) {
            gradGamma_.Put(totals_.product.Total(slice.pitch), row);
        }
        if (gradBeta_.Present()) {
            gradBeta_.Put(totals_.dy.Total(slice.pitch), row);
        }
    }

    __aicore__ inline void FetchSums(const Tile& tile) const {
        if (tiling_.layout.sums.sumsDy) {
            LoadParts(dySums_, 0, tile);
        }
        if (tiling_.layout.sums.sumsProduct) {
            LoadParts(productSums_, tiling_.productSumsAt, tile);
        }
    }

    // Stacks every part's copy of the tile. They are evenly spaced, and one copy, if it has all batches.
    __aicore__ inline void LoadParts(const Floats& dst, int64_t start, const Tile& tile) const {
        const uint32_t parts = tiling_.partition.parts;
        const uint32_t partsPerCopy = tile.rows == plan_.batches ? parts : 1;
        Tile source = tile;
        source.rows *= partsPerCopy;
        for (uint32_t part = 0; part < parts; part += partsPerCopy) {
            source.offset = start + part * plan_.batches * plan_.width + tile.offset;
            workspace_.CopyIn(dst[part * Lanes(tile)], source);
        }
    }

    const RowNormGradTiling& tiling_;
    const PartialSumPlan& plan_;
    GlobalArray workspace_;
    ColumnFactors affine_;
    ColumnSums totals_;
    ModulationGrad modulation_;
    TileWriter gradGamma_;
    TileWriter gradBeta_;
    Floats dySums_;
    Floats productSums_;
    Floats landing_;
};

template <bool kSliced>
__aicore__ inline void RunRowNormGrad(const RowNormGradAddresses& at, const RowNormGradTiling& tiling) {
    AscendC::TPipe pipe;
    const UnifiedBuffer ub(pipe, tiling.totalBytes);
    const Parameters parameters(at.parameters, tiling.parameters);
    const Parameters gradients(at.gradients, tiling.gradients);
    {
        RowNormBackward rows(at, parameters, gradients, tiling, ub);
        rows.Run<kSliced>();
    }
    if (tiling.layout.sums.sumsDy || tiling.layout.sums.sumsProduct) {
        // This also drains the core's own pipes, so the Unified Buffer is free for another layout.
        AscendC::SyncAll();
        PartialSumReducer reducer(at.workspace, parameters, gradients, tiling, ub);
        reducer.Run();
    }
}

}  // namespace nk

#endif  // NK_ROW_NORM_BACKWARD_H
