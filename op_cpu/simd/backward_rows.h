// The backward of a run of rows. With g = dy * multiplier and d = x - mean,
//     grad_x = rstd * (g - mean(g) - d * rstd^2 * mean(g * d)).
#pragma once

#include "row_passes.h"

namespace normkit::NK_TARGET {

template <class X, class Dy>
class BackwardRow {
public:
    NK_INLINE BackwardRow(const BackwardRun& run, int64_t row)
        : run_(run),
          x_(RowAt<X>(run.x, row)),
          dy_(RowAt<Dy>(run.dy, row)),
          gradX_(RowAt<X>(run.gradX, row)),
          mean_(Centred() ? *RowAt<float>(run.mean, row) : 0),
          rstd_(*RowAt<float>(run.rstd, row)),
          nextX_(run.x, row, run.width),
          nextDy_(run.dy, row, run.width),
          nextGradX_(run.gradX, row, run.width) {}

    NK_INLINE void Run() {
        if (gradX_ == nullptr) {
            Reduce<false, true>();
            return;
        }
        if (run_.sumDy == nullptr) {
            Reduce<true, false>();
        } else {
            Reduce<true, true>();
        }
        WriteGradX();
    }

private:
    [[nodiscard]] NK_INLINE bool Centred() const { return run_.mean.data != nullptr; }

    // Without grad_x there is one pass, which must prefetch the inputs at twice the pace.
    template <bool kHasGradX>
    NK_INLINE void Prefetch() {
        nextX_.Advance();
        nextDy_.Advance();
        if constexpr (kHasGradX) {
            nextGradX_.Advance();
        } else {
            nextX_.Advance();
            nextDy_.Advance();
        }
    }

    template <bool kAlongRow, bool kAlongColumns>
    NK_INLINE void Reduce() {
        for (int64_t begin = 0; begin < run_.width; begin += kChunk) {
            Step sumG{};
            Step sumGD{};
            const auto add = [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
                const Step dy = Load(dy_ + column, extent);
                const Step dyD = dy * (Load(x_ + column, extent) - mean_);
                if constexpr (kAlongRow) {
                    const Step multiplier = Load(run_.multiplier + column);
                    sumG = sumG + dy * multiplier;
                    sumGD = sumGD + dyD * multiplier;
                }
                if constexpr (kAlongColumns) {
                    Store(run_.sumDy + column, Load(run_.sumDy + column) + dy);
                    Store(run_.sumDyXHat + column, Load(run_.sumDyXHat + column) + dyD * rstd_);
                }
            };
            ForEachStep(begin, ChunkEnd(begin, run_.width), add,
                        [&]() NK_INLINE_LAMBDA { Prefetch<kAlongRow>(); });
            sumG_ += SumLanes(sumG.low + sumG.high);
            sumGD_ += SumLanes(sumGD.low + sumGD.high);
        }
    }

    NK_INLINE void WriteGradX() {
        const float meanG = Centred() ? static_cast<float>(sumG_ * run_.perColumn) : 0;
        const auto slope = static_cast<float>(-sumGD_ * run_.perColumn * rstd_ * rstd_);
        // A lone centred element has no gradient, but a fused multiply-add would leave g's rounding error.
        const float factor = run_.width == 1 && Centred() ? 0 : rstd_;
        const auto write = [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
            const Step centredG = Load(dy_ + column, extent) * Load(run_.multiplier + column) - meanG;
            Store(gradX_ + column, (centredG + (Load(x_ + column, extent) - mean_) * slope) * factor, extent);
        };
        ForEachStep(0, run_.width, write, [&]() NK_INLINE_LAMBDA { Prefetch<true>(); });
    }

    const BackwardRun& run_;
    const X* x_;
    const Dy* dy_;
    X* gradX_;
    float mean_;
    float rstd_;
    Lookahead<X> nextX_;
    Lookahead<Dy> nextDy_;
    Lookahead<X> nextGradX_;
    double sumG_ = 0;
    double sumGD_ = 0;
};

template <class X, class Dy>
void BackwardRows(const BackwardRun& shared) {
    const BackwardRun run = shared;  // A copy that no store can alias stays in registers.
    for (int64_t row = 0; row < run.count; ++row) {
        BackwardRow<X, Dy>(run, row).Run();
    }
}

}  // namespace normkit::NK_TARGET
