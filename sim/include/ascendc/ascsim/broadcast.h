// Broadcast, the one high-level call here, for one or two axes of 16-bit and 32-bit types. It issues the same
// kinds of instruction as CANN's, with the same strides, so that it takes about as long.
#pragma once

#include "debug.h"
#include "gather.h"
#include "pipe.h"
#include "sync.h"

namespace AscendC {
namespace AscsimDetail {

// Or with zero writes one block of the row to eight rows in each repeat. Longer rows go one at a time.
inline void RepeatRow(const LocalTensor<uint16_t>& dst, const LocalTensor<uint16_t>& row,
                      const LocalTensor<uint16_t>& zero, int64_t rows, int64_t blocks, ascsim::Site site) {
    constexpr int64_t kLanes = ONE_BLK_SIZE / sizeof(uint16_t);
    Duplicate<uint16_t>(zero, 0, kLanes, site);
    PipeBarrier<PIPE_V>(site);
    const int64_t step = blocks < MAX_REPEAT_TIMES ? DEFAULT_BLK_NUM : 1;
    for (int64_t done = dst.GetPhyAddr() == row.GetPhyAddr() ? 1 : 0; done < rows; done += step) {
        const auto target = dst[done * blocks * kLanes];
        if (step == 1) {
            SetMaskCount(site);
            uint64_t count[] = {static_cast<uint64_t>(blocks * kLanes), 0};
            Or(target, row, zero, count, 1, {1, 1, 0, 8, 8, 0}, site);
        } else {
            const uint64_t lanes = Std::min(step, rows - done) * kLanes;
            Or(target, row, zero, lanes, blocks, BinaryRepeatParams(blocks, 0, 0, 1, 1, 0), site);
        }
    }
}

// Brcb makes a block of each element, and Copy a row of each block. GatherMask closes up ragged rows.
template <typename T>
inline void RepeatColumn(const LocalTensor<T>& dst, const LocalTensor<T>& column,
                         const LocalTensor<T>& scratch, int64_t rows, int64_t width, ascsim::Site site) {
    constexpr int64_t kLanes = ONE_BLK_SIZE / sizeof(T);
    const int64_t blocks = DivCeil(width, kLanes);
    const bool isRagged = width % kLanes != 0;
    const int64_t fitting = scratch.GetSize() / kLanes / (isRagged ? 1 + blocks : 1);
    const int64_t step = Std::min<int64_t>(fitting, MAX_REPEAT_TIMES) / kLanes * kLanes;
    if (step == 0) {
        ascsim::Fail(site, "sharedTmpBuffer is large enough");
    }
    for (int64_t done = 0; done < rows; done += step) {
        const int64_t count = Std::min(step, rows - done);
        const auto spread = isRagged ? scratch[step * kLanes] : dst[done * width];
        Brcb(scratch, column[done], DivCeil(count, DEFAULT_BLK_NUM), {}, site);
        PipeBarrier<PIPE_V>(site);
        SetMaskCount(site);
        const uint64_t lanes[] = {static_cast<uint64_t>(blocks * kLanes), 0};
        Copy(spread, scratch, lanes, count, CopyRepeatParams(1, 0, blocks, 1), site);
        PipeBarrier<PIPE_V>(site);
        if (isRagged) {
            constexpr uint8_t kEveryLane = 7;
            uint64_t kept = 0;
            GatherMask(dst[done * width], spread, kEveryLane, true, width,
                       GatherMaskParams(1, count, blocks, 0), kept, site);
        }
    }
}

}  // namespace AscsimDetail

template <typename T, int32_t dim, int32_t axis, bool isReuseSource = false>
inline void Broadcast(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t dstShape[dim],
                      const uint32_t srcShape[dim], const LocalTensor<uint8_t>& sharedTmpBuffer,
                      ascsim::Site site = ascsim::Site()) {
    static_assert(0 <= axis && axis < dim && dim <= 2, "Broadcast takes one or two axes");
    const uint32_t rows = dim == 2 ? dstShape[0] : 1;
    const uint32_t width = dstShape[dim - 1];
    const uint32_t sourceSize = (dim == 2 ? srcShape[0] : 1) * srcShape[dim - 1];
    if (sourceSize == rows * width) {
        SetMaskCount(site);
        const uint64_t count[] = {sourceSize, 0};
        Copy(dst, src, count, 1, {1, 1, 8, 8}, site);
    } else if (sourceSize == 1) {
        const TEventID ready = GetTPipePtr(site)->FetchEventID(HardEvent::V_S, site);
        SetFlag<HardEvent::V_S>(ready, site);
        WaitFlag<HardEvent::V_S>(ready, site);
        Duplicate(dst, src.GetValue(0, site), rows * width, site);
    } else if (axis == 1) {
        AscsimDetail::RepeatColumn(dst, src, sharedTmpBuffer.ReinterpretCast<T>(), rows, width, site);
    } else if (width * sizeof(T) % ONE_BLK_SIZE == 0) {
        AscsimDetail::RepeatRow(
            dst.template ReinterpretCast<uint16_t>(), src.template ReinterpretCast<uint16_t>(),
            sharedTmpBuffer.ReinterpretCast<uint16_t>(), rows, width * sizeof(T) / ONE_BLK_SIZE, site);
    } else {
        ascsim::Fail(site, "a row is a whole number of blocks");
    }
    PipeBarrier<PIPE_V>(site);
    SetMaskNorm(site);
    ResetMask(site);
}

template <typename T, int32_t dim, int32_t axis, bool isReuseSource = false>
inline void Broadcast(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t dstShape[dim],
                      const uint32_t srcShape[dim], ascsim::Site site = ascsim::Site()) {
    const LocalTensor<uint8_t> scratch(ascsim::UnclaimedBuffer("Broadcast", site));
    Broadcast<T, dim, axis>(dst, src, dstShape, srcShape, scratch, site);
}

}  // namespace AscendC

// The older spelling. A function that forwards would be blamed in place of its caller.
#define BroadCast Broadcast
