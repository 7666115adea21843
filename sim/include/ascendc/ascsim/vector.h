// Element-wise vector instructions. Each has a count form and a mask, repeat and strides form.
#pragma once

#include "tensor.h"

namespace AscendC {

struct BinaryRepeatParams {
    using Field = ascsim::Field<uint8_t>;

    BinaryRepeatParams() {}
    BinaryRepeatParams(Field dstBlk, Field src0Blk, Field src1Blk, Field dstRep, Field src0Rep, Field src1Rep)
        : dstBlkStride(dstBlk),
          src0BlkStride(src0Blk),
          src1BlkStride(src1Blk),
          dstRepStride(dstRep),
          src0RepStride(src0Rep),
          src1RepStride(src1Rep) {}

    Field dstBlkStride = 1;
    Field src0BlkStride = 1;
    Field src1BlkStride = 1;
    Field dstRepStride = 8;
    Field src0RepStride = 8;
    Field src1RepStride = 8;
};

struct UnaryRepeatParams {
    using BlockField = ascsim::Field<uint16_t>;
    using RepeatField = ascsim::Field<uint8_t>;

    UnaryRepeatParams() {}
    UnaryRepeatParams(BlockField dstBlk, BlockField srcBlk, RepeatField dstRep, RepeatField srcRep)
        : dstBlkStride(dstBlk), srcBlkStride(srcBlk), dstRepStride(dstRep), srcRepStride(srcRep) {}

    BlockField dstBlkStride = 1;
    BlockField srcBlkStride = 1;
    RepeatField dstRepStride = 8;
    RepeatField srcRepStride = 8;
};

struct CopyRepeatParams {
    using Field = ascsim::Field<uint16_t>;

    CopyRepeatParams() {}
    CopyRepeatParams(Field dstBlk, Field srcBlk, Field dstRep, Field srcRep)
        : dstStride(dstBlk), srcStride(srcBlk), dstRepeatSize(dstRep), srcRepeatSize(srcRep) {}

    Field dstStride = 0;  // CANN's defaults
    Field srcStride = 0;
    Field dstRepeatSize = 8;
    Field srcRepeatSize = 8;
};

struct BrcbRepeatParams {
    using Field = ascsim::Field<uint16_t>;

    BrcbRepeatParams() {}
    BrcbRepeatParams(Field dstBlk, Field dstRep) : dstBlkStride(dstBlk), dstRepStride(dstRep) {}

    Field dstBlkStride = 1;
    Field dstRepStride = 8;
};

}  // namespace AscendC

namespace ascsim {

// Stands for CANN's two overloads: a number of leading lanes, or an array of two words of bits.
template <typename Word>
class MaskOf {
public:
    MaskOf(uint64_t leading) : form_(MaskForm::kLeading), low_(leading) {}
    MaskOf(Word bits[]) : form_(MaskForm::kBits), low_(bits[0]), high_(bits[1]) {}

    Lanes Repeated(int64_t repeats, bool isSetMask) const {
        return {isSetMask ? form_ : MaskForm::kRegister, low_, high_, repeats};
    }

private:
    MaskForm form_;
    uint64_t low_;
    uint64_t high_ = 0;
};

using Mask = MaskOf<uint64_t>;
using ConstMask = MaskOf<const uint64_t>;
using Repeats = Field<uint8_t>;
using Count = Field<int32_t>;

inline Lanes First(int64_t count, bool isSetMask = true) {
    return {isSetMask ? MaskForm::kCount : MaskForm::kRegister, static_cast<uint64_t>(count), 0, 1};
}

template <typename T>
inline Operand Strided(const AscendC::LocalTensor<T>& tensor, int64_t blockStride = 1,
                       int64_t repeatStride = 8) {
    return {AscsimRef(tensor), kElement<T>, blockStride, repeatStride};
}

template <typename T, typename U>
inline VectorCall Binary(Op op, const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<U>& src0,
                         const AscendC::LocalTensor<U>& src1, const Lanes& lanes,
                         const AscendC::BinaryRepeatParams& strides) {
    return {op, lanes, Strided(dst, strides.dstBlkStride, strides.dstRepStride),
            Strided(src0, strides.src0BlkStride, strides.src0RepStride),
            Strided(src1, strides.src1BlkStride, strides.src1RepStride)};
}

template <typename T, typename U>
inline VectorCall Unary(Op op, const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<U>& src,
                        const Lanes& lanes, const AscendC::UnaryRepeatParams& strides, uint64_t scalar = 0) {
    return {op,
            lanes,
            Strided(dst, strides.dstBlkStride, strides.dstRepStride),
            Strided(src, strides.srcBlkStride, strides.srcRepStride),
            {},
            scalar};
}

template <typename T>
constexpr void RequireFloating() {
    static_assert(kIsOneOf<T, half, float>, "this instruction takes half or float; Cast bfloat16_t to float");
}

template <typename T>
constexpr void RequireArithmetic() {
    static_assert(kIsOneOf<T, half, float, int16_t, int32_t>,
                  "this instruction takes half, float, int16_t or int32_t; Cast bfloat16_t to float");
}

template <typename T>
constexpr void RequireInteger() {
    static_assert(kIsOneOf<T, int16_t, uint16_t, int32_t, uint32_t>,
                  "a shift takes 16-bit and 32-bit integers");
}

// Given 32-bit types, CANN's count form builds, and then covers half the elements on A2 only.
template <typename T>
constexpr void RequireBitwise() {
    static_assert(kIsOneOf<T, int16_t, uint16_t>, "And and Or take 16-bit integers: use ReinterpretCast");
}

template <typename T>
constexpr void RequireMovable() {
    static_assert(sizeof(T) == 2 || sizeof(T) == 4, "this instruction takes 16-bit and 32-bit types");
}

// Unlike a static_assert, this spares the helpers in a shared header that the kernel never calls.
[[gnu::error("the simulator casts only between float and half, bfloat16_t or int32_t")]] void
RefuseConversion();

template <typename To, typename From>
inline void RequireConversion() {
    if constexpr (!kIsOneOf<float, To, From> || !kIsOneOf<To, float, half, bfloat16_t, int32_t> ||
                  !kIsOneOf<From, float, half, bfloat16_t, int32_t>) {
        RefuseConversion();
    }
}

template <typename T, typename U>
constexpr void RequireAccumulator() {
    RequireFloating<U>();
    static_assert(kIsOneOf<T, U, float>, "dst has the sources' type, or is float");
}

}  // namespace ascsim

