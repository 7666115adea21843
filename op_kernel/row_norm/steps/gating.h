// A last step: out = z * weight * a, where a is the activation of a streamed gate g.
//
// With s = 1 / (1 + exp(-u)):       u                       a          the slope of a
//                    sigmoid        g                       s          s * s * exp(-u)
//                    silu           g                       g * s      s + s * (g - a)
//                    gelu_tanh      g * (c1 + c3 * g^2)     g * s      s + s * (g - a) * (c1 + 3 * c3 * g^2)
// An exp that overflows gives s = 0, and no product has a factor that a finite gate makes infinite.
#ifndef NK_ROW_NORM_STEPS_GATING_H
#define NK_ROW_NORM_STEPS_GATING_H

#include "../column_sums.h"

namespace nk {

class Gating {
public:
    static constexpr bool kReadsLateInForward = false;

    __aicore__ inline explicit Gating(Workbench& bench) : bench_(bench), plan_(bench.tiling.gating) {}

    __aicore__ inline void Prepare(bool backward) const {
        if (backward) {
            Fill(bench_.At(plan_.ones), 1.0F, kRepeatFloats);
        }
    }

    __aicore__ inline void OpenColumns(const Tile& /*tile*/) const {}
    __aicore__ inline void Reshape(Role /*role*/, const Visit& /*visit*/, TileStack& /*stack*/) const {}

    __aicore__ inline void Unpack(const Tile& tile) const {
        bench_.earlyIn.Widen(kGate, Gates(), RepeatsOver(tile));
    }

    // Turns the values into out.
    template <class Norm>
    __aicore__ inline void Forward(const Visit& visit, const Norm& norm, bool /*centred*/) const {
        const Repeats over = RepeatsOver(visit.tile);
        const Floats values = bench_.Values();
        const Floats spare = bench_.Spare();
        norm.Normalise(values, visit);
        bench_.Apply<Op::kMul>(kMultiplier, values, visit.tile);
        NegatedLogit(spare, spare, over);
        Exponentiate(spare, spare, over);
        Offset(spare, spare, 1.0F, over);
        if (plan_.activation == Activation::kSigmoid) {
            Update<Op::kDiv>(values, spare, over);
        } else {
            Compute<Op::kDiv>(spare, Gates(), spare, over);
            Update<Op::kMul>(values, spare, over);
        }
    }

    // Leaves dy in the values.
    __aicore__ inline void UnpackGrad(const Visit& visit) const {
        bench_.earlyIn.Widen(kGrad, bench_.Values(), RepeatsOver(visit.tile));
        Unpack(visit.tile);
    }

    // The backward's first work on a tile, which frees the product tile. The slopes serve only the pass that
    // gives pd_gate.
    __aicore__ inline void Activate(const Tile& tile, bool givesGradGate) const {
        const Repeats over = RepeatsOver(tile);
        const bool needsSlopes = givesGradGate && bench_.Streams(kGradGate);
        const Floats gates = Gates();
        const Floats slopes = Slopes();
        const Floats activated = Activated();
        if (plan_.activation == Activation::kSigmoid) {
            NegatedLogit(gates, gates, over);
            Exponentiate(gates, gates, over);
            InvertOnePlus(activated, gates, over);
            if (needsSlopes) {
                Cap(gates, -kLowestFloat, over);
                Update<Op::kMul>(gates, activated, over);
                Compute<Op::kMul>(slopes, gates, activated, over);
            }
            return;
        }
        const bool isGelu = plan_.activation == Activation::kGeluTanh;
        NegatedLogit(slopes, activated, over);
        if (isGelu && needsSlopes) {
            // A third of -du/dg, from -u/g.
            Offset(bench_.At(plan_.steepness), activated, 2 * kLinear / 3, over);
        }
        Exponentiate(slopes, slopes, over);
        InvertOnePlus(slopes, slopes, over);
        Compute<Op::kMul>(activated, gates, slopes, over);
        if (!needsSlopes) {
            return;
        }
        Update<Op::kSub>(gates, activated, over);
        if (isGelu) {
            Update<Op::kMul>(gates, slopes, over);
            Update<Op::kMul>(gates, bench_.At(plan_.steepness), over);
            AscendC::Axpy(slopes, gates, -3.0F, over.mask, over.count, AscendC::UnaryRepeatParams());
            AscendC::PipeBarrier<PIPE_V>();
        } else {
            Update<Op::kMulAdd>(slopes, gates, over);
        }
    }

