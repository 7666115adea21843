// What each operator computes. Each takes totals along the axis and then applies them to every element:
//
//   FindShift  takes the maximum of a tile.
//   Shift      prepares the tile by that maximum, or by the final one if the tile is read a second time.
//   Sum        takes its sum.
//   Merge      adds the totals of another slice, and overwrites them.
//   Finish     turns the final totals into what Apply needs.
//   Apply      leaves the result in `values`.
#ifndef NK_SOFTMAX_FORMULAS_H
#define NK_SOFTMAX_FORMULAS_H

#include "axis_ops.h"

namespace nk {

struct Work {
    const AxisOps& ops;
    const Piece& piece;
    const Floats& values;
    const Floats& other;
    const Floats& temporary;
    bool isSlice;
};

// One or two arrays, `stride` floats apart. A gradient has no maximum.
struct Totals {
    Floats sum;
    uint32_t stride;

    __aicore__ inline Floats Maximum() const { return sum[stride]; }
    __aicore__ inline Totals From(uint32_t lane) const { return Totals{sum[lane], stride}; }
};

// exp(x - max) / sum, or (x - max) - log(sum). Adding the logarithm to a large maximum first would round
// it away.
//
// A NaN or +inf makes the sum NaN, and with it the whole row. A row of nothing but -inf comes
// out as inf - inf or 0 * inf.
template <bool kLog>
struct SoftmaxFormula {
    static constexpr uint32_t kArrays = kForwardTotalArrays;
    static constexpr bool kMeasuresOther = false;
    static constexpr bool kAppliesOther = false;

    __aicore__ static inline void FindShift(const Work& work, const Totals& totals) {
        work.ops.Reduce<Op::kMax>(totals.Maximum(), work.values, work.piece);
        if (work.isSlice) {
            // A slice of nothing but -inf then sums to 0. Its true maximum would give NaN, and spoil the
            // finite slices of its row.
            AscendC::Maxs(totals.Maximum(), totals.Maximum(), kLowestFloat,
                          static_cast<int32_t>(work.piece.results));
            AscendC::PipeBarrier<PIPE_V>();
        }
    }

    __aicore__ static inline void Sum(const Work& work, const Totals& totals) {
        if constexpr (kLog) {
            Exponentiate(work.temporary, work.values, work.piece.lanes);
        }
        work.ops.Reduce<Op::kAdd>(totals.sum, kLog ? work.temporary : work.values, work.piece);
    }

    __aicore__ static inline void Shift(const Work& work, const Totals& totals) {
        work.ops.Broadcast<Op::kSub>(work.values, totals.Maximum(), work.piece);
        if constexpr (!kLog) {
            Exponentiate(work.values, work.values, work.piece.lanes);
        }
    }

    __aicore__ static inline void Merge(const Totals& totals, const Totals& slice, const Floats& spare,
                                        uint32_t lanes) {
        const auto count = static_cast<int32_t>(lanes);
        const Floats factor = totals.Maximum();
        const Floats sliceFactor = slice.Maximum();
        AscendC::Max(spare, factor, sliceFactor, count);
        AscendC::PipeBarrier<PIPE_V>();
        AscendC::Sub(factor, factor, spare, count);
        AscendC::Sub(sliceFactor, sliceFactor, spare, count);
        AscendC::PipeBarrier<PIPE_V>();
        AscendC::Exp(factor, factor, count);
        Exponentiate(sliceFactor, sliceFactor, lanes);
        AscendC::Mul(totals.sum, totals.sum, factor, count);
        AscendC::Mul(slice.sum, slice.sum, sliceFactor, count);
        AscendC::PipeBarrier<PIPE_V>();
        AscendC::Add(totals.sum, totals.sum, slice.sum, count);
        Assign(totals.Maximum(), spare, lanes);
    }

    __aicore__ static inline void Finish(const Totals& totals, const Floats& spare, uint32_t lanes) {
        if constexpr (kLog) {
            AscendC::Ln(totals.sum, totals.sum, static_cast<int32_t>(lanes));
            AscendC::PipeBarrier<PIPE_V>();
        } else {
            // The chip's Reciprocal is good to about three digits only.
            Fill(spare, 1.0F, lanes);
            Compute<Op::kDiv>(totals.sum, spare, totals.sum, lanes);
        }
    }

    __aicore__ static inline void Apply(const Work& work, const Totals& totals) {
        work.ops.Broadcast<(kLog ? Op::kSub : Op::kMul)>(work.values, totals.sum, work.piece);
    }
};

// The gradients take one plain sum. `values` is the incoming gradient g, and `other` the forward's output.
struct GradientFormula {
    static constexpr uint32_t kArrays = kGradientTotalArrays;

    __aicore__ static inline void FindShift(const Work& /*work*/, const Totals& /*totals*/) {}
    __aicore__ static inline void Shift(const Work& /*work*/, const Totals& /*totals*/) {}

    __aicore__ static inline void Merge(const Totals& totals, const Totals& slice, const Floats& /*spare*/,
                                        uint32_t lanes) {
        Update<Op::kAdd>(totals.sum, slice.sum, lanes);
    }

    __aicore__ static inline void Finish(const Totals& /*totals*/, const Floats& /*spare*/,
                                         uint32_t /*lanes*/) {}
};

// s * (g - sum(g * s)). Multiplied out it would need no temporary, and lose the gradient of a peaked row.
struct SoftmaxGradFormula : GradientFormula {
    static constexpr bool kMeasuresOther = true;
    static constexpr bool kAppliesOther = true;

    __aicore__ static inline void Sum(const Work& work, const Totals& totals) {
        Compute<Op::kMul>(work.temporary, work.values, work.other, work.piece.lanes);
        work.ops.Reduce<Op::kAdd>(totals.sum, work.temporary, work.piece);
    }

    __aicore__ static inline void Apply(const Work& work, const Totals& totals) {
        work.ops.Broadcast<Op::kSub>(work.values, totals.sum, work.piece);
        Update<Op::kMul>(work.values, work.other, work.piece.lanes);
    }
};

// g - exp(x) * sum(g)
struct LogSoftmaxGradFormula : GradientFormula {
    static constexpr bool kMeasuresOther = false;
    static constexpr bool kAppliesOther = true;

    __aicore__ static inline void Sum(const Work& work, const Totals& totals) {
        work.ops.Reduce<Op::kAdd>(totals.sum, work.values, work.piece);
    }

    __aicore__ static inline void Apply(const Work& work, const Totals& totals) {
        Exponentiate(work.other, work.other, work.piece.lanes);
        work.ops.Broadcast<Op::kMul>(work.other, totals.sum, work.piece);
        Update<Op::kSub>(work.values, work.other, work.piece.lanes);
    }
};

// g - sum(g * x)
struct ConfusionSoftmaxGradFormula : GradientFormula {
    static constexpr bool kMeasuresOther = true;
    static constexpr bool kAppliesOther = false;

    __aicore__ static inline void Sum(const Work& work, const Totals& totals) {
        Update<Op::kMul>(work.other, work.values, work.piece.lanes);
        work.ops.Reduce<Op::kAdd>(totals.sum, work.other, work.piece);
    }

    __aicore__ static inline void Apply(const Work& work, const Totals& totals) {
        work.ops.Broadcast<Op::kSub>(work.values, totals.sum, work.piece);
    }
};

}  // namespace nk

#endif  // NK_SOFTMAX_FORMULAS_H