#define ASCSIM_BINARY(Name, Require)                                                                        \
    template <typename T, bool isSetMask = true>                                                            \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,     \
                     ascsim::Mask mask, ascsim::Repeats repeatTime, const BinaryRepeatParams& params,       \
                     ascsim::Site site = ascsim::Site()) {                                                  \
        ascsim::Require<T>();                                                                               \
        const auto lanes = mask.Repeated(repeatTime, isSetMask);                                            \
        ascsim::Elementwise(ascsim::Binary(ascsim::Op::k##Name, dst, src0, src1, lanes, params), site);     \
    }                                                                                                       \
    template <typename T>                                                                                   \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,     \
                     ascsim::Count count, ascsim::Site site = ascsim::Site()) {                             \
        ascsim::Require<T>();                                                                               \
        const auto lanes = ascsim::First(count);                                                            \
        ascsim::Elementwise(ascsim::Binary(ascsim::Op::k##Name, dst, src0, src1, lanes, {}), site);         \
    }                                                                                                       \
    /* CANN's exact signatures, for kernels that take the function's address. A call cannot deduce Void. */ \
    template <typename T, bool isSetMask = true, typename Void>                                             \
    inline Void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,     \
                     uint64_t mask, uint8_t repeatTime, const BinaryRepeatParams& params) {                 \
        Name<T, isSetMask>(dst, src0, src1, mask, repeatTime, params);                                      \
    }                                                                                                       \
    template <typename T, typename Void>                                                                    \
    inline Void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,     \
                     const int32_t& count) {                                                                \
        Name<T>(dst, src0, src1, count);                                                                    \
    }

#define ASCSIM_WITH_SCALAR(Name, Require)                                                             \
    template <typename T, bool isSetMask = true>                                                      \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,      \
                     ascsim::Mask mask, ascsim::Repeats repeatTime, const UnaryRepeatParams& params,  \
                     ascsim::Site site = ascsim::Site()) {                                            \
        ascsim::Require<T>();                                                                         \
        const auto lanes = mask.Repeated(repeatTime, isSetMask);                                      \
        const auto bits = ascsim::BitCast<uint64_t>(scalarValue);                                     \
        ascsim::Elementwise(ascsim::Unary(ascsim::Op::k##Name, dst, src, lanes, params, bits), site); \
    }                                                                                                 \
    template <typename T, bool isSetMask = true>                                                      \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,      \
                     ascsim::Count count, ascsim::Site site = ascsim::Site()) {                       \
        ascsim::Require<T>();                                                                         \
        const auto lanes = ascsim::First(count, isSetMask);                                           \
        const auto bits = ascsim::BitCast<uint64_t>(scalarValue);                                     \
        ascsim::Elementwise(ascsim::Unary(ascsim::Op::k##Name, dst, src, lanes, {}, bits), site);     \
    }

#define ASCSIM_UNARY(Name)                                                                                 \
    template <typename T, bool isSetMask = true>                                                           \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, ascsim::Mask mask,              \
                     ascsim::Repeats repeatTime, const UnaryRepeatParams& params,                          \
                     ascsim::Site site = ascsim::Site()) {                                                 \
        ascsim::RequireFloating<T>();                                                                      \
        const auto lanes = mask.Repeated(repeatTime, isSetMask);                                           \
        ascsim::Elementwise(ascsim::Unary(ascsim::Op::k##Name, dst, src, lanes, params), site);            \
    }                                                                                                      \
    template <typename T>                                                                                  \
    inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, ascsim::Count count,            \
                     ascsim::Site site = ascsim::Site()) {                                                 \
        ascsim::RequireFloating<T>();                                                                      \
        ascsim::Elementwise(ascsim::Unary(ascsim::Op::k##Name, dst, src, ascsim::First(count), {}), site); \
    }

namespace AscendC {

ASCSIM_BINARY(Add, RequireArithmetic)
ASCSIM_BINARY(Sub, RequireArithmetic)
ASCSIM_BINARY(Mul, RequireArithmetic)
ASCSIM_BINARY(Max, RequireArithmetic)
ASCSIM_BINARY(Min, RequireArithmetic)
ASCSIM_BINARY(And, RequireBitwise)
ASCSIM_BINARY(Or, RequireBitwise)
ASCSIM_BINARY(Div, RequireFloating)
ASCSIM_BINARY(FusedMulAdd, RequireFloating)
ASCSIM_WITH_SCALAR(Adds, RequireArithmetic)
ASCSIM_WITH_SCALAR(Muls, RequireArithmetic)
ASCSIM_WITH_SCALAR(Maxs, RequireArithmetic)
ASCSIM_WITH_SCALAR(Mins, RequireArithmetic)
ASCSIM_WITH_SCALAR(ShiftLeft, RequireInteger)
ASCSIM_WITH_SCALAR(ShiftRight, RequireInteger)
ASCSIM_UNARY(Abs)
ASCSIM_UNARY(Relu)
ASCSIM_UNARY(Sqrt)
ASCSIM_UNARY(Rsqrt)
ASCSIM_UNARY(Reciprocal)
ASCSIM_UNARY(Exp)
ASCSIM_UNARY(Ln)

template <typename T, bool isSetMask = true>
inline void ShiftRight(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
                       ascsim::Mask mask, ascsim::Repeats repeatTime, const UnaryRepeatParams& params,
                       bool roundEn, ascsim::Site site = ascsim::Site()) {
    ascsim::RequireInteger<T>();
    auto call = ascsim::Unary(ascsim::Op::kShiftRight, dst, src, mask.Repeated(repeatTime, isSetMask), params,
                              ascsim::BitCast<uint64_t>(scalarValue));
    call.rounding = roundEn ? ascsim::Rounding::kNearestAway : ascsim::Rounding::kNone;
    ascsim::Elementwise(call, site);
}

template <typename T, typename U, bool isSetMask = true>
inline void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<U>& src0, const LocalTensor<U>& src1,
                      ascsim::ConstMask mask, ascsim::Repeats repeatTime, const BinaryRepeatParams& params,
                      ascsim::Site site = ascsim::Site()) {
    ascsim::RequireAccumulator<T, U>();
    const auto lanes = mask.Repeated(repeatTime, isSetMask);
    ascsim::Elementwise(ascsim::Binary(ascsim::Op::kMulAddDst, dst, src0, src1, lanes, params), site);
}

template <typename T, typename U>
inline void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<U>& src0, const LocalTensor<U>& src1,
                      ascsim::Count count, ascsim::Site site = ascsim::Site()) {
    ascsim::RequireAccumulator<T, U>();
    ascsim::Elementwise(ascsim::Binary(ascsim::Op::kMulAddDst, dst, src0, src1, ascsim::First(count), {}),
                        site);
}

template <typename T, typename U, bool isSetMask = true>
inline void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const U& scalarValue,
                 ascsim::Mask mask, ascsim::Repeats repeatTime, const UnaryRepeatParams& params,
                 ascsim::Site site = ascsim::Site()) {
    ascsim::RequireAccumulator<T, U>();
    const auto lanes = mask.Repeated(repeatTime, isSetMask);
    const auto bits = ascsim::BitCast<uint64_t>(scalarValue);
    ascsim::Elementwise(ascsim::Unary(ascsim::Op::kAxpy, dst, src, lanes, params, bits), site);
}

template <typename T, typename U>
inline void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const U& scalarValue,
                 ascsim::Count count, ascsim::Site site = ascsim::Site()) {
    ascsim::RequireAccumulator<T, U>();
    const auto bits = ascsim::BitCast<uint64_t>(scalarValue);
    ascsim::Elementwise(ascsim::Unary(ascsim::Op::kAxpy, dst, src, ascsim::First(count), {}, bits), site);
}

template <typename T, typename U, bool isSetMask = true>
inline void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
                 ascsim::ConstMask mask, ascsim::Repeats repeatTime, const UnaryRepeatParams& params,
                 ascsim::Site site = ascsim::Site()) {
    ascsim::RequireConversion<T, U>();
    auto call = ascsim::Unary(ascsim::Op::kCast, dst, src, mask.Repeated(repeatTime, isSetMask), params);
    call.rounding = static_cast<ascsim::Rounding>(roundMode);
    ascsim::Elementwise(call, site);
}

template <typename T, typename U>
inline void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
                 ascsim::Field<uint32_t> count, ascsim::Site site = ascsim::Site()) {
    ascsim::RequireConversion<T, U>();
    auto call = ascsim::Unary(ascsim::Op::kCast, dst, src, ascsim::First(count), {});
    call.rounding = static_cast<ascsim::Rounding>(roundMode);
    ascsim::Elementwise(call, site);
}

