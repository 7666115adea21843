// out = the rows * activation(gate), and its gradient.
#pragma once

#include <cmath>
#include <mutex>
#include <optional>

#include "../part.h"

namespace normkit {

// An entry for each value of a 16-bit dtype, made at its first use. With AVX2 or less, working the
// exponential out for each element takes twice as long as the memory does.
inline const ActivationEntry* TableOf(const KernelTable& kernels, int32_t dtype, Activation activation) {
    constexpr int64_t kEntries = 1 << 16;
    constexpr int kActivations = 3;
    static ActivationEntry tables[2][kActivations][kEntries];
    static std::once_flag made[2][kActivations];
    if (dtype == kNkFloat32) {
        return nullptr;
    }
    ActivationEntry* table = tables[dtype - kNkFloat16][static_cast<int>(activation)];
    std::call_once(made[dtype - kNkFloat16][static_cast<int>(activation)], [&] {
        const bool isGelu = activation == Activation::kGeluTanh;
        for (int64_t index = 0; index < kEntries; ++index) {
            auto bits = static_cast<uint16_t>(index);
            const double gate =
                kernels.readOne[dtype]({reinterpret_cast<char*>(&bits), 0, 0, dtype, false}, 0);
            const double cubic = isGelu ? kGeluCubic * gate * gate : 0;
            const double linear = isGelu ? kGeluLinear : 1;
            const double share = 1 / (1 + std::exp(-gate * (linear + cubic)));
            const double ofShare = share / (1 + std::exp(gate * (linear + cubic))) * (linear + (3 * cubic));
            const bool isSigmoid = activation == Activation::kSigmoid;
            table[index] = {static_cast<float>(isSigmoid ? share : gate * share),
                            static_cast<float>(isSigmoid ? ofShare : share + (gate * ofShare))};
        }
    });
    return table;
}

struct Gating {
    Operand gate, out;
    Activation activation;

    void Declare(RowGrid& grid) {
        grid.Add(Use::kInput, {&gate});
        grid.Add(Use::kOutput, {&out});
    }

    class Worker {
    public:
        Worker(Part& part, const Gating& step, bool /*last*/)
            : part_(part),
              step_(step),
              table_(TableOf(part.context.Kernels(), step.gate.dtype, step.activation)) {}

        void Apply(const Tile& tile, const Rows& from) { Run(part_.kernels.gate, tile, from); }
        void Apply(const Tile& tile, const NormalisedRows& from) {
            Run(part_.kernels.gateNormalised, tile, from);
        }

    private:
        template <class From>
        void Run(const Pass<GatePass<From>>* byDtype, const Tile& tile, const From& from) {
            byDtype[step_.out.dtype](
                {from, {tile.Of(step_.gate), step_.activation, table_}, tile.Of(step_.out)},
                part_.ExtentOf(tile.rows));
        }

        Part& part_;
        const Gating& step_;
        const ActivationEntry* table_;
    };
};

// It gets out's gradient. With rstd it hands the gradient of x_hat * weight on, and without it writes gradX.
struct GatingGrad {
    Operand x, gate, rstd, weight, gradX, gradGate;
    Activation activation;

    void Declare(RowGrid& grid) {
        grid.Add(Use::kFactor, {&weight});
        grid.Add(Use::kInput, {&x, &gate, &rstd});
        // Streaming two outputs from one loop took up to ten times as long on Zen 3, where both lay at the
        // same place in their pages.
        grid.Add(Use::kOutput, {&gradX});
        grid.Add(rstd ? Use::kOutput : Use::kCachedOutput, {&gradGate});
    }

    class Worker {
    public:
        Worker(Part& part, const GatingGrad& step, bool last)
            : part_(part),
              step_(step),
              table_(TableOf(part.context.Kernels(), step.gate.dtype, step.activation)),
              handedOn_(last ? Rows{} : part.Scratch(kNkFloat32)) {
            if (step.rstd) {
                weight_.emplace(part, step.weight, step.weight ? 0 : 1);
            }
        }

        HandedOn Apply(const Tile& tile, const Rows& dy) {
            if (weight_) {
                weight_->MoveTo(tile);
            }
            part_.kernels.gateGrad[dy.dtype][step_.rstd ? 1 : 0](
                {{tile.Of(step_.gate), step_.activation, table_},
                 dy,
                 tile.Of(step_.x),
                 tile.Of(step_.rstd),
                 step_.rstd ? handedOn_ : tile.Of(step_.gradX),
                 tile.Of(step_.gradGate),
                 weight_ ? weight_->Values() : nullptr},
                part_.ExtentOf(tile.rows));
            return {handedOn_, dy};
        }

    private:
        Part& part_;
        const GatingGrad& step_;
        const ActivationEntry* table_;
        Rows handedOn_;
        std::optional<Factor> weight_;
    };
};

}  // namespace normkit
