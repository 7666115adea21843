// out = the rows * activation(gate), and its gradient.
#pragma once

#include <optional>

#include "../part.h"

namespace normkit {

struct Gating {
    Operand gate, out;
    Activation activation;

    void Declare(RowGrid& grid) {
        grid.Add(Use::kInput, {&gate});
        grid.Add(Use::kOutput, {&out});
    }

    class Worker {
    public:
        Worker(Part& part, const Gating& step, bool /*last*/) : part_(part), step_(step) {}

        void Apply(const Tile& tile, const Rows& from) { Run(part_.kernels.gate, tile, from); }
        void Apply(const Tile& tile, const NormalisedRows& from) {
            Run(part_.kernels.gateNormalised, tile, from);
        }

    private:
        template <class From>
        void Run(const Pass<GatePass<From>>* byDtype, const Tile& tile, const From& from) {
            byDtype[step_.out.dtype]({from, tile.Of(step_.gate), tile.Of(step_.out), step_.activation},
                                     part_.ExtentOf(tile.rows));
        }

        Part& part_;
        const Gating& step_;
    };
};

// It gets out's gradient. With rstd it hands the gradient of x_hat * weight on, and without it writes gradX.
struct GatingGrad {
    Operand x, gate, rstd, weight, gradX, gradGate;
    Activation activation;

    void Declare(RowGrid& grid) {
        grid.Add(Use::kFactor, {&weight});
        grid.Add(Use::kInput, {&x, &gate, &rstd});
        grid.Add(Use::kOutput, {&gradX, &gradGate});
    }

    class Worker {
    public:
        Worker(Part& part, const GatingGrad& step, bool last)
            : part_(part), step_(step), handedOn_(last ? Rows{} : part.Scratch(kNkFloat32)) {
            if (step.rstd) {
                weight_.emplace(part, step.weight, step.weight ? 0 : 1);
            }
        }

        Rows Apply(const Tile& tile, const Rows& dy) {
            if (weight_) {
                weight_->MoveTo(tile);
            }
            part_.kernels.gateGrad[dy.dtype][step_.rstd ? 1 : 0](
                {dy, tile.Of(step_.x), tile.Of(step_.gate), tile.Of(step_.rstd),
                 step_.rstd ? handedOn_ : tile.Of(step_.gradX), tile.Of(step_.gradGate),
                 weight_ ? weight_->Values() : nullptr, step_.activation},
                part_.ExtentOf(tile.rows));
            return handedOn_;
        }

    private:
        Part& part_;
        const GatingGrad& step_;
        Rows handedOn_;
        std::optional<Factor> weight_;
    };
};

}  // namespace normkit
