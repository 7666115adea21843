// out = (x_hat * weight + bias) * m + shift with m = scaleOffset + scale, and its gradient.
#pragma once

#include "../column_sum.h"

namespace normkit {

// Each operand may be absent. Without scale, m is 1.
struct Affine {
    Operand weight, bias, scale;
    double scaleOffset;

    void Declare(RowGrid& grid) { grid.Add(Use::kFactor, {&scale, &weight, &bias}); }
};

// An Affine's rows as float32, and m * weight.
class AffineRows {
public:
    AffineRows(Part& part, const Affine& affine)
        : part_(part),
          weight_(part, affine.weight),
          bias_(part, affine.bias),
          m_(part, affine.scale, affine.scale ? affine.scaleOffset : 1),
          product_(part.Buffer(bool{affine.weight})) {}

    // Returns whether the values are new.
    bool MoveTo(const Tile& tile) {
        if (!m_.MoveTo(tile)) {
            return false;
        }
        bias_.MoveTo(tile);
        weight_.MoveTo(tile);
        if (product_ != nullptr) {
            part_.MultiplyAdd(M(), Weight(), nullptr, product_);
        }
        return true;
    }

    [[nodiscard]] const float* Weight() const { return weight_.Values(); }
    [[nodiscard]] const float* Bias() const { return bias_.Values(); }
    [[nodiscard]] const float* M() const { return m_.Values(); }
    [[nodiscard]] const float* Multiplier() const { return product_ == nullptr ? M() : product_; }

private:
    Part& part_;
    Factor weight_, bias_, m_;
    float* product_;
};

// The small operands are folded once for the rows that share them: out = x_hat * (m * weight) + (m * bias +
// shift). Without `mean` the norm is RMS. It only measures the rows, and the next step works out their
// values.
struct Norm {
    Affine affine;
    Operand shift, mean, rstd, variance;
    double epsilon;

    void Declare(RowGrid& grid) {
        affine.Declare(grid);
        grid.Add(Use::kFactor, {&shift});
        grid.Add(Use::kCachedOutput, {&mean, &rstd, &variance});
    }

    class Worker {
    public:
        Worker(Part& part, const Norm& step, bool /*last*/)
            : part_(part),
              step_(step),
              affine_(part, step.affine),
              shift_(part, step.shift),
              biased_(part.Buffer(bool{step.affine.bias})) {}

        NormalisedRows Apply(const Tile& tile, const Rows& x) {
            const bool newAffine = affine_.MoveTo(tile);
            const bool newShift = shift_.MoveTo(tile);
            if (biased_ != nullptr && (newAffine || newShift)) {
                part_.MultiplyAdd(affine_.M(), affine_.Bias(), shift_.Values(), biased_);
            }
            (step_.mean ? part_.kernels.measureLayer : part_.kernels.measureRms)[x.dtype](
                {x, tile.Of(step_.mean), tile.Of(step_.rstd), tile.Of(step_.variance), step_.epsilon,
                 &normalisers_},
                part_.ExtentOf(tile.rows));
            return {x, &normalisers_, affine_.Multiplier(), biased_ == nullptr ? shift_.Values() : biased_};
        }

    private:
        Part& part_;
        const Norm& step_;
        AffineRows affine_;
        Factor shift_;
        float* biased_;
        Normalisers normalisers_;
    };
};

// Writes a Norm's rows as they are.
struct Store {
    Operand out;

    void Declare(RowGrid& grid) { grid.Add(Use::kOutput, {&out}); }

    class Worker {
    public:
        Worker(Part& part, const Store& step, bool /*last*/) : part_(part), out_(step.out) {}

        void Apply(const Tile& tile, const NormalisedRows& from) {
            part_.kernels.store[from.x.dtype][out_.dtype]({from, tile.Of(out_)}, part_.ExtentOf(tile.rows));
        }

    private:
        Part& part_;
        const Operand& out_;
    };
};

// It gets out's gradient, dy. A group of rows that share scale and shift needs only two column sums,
// A = sum(dy) and C = sum(dy * x_hat):
//     gradShift = A                         gradScale  = weight * C + bias * A
//     gradBias  = sum over groups m * A     gradWeight = sum over groups m * C
// All four are linear in A and C, so a thread that holds part of a group computes its share of each.
struct NormGrad {
    Affine affine;
    Operand x, mean, rstd, gradTotal;
    Operand gradX, gradScale, gradShift, gradWeight, gradBias;

