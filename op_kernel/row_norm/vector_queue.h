// Loads a few short vectors of one length through a borrowed work buffer: as many at once as it has rows,
// since each round trip leaves the vector unit idle.
#ifndef NK_ROW_NORM_VECTOR_QUEUE_H
#define NK_ROW_NORM_VECTOR_QUEUE_H

#include "../common/global_array.h"

namespace nk {

class VectorQueue {
public:
    __aicore__ inline VectorQueue(const Floats& landing, uint32_t landingRows, uint32_t columns)
        : landing_(landing), landingRows_(landingRows), columns_(columns), pitch_(PitchFor(columns)) {}

    // An absent array is passed over.
    __aicore__ inline void Push(const GlobalArray& array, int64_t offset) {
        if (array.Present()) {
            arrays_[pushed_] = &array;
            offsets_[pushed_++] = offset;
        }
    }

    __aicore__ inline void Pop(const Floats& dst) {
        if (popped_ % landingRows_ == 0) {
            Fence<HardEvent::V_MTE2>();
            for (uint32_t index = popped_; index < Smaller(pushed_, popped_ + landingRows_); ++index) {
                arrays_[index]->CopyIn(Slot(index), RowTile(offsets_[index], columns_));
            }
            Fence<HardEvent::MTE2_V>();
        }
        arrays_[popped_]->Widen(dst, Slot(popped_), pitch_);
        ++popped_;
    }

private:
    static constexpr uint32_t kCapacity = 4;

    __aicore__ inline Bytes Slot(uint32_t index) const {
        return landing_[index % landingRows_ * pitch_].ReinterpretCast<uint8_t>();
    }

    Floats landing_;
    uint32_t landingRows_;
    uint32_t columns_;
    uint32_t pitch_;
    const GlobalArray* arrays_[kCapacity] = {};
    int64_t offsets_[kCapacity] = {};
    uint32_t pushed_ = 0;
    uint32_t popped_ = 0;
};

}  // namespace nk

#endif  // NK_ROW_NORM_VECTOR_QUEUE_H
