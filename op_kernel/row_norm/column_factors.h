// Folds a batch's modulation and the affine parameters into one multiplier and one addend a column.
//
// With m = scaleOffset + scale: multiplier = m * gamma, and addend = m * beta + shift. Any of the four may
// be absent, and a factor that is left with nothing costs no pass.
#ifndef NK_ROW_NORM_COLUMN_FACTORS_H
#define NK_ROW_NORM_COLUMN_FACTORS_H

#include "../common/column_ops.h"
#include "parameters.h"
#include "row_schedule.h"
#include "vector_queue.h"

namespace nk {

// Work buffers that Build() may overwrite: `landing` has `landingRows` rows, `spare` at least one.
struct BorrowedBuffers {
    Floats landing;
    uint32_t landingRows;
    Floats spare;
};

class ColumnFactors {
public:
    __aicore__ inline ColumnFactors(const Parameters& parameters, float scaleOffset, const UnifiedBuffer& ub,
                                    const FactorLayout& layout)
        : parameters_(parameters),
          scaleOffset_(scaleOffset),
          multiplier_(ub.FloatsAt(layout.multiplier), layout.copies),
          addend_(ub.FloatsAt(layout.addend), layout.copies) {}

    __aicore__ inline bool HasMultiplier() const {
        return parameters_.scale.Present() || parameters_.gamma.Present();
    }
    __aicore__ inline bool HasAddend() const {
        return parameters_.shift.Present() || parameters_.beta.Present();
    }
    __aicore__ inline const ColumnVector& Multiplier() const { return multiplier_; }
    __aicore__ inline const ColumnVector& Addend() const { return addend_; }

    // `modulationAt` is where the batch's row of scale and shift starts.
    __aicore__ inline void Build(int64_t modulationAt, const Slice& slice,
                                 const BorrowedBuffers& borrowed) const {
        VectorQueue queue(borrowed.landing, borrowed.landingRows, slice.columns);
        queue.Push(parameters_.scale, modulationAt + slice.column);
        queue.Push(parameters_.beta, slice.parameterColumn);
        queue.Push(parameters_.gamma, slice.parameterColumn);
        queue.Push(parameters_.shift, modulationAt + slice.column);

        const Floats& multiplier = multiplier_.FirstRow();
        const Floats& addend = addend_.FirstRow();
        const bool modulated = parameters_.scale.Present();
        if (modulated) {
            queue.Pop(multiplier);
            Offset(multiplier, multiplier, scaleOffset_, slice.pitch);
        }
        if (parameters_.beta.Present()) {
            queue.Pop(addend);
            if (modulated) {
                Update<Op::kMul>(addend, multiplier, slice.pitch);
            }
        }
        if (parameters_.gamma.Present()) {
            PopInto<Op::kMul>(queue, multiplier, modulated, borrowed.spare, slice.pitch);
        }
        if (parameters_.shift.Present()) {
            PopInto<Op::kAdd>(queue, addend, parameters_.beta.Present(), borrowed.spare, slice.pitch);
        }
        if (HasMultiplier()) {
            multiplier_.Repeat(slice.pitch);
        }
        if (HasAddend()) {
            addend_.Repeat(slice.pitch);
        }
    }

    __aicore__ inline void Multiply(const Floats& data, const Tile& tile) const {
        if (HasMultiplier()) {
            multiplier_.Apply<Op::kMul>(data, data, tile);
        }
    }

    __aicore__ inline void Add(const Floats& data, const Tile& tile) const {
        if (HasAddend()) {
            addend_.Apply<Op::kAdd>(data, data, tile);
        }
    }

private:
    template <Op kOp>
    __aicore__ static inline void PopInto(VectorQueue& queue, const Floats& factor, bool started,
                                          const Floats& spare, uint32_t pitch) {
        queue.Pop(started ? spare : factor);
        if (started) {
            Update<kOp>(factor, spare, pitch);
        }
    }

    Parameters parameters_;
    float scaleOffset_;
    ColumnVector multiplier_;
    ColumnVector addend_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_COLUMN_FACTORS_H