    void Declare(RowGrid& grid) {
        affine.Declare(grid);
        grid.Add(Use::kInput, {&x, &mean, &rstd, &gradTotal});
        grid.Add(Use::kOutput, {&gradX});
        grid.Add(Use::kSum, {&gradScale, &gradShift, &gradWeight, &gradBias});
    }

    [[nodiscard]] bool NeedsSumDy() const { return gradShift || gradBias || (gradScale && affine.bias); }
    [[nodiscard]] bool NeedsSumDyXHat() const { return gradScale || gradWeight; }

    // The operand that changes most often, which ends a group.
    [[nodiscard]] const Operand& Grouping() const {
        const auto sharing = [](const Operand* operand) {
            return *operand ? operand->sharedAxes : kNkMaxRank;
        };
        return *std::min({&affine.scale, &gradScale, &gradShift, &gradWeight, &gradBias},
                         [&](const Operand* a, const Operand* b) { return sharing(a) < sharing(b); });
    }

    class Worker {
    public:
        Worker(Part& part, const NormGrad& step, bool last)
            : part_(part),
              step_(step),
              affine_(part, step.affine),
              groupAxes_(step.Grouping().sharedAxes),
              sumDy_(part, step.NeedsSumDy() ? part.grid.Period(step.Grouping()) : 0),
              sumDyXHat_(part, step.NeedsSumDyXHat() ? part.grid.Period(step.Grouping()) : 0),
              gradScale_(part, step.gradScale),
              gradShift_(part, step.gradShift),
              gradWeight_(part, step.gradWeight),
              gradBias_(part, step.gradBias),
              unrounded_(last ? Rows{} : part.Scratch(kNkFloat32)) {}

        Rows Apply(const Tile& tile, const Rows& dy) { return Apply(tile, HandedOn{dy, dy}); }

        Rows Apply(const Tile& tile, const HandedOn& dy) {
            affine_.MoveTo(tile);
            PassFor(step_.x.dtype, dy.rows.dtype)(
                {dy.rows, dy.source, tile.Of(step_.x), tile.Of(step_.mean), tile.Of(step_.rstd),
                 tile.Of(step_.gradTotal), tile.Of(step_.gradX), unrounded_, affine_.Multiplier(),
                 sumDy_.Recent(tile.rows), sumDyXHat_.Recent(tile.rows)},
                part_.ExtentOf(tile.rows));
            if (tile.endedAxes >= groupAxes_ || tile.rowsLeft == 0) {
                EndGroup(tile);
            }
            return unrounded_;
        }

    private:
        [[nodiscard]] Pass<NormGradPass> PassFor(int32_t x, int32_t dy) const {
            const bool lean = !step_.mean && !step_.NeedsSumDy() && (dy == x || dy == kNkFloat32);
            return lean ? part_.kernels.rmsGrad[x][dy == x ? 1 : 0] : part_.kernels.normGrad[x][dy];
        }

        void EndGroup(const Tile& tile) {
            const float* sumDy = sumDy_.Finish();
            float* sumDyXHat = sumDyXHat_.Finish();
            gradShift_.Add(tile, groupAxes_, nullptr, sumDy);
            gradBias_.Add(tile, groupAxes_, affine_.M(), sumDy);
            gradWeight_.Add(tile, groupAxes_, affine_.M(), sumDyXHat);
            if (step_.gradScale && affine_.Weight() != nullptr) {
                part_.MultiplyAdd(affine_.Weight(), sumDyXHat, nullptr, sumDyXHat);
            }
            if (step_.gradScale && affine_.Bias() != nullptr) {
                part_.MultiplyAdd(affine_.Bias(), sumDy, sumDyXHat, sumDyXHat);
            }
            gradScale_.Add(tile, groupAxes_, nullptr, sumDyXHat);
        }

        Part& part_;
        const NormGrad& step_;
        AffineRows affine_;
        int groupAxes_;
        ColumnSum sumDy_, sumDyXHat_;
        SummedGradient gradScale_, gradShift_, gradWeight_, gradBias_;
        Rows unrounded_;
    };
};

}  // namespace normkit
