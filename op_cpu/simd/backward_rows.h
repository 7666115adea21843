// The backward of a run of rows. With g = dy * multiplier and d = x - mean,
//     grad_x = rstd * (g - mean(g) - d * rstd^2 * mean(g * d)).
#pragma once

#include "row_passes.h"

namespace normkit::NK_TARGET {

// The rows of a block share each load and store of the float32 buffers.
template <class X, class Dy, int kRows>
class BackwardBlock {
public:
    NK_INLINE BackwardBlock(const BackwardRun& run, int64_t first) : run_(run), first_(first) {
#pragma GCC unroll 2
        for (int i = 0; i < kRows; ++i) {
            mean_[i] = Centred() ? *RowAt<float>(run.mean, first + i) : 0;
            rstd_[i] = *RowAt<float>(run.rstd, first + i);
        }
    }

    NK_INLINE void Run() {
        if (run_.gradX.data == nullptr) {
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
    // Prefetches one pass's half of the next block.
    struct Prefetcher {
        Lookahead<X> x;
        Lookahead<Dy> dy;
        Lookahead<X> gradX;

        NK_INLINE void operator()() {
#pragma GCC unroll 2
            for (int i = 0; i < kRows; ++i) {
                x.Advance();
                dy.Advance();
                gradX.Advance();
            }
        }
    };

    [[nodiscard]] NK_INLINE Prefetcher PrefetcherFor(int pass) const {
        const int64_t row = kRows == 2 ? first_ + 1 + pass : first_;
        const int64_t column = kRows == 2 ? 0 : pass * (run_.width / 2);
        // An absent grad_x is replaced by x, since prefetching unmapped memory is slow.
        const Rows gradX = run_.gradX.data == nullptr ? run_.x : run_.gradX;
        return {{run_.x, row, run_.width, column},
                {run_.dy, row, run_.width, column},
                {gradX, row, run_.width, column}};
    }

    [[nodiscard]] NK_INLINE bool Centred() const { return run_.mean.data != nullptr; }

    template <bool kAlongRows, bool kAlongColumns>
    NK_INLINE void Reduce() {
        Prefetcher prefetch = PrefetcherFor(0);
        for (int64_t begin = 0; begin < run_.width; begin += kChunk) {
            Floats sumG[kRows] = {};
            Floats sumGD[kRows] = {};
            const auto add = [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
                const Step multiplier = Load(run_.multiplier + column);
                Step sumDy = kAlongColumns ? Load(run_.sumDy + column) : Step{};
                Step sumDyXHat = kAlongColumns ? Load(run_.sumDyXHat + column) : Step{};
#pragma GCC unroll 2
                for (int i = 0; i < kRows; ++i) {
                    const Step dy = Load(RowAt<Dy>(run_.dy, first_ + i) + column, extent);
                    const Step dyD = dy * (Load(RowAt<X>(run_.x, first_ + i) + column, extent) - mean_[i]);
                    sumDy = sumDy + dy;
                    sumDyXHat = sumDyXHat + dyD * rstd_[i];
                    if constexpr (kAlongRows) {
                        sumG[i] = sumG[i] + dy.low * multiplier.low + dy.high * multiplier.high;
                        sumGD[i] = sumGD[i] + dyD.low * multiplier.low + dyD.high * multiplier.high;
                    }
                }
                if constexpr (kAlongColumns) {
                    Store(run_.sumDy + column, sumDy);
                    Store(run_.sumDyXHat + column, sumDyXHat);
                }
            };
            ForEachStep(begin, ChunkEnd(begin, run_.width), add, prefetch);
#pragma GCC unroll 2
            for (int i = 0; i < kRows; ++i) {
                sumG_[i] += SumLanes(sumG[i]);
                sumGD_[i] += SumLanes(sumGD[i]);
            }
        }
    }

    // As g * ofG + x * ofX + constant. Leaving x uncentred here errs no more than the saved mean's rounding.
    NK_INLINE void WriteGradX() const {
        float ofG[kRows];
        float ofX[kRows];
        float constant[kRows];
#pragma GCC unroll 2
        for (int i = 0; i < kRows; ++i) {
            // A lone centred element has no gradient, but the sum below would leave rounding errors.
            ofG[i] = run_.width == 1 && Centred() ? 0 : rstd_[i];
            const double factor = ofG[i] * run_.perColumn;
            ofX[i] = static_cast<float>(-sumGD_[i] * rstd_[i] * rstd_[i] * factor);
            constant[i] =
                Centred() ? static_cast<float>(-(sumG_[i] * factor) - (double{ofX[i]} * mean_[i])) : 0;
        }
        const auto write = [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
            const Step multiplier = Load(run_.multiplier + column);
#pragma GCC unroll 2
            for (int i = 0; i < kRows; ++i) {
                const Step g = Load(RowAt<Dy>(run_.dy, first_ + i) + column, extent) * multiplier;
                const Step rest = Load(RowAt<X>(run_.x, first_ + i) + column, extent) * ofX[i] + constant[i];
                Store(RowAt<X>(run_.gradX, first_ + i) + column, g * ofG[i] + rest, extent);
            }
        };
        ForEachStep(0, run_.width, write, PrefetcherFor(1));
    }

    const BackwardRun& run_;
    int64_t first_;
    float mean_[kRows] = {};
    float rstd_[kRows] = {};
    double sumG_[kRows] = {};
    double sumGD_[kRows] = {};
};

// Rows of float32 are bound by memory and gain nothing from blocks of two, which double the code.
template <class X, class Dy, bool kInTwos = false>
void BackwardRows(const BackwardRun& shared) {
    const BackwardRun run = shared;  // A copy that no store can alias stays in registers.
    int64_t row = 0;
    if constexpr (kInTwos) {
        for (; row + 2 <= run.count; row += 2) {
            BackwardBlock<X, Dy, 2>(run, row).Run();
        }
    }
    for (; row < run.count; ++row) {
        BackwardBlock<X, Dy, 1>(run, row).Run();
    }
}

}  // namespace normkit::NK_TARGET
