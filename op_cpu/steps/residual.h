// total = x + gate * y, and its gradient.
#pragma once

#include "../column_sum.h"

namespace normkit {

struct Residual {
    Operand y, gate, total;

    void Declare(RowGrid& grid) {
        grid.Add(Use::kInput, {&y});
        grid.Add(Use::kFactor, {&gate});
        grid.Add(Use::kOutput, {&total});
    }

    class Worker {
    public:
        Worker(Part& part, const Residual& step, bool last)
            : part_(part),
              step_(step),
              gate_(part, step.gate, step.gate ? 0 : 1),
              copy_(!last && step.total.streamed ? part.Scratch(step.total.dtype) : Rows{}) {}

        // The next step gets the total as it was stored, from a copy if that has bypassed the cache.
        Rows Apply(const Tile& tile, const Rows& x) {
            gate_.MoveTo(tile);
            const Rows total = tile.Of(step_.total);
            part_.kernels.residual[x.dtype][step_.y.dtype](
                {x, tile.Of(step_.y), total, copy_, gate_.Values()}, part_.ExtentOf(tile.rows));
            return copy_.data == nullptr ? total : copy_;
        }

    private:
        Part& part_;
        const Residual& step_;
        Factor gate_;
        Rows copy_;
    };
};

// It gets total's gradient. y is needed only for gradGate.
struct ResidualGrad {
    Operand y, gate, gradY, gradGate;

    void Declare(RowGrid& grid) {
        if (!gradGate) {
            y = {};
        }
        grid.Add(Use::kInput, {&y});
        grid.Add(Use::kFactor, {&gate});
        grid.Add(Use::kOutput, {&gradY});
        grid.Add(Use::kSum, {&gradGate});
    }

    class Worker {
    public:
        Worker(Part& part, const ResidualGrad& step, bool /*last*/)
            : part_(part),
              step_(step),
              gate_(part, step.gate, step.gate ? 0 : 1),
              gradGate_(part, step.gradGate) {}

        Rows Apply(const Tile& tile, const Rows& grad) {
            gate_.MoveTo(tile);
            part_.kernels.residualGrad[grad.dtype][step_.y ? step_.y.dtype : step_.gradY.dtype](
                {grad, tile.Of(step_.y), tile.Of(step_.gradY), gate_.Values(), gradGate_.Recent(tile.rows)},
                part_.ExtentOf(tile.rows));
            gradGate_.EndTile(tile);
            return grad;
        }

    private:
        Part& part_;
        const ResidualGrad& step_;
        Factor gate_;
        SummedGradient gradGate_;
    };
};

}  // namespace normkit
