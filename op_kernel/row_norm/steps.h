// The steps that a tiling key stands for.
#ifndef NK_ROW_NORM_STEPS_H
#define NK_ROW_NORM_STEPS_H

#include "steps/gating.h"
#include "steps/load.h"
#include "steps/modulation.h"
#include "steps/norm_grad.h"
#include "steps/rotation.h"

namespace nk {

// In place of Norm or NormGrad.
class NoNorm {
public:
    __aicore__ inline explicit NoNorm(const Workbench& /*bench*/) {}
    __aicore__ inline void Centre(const Floats& /*data*/, const Visit& /*visit*/) const {}
    __aicore__ inline void Normalise(const Floats& /*data*/, const Visit& /*visit*/) const {}
};

template <bool kFirst, class First, class Second>
struct Either {
    using Type = First;
};

template <class First, class Second>
struct Either<false, First, Second> {
    using Type = Second;
};

template <uint32_t kKey>
struct Steps {
    static constexpr bool kSliced = (kKey & kKeySliced) != 0;
    static constexpr bool kKeepsRows = (kKey & kKeyKeptRows) != 0;
    static constexpr bool kNormalises = (kKey & kKeyNoNorm) == 0;
    static constexpr bool kRotates = (kKey & kKeyRotation) != 0;
    static constexpr bool kGates = (kKey & kKeyGating) != 0;
    // Nothing is held or summed, so a sweep needs no opening or closing.
    static constexpr bool kOnlyGates = kGates && !kNormalises;
    static constexpr bool kShares = (kKey & (kKeyTokenModulation | kKeyResidual | kKeyRotation)) != 0;
    // A gated residual alone ends with its first step.
    static constexpr bool kStores = kNormalises || kRotates || kGates;

    using Load = typename Either<(kKey & kKeyResidual) != 0, ResidualLoad, PlainLoad>::Type;
    using Middle = typename Either<kNormalises, Norm<kSliced>, NoNorm>::Type;
    using MiddleGrad = typename Either<kNormalises, NormGrad<kSliced || kKeepsRows>, NoNorm>::Type;
    using Ungated = typename Either<kRotates, Rotation, Modulation<(kKey & kKeyTokenModulation) != 0>>::Type;
    using Store = typename Either<kGates, Gating, Ungated>::Type;

    __aicore__ static inline bool Measures(const Visit& visit) {
        return kNormalises && (!kSliced || visit.pass == kMeasurePass);
    }

    __aicore__ static inline bool Finishes(const Visit& visit) {
        return !kKeepsRows && (!kSliced || visit.pass == kFinishPass);
    }
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_H