template <typename T, bool isSetMask = true>
inline void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, ascsim::ConstMask mask,
                 ascsim::Repeats repeatTime, const CopyRepeatParams& params,
                 ascsim::Site site = ascsim::Site()) {
    ascsim::RequireMovable<T>();
    ascsim::Elementwise({ascsim::Op::kCopy, mask.Repeated(repeatTime, isSetMask),
                         ascsim::Strided(dst, params.dstStride, params.dstRepeatSize),
                         ascsim::Strided(src, params.srcStride, params.srcRepeatSize)},
                        site);
}

template <typename T, bool isSetMask = true>
inline void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, ascsim::Mask mask,
                      ascsim::Repeats repeatTime, ascsim::Field<uint16_t> dstBlockStride,
                      ascsim::Field<uint8_t> dstRepeatStride, ascsim::Site site = ascsim::Site()) {
    ascsim::RequireMovable<T>();
    const auto lanes = mask.Repeated(repeatTime, isSetMask);
    const auto target = ascsim::Strided(dst, dstBlockStride, dstRepeatStride);
    const auto bits = ascsim::BitCast<uint64_t>(scalarValue);
    ascsim::Elementwise({ascsim::Op::kDuplicate, lanes, target, {}, {}, bits}, site);
}

template <typename T>
inline void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, ascsim::Count count,
                      ascsim::Site site = ascsim::Site()) {
    ascsim::RequireMovable<T>();
    const auto bits = ascsim::BitCast<uint64_t>(scalarValue);
    ascsim::Elementwise({ascsim::Op::kDuplicate, ascsim::First(count), ascsim::Strided(dst), {}, {}, bits},
                        site);
}

