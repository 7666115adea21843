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
        : count(start),
          pivot(start[stride]),
          offset(start[2 * stride]),
          squares(start[3 * stride]),
          stride_(stride) {}

    __aicore__ inline void Reset(uint32_t columns) const {
        Fill(count, CountAsFloat(columns), stride_);
        Fill(pivot, 0.0F, (kMomentArrays - 1) * stride_);
    }

    // The same arrays, from one lane on.
    __aicore__ inline Moments From(uint32_t lane) const { return Moments(count[lane], stride_); }

    __aicore__ inline void CopyFrom(const Moments& other, uint32_t lanes) const {
        for (uint32_t array = 0; array < kMomentArrays; ++array) {
            Assign(count[array * stride_], other.count[array * other.stride_], lanes);
        }
    }

    // The pairwise update of Chan, Golub and LeVeque. `other` is overwritten.
    __aicore__ inline void Absorb(const Moments& other, uint32_t lanes) const {
        const Floats& delta = other.pivot;
        Update<Op::kSub>(delta, pivot, lanes);
        Update<Op::kSub>(other.offset, offset, lanes);
        Update<Op::kAdd>(delta, other.offset, lanes);

        const Floats& total = other.offset;
        Compute<Op::kAdd>(total, count, other.count, lanes);
        const Floats& step = other.count;  // of the mean: delta * other.count / total
        Update<Op::kDiv>(step, total, lanes);
        Update<Op::kMul>(step, delta, lanes);
        Update<Op::kAdd>(offset, step, lanes);

        Update<Op::kMul>(delta, step, lanes);
        Update<Op::kMul>(delta, count, lanes);
        Update<Op::kAdd>(other.squares, delta, lanes);
        Update<Op::kAdd>(squares, other.squares, lanes);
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

    Floats count;
    Floats pivot;
    Floats offset;
    Floats squares;

private:
    uint32_t stride_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_MOMENTS_H
