// Between slabs and one value for each of their columns: reductions and broadcasts down the rows.
#ifndef NK_SOFTMAX_SLAB_OPS_H
#define NK_SOFTMAX_SLAB_OPS_H

#include "schedule.h"

namespace nk {

class SlabOps {
public:
    // `partial` has a repeat for each narrow slab.
    __aicore__ inline explicit SlabOps(const Floats& partial) : partial_(partial) {}

    // dst[slab, column] = the sum (kAdd) or maximum (kMax) of that column. See ResultPitch.
    template <Op kOp>
    __aicore__ inline void Reduce(const Floats& dst, const Floats& data, const Slabs& slabs) const {
        const uint32_t slabLanes = slabs.rows * slabs.pitch;
        const uint32_t width = ResultPitch(slabs.pitch);
        const Runs results{width == slabs.pitch ? dst : partial_, width};
        const Runs rows{data, slabLanes};
        uint32_t done = 0;
        // Starting from the first two rows saves a pass, unless it takes an instruction for each slab.
        if (slabLanes >= 2 * width && (slabs.count == 1 || FitsStride(slabLanes))) {
            Combine<kOp>(results, rows, rows.From(width), slabs.count, width);
            done = 2 * width;
        } else {
            Fill(results.start, kOp == Op::kAdd ? 0.0F : kLowestFloat, slabs.count * width);
        }
        Sweep<kOp, true>(rows.From(done), results, slabs.count, slabLanes - done);
        if (width != slabs.pitch) {
            FinishNarrow<kOp>(dst, slabs);
        }
    }

    // data[slab, row, :] = data[slab, row, :] op values[slab, :]
    template <Op kOp>
    __aicore__ static inline void Broadcast(const Floats& data, const Floats& values, const Slabs& slabs) {
        const uint32_t slabLanes = slabs.rows * slabs.pitch;
        Sweep<kOp, false>(Runs{data, slabLanes}, Runs{values, ResultPitch(slabs.pitch)}, slabs.count,
                          slabLanes);
    }

private:
    // Runs of lanes, `stride` apart.
    struct Runs {
        Floats start;
        uint32_t stride;

        __aicore__ inline Runs From(uint32_t lane) const { return Runs{start[lane], stride}; }
        __aicore__ inline Floats At(uint32_t index) const { return start[index * stride]; }
    };

    // Reduces the two or four rows of each repeat of partial results, and gives each of them the outcome.
    template <Op kOp>
    __aicore__ inline void FinishNarrow(const Floats& dst, const Slabs& slabs) const {
        constexpr uint32_t kHalf = kRepeatFloats / 2;
        const Runs partial{partial_, kRepeatFloats};
        if (slabs.pitch < kHalf) {
            Combine<kOp>(partial, partial, partial.From(kHalf), slabs.count, kHalf);
        }
        for (uint32_t lane = 0; lane < kRepeatFloats; lane += slabs.pitch) {
            Combine<kOp>(Runs{dst[lane], kRepeatFloats}, partial, partial.From(slabs.pitch), slabs.count,
                         slabs.pitch);
        }
    }

    // Pairs `lanes` of each slab with its results, a run of results.stride at a time: all slabs together or
    // one after another, whichever takes fewer instructions.
    template <Op kOp, bool kReduces>
    __aicore__ static inline void Sweep(const Runs& data, const Runs& results, uint32_t count,
                                        uint32_t lanes) {
        const uint32_t width = results.stride;
        const uint32_t rows = lanes / width;
        uint32_t lane = 0;
        if (count * Instructions(rows, width, width) < rows * Instructions(count, width, data.stride)) {
            for (uint32_t slab = 0; slab < count; ++slab) {
                Pair<kOp, kReduces>(Runs{data.At(slab), width}, Runs{results.At(slab), 0}, rows, width);
            }
            lane = rows * width;
        }
        for (; lane < lanes; lane += width) {
            Pair<kOp, kReduces>(data.From(lane), results, count, Smaller(width, lanes - lane));
        }
    }

    // A repeat may read what the one before it wrote only as the second source, so the results are that.
    template <Op kOp, bool kReduces>
    __aicore__ static inline void Pair(const Runs& data, const Runs& results, uint32_t count,
                                       uint32_t lanes) {
        Combine<kOp>(kReduces ? results : data, data, results, count, lanes);
    }

    __aicore__ static inline bool FitsStride(uint32_t lanes) {
        return lanes / kBlockFloats <= kMaxStrideBlocks;
    }

    // One for each run, or one for each stripe of 64 lanes down all of them.
    __aicore__ static inline uint32_t Instructions(uint32_t count, uint32_t lanes, uint32_t stride) {
        return FitsStride(stride) ? Smaller(count, CeilDiv(lanes, kRepeatFloats)) : count;
    }

    // dst = a op b, on `count` runs. If the stride of `a` fits its field, so do the others.
    template <Op kOp>
    __aicore__ static inline void Combine(const Runs& dst, const Runs& a, const Runs& b, uint32_t count,
                                          uint32_t lanes) {
        if (Instructions(count, lanes, a.stride) == count) {
            for (uint32_t index = 0; index < count; ++index) {
                Compute<kOp>(dst.At(index), a.At(index), b.At(index), lanes);
            }
            return;
        }
        const AscendC::BinaryRepeatParams strides(1, 1, 1, dst.stride / kBlockFloats, a.stride / kBlockFloats,
                                                  b.stride / kBlockFloats);
        for (uint32_t lane = 0; lane < lanes; lane += kRepeatFloats) {
            const uint64_t mask = Smaller(lanes - lane, kRepeatFloats);
            Issue<kOp>(dst.start[lane], a.start[lane], b.start[lane], mask, static_cast<uint8_t>(count),
                       strides);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    Floats partial_;
};

}  // namespace nk

#endif  // NK_SOFTMAX_SLAB_OPS_H
