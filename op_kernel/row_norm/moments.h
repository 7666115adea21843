// The mean and centred sum of squares of many rows, in a form that merges across slices of those rows.
#ifndef NK_ROW_NORM_MOMENTS_H
#define NK_ROW_NORM_MOMENTS_H

#include "../common/vector_ops.h"
#include "row_norm_tiling.h"

namespace nk {

// Four arrays, `stride` floats apart. The mean is pivot + offset: kept apart, the small corrections of
// later slices are not rounded away against a large mean.
class Moments {
public:
    __aicore__ inline Moments(const Floats& start, uint32_t stride)
        : squares(start),
          pivot(start[stride]),
          offset(start[2 * stride]),
          count(start[3 * stride]),
          stride_(stride) {}

    __aicore__ inline void Reset(uint32_t columns) const {
        Fill(count, CountAsFloat(columns), stride_);
        Fill(squares, 0.0F, (kMomentArrays - 1) * stride_);
    }

    // The same arrays, from one lane on.
    __aicore__ inline Moments From(uint32_t lane) const { return Moments(squares[lane], stride_); }

    __aicore__ inline void CopyFrom(const Moments& other, uint32_t lanes) const {
        for (uint32_t array = 0; array < kMomentArrays; ++array) {
            Assign(squares[array * stride_], other.squares[array * other.stride_], lanes);
        }
    }

    // The pairwise update of Chan, Golub and LeVeque. `other` is overwritten.
    __aicore__ inline void Absorb(const Moments& other, uint32_t lanes) const {
        const Floats& delta = other.pivot;
        Step<Op::kSub>(delta, delta, pivot, lanes);
        Step<Op::kSub>(other.offset, other.offset, offset, lanes);
        Step<Op::kAdd>(delta, delta, other.offset, lanes);

        const Floats& total = other.offset;
        Step<Op::kAdd>(total, count, other.count, lanes);
        const Floats& step = other.count;  // of the mean: delta * other.count / total
        Step<Op::kDiv>(step, step, total, lanes);
        Step<Op::kMul>(step, step, delta, lanes);
        Step<Op::kAdd>(offset, offset, step, lanes);

        Step<Op::kMul>(delta, delta, step, lanes);
        Step<Op::kMul>(delta, delta, count, lanes);
        Step<Op::kAdd>(other.squares, other.squares, delta, lanes);
        Step<Op::kAdd>(squares, squares, other.squares, lanes);
        Assign(count, total, lanes);
    }

    // Merges `groups` runs of `lanes` into the first, as a tree.
    __aicore__ inline void Fold(uint32_t groups, uint32_t lanes) const {
        while (groups > 1) {
            const uint32_t kept = CeilDiv(groups, 2U);
            Absorb(From(kept * lanes), (groups - kept) * lanes);
            groups = kept;
        }
    }

    Floats squares;
    Floats pivot;
    Floats offset;
    Floats count;

private:
    template <Op kOp>
    __aicore__ static inline void Step(const Floats& dst, const Floats& a, const Floats& b, uint32_t lanes) {
        Issue<kOp>(dst, a, b, static_cast<int32_t>(lanes));
        AscendC::PipeBarrier<PIPE_V>();
    }

    uint32_t stride_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_MOMENTS_H
