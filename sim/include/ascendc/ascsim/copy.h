// Copies between global memory and the Unified Buffer.
#pragma once

#include "debug.h"
#include "pipe.h"
#include "sync.h"
#include "vector.h"

namespace AscendC {

struct DataCopyParams {
    using Field = ascsim::Field<uint16_t>;

    DataCopyParams() {}
    DataCopyParams(Field count, Field len, Field srcStrideIn, Field dstStrideIn)
        : blockCount(count), blockLen(len), srcStride(srcStrideIn), dstStride(dstStrideIn) {}

    Field blockCount = 1;
    Field blockLen = 0;
    Field srcStride = 0;
    Field dstStride = 0;
};

struct DataCopyExtParams {
    using Field = ascsim::Field<uint32_t>;

    DataCopyExtParams() {}
    DataCopyExtParams(ascsim::Field<uint16_t> count, Field len, Field srcStrideIn, Field dstStrideIn,
                      uint32_t rsvIn)
        : blockCount(count), blockLen(len), srcStride(srcStrideIn), dstStride(dstStrideIn), rsv(rsvIn) {}

    ascsim::Field<uint16_t> blockCount = 1;
    Field blockLen = 0;
    Field srcStride = 0;
    Field dstStride = 0;
    uint32_t rsv = 0;
};

template <typename T>
struct DataCopyPadExtParams {
    using Field = ascsim::Field<uint8_t>;

    DataCopyPadExtParams() {}
    DataCopyPadExtParams(bool isPadValue, Field left, Field right, T padValue)
        : isPad(isPadValue), leftPadding(left), rightPadding(right), paddingValue(padValue) {}

    bool isPad = false;
    Field leftPadding = 0;
    Field rightPadding = 0;
    T paddingValue = 0;
};

struct DataCopyPadParams : DataCopyPadExtParams<uint64_t> {
    using DataCopyPadExtParams::DataCopyPadExtParams;
};

}  // namespace AscendC

namespace ascsim {

template <typename T, typename Params>
inline CopyShape ShapeOf(CopyForm form, const Params& params) {
    return {form, kElement<T>, params.blockCount, params.blockLen, params.srcStride, params.dstStride};
}

template <typename T>
inline CopyShape ShapeOf(int64_t count) {
    return {CopyForm::kCount, kElement<T>, 1, count, 0, 0};
}

template <typename T>
inline Padding PaddingOf(const AscendC::DataCopyPadExtParams<T>& params) {
    return {params.isPad, params.leftPadding, params.rightPadding, BitCast<uint64_t>(params.paddingValue)};
}

}  // namespace ascsim

namespace AscendC {

template <typename T>
inline void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, ascsim::Field<uint32_t> count,
                     ascsim::Site site = ascsim::Site()) {
    ascsim::CopyIn(AscsimRef(dst), AscsimRef(src), ascsim::ShapeOf<T>(count), {}, site);
}

template <typename T>
inline void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, ascsim::Field<uint32_t> count,
                     ascsim::Site site = ascsim::Site()) {
    ascsim::CopyOut(AscsimRef(dst), AscsimRef(src), ascsim::ShapeOf<T>(count), site);
}

template <typename T>
inline void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, ascsim::Field<uint32_t> count,
                     ascsim::Site site = ascsim::Site()) {
    ascsim::CopyLocal(AscsimRef(dst), AscsimRef(src), ascsim::ShapeOf<T>(count), site);
}

template <typename T>
inline void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params,
                     ascsim::Site site = ascsim::Site()) {
    const auto shape = ascsim::ShapeOf<T>(ascsim::CopyForm::kBlocks, params);
    ascsim::CopyIn(AscsimRef(dst), AscsimRef(src), shape, {}, site);
}

template <typename T>
inline void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params,
                     ascsim::Site site = ascsim::Site()) {
    ascsim::CopyOut(AscsimRef(dst), AscsimRef(src), ascsim::ShapeOf<T>(ascsim::CopyForm::kBlocks, params),
                    site);
}

template <typename T>
inline void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params,
                     ascsim::Site site = ascsim::Site()) {
    const auto shape = ascsim::ShapeOf<T>(ascsim::CopyForm::kBlocks, params);
    ascsim::CopyLocal(AscsimRef(dst), AscsimRef(src), shape, site);
}

