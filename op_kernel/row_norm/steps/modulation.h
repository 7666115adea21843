// A last step: out = (z * weight + bias) * m + shift, where m = scaleOffset + scale.
//
// Held operands are folded into one multiplier and one addend for each column, so they cost two passes
// however many there are. The backward then needs only A = sum of dy and C = sum of dy * z over each group:
//     pd_shift = A        pd_scale = weight * C + bias * A        pd_bias = m * A        pd_weight = m * C
// With kPerToken, scale or shift may be streamed instead, and those formulas apply to each share of rows.
// The batch decides whether they are, so a streamed operand is folded in the order that a held one is.
#ifndef NK_ROW_NORM_STEPS_MODULATION_H
#define NK_ROW_NORM_STEPS_MODULATION_H

#include "../column_sums.h"

namespace nk {

template <bool kPerToken>
class Modulation {
public:
    static constexpr bool kReadsLateInForward = kPerToken;

    __aicore__ inline explicit Modulation(Workbench& bench) : bench_(bench), at_(bench.tiling.shares) {}

    __aicore__ inline void Prepare(bool /*backward*/) const {}
    __aicore__ inline void OpenColumns(const Tile& /*tile*/) const {}
    __aicore__ inline void Reshape(Role /*role*/, const Visit& /*visit*/, TileStack& /*stack*/) const {}
    __aicore__ inline void Unpack(const Tile& /*tile*/) const {}

    // Turns the values into out.
    template <class Norm>
    __aicore__ inline void Forward(const Visit& visit, const Norm& norm, bool centred) const {
        const Floats values = bench_.Values();
        if (!centred) {
            norm.Centre(values, visit);
        }
        norm.Normalise(values, visit);
        if (!kPerToken || bench_.tiling.lateIn.count == 0) {
            bench_.Apply<Op::kMul>(kMultiplier, values, visit.tile);
            bench_.Apply<Op::kAdd>(kAddend, values, visit.tile);
            return;
        }
        const Tile& shared = visit.shared;
        const Floats addends = bench_.At(at_.terms);
        const bool scalesBias = ScaleIsStreamed() & bench_.Holds(kAddend);
        bench_.lateIn.Acquire();
        if (visit.opensShare & ScaleIsStreamed()) {
            WidenScale(bench_.lateIn, shared);
            if (scalesBias) {
                bench_.Held(kAddend).template Apply<Op::kMul>(addends, Scales(), shared);
            }
        }
        FoldFactors(visit);
        Weigh(values, visit, true);
        if (visit.opensShare & bench_.Streams(kShift)) {
            bench_.lateIn.Widen(kShift, bench_.At(Choose(scalesBias, bench_.spare, at_.terms)),
                                RepeatsOver(shared));
            if (scalesBias) {
                Update<Op::kAdd>(addends, bench_.Spare(), RepeatsOver(shared));
            } else {
                bench_.Apply<Op::kAdd>(kAddend, addends, shared);
            }
        }
        bench_.lateIn.Release();
        if (scalesBias | bench_.Streams(kShift)) {
            bench_.Spread<Op::kAdd>(values, addends, visit);
        }
    }

    // Leaves dy in the values.
    __aicore__ inline void UnpackGrad(const Visit& visit) const {
        bench_.earlyIn.Widen(kGrad, bench_.Values(), RepeatsOver(visit.tile));
        if (ScaleIsStreamed() & visit.opensShare) {
            WidenScale(bench_.earlyIn, visit.shared);
        }
    }

