// In the dense layout several rows of the axis lie side by side, and each has totals of its own. They start
// at any lane, which only Gather can reach.
#ifndef NK_SOFTMAX_SIDE_BY_SIDE_H
#define NK_SOFTMAX_SIDE_BY_SIDE_H

#include "../common/vector_ops.h"
#include "softmax_tiling.h"

namespace nk {

class SideBySide {
public:
    __aicore__ inline SideBySide(const SoftmaxTiling& tiling, const UnifiedBuffer& ub)
        : rows_(tiling.partition.abreast),
          columns_(tiling.partition.columns.step),
          ownOffsets_(ub.FloatsAt(tiling.layout.offsets).ReinterpretCast<int32_t>()),
          columnOffsets_(ownOffsets_[tiling.layout.resultLanes]),
          isUsed_(tiling.partition.layout == AxisLayout::kDense) {}

    __aicore__ inline bool IsUsed() const { return isUsed_; }
    __aicore__ inline uint32_t Rows() const { return rows_; }
    __aicore__ inline uint32_t Columns() const { return columns_; }

    // Lists, in bytes, the offset of each lane and that of its column in the first row. A barrier must
    // follow.
    __aicore__ inline void ListOffsets(const Floats& spare) const {
        constexpr int32_t kBytes = sizeof(float);
        const auto lanes = static_cast<int32_t>(rows_ * columns_);
        const auto rowBytes = static_cast<int32_t>(columns_) * kBytes;
        CountUp(spare, lanes, kBytes);
        AscendC::Cast(ownOffsets_, spare, AscendC::RoundMode::CAST_RINT, lanes);
        AscendC::PipeBarrier<PIPE_V>();
        // Half a lane more keeps a rounded quotient from falling into the row before.
        Offset(spare, spare, 0.5F * kBytes, lanes);
        Scale(spare, spare, 1.0F / static_cast<float>(rowBytes), lanes);
        AscendC::Cast(columnOffsets_, spare, AscendC::RoundMode::CAST_FLOOR, lanes);
        AscendC::PipeBarrier<PIPE_V>();
        AscendC::Muls(columnOffsets_, columnOffsets_, -rowBytes, lanes);
        AscendC::PipeBarrier<PIPE_V>();
        AscendC::Add(columnOffsets_, columnOffsets_, ownOffsets_, lanes);
    }

    // dst = `count` rows of src, from row `first` on.
    __aicore__ inline void TakeRows(const Floats& dst, const Floats& src, uint32_t first,
                                    uint32_t count) const {
        AscendC::Gather(dst, src, ownOffsets_.ReinterpretCast<uint32_t>(),
                        static_cast<uint32_t>(first * columns_ * sizeof(float)), count * columns_);
        AscendC::PipeBarrier<PIPE_V>();
    }

    __aicore__ inline void RepeatFirstRow(const Floats& data, const Floats& spare) const {
        Assign(spare, data, columns_);
        AscendC::Gather(data, spare, columnOffsets_.ReinterpretCast<uint32_t>(), 0, rows_ * columns_);
        AscendC::PipeBarrier<PIPE_V>();
    }

private:
    uint32_t rows_;
    uint32_t columns_;
    AscendC::LocalTensor<int32_t> ownOffsets_;
    AscendC::LocalTensor<int32_t> columnOffsets_;
    bool isUsed_;
};

}  // namespace nk

#endif  // NK_SOFTMAX_SIDE_BY_SIDE_H