template <typename T>
inline void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params,
                        const DataCopyPadParams& padParams, ascsim::Site site = ascsim::Site()) {
    const auto shape = ascsim::ShapeOf<T>(ascsim::CopyForm::kPadded16, params);
    ascsim::CopyIn(AscsimRef(dst), AscsimRef(src), shape, ascsim::PaddingOf(padParams), site);
}

template <typename T>
inline void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                        const DataCopyExtParams& params, const DataCopyPadExtParams<T>& padParams,
                        ascsim::Site site = ascsim::Site()) {
    const auto shape = ascsim::ShapeOf<T>(ascsim::CopyForm::kPadded32, params);
    ascsim::CopyIn(AscsimRef(dst), AscsimRef(src), shape, ascsim::PaddingOf(padParams), site);
}

template <typename T>
inline void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params,
                        ascsim::Site site = ascsim::Site()) {
    const auto shape = ascsim::ShapeOf<T>(ascsim::CopyForm::kPadded16, params);
    ascsim::CopyOut(AscsimRef(dst), AscsimRef(src), shape, site);
}

template <typename T>
inline void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                        const DataCopyExtParams& params, ascsim::Site site = ascsim::Site()) {
    const auto shape = ascsim::ShapeOf<T>(ascsim::CopyForm::kPadded32, params);
    ascsim::CopyOut(AscsimRef(dst), AscsimRef(src), shape, site);
}

template <typename T>
inline void SetAtomicAdd(ascsim::Site site = ascsim::Site()) {
    static_assert(ascsim::kElement<T>.type != ascsim::Type::kOther,
                  "SetAtomicAdd takes float, half, bfloat16_t, int8_t, int16_t or int32_t");
    ascsim::SetAtomicAdd(ascsim::kElement<T>, site);
}

inline void SetAtomicNone(ascsim::Site site = ascsim::Site()) {
    ascsim::SetAtomicAdd({ascsim::Type::kOther, 0}, site);
}

inline void InitSocState(ascsim::Site site = ascsim::Site()) {
    SetAtomicNone(site);
    SetMaskNorm(site);
    ResetMask(site);
}

// The software SyncAll. On the chip each core counts up in a block of gmWorkspace, and polls the others'.
template <bool isAIVOnly = true>
inline void SyncAll(const GlobalTensor<int32_t>& gmWorkspace, const LocalTensor<int32_t>& ubWorkspace,
                    int32_t usedCores = 0, ascsim::Site site = ascsim::Site()) {
    static_assert(isAIVOnly, "SyncAll<false> waits for cube cores, which a vector kernel does not start");
    constexpr int64_t kWords = ONE_BLK_SIZE / sizeof(int32_t);
    const int64_t cores = ascsim::BlockCount();
    if (usedCores != 0 && usedCores != cores) {
        ascsim::Fail(site, "usedCores == 0", "the simulator syncs all cores or none");
    }
    PipeBarrier<PIPE_ALL>(site);
    DataCopy(ubWorkspace[(cores - 1) * kWords], gmWorkspace[ascsim::BlockIndex() * kWords], kWords, site);
    PipeBarrier<PIPE_ALL>(site);
    ascsim::SoftSyncAll(ubWorkspace.GetValue((cores - 1) * kWords, site), site);
}

// Fills global memory from the Unified Buffer above TPipe's buffers. Like CANN's, it orders its own
// fill before its own copies, and nothing else.
template <typename T>
inline void InitOutput(GlobalTensor<T> dst, ascsim::Field<uint32_t> size, T value = 0,
                       ascsim::Site site = ascsim::Site()) {
    const LocalTensor<T> fill(ascsim::UnclaimedBuffer("InitOutput", site));
    constexpr uint32_t kMostPerCopy = MAX_REPEAT_TIMES * ONE_BLK_SIZE / sizeof(T);
    const int64_t step = fill.GetSize() < kMostPerCopy ? fill.GetSize() : kMostPerCopy;
    Duplicate(fill, value, step, site);
    const TEventID filled = GetTPipePtr(site)->FetchEventID(HardEvent::V_MTE3, site);
    SetFlag<HardEvent::V_MTE3>(filled, site);
    WaitFlag<HardEvent::V_MTE3>(filled, site);
    for (int64_t done = 0; done < size; done += step) {
        const int64_t count = size - done < step ? size - done : step;
        DataCopyPad(dst[done], fill, DataCopyExtParams(1, count * int64_t{sizeof(T)}, 0, 0, 0), site);
    }
}

}  // namespace AscendC
