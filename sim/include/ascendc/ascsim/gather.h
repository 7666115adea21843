// Gather and GatherMask, which pick elements by byte offset and by a pattern of bits.
#pragma once

#include "vector.h"

namespace AscendC {

struct GatherMaskParams {
    using Narrow = ascsim::Field<uint8_t>;
    using Wide = ascsim::Field<uint16_t>;

    GatherMaskParams() {}
    GatherMaskParams(Narrow src0Blk, Wide repeats, Wide src0Rep, Narrow src1Rep)
        : src0BlockStride(src0Blk),
          repeatTimes(repeats),
          src0RepeatStride(src0Rep),
          src1RepeatStride(src1Rep) {}

    Narrow src0BlockStride = 1;
    Wide repeatTimes = 0;
    Wide src0RepeatStride = 8;
    Narrow src1RepeatStride = 8;
};

template <typename T>
inline void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                   const LocalTensor<uint32_t>& srcOffset, ascsim::Field<uint32_t> srcBaseAddr,
                   ascsim::ConstMask mask, ascsim::Repeats repeatTime, ascsim::Field<uint16_t> dstRepStride,
                   ascsim::Site site = ascsim::Site()) {
    ascsim::RequireMovable<T>();
    ascsim::GatherByOffset(
        {ascsim::Op::kCopy, mask.Repeated(repeatTime, true), ascsim::Strided(dst, 1, dstRepStride),
         ascsim::Strided(src), ascsim::Strided(srcOffset), static_cast<uint64_t>(srcBaseAddr)},
        site);
}

// Unlike other count forms, CANN builds this one from whole repeats and a tail, so it ends at 255 repeats.
template <typename T>
inline void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                   const LocalTensor<uint32_t>& srcOffset, ascsim::Field<uint32_t> srcBaseAddr,
                   ascsim::Field<uint32_t> count, ascsim::Site site = ascsim::Site()) {
    constexpr int32_t kLanes = ONE_REPEAT_BYTE_SIZE / sizeof(T);
    const auto whole = count / kLanes * kLanes;
    if (whole != 0) {
        Gather(dst, src, srcOffset, srcBaseAddr, kLanes, whole / kLanes, DEFAULT_REPEAT_STRIDE, site);
    }
    if (whole != count) {
        Gather(dst[whole], src, srcOffset[whole], srcBaseAddr, count - whole, 1, DEFAULT_REPEAT_STRIDE, site);
    }
}

}  // namespace AscendC

namespace ascsim {

template <typename T>
inline VectorCall ByPattern(const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<T>& src0,
                            const Operand& bits, uint8_t builtIn, uint64_t mask,
                            const AscendC::GatherMaskParams& params) {
    RequireMovable<T>();
    return {Op::kCopy,    {MaskForm::kBits, mask, 0, params.repeatTimes},
            Strided(dst), Strided(src0, params.src0BlockStride, params.src0RepeatStride),
            bits,         builtIn};
}

}  // namespace ascsim

namespace AscendC {

template <typename T>
inline void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0, uint8_t src1Pattern,
                       bool reduceMode, ascsim::Field<uint32_t> mask, const GatherMaskParams& params,
                       uint64_t& rsvdCnt, ascsim::Site site = ascsim::Site()) {
    rsvdCnt = ascsim::GatherByPattern(ascsim::ByPattern(dst, src0, {}, src1Pattern, mask, params), reduceMode,
                                      site);
}

template <typename T, typename U>
inline void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0,
                       const LocalTensor<U>& src1Pattern, bool reduceMode, ascsim::Field<uint32_t> mask,
                       const GatherMaskParams& params, uint64_t& rsvdCnt,
                       ascsim::Site site = ascsim::Site()) {
    static_assert(ascsim::kIsOneOf<U, uint16_t, uint32_t> && sizeof(U) == sizeof(T),
                  "the pattern is of the unsigned type that is as wide as the elements");
    const auto bits = ascsim::Strided(src1Pattern, 1, params.src1RepeatStride);
    rsvdCnt = ascsim::GatherByPattern(ascsim::ByPattern(dst, src0, bits, 0, mask, params), reduceMode, site);
}

}  // namespace AscendC
