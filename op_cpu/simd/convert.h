// Loads and stores that convert between float32 and the stored type, rounding to nearest even.
// This is the only file with intrinsics.
#pragma once

#include "vector.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace normkit::NK_TARGET {

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};
using Bits = Vector<uint32_t>;

NK_INLINE Floats Widen(const float* from) {
    return ReadAs<Floats>(from);
}

NK_INLINE void Narrow(float* to, Step values) {
    Write(to, values.low);
    Write(to + kLanes, values.high);
}

// Rounds float32 values, split into their upper and lower 16 bits, to bfloat16. Arithmetic yields only
// quiet NaNs, which stay NaNs unless their upper half is all ones and takes a carry.
using Halves = Vector<uint16_t, kStep>;
NK_INLINE Halves RoundUpperHalves(Halves upper, Halves lower) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // As below, with saturation doing the work of two comparisons.
    const __m256i safe = _mm256_min_epu16(BitCast<__m256i>(upper), _mm256_set1_epi16(-2));
    const __m256i even = _mm256_andnot_si256(safe, _mm256_set1_epi16(1));
    const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(BitCast<__m256i>(lower), even), 15);
    return BitCast<Halves>(_mm256_adds_epi16(safe, carry));
#else
    const Halves even = ~upper & 1;
    const Halves carry = ((lower > even ? lower : even) - even) >> 15;
    const auto negativeSafe = BitCast<Vector<int16_t, kStep> >(upper < 0xfffe ? upper : 0xfffe);
    return BitCast<Halves>(negativeSafe < 0x7ffe ? negativeSafe : 0x7ffe) + carry;
#endif
}

// The lower 16 bits of each lane from one vector, and the upper 16 from the other.
NK_INLINE Halves JoinHalves(Bits lower, Bits upper) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return BitCast<Halves>(_mm256_blend_epi16(BitCast<__m256i>(lower), BitCast<__m256i>(upper), 0xaa));
#else
    return BitCast<Halves>((lower & 0xffff) | (upper & 0xffff0000));
#endif
}

#if defined(__AVX512F__)

// The masked forms, with every lane on, avoid GCC 12's false warnings about its own headers.
constexpr __mmask16 kAllLanes = 0xffff;

NK_INLINE Floats Widen(const Float16* from) {
    return _mm512_maskz_cvtph_ps(kAllLanes, ReadAs<__m256i>(from));
}

NK_INLINE Floats Widen(const Bfloat16* from) {
    return BitCast<Floats>(BitCast<Bits>(_mm512_maskz_cvtepu16_epi32(kAllLanes, ReadAs<__m256i>(from)))
                           << 16);
}

NK_INLINE void Narrow(Float16* to, Step values) {
    Write(to, _mm512_maskz_cvtps_ph(kAllLanes, values.low, _MM_FROUND_TO_NEAREST_INT));
    Write(to + kLanes, _mm512_maskz_cvtps_ph(kAllLanes, values.high, _MM_FROUND_TO_NEAREST_INT));
}

NK_INLINE void Narrow(Bfloat16* to, Step values) {
    const Halves even = {0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                         32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
    const auto pick = [&](Halves index) NK_INLINE_LAMBDA {
        return BitCast<Halves>(_mm512_permutex2var_epi16(
            BitCast<__m512i>(values.low), BitCast<__m512i>(index), BitCast<__m512i>(values.high)));
    };
    Write(to, RoundUpperHalves(pick(even + 1), pick(even)));
}

#elif defined(__AVX2__)

NK_INLINE Floats Widen(const Float16* from) {
    return _mm256_cvtph_ps(ReadAs<__m128i>(from));
}

// The broadcast is free with the load, which leaves one shuffle where widening and shifting take two.
NK_INLINE Floats Widen(const Bfloat16* from) {
    const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                            -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return BitCast<Floats>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(ReadAs<__m128i>(from)), spread));
}

NK_INLINE void Narrow(Float16* to, Step values) {
    Write(to, _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT));
    Write(to + kLanes, _mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT));
}

NK_INLINE void Narrow(Bfloat16* to, Step values) {
    const __m256i split = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                           0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i low = _mm256_shuffle_epi8(BitCast<__m256i>(values.low), split);
    const __m256i high = _mm256_shuffle_epi8(BitCast<__m256i>(values.high), split);
    const Halves rounded = RoundUpperHalves(BitCast<Halves>(_mm256_unpackhi_epi64(low, high)),
                                            BitCast<Halves>(_mm256_unpacklo_epi64(low, high)));
    Write(to, _mm256_permute4x64_epi64(BitCast<__m256i>(rounded), _MM_SHUFFLE(3, 1, 2, 0)));
}

