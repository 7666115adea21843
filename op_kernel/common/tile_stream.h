// Streams of tiles between global memory and float32 work buffers, overlapped with the arithmetic.
//
// A tile is converted out of its staging slot before any arithmetic, so even with one slot the next copy
// runs while the vector unit works. A second slot also covers the conversion itself.
#ifndef NK_COMMON_TILE_STREAM_H
#define NK_COMMON_TILE_STREAM_H

#include "global_array.h"

namespace nk {

// Staging slots that a producer pipe fills and a consumer pipe drains, in turn. Every slot starts free and
// is waited for at the end: a flag left set would hang the next kernel on this core.
template <HardEvent kFilled, HardEvent kDrained>
class SlotRing {
public:
    __aicore__ inline SlotRing(const UnifiedBuffer& ub, const Staging& staging)
        : memory_(ub.BytesAt(staging.offset)), slotBytes_(staging.slotBytes), slots_(staging.slots) {
        for (uint32_t slot = 0; slot < slots_; ++slot) {
            filled_[slot] = GetTPipePtr()->AllocEventID<kFilled>();
            drained_[slot] = GetTPipePtr()->AllocEventID<kDrained>();
            AscendC::SetFlag<kDrained>(drained_[slot]);
        }
    }

    __aicore__ inline ~SlotRing() {
        for (uint32_t slot = 0; slot < slots_; ++slot) {
            AscendC::WaitFlag<kDrained>(drained_[slot]);
            GetTPipePtr()->ReleaseEventID<kFilled>(filled_[slot]);
            GetTPipePtr()->ReleaseEventID<kDrained>(drained_[slot]);
        }
    }

    __aicore__ inline Bytes BeginFill() const {
        AscendC::WaitFlag<kDrained>(drained_[slot_]);
        return memory_[slot_ * slotBytes_];
    }

    __aicore__ inline void EndFill() const { AscendC::SetFlag<kFilled>(filled_[slot_]); }

    __aicore__ inline Bytes BeginDrain() const {
        AscendC::WaitFlag<kFilled>(filled_[slot_]);
        return memory_[slot_ * slotBytes_];
    }

    __aicore__ inline void EndDrain() {
        AscendC::SetFlag<kDrained>(drained_[slot_]);
        slot_ = slot_ + 1 == slots_ ? 0 : slot_ + 1;
    }

private:
    Bytes memory_;
    uint32_t slotBytes_;
    uint32_t slots_;
    uint32_t slot_ = 0;
    AscendC::TEventID filled_[kMaxStagingSlots] = {};
    AscendC::TEventID drained_[kMaxStagingSlots] = {};
};

class TileWriter {
public:
    __aicore__ inline TileWriter(const GlobalArray& array, const UnifiedBuffer& ub, const Staging& staging)
        : array_(array), ring_(ub, staging) {}

    __aicore__ inline void Put(const Floats& src, const Tile& tile) {
        array_.Narrow(ring_.BeginFill(), src, Lanes(tile));
        Send(tile);
    }

    // For a `src` that is not laid out as the tile is: `converter` fills the staging slot.
    template <class Converter>
    __aicore__ inline void Put(const Floats& src, const Tile& tile, const Converter& converter) {
        converter.Narrow(array_, ring_.BeginFill(), src, tile);
        Send(tile);
    }

private:
    __aicore__ inline void Send(const Tile& tile) {
        ring_.EndFill();
        array_.CopyOut(ring_.BeginDrain(), tile);
        ring_.EndDrain();
    }

    GlobalArray array_;
    SlotRing<HardEvent::V_MTE3, HardEvent::MTE3_V> ring_;
};

}  // namespace nk

#endif  // NK_COMMON_TILE_STREAM_H
