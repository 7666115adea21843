// A last step: out = (z * weight + bias) * m + shift, where m = scaleOffset + scale.
//
// Held operands are folded into one multiplier and one addend for each column, so they cost two passes
// however many there are. The backward then needs only A = sum of dy and C = sum of dy * z over each group:
//     pd_shift = A        pd_scale = weight * C + bias * A        pd_bias = m * A        pd_weight = m * C
// With kPerToken, scale or shift may be streamed instead, and those formulas apply to each row by itself.
// The batch decides whether they are, so a streamed operand is folded in the order that a held one is.
#ifndef NK_ROW_NORM_STEPS_MODULATION_H
#define NK_ROW_NORM_STEPS_MODULATION_H

#include "../column_sums.h"

namespace nk {

template <bool kPerToken>
class Modulation {
public:
    static constexpr bool kReadsLateInForward = kPerToken;

    __aicore__ inline explicit Modulation(Workbench& bench) : bench_(bench) {}

    __aicore__ inline void Prepare(bool /*backward*/) const {}
    __aicore__ inline void OpenColumns(const Tile& /*tile*/) const {}
    __aicore__ inline void Reshape(Role /*role*/, const Visit& /*visit*/, TileStack& /*stack*/) const {}
    __aicore__ inline void Unpack(const Tile& /*tile*/) const {}

    // Turns the values into out.
    template <class Norm>
    __aicore__ inline void Forward(const Visit& visit, const Norm& norm, bool centred) const {
        const Tile& tile = visit.tile;
        const Floats values = bench_.Values();
        if (!centred) {
            norm.Centre(values, visit);
        }
        norm.Normalise(values, visit);
        const Floats spare = bench_.Spare();
        if constexpr (kPerToken) {
            bench_.lateIn.Acquire();
        }
        if (ScaleIsStreamed()) {
            WidenScale(bench_.lateIn, Multipliers(), tile);
            if (bench_.Holds(kAddend)) {
                bench_.Held(kAddend).template Apply<Op::kMul>(ScaleTerm(), Multipliers(), tile);
            }
        }
        FoldFactors(tile);
        Weigh(values, tile, true);
        const bool shifts = kPerToken && bench_.Streams(kShift);
        if (shifts) {
            bench_.lateIn.Widen(kShift, spare, RepeatsOver(tile));
        }
        if constexpr (kPerToken) {
            bench_.lateIn.Release();
        }
        if (ScaleIsStreamed() && bench_.Holds(kAddend)) {
            Update<Op::kAdd>(shifts ? spare : values, ScaleTerm(), RepeatsOver(tile));
        } else {
            bench_.Apply<Op::kAdd>(kAddend, shifts ? spare : values, tile);
        }
        if (shifts) {
            Update<Op::kAdd>(values, spare, RepeatsOver(tile));
        }
    }

    // Leaves dy in the values.
    __aicore__ inline void UnpackGrad(const Visit& visit) const {
        bench_.earlyIn.Widen(kGrad, bench_.Values(), RepeatsOver(visit.tile));
        if (ScaleIsStreamed()) {
            WidenScale(bench_.earlyIn, Multipliers(), visit.tile);
        }
    }

    // The parts of the gradients that come from dy, which is in the values.
    __aicore__ inline void TakeGrad(const Tile& tile, const ColumnSums& sums) const {
        const Floats dy = bench_.Values();
        sums.Add(kSumOfGrad, dy, tile);
        if constexpr (kPerToken) {
            AddModulated(sums, kSumOfModulatedGrad, dy, tile);
            if (bench_.Holds(kAddend)) {
                bench_.Held(kAddend).template Apply<Op::kMul>(ScaleTerm(), dy, tile);
            }
            bench_.earlyOut.Acquire();
            if (bench_.Streams(kGradShift)) {
                bench_.earlyOut.Narrow(kGradShift, dy, tile);
            }
        }
    }

    // And from dy * z, which is in the product tile.
    __aicore__ inline void TakeProduct(const Tile& tile, const ColumnSums& sums) const {
        if constexpr (kPerToken) {
            if (bench_.Streams(kGradScale)) {
                bench_.earlyOut.Narrow(kGradScale, ScaleGradient(tile), tile);
            }
            bench_.earlyOut.Send(tile);
        }
        AddModulated(sums, kSumOfProduct, bench_.Product(), tile);
    }

    // From here on a streamed m is times the weight.
    __aicore__ inline void FoldFactors(const Tile& tile) const {
        if (ScaleIsStreamed()) {
            bench_.Apply<Op::kMul>(kMultiplier, Multipliers(), tile);
        }
    }

    // terms *= m * weight
    __aicore__ inline void Weigh(const Floats& terms, const Tile& tile, bool /*ofGrad*/) const {
        if (ScaleIsStreamed()) {
            Update<Op::kMul>(terms, Multipliers(), RepeatsOver(tile));
        } else {
            bench_.Apply<Op::kMul>(kMultiplier, terms, tile);
        }
    }

private:
    __aicore__ inline bool ScaleIsStreamed() const { return kPerToken && bench_.Streams(kScale); }
    __aicore__ inline Floats Multipliers() const { return bench_.At(bench_.tiling.modulation); }
    __aicore__ inline Floats ScaleTerm() const { return bench_.At(bench_.tiling.scaleTerm); }

    __aicore__ inline void WidenScale(const InputRing& ring, const Floats& dst, const Tile& tile) const {
        ring.Widen(kScale, dst, RepeatsOver(tile));
        Offset(dst, dst, bench_.tiling.scaleOffset, RepeatsOver(tile));
    }

    // Adds the terms, times any streamed m.
    __aicore__ inline void AddModulated(const ColumnSums& sums, ColumnSum sum, const Floats& terms,
                                        const Tile& tile) const {
        const bool modulates = ScaleIsStreamed() && sums.Wants(sum);
        if (modulates) {
            Compute<Op::kMul>(ScaleTerm(), terms, Multipliers(), RepeatsOver(tile));
        }
        sums.Add(sum, modulates ? ScaleTerm() : terms, tile);
    }

    // With a streamed scale the multiplier is the weight alone, and ScaleTerm() holds bias * dy.
    __aicore__ inline Floats ScaleGradient(const Tile& tile) const {
        const Floats product = bench_.Product();
        if (bench_.Holds(kMultiplier) && bench_.Holds(kAddend)) {
            bench_.Held(kMultiplier).template Apply<Op::kMulAdd>(ScaleTerm(), product, tile);
        } else if (bench_.Holds(kMultiplier)) {
            bench_.Held(kMultiplier).template Apply<Op::kMul>(ScaleTerm(), product, tile);
        } else if (bench_.Holds(kAddend)) {
            Update<Op::kAdd>(ScaleTerm(), product, RepeatsOver(tile));
        } else {
            return product;
        }
        return ScaleTerm();
    }

    Workbench& bench_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_MODULATION_H
