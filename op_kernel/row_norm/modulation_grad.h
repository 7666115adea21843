// The parameter gradients that follow from two sums over the rows that share a row of scale.
//
// With A = sum of dy, C = sum of dy * z and m = scaleOffset + scale:
//     pd_shift = A                  pd_scale = gamma * C + beta * A
//     pd_beta = sum of m * A        pd_gamma = sum of m * C
// A per-token scale is the case of one row a sum, so the row loop and the final reduction both use this.
#ifndef NK_ROW_NORM_MODULATION_GRAD_H
#define NK_ROW_NORM_MODULATION_GRAD_H

#include "column_factors.h"

namespace nk {

// A pair of running column sums, of which either may be unwanted.
class ColumnSums {
public:
    __aicore__ inline ColumnSums(const UnifiedBuffer& ub, const ColumnSumLayout& layout)
        : dy(ub.FloatsAt(layout.dy), layout.copies),
          product(ub.FloatsAt(layout.product), layout.copies),
          sumsDy(layout.sumsDy),
          sumsProduct(layout.sumsProduct) {}

    __aicore__ inline void Clear(uint32_t pitch) const {
        if (sumsDy) {
            dy.Clear(pitch);
        }
        if (sumsProduct) {
            product.Clear(pitch);
        }
    }

    ColumnVector dy;
    ColumnVector product;
    bool sumsDy;
    bool sumsProduct;
};

// With no scale and no gradient of scale or shift, this only adds A and C to the running sums.
class ModulationGrad {
public:
    // `affine` holds gamma as its multiplier and beta as its addend.
    __aicore__ inline ModulationGrad(const GlobalArray& scale, float scaleOffset, const Parameters& gradients,
                                     const ColumnFactors& affine, const ColumnSums& sums,
                                     const UnifiedBuffer& ub, const ModulationGradLayout& layout)
        : scaleOffset_(scaleOffset),
          affine_(affine),
          sums_(sums),
          scale_(scale, ub, layout.scale),
          gradScale_(gradients.scale, ub, layout.gradScale),
          gradShift_(gradients.shift, ub, layout.gradShift),
          modulation_(ub.FloatsAt(layout.modulation)),
          spare_(ub.FloatsAt(layout.spare)) {}

    __aicore__ inline void Start(const TileWalk& walk) { scale_.Start(walk); }

    // Once for each tile of the walk, before the calls below.
    __aicore__ inline void NextTile(const Tile& tile) {
        if (scale_.Present()) {
            scale_.Next(modulation_);
            Offset(modulation_, modulation_, scaleOffset_, Lanes(tile));
        }
    }

    // Leaves A as it was.
    __aicore__ inline void TakeDySums(const Floats& dySums, const Tile& tile) {
        if (gradShift_.Present()) {
            gradShift_.Put(dySums, tile);
        }
        if (sums_.sumsDy) {
            if (scale_.Present()) {
                Compute<Op::kMul>(spare_, dySums, modulation_, Lanes(tile));
            }
            sums_.dy.Accumulate(scale_.Present() ? spare_ : dySums, tile);
        }
        if (gradScale_.Present() && affine_.HasAddend()) {
            affine_.Addend().Apply<Op::kMul>(spare_, dySums, tile);
        }
    }

    // Follows TakeDySums, and leaves m * C in place of C.
    __aicore__ inline void TakeProductSums(const Floats& productSums, const Tile& tile) {
        if (gradScale_.Present()) {
            gradScale_.Put(ScaleGradient(productSums, tile), tile);
        }
        Modulate(productSums, tile);
        if (sums_.sumsProduct) {
            sums_.product.Accumulate(productSums, tile);
        }
    }

    __aicore__ inline void Modulate(const Floats& data, const Tile& tile) const {
        if (scale_.Present()) {
            Update<Op::kMul>(data, modulation_, Lanes(tile));
        }
    }

private:
    __aicore__ inline const Floats& ScaleGradient(const Floats& productSums, const Tile& tile) const {
        if (affine_.HasMultiplier() && affine_.HasAddend()) {
            affine_.Multiplier().Apply<Op::kMulAdd>(spare_, productSums, tile);
        } else if (affine_.HasMultiplier()) {
            affine_.Multiplier().Apply<Op::kMul>(spare_, productSums, tile);
        } else if (affine_.HasAddend()) {
            Update<Op::kAdd>(spare_, productSums, Lanes(tile));
        } else {
            return productSums;
        }
        return spare_;
    }

    float scaleOffset_;
    const ColumnFactors& affine_;
    const ColumnSums& sums_;
    TileReader scale_;
    TileWriter gradScale_;
    TileWriter gradShift_;
    Floats modulation_;
    Floats spare_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_MODULATION_GRAD_H
