// Between slabs and one value for each of their columns: reductions and broadcasts down the rows.
#ifndef NK_SOFTMAX_SLAB_OPS_H
#define NK_SOFTMAX_SLAB_OPS_H

#include "schedule.h"

namespace nk {

class SlabOps {
public:
    // `partial` has a repeat for each narrow slab.
    __aicore__ inline explicit SlabOps(const Floats& partial) : partial_(partial) {}

    // dst[slab, column] = the sum (kAdd) or maximum (kMax) of that column, whose rows are taken one after
    // another. See ResultPitch.
    template <Op kOp>
    __aicore__ inline void Reduce(const Floats& dst, const Floats& data, const Slabs& slabs) const {
        const bool isNarrow = slabs.resultPitch != slabs.pitch;
        const Floats results = isNarrow ? partial_ : dst;
        Fill(results, kOp == Op::kAdd ? 0.0F : kLowestFloat, slabs.count * slabs.resultPitch);
        Sweep<kOp, true>(data, results, slabs);
        if (isNarrow) {
            FinishNarrow<kOp>(dst, slabs);
        }
    }

    // data[slab, row, :] = data[slab, row, :] op values[slab, :]
    template <Op kOp>
    __aicore__ static inline void Broadcast(const Floats& data, const Floats& values, const Slabs& slabs) {
        Sweep<kOp, false>(data, values, slabs);
    }

private:
    // Reduces the two or four rows of each repeat of partial results, and gives each of them the outcome.
    template <Op kOp>
    __aicore__ inline void FinishNarrow(const Floats& dst, const Slabs& slabs) const {
        constexpr uint32_t kHalf = kRepeatFloats / 2;
        const auto repeats = static_cast<uint8_t>(slabs.count);
        if (slabs.pitch < kHalf) {
            Issue<kOp>(partial_, partial_, partial_[kHalf], uint64_t{kHalf}, repeats,
                       AscendC::BinaryRepeatParams());
            AscendC::PipeBarrier<PIPE_V>();
        }
        for (uint32_t lane = 0; lane < kRepeatFloats; lane += slabs.pitch) {
            Issue<kOp>(dst[lane], partial_, partial_[slabs.pitch], uint64_t{slabs.pitch}, repeats,
                       AscendC::BinaryRepeatParams());
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    // Pairs each row of each slab with that slab's results. The repeats of one instruction go down the rows,
    // across the slabs or along a row, whichever takes the fewest instructions.
    template <Op kOp, bool kReduces>
    __aicore__ static inline void Sweep(const Floats& data, const Floats& results, const Slabs& slabs) {
        const uint32_t width = slabs.resultPitch;
        const uint32_t rows = slabs.lanes / width;
        const uint32_t stripes = CeilDiv(width, kRepeatFloats);
        const bool goesAcross = GoesAcrossSlabs(slabs.count, stripes, slabs.lanes);
        uint32_t lane = 0;
        if (GoesDownRows(slabs.count, rows, width, goesAcross)) {
            for (uint32_t slab = 0; slab < slabs.count; ++slab) {
                Stripes<kOp, kReduces>(data[slab * slabs.lanes], results[slab * width], width, rows, width,
                                       0);
            }
            AscendC::PipeBarrier<PIPE_V>();
            lane = rows * width;
        }
        for (; lane < slabs.lanes; lane += width) {
            const uint32_t lanes = Smaller(width, slabs.lanes - lane);
            if (goesAcross) {
                Stripes<kOp, kReduces>(data[lane], results, lanes, slabs.count, slabs.lanes, width);
            } else {
                for (uint32_t slab = 0; slab < slabs.count; ++slab) {
                    const Floats row = data[slab * slabs.lanes + lane];
                    const Floats own = results[slab * width];
                    Issue<kOp>(kReduces ? own : row, row, own, static_cast<int32_t>(lanes));
                }
            }
            if (kReduces || lane + width >= slabs.lanes) {
                AscendC::PipeBarrier<PIPE_V>();
            }
        }
    }

    // An instruction for each 64 of `lanes`. A repeat may read what the one before it wrote only as the
    // second source, so the results are that.
    template <Op kOp, bool kReduces>
    __aicore__ static inline void Stripes(const Floats& data, const Floats& results, uint32_t lanes,
                                          uint32_t repeats, uint32_t dataStride, uint32_t resultStride) {
        const AscendC::BinaryRepeatParams strides(1, 1, 1,
                                                  (kReduces ? resultStride : dataStride) / kBlockFloats,
                                                  dataStride / kBlockFloats, resultStride / kBlockFloats);
        for (uint32_t lane = 0; lane < lanes; lane += kRepeatFloats) {
            const uint64_t mask = Smaller(lanes - lane, kRepeatFloats);
            Issue<kOp>(kReduces ? results[lane] : data[lane], data[lane], results[lane], mask,
                       static_cast<uint8_t>(repeats), strides);
        }
    }

    Floats partial_;
};

}  // namespace nk

#endif  // NK_SOFTMAX_SLAB_OPS_H
