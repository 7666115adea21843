// The backward of a run of rows. With g = dy * multiplier,
//     grad_x = rstd * (g - mean(g) - x_hat * mean(g * x_hat)).
#pragma once

#include "row_passes.h"

namespace normkit::NK_TARGET {

template <class X, class Dy, int kRows>
class BackwardBlock {
public:
    NK_INLINE BackwardBlock(const BackwardRun& run, int64_t first) : run_(run), first_(first) {
        for (int i = 0; i < kRows; ++i) {
            mean_[i] = run.mean.data == nullptr ? 0 : *RowAt<float>(run.mean, first + i);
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
    template <bool kAlongRows, bool kAlongColumns>
    NK_INLINE void Reduce() {
        for (int64_t begin = 0; begin < run_.width; begin += kChunk) {
            Floats sumG[kRows] = {};
            Floats sumGXHat[kRows] = {};
            ForEachStep(
                begin, ChunkEnd(begin, run_.width), [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
                    const Step multiplier = Load(run_.multiplier + column);
                    Step sumDy = kAlongColumns ? Load(run_.sumDy + column) : Step{};
                    Step sumDyXHat = kAlongColumns ? Load(run_.sumDyXHat + column) : Step{};
#pragma GCC unroll 4
                    for (int i = 0; i < kRows; ++i) {
                        const Step dy = Load(RowAt<Dy>(run_.dy, first_ + i) + column, extent);
                        const Step dyXHat = dy * Inside(Deviation(i, column, extent), extent) * rstd_[i];
                        sumDy = sumDy + dy;
                        sumDyXHat = sumDyXHat + dyXHat;
                        if constexpr (kAlongRows) {
                            PrefetchStep(RowAt<X>(run_.gradX, first_ + i) + column);
                            sumG[i] = sumG[i] + dy.low * multiplier.low + dy.high * multiplier.high;
                            sumGXHat[i] =
                                sumGXHat[i] + dyXHat.low * multiplier.low + dyXHat.high * multiplier.high;
                        }
                    }
                    if constexpr (kAlongColumns) {
                        Store(run_.sumDy + column, sumDy);
                        Store(run_.sumDyXHat + column, sumDyXHat);
                    }
                });
#pragma GCC unroll 4
            for (int i = 0; i < kRows; ++i) {
                sumG_[i] += SumLanes(sumG[i]);
                sumGXHat_[i] += SumLanes(sumGXHat[i]);
            }
        }
    }

    NK_INLINE void WriteGradX() const {
        const double share = 1.0 / static_cast<double>(run_.width);
        float meanG[kRows];
        float slope[kRows];
        for (int i = 0; i < kRows; ++i) {
            meanG[i] = run_.mean.data == nullptr ? 0 : static_cast<float>(sumG_[i] * share);
            slope[i] = static_cast<float>(-sumGXHat_[i] * share * rstd_[i]);
        }
        ForEachStep(0, run_.width, [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
            const Step multiplier = Load(run_.multiplier + column);
#pragma GCC unroll 4
            for (int i = 0; i < kRows; ++i) {
                PrefetchStep(RowAt<X>(run_.x, first_ + i + kRows) + column);
                PrefetchStep(RowAt<Dy>(run_.dy, first_ + i + kRows) + column);
                const Step centredG =
                    Load(RowAt<Dy>(run_.dy, first_ + i) + column, extent) * multiplier - meanG[i];
                const Step gradX = (centredG + Deviation(i, column, extent) * slope[i]) * rstd_[i];
                Store(RowAt<X>(run_.gradX, first_ + i) + column, gradX, extent);
            }
        });
    }

    template <class Extent>
    [[nodiscard]] NK_INLINE Step Deviation(int i, int64_t column, Extent extent) const {
        return Load(RowAt<X>(run_.x, first_ + i) + column, extent) - mean_[i];
    }

    const BackwardRun& run_;
    int64_t first_;
    float mean_[kRows] = {};
    float rstd_[kRows] = {};
    double sumG_[kRows] = {};
    double sumGXHat_[kRows] = {};
};

template <class X, class Dy>
void BackwardRows(const BackwardRun& shared) {
    constexpr int kBlockRows = 2;
    const BackwardRun run = shared;  // A copy that no store can alias stays in registers.
    int64_t row = 0;
    for (; row + kBlockRows <= run.count; row += kBlockRows) {
        BackwardBlock<X, Dy, kBlockRows>(run, row).Run();
    }
    for (; row < run.count; ++row) {
        BackwardBlock<X, Dy, 1>(run, row).Run();
    }
}

}  // namespace normkit::NK_TARGET
