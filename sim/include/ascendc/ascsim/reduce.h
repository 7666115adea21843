// Reductions. CANN's argument order differs between the block and whole forms, and so does this.
#pragma once

#include "vector.h"

namespace ascsim {

template <typename T>
inline VectorCall Reduction(Op op, const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<T>& src,
                            const Lanes& lanes, int64_t dstRepStride, int64_t srcBlkStride,
                            int64_t srcRepStride, ReduceLayout layout = ReduceLayout::kValue) {
    RequireFloating<T>();
    VectorCall call{op, lanes, Strided(dst, 1, dstRepStride), Strided(src, srcBlkStride, srcRepStride)};
    call.layout = layout;
    return call;
}

}  // namespace ascsim

#define ASCSIM_BLOCK_REDUCE(Name)                                                                          \
    template <typename T, bool isSetMask = true>                                                           \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, ascsim::Count repeatTime,       \
                     ascsim::ConstMask mask, ascsim::Count dstRepStride, ascsim::Count srcBlkStride,       \
                     ascsim::Count srcRepStride, ascsim::Site site = ascsim::Site()) {                     \
        const auto lanes = mask.Repeated(repeatTime, isSetMask);                                           \
        ascsim::Reduce(ascsim::Reduction(ascsim::Op::k##Name, dst, src, lanes, dstRepStride, srcBlkStride, \
                                         srcRepStride),                                                    \
                       site);                                                                              \
    }

#define ASCSIM_WHOLE_EXTREME(Name)                                                                         \
    template <typename T, bool isSetMask = true>                                                           \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, ascsim::ConstMask mask,         \
                     ascsim::Count repeatTime, ascsim::Count dstRepStride, ascsim::Count srcBlkStride,     \
                     ascsim::Count srcRepStride, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX,       \
                     ascsim::Site site = ascsim::Site()) {                                                 \
        const auto lanes = mask.Repeated(repeatTime, isSetMask);                                           \
        ascsim::Reduce(ascsim::Reduction(ascsim::Op::k##Name, dst, src, lanes, dstRepStride, srcBlkStride, \
                                         srcRepStride, static_cast<ascsim::ReduceLayout>(order)),          \
                       site);                                                                              \
    }

namespace AscendC {

ASCSIM_BLOCK_REDUCE(BlockReduceSum)
ASCSIM_BLOCK_REDUCE(BlockReduceMax)
ASCSIM_BLOCK_REDUCE(BlockReduceMin)
ASCSIM_WHOLE_EXTREME(WholeReduceMax)
ASCSIM_WHOLE_EXTREME(WholeReduceMin)

template <typename T, bool isSetMask = true>
inline void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, ascsim::ConstMask mask,
                           ascsim::Count repeatTime, ascsim::Count dstRepStride, ascsim::Count srcBlkStride,
                           ascsim::Count srcRepStride, ascsim::Site site = ascsim::Site()) {
    const auto lanes = mask.Repeated(repeatTime, isSetMask);
    ascsim::Reduce(ascsim::Reduction(ascsim::Op::kWholeReduceSum, dst, src, lanes, dstRepStride, srcBlkStride,
                                     srcRepStride),
                   site);
}

template <typename T>
inline void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                      const LocalTensor<T>& sharedTmpBuffer, ascsim::ConstMask mask, ascsim::Count repeatTime,
                      ascsim::Count srcRepStride, ascsim::Site site = ascsim::Site()) {
    const auto lanes = mask.Repeated(repeatTime, true);
    auto call = ascsim::Reduction(ascsim::Op::kWholeReduceSum, dst, src, lanes, 1, 1, srcRepStride);
    call.src1 = ascsim::Strided(sharedTmpBuffer);
    ascsim::ReduceSumOfRepeats(call, site);
}

template <typename T, bool isSetMask = true>
inline void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                      const LocalTensor<T>& /*sharedTmpBuffer*/, ascsim::Count count,
                      ascsim::Site site = ascsim::Site()) {
    const auto lanes = ascsim::First(count, isSetMask);
    ascsim::ReduceSumOfCount(ascsim::Reduction(ascsim::Op::kWholeReduceSum, dst, src, lanes, 1, 1, 8), site);
}

// The bits of the last sum that ReduceSum made of a count.
inline int64_t GetAccVal(ascsim::Site site = ascsim::Site()) {
    return static_cast<int64_t>(ascsim::ReadAccumulator(site));
}

template <typename T>
inline T GetAccVal(ascsim::Site site = ascsim::Site()) {
    ascsim::RequireFloating<T>();
    return ascsim::BitCast<T>(GetAccVal(site));
}

}  // namespace AscendC

#undef ASCSIM_BLOCK_REDUCE
#undef ASCSIM_WHOLE_EXTREME