    // The parts of the gradients that come from dy, which is in the values.
    __aicore__ inline void TakeGrad(const Visit& visit, const ColumnSums& sums) const {
        if (!StreamsInBackward()) {
            sums.Add(kSumOfGrad, bench_.Values(), visit.tile);
            return;
        }
        const Tile& shared = visit.shared;
        const Floats total = bench_.Collect(at_.sumOfGrad, bench_.Values(), visit);
        if (!visit.closesShare) {
            return;
        }
        sums.Add(kSumOfGrad, total, shared);
        if (sums.Wants(kSumOfModulatedGrad)) {
            sums.Add(kSumOfModulatedGrad, Scaled(total, shared), shared);
        }
        if (bench_.Holds(kAddend)) {
            bench_.Held(kAddend).template Apply<Op::kMul>(Terms(), total, shared);
        }
        if (bench_.tiling.earlyOut.count > 0) {
            bench_.earlyOut.Acquire();
        }
        if (bench_.Streams(kGradShift)) {
            bench_.earlyOut.Narrow(kGradShift, total, shared);
        }
    }

    // And from dy * z, which is in the product tile.
    __aicore__ inline void TakeProduct(const Visit& visit, const ColumnSums& sums) const {
        if (!StreamsInBackward()) {
            sums.Add(kSumOfProduct, bench_.Product(), visit.tile);
            return;
        }
        const Tile& shared = visit.shared;
        const Floats total = bench_.Collect(at_.sumOfProduct, bench_.Product(), visit);
        if (!visit.closesShare) {
            return;
        }
        if (bench_.Streams(kGradScale)) {
            bench_.earlyOut.Narrow(kGradScale, ScaleGradient(total, shared), shared);
        }
        if (bench_.tiling.earlyOut.count > 0) {
            bench_.earlyOut.Send(visit);
        }
        if (sums.Wants(kSumOfProduct)) {
            sums.Add(kSumOfProduct, ScaleIsStreamed() ? Scaled(total, shared) : total, shared);
        }
    }

    // The multipliers may take the place of m, so call this after its other uses.
    __aicore__ inline void FoldFactors(const Visit& visit) const {
        if (ScaleIsStreamed() & visit.opensShare & bench_.Holds(kMultiplier)) {
            bench_.Held(kMultiplier)
                .template Apply<Op::kMul>(bench_.At(at_.multipliers), Scales(), visit.shared);
        }
    }

    // terms *= m * weight
    __aicore__ inline void Weigh(const Floats& terms, const Visit& visit, bool /*ofGrad*/) const {
        if (ScaleIsStreamed()) {
            bench_.Spread<Op::kMul>(terms, bench_.At(at_.multipliers), visit);
        } else {
            bench_.Apply<Op::kMul>(kMultiplier, terms, visit.tile);
        }
    }

private:
    __aicore__ inline bool ScaleIsStreamed() const { return kPerToken && bench_.Streams(kScale); }
    __aicore__ inline bool StreamsInBackward() const {
        return kPerToken && (bench_.Streams(kScale) | bench_.Streams(kGradShift));
    }
    __aicore__ inline Floats Scales() const { return bench_.At(at_.scales); }
    __aicore__ inline Floats Terms() const { return bench_.At(at_.terms); }

    __aicore__ inline void WidenScale(const InputRing& ring, const Tile& shared) const {
        ring.Widen(kScale, Scales(), RepeatsOver(shared));
        Offset(Scales(), Scales(), bench_.tiling.scaleOffset, RepeatsOver(shared));
    }

    __aicore__ inline Floats Scaled(const Floats& total, const Tile& shared) const {
        Compute<Op::kMul>(Terms(), total, Scales(), RepeatsOver(shared));
        return Terms();
    }

    // With a streamed scale the held multiplier is the weight alone, and Terms() holds bias * A.
    __aicore__ inline Floats ScaleGradient(const Floats& total, const Tile& shared) const {
        if (bench_.Holds(kMultiplier) && bench_.Holds(kAddend)) {
            bench_.Held(kMultiplier).template Apply<Op::kMulAdd>(Terms(), total, shared);
        } else if (bench_.Holds(kMultiplier)) {
            bench_.Held(kMultiplier).template Apply<Op::kMul>(Terms(), total, shared);
        } else if (bench_.Holds(kAddend)) {
            Update<Op::kAdd>(Terms(), total, RepeatsOver(shared));
        } else {
            return total;
        }
        return Terms();
    }

    Workbench& bench_;
    const ShareBuffers& at_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_MODULATION_H