    // Without a norm this is the rest of the backward. x is in the spare tile.
    __aicore__ inline void Backward(const Visit& visit) const {
        Visit stored = visit;
        Tile& tile = stored.tile;
        if (plan_.halves != Halves::kNone) {
            tile.offset += visit.row * tile.stride;
            tile.stride *= 2;
            stored.shared = tile;
        }
        if (bench_.Streams(kGradGate)) {
            Compute<Op::kMul>(bench_.Product(), bench_.Values(), bench_.Spare(), RepeatsOver(tile));
            Update<Op::kMul>(bench_.Product(), Slopes(), RepeatsOver(tile));
            bench_.earlyOut.Put(kGradGate, bench_.Product(), stored);
        }
        if (bench_.Streams(kGradX)) {
            Modulate(bench_.Values(), tile);
            bench_.lateOut.Put(kGradX, bench_.Values(), stored);
        }
    }

    __aicore__ inline void TakeGrad(const Visit& /*visit*/, const ColumnSums& /*sums*/) const {}

    // dy * z is in the product tile, and is left times a.
    __aicore__ inline void TakeProduct(const Visit& visit, const ColumnSums& sums) const {
        const Tile& tile = visit.tile;
        if (bench_.Streams(kGradGate)) {
            Update<Op::kMul>(Slopes(), bench_.Product(), RepeatsOver(tile));
            bench_.Apply<Op::kMul>(kMultiplier, Slopes(), tile);
            bench_.earlyOut.Put(kGradGate, Slopes(), visit);
        }
        Modulate(bench_.Product(), tile);
        sums.Add(kSumOfProduct, bench_.Product(), tile);
    }

    __aicore__ inline void FoldFactors(const Visit& /*visit*/) const {}

    __aicore__ inline void Weigh(const Floats& terms, const Visit& visit, bool ofGrad) const {
        if (ofGrad) {
            Modulate(terms, visit.tile);
        }
        bench_.Apply<Op::kMul>(kMultiplier, terms, visit.tile);
    }

private:
    static constexpr float kLinear = 1.59576912F;   // c1 = 2 * sqrt(2 / pi)
    static constexpr float kCubic = 0.0713548163F;  // c3 = 0.044715 * c1
    static constexpr float kSaturatedSquare = 400;  // from here on s is 0 or 1

    __aicore__ inline Floats Gates() const { return bench_.Product(); }
    __aicore__ inline Floats Activated() const { return bench_.At(plan_.activated); }
    __aicore__ inline Floats Slopes() const { return bench_.At(plan_.slopes); }

    __aicore__ inline void Modulate(const Floats& data, const Tile& tile) const {
        Update<Op::kMul>(data, Activated(), RepeatsOver(tile));
    }

    // dst = -u. For gelu_tanh, `ratio` gets -u / g on the way.
    __aicore__ inline void NegatedLogit(const Floats& dst, const Floats& ratio, const Repeats& over) const {
        if (plan_.activation != Activation::kGeluTanh) {
            Scale(dst, Gates(), -1.0F, over);
            return;
        }
        Compute<Op::kMul>(ratio, Gates(), Gates(), over);
        if (plan_.steepness != kNoBuffer) {
            Cap(ratio, kSaturatedSquare, over);
        }
        Scale(ratio, ratio, -kCubic, over);
        Offset(ratio, ratio, -kLinear, over);
        Compute<Op::kMul>(dst, ratio, Gates(), over);
    }

    // By Div, since the chip's Reciprocal is good to about three digits only.
    __aicore__ inline void InvertOnePlus(const Floats& dst, const Floats& src, const Repeats& over) const {
        Offset(dst, src, 1.0F, over);
        AscendC::Div(dst, bench_.At(plan_.ones), dst, over.mask, over.count,
                     AscendC::BinaryRepeatParams(1, 1, 1, kBlockFloats, 0, kBlockFloats));
        AscendC::PipeBarrier<PIPE_V>();
    }

    __aicore__ static inline void Cap(const Floats& data, float most, const Repeats& over) {
        AscendC::Mins(data, data, most, over.mask, over.count, AscendC::UnaryRepeatParams());
        AscendC::PipeBarrier<PIPE_V>();
    }

    Workbench& bench_;
    const GatingPlan& plan_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_GATING_H