#elif !defined(NK_PORTABLE) && defined(__aarch64__)

NK_INLINE Floats Widen(const Float16* from) {
    return vcvt_f32_f16(ReadAs<float16x4_t>(from));
}

NK_INLINE Floats Widen(const Bfloat16* from) {
    return BitCast<Floats>(vshll_n_u16(ReadAs<uint16x4_t>(from), 16));
}

NK_INLINE void Narrow(Float16* to, Step values) {
    Write(to, vcvt_high_f16_f32(vcvt_f16_f32(values.low), values.high));
}

NK_INLINE void Narrow(Bfloat16* to, Step values) {
    const auto low = BitCast<uint16x8_t>(values.low);
    const auto high = BitCast<uint16x8_t>(values.high);
    Write(to, RoundUpperHalves(vuzp2q_u16(low, high), vuzp1q_u16(low, high)));
}

#else

NK_INLINE Bits ReadHalves(const void* from) {
    return __builtin_convertvector(ReadAs<Vector<uint16_t> >(from), Bits);
}

NK_INLINE Floats Widen(const Bfloat16* from) {
    return BitCast<Floats>(ReadHalves(from) << 16);
}

// float16 values as float32 bit patterns.
constexpr uint32_t kExponentGap = (127 - 15) << 23;
constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
constexpr uint32_t kFirstOverflow = (127 + 16) << 23;
constexpr uint32_t kInfinity = 255 << 23;

NK_INLINE Floats Widen(const Float16* from) {
    const Bits half = ReadHalves(from);
    const Bits normal = ((half & 0x7fff) << 13) + kExponentGap;
    const Bits subnormal = BitCast<Bits>(BitCast<Floats>(normal + (1 << 23)) - 0x1p-14F);
    const Bits finite = normal < kSmallestNormal ? subnormal : normal;
    return BitCast<Floats>((normal < kFirstOverflow ? finite : normal | kInfinity) | ((half & 0x8000) << 16));
}

NK_INLINE Vector<uint16_t> ToFloat16(Floats values) {
    const Bits size = BitCast<Bits>(values) & 0x7fffffff;
    const Bits normal = (size - kExponentGap + 0xfff + ((size >> 13) & 1)) >> 13;
    // At 0.5, float32's spacing is that of float16's subnormals, so the addition does the rounding.
    const Bits subnormal = BitCast<Bits>(BitCast<Floats>(size) + 0.5F) - BitCast<uint32_t>(0.5F);
    const Bits finite = size < kSmallestNormal ? subnormal : normal;
    const Bits beyond = size > kInfinity ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
    const Bits half = (size < kFirstOverflow ? finite : beyond) | ((BitCast<Bits>(values) >> 16) & 0x8000);
    return __builtin_convertvector(half, Vector<uint16_t>);
}

NK_INLINE void Narrow(Float16* to, Step values) {
    Write(to, ToFloat16(values.low));
    Write(to + kLanes, ToFloat16(values.high));
}

NK_INLINE void Narrow(Bfloat16* to, Step values) {
    Vector<uint32_t, kStep> bits;
    __builtin_memcpy(&bits, &values, sizeof(bits));
    Write(to, RoundUpperHalves(__builtin_convertvector(bits >> 16, Halves),
                               __builtin_convertvector(bits, Halves)));
}

#endif

template <class T>
NK_INLINE Step Load(const T* from, Whole /*extent*/ = {}) {
    return {Widen(from), Widen(from + kLanes)};
}

// Lanes past the end of the row are zero, and their memory is not touched.
template <class T>
NK_INLINE Step Load(const T* from, Part extent) {
    T padded[kStep] = {};
    __builtin_memcpy(padded, from, extent.count * sizeof(T));
    return Load(padded);
}

template <class T>
NK_INLINE void Store(T* to, Step values, Whole /*extent*/ = {}) {
    Narrow(to, values);
}

template <class T>
NK_INLINE void Store(T* to, Step values, Part extent) {
    T padded[kStep];
    Narrow(padded, values);
    __builtin_memcpy(to, padded, extent.count * sizeof(T));
}

}  // namespace normkit::NK_TARGET