template <typename T>
inline void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src0, ascsim::Repeats repeatTime,
                 const BrcbRepeatParams& params, ascsim::Site site = ascsim::Site()) {
    ascsim::RequireMovable<T>();
    const ascsim::Lanes everyLane = {ascsim::MaskForm::kBits, UINT64_MAX, UINT64_MAX, repeatTime};
    const auto target = ascsim::Strided(dst, params.dstBlkStride, params.dstRepStride);
    ascsim::Broadcast({ascsim::Op::kBrcb, everyLane, target, ascsim::Strided(src0)}, site);
}

inline void SetMaskCount(ascsim::Site site = ascsim::Site()) {
    ascsim::SetCounterMode(true, site);
}

inline void SetMaskNorm(ascsim::Site site = ascsim::Site()) {
    ascsim::SetCounterMode(false, site);
}

template <typename T, MaskMode mode = MaskMode::NORMAL>
inline void SetVectorMask(uint64_t maskHigh, uint64_t maskLow, ascsim::Site site = ascsim::Site()) {
    ascsim::SetMask({ascsim::MaskForm::kBits, maskLow, maskHigh, 0}, ascsim::kElement<T>, site);
}

template <typename T, MaskMode mode = MaskMode::NORMAL>
inline void SetVectorMask(int32_t len, ascsim::Site site = ascsim::Site()) {
    const auto form = mode == MaskMode::COUNTER ? ascsim::MaskForm::kBits : ascsim::MaskForm::kLeading;
    ascsim::SetMask({form, static_cast<uint64_t>(len), 0, 0}, ascsim::kElement<T>, site);
}

inline void ResetMask(ascsim::Site site = ascsim::Site()) {
    SetVectorMask<half>(UINT64_MAX, UINT64_MAX, site);
}

// Not in the manual, but CANN's own operators call it.
struct AscendCUtils {
    template <typename T>
    static void SetMask(int32_t len, ascsim::Site site = ascsim::Site()) {
        SetVectorMask<T>(len, site);
    }
};

// It steers only conversions that the simulator refuses.
inline void SetDeqScale(half /*scale*/) {}

}  // namespace AscendC

#undef ASCSIM_BINARY
#undef ASCSIM_WITH_SCALAR
#undef ASCSIM_UNARY
