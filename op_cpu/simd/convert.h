// Loads and stores that convert between float32 and the stored type, rounding to nearest even, and the few
// other operations that need intrinsics. No other file has any.
#pragma once

#include <type_traits>

#include "vector.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace normkit::NK_TARGET {

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};
// bfloat16 whose step has the even columns in `low` and the odd ones in `high`. Each value then stays in the
// 32 bits where it lies, which spares AVX2 its shuffles. It serves only whole steps.
enum class EvenOdd : uint16_t {};
template <class T>
constexpr bool kIsEvenOdd = std::is_same_v<T, EvenOdd>;
using Bits = Vector<uint32_t>;

// Writes a whole vector. Streaming it past the cache saves reading the line that it overwrites.
#if defined(__AVX2__)
constexpr bool kCanStream = true;
#else
constexpr bool kCanStream = false;
#endif

template <class Value>
NK_INLINE void Put(void* to, Value value, [[maybe_unused]] bool streamed) {
#if defined(__AVX512F__)
    if (streamed) {
        return _mm512_stream_si512(static_cast<__m512i*>(to), BitCast<__m512i>(value));
    }
#elif defined(__AVX2__)
    if (streamed) {
        return _mm256_stream_si256(static_cast<__m256i*>(to), BitCast<__m256i>(value));
    }
#endif
    Write(to, value);
}

// b if either is NaN, as one x86 instruction gives it. GCC uses two where one operand is a constant.
NK_INLINE Floats Larger(Floats a, Floats b) {
#if defined(__AVX512F__)
    return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
}

NK_INLINE Floats Smaller(Floats a, Floats b) {
#if defined(__AVX512F__)
    return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
    return _mm256_min_ps(a, b);
#else
    return a < b ? a : b;
#endif
}

NK_INLINE Floats SquareRoot(Floats values) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
        values[lane] = __builtin_sqrtf(values[lane]);
    }
    return values;
}

// a * b, with c added to the even lanes and taken from the odd ones, or the other way round.
template <bool kAddsToEven>
NK_INLINE Floats MultiplyAlternate(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return kAddsToEven ? _mm512_fmsubadd_ps(a, b, c) : _mm512_fmaddsub_ps(a, b, c);
#elif defined(__AVX2__)
    return kAddsToEven ? _mm256_fmsubadd_ps(a, b, c) : _mm256_fmaddsub_ps(a, b, c);
#else
    return (a * b) + (c * (kAddsToEven ? Floats{1, -1, 1, -1} : Floats{-1, 1, -1, 1}));
#endif
}

NK_INLINE Floats Widen(const float* from) {
    return ReadAs<Floats>(from);
}

// Rounds float32 values, split into their upper and lower 16 bits, to bfloat16. Arithmetic yields only
// quiet NaNs, which stay NaNs unless their upper half is all ones and takes a carry.
using Halves = Vector<uint16_t, kStep>;
NK_INLINE Halves RoundUpperHalves(Halves upper, Halves lower) {
#if defined(__AVX512F__)
    const __m512i safe = _mm512_min_epu16(BitCast<__m512i>(upper), _mm512_set1_epi16(-2));
    const __mmask32 carries =
        _mm512_cmpgt_epu16_mask(BitCast<__m512i>(lower | (upper & 1)), _mm512_set1_epi16(INT16_MIN));
    return BitCast<Halves>(_mm512_mask_adds_epi16(safe, carries, safe, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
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

#if defined(__AVX512F__)

// The masked forms, with every lane on, avoid GCC 12's false warnings about its own headers.
constexpr __mmask16 kAllLanes = 0xffff;

NK_INLINE Floats Widen(const Float16* from) {
    return _mm512_maskz_cvtph_ps(kAllLanes, ReadAs<__m256i>(from));
}

NK_INLINE Floats Widen(const Bfloat16* from) {
    const Bits spread = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return BitCast<Floats>(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, BitCast<__m512i>(spread),
                                                          _mm512_castsi256_si512(ReadAs<__m256i>(from))));
}

NK_INLINE Halves ToFloat16(Step values) {
    const __m256i low = _mm512_maskz_cvtps_ph(kAllLanes, values.low, _MM_FROUND_TO_NEAREST_INT);
    const __m256i high = _mm512_maskz_cvtps_ph(kAllLanes, values.high, _MM_FROUND_TO_NEAREST_INT);
    return BitCast<Halves>(_mm512_maskz_inserti32x8(kAllLanes, _mm512_castsi256_si512(low), high, 1));
}

NK_INLINE Halves ToBfloat16(Step values) {
    // Newer processors round in one instruction, which is written out so that one build serves them all. It
    // flushes subnormal values, so a step with any zero in the result is rounded again below.
    if (__builtin_expect(kRoundsToBfloat16, 1)) {
        __m512i rounded;
        asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(values.low), "v"(values.high));
        if (__builtin_expect(_mm512_testn_epi16_mask(rounded, _mm512_set1_epi16(INT16_MAX)) == 0, 1)) {
            return BitCast<Halves>(rounded);
        }
    }
    const Halves even = {0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                         32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
    const auto pick = [&](Halves index) NK_INLINE_LAMBDA {
        return BitCast<Halves>(_mm512_permutex2var_epi16(
            BitCast<__m512i>(values.low), BitCast<__m512i>(index), BitCast<__m512i>(values.high)));
    };
    return RoundUpperHalves(pick(even + 1), pick(even));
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

NK_INLINE Halves ToFloat16(Step values) {
    return BitCast<Halves>(_mm256_set_m128i(_mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT),
                                            _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT)));
}

NK_INLINE Halves ToBfloat16(Step values) {
    const __m256i split = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                           0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i low = _mm256_shuffle_epi8(BitCast<__m256i>(values.low), split);
    const __m256i high = _mm256_shuffle_epi8(BitCast<__m256i>(values.high), split);
    const Halves rounded = RoundUpperHalves(BitCast<Halves>(_mm256_unpackhi_epi64(low, high)),
                                            BitCast<Halves>(_mm256_unpacklo_epi64(low, high)));
    return BitCast<Halves>(_mm256_permute4x64_epi64(BitCast<__m256i>(rounded), _MM_SHUFFLE(3, 1, 2, 0)));
}

NK_INLINE Step Load(const EvenOdd* from, Whole /*part*/ = {}) {
    const auto pairs = ReadAs<Bits>(from);
    return {BitCast<Floats>(pairs << 16), BitCast<Floats>(pairs & 0xffff0000)};
}

NK_INLINE void Store(EvenOdd* to, Step values, Whole /*part*/ = {}, bool streamed = false) {
    const auto inTurns = [](Bits even, Bits odd) NK_INLINE_LAMBDA {
        return BitCast<Halves>(_mm256_blend_epi16(BitCast<__m256i>(even), BitCast<__m256i>(odd), 0xaa));
    };
    const auto even = BitCast<Bits>(values.low);
    const auto odd = BitCast<Bits>(values.high);
    Put(to, RoundUpperHalves(inTurns(even >> 16, odd), inTurns(even, odd << 16)), streamed);
}

NK_INLINE Step ToEvenOdd(Step values) {
    const Floats first = _mm256_permute2f128_ps(values.low, values.high, 0x20);
    const Floats second = _mm256_permute2f128_ps(values.low, values.high, 0x31);
    return {EveryOther<0>(first, second), EveryOther<1>(first, second)};
}

NK_INLINE Step FromEvenOdd(Step values) {
    const Floats first = _mm256_unpacklo_ps(values.low, values.high);
    const Floats second = _mm256_unpackhi_ps(values.low, values.high);
    return {_mm256_permute2f128_ps(first, second, 0x20), _mm256_permute2f128_ps(first, second, 0x31)};
}

#elif !defined(NK_PORTABLE) && defined(__aarch64__)

NK_INLINE Floats Widen(const Float16* from) {
    return vcvt_f32_f16(ReadAs<float16x4_t>(from));
}

NK_INLINE Floats Widen(const Bfloat16* from) {
    return BitCast<Floats>(vshll_n_u16(ReadAs<uint16x4_t>(from), 16));
}

NK_INLINE Halves ToFloat16(Step values) {
    return BitCast<Halves>(vcvt_high_f16_f32(vcvt_f16_f32(values.low), values.high));
}

NK_INLINE Halves ToBfloat16(Step values) {
    const auto low = BitCast<uint16x8_t>(values.low);
    const auto high = BitCast<uint16x8_t>(values.high);
    return RoundUpperHalves(vuzp2q_u16(low, high), vuzp1q_u16(low, high));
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

NK_INLINE Halves ToFloat16(Step values) {
    const Vector<uint16_t> halves[] = {ToFloat16(values.low), ToFloat16(values.high)};
    return ReadAs<Halves>(halves);
}

NK_INLINE Halves ToBfloat16(Step values) {
    Vector<uint32_t, kStep> bits;
    __builtin_memcpy(&bits, &values, sizeof(bits));
    return RoundUpperHalves(__builtin_convertvector(bits >> 16, Halves),
                            __builtin_convertvector(bits, Halves));
}

#endif

template <class T>
NK_INLINE Step Load(const T* from, Whole /*part*/ = {}) {
    return {Widen(from), Widen(from + kLanes)};
}

NK_INLINE void Store(float* to, Step values, Whole /*part*/ = {}, bool streamed = false) {
    Put(to, values.low, streamed);
    Put(to + kLanes, values.high, streamed);
}

NK_INLINE void Store(Float16* to, Step values, Whole /*part*/ = {}, bool streamed = false) {
    Put(to, ToFloat16(values), streamed);
}

NK_INLINE void Store(Bfloat16* to, Step values, Whole /*part*/ = {}, bool streamed = false) {
    Put(to, ToBfloat16(values), streamed);
}

// In a row's last step, the lanes past its end are loaded as zero, and their memory is not touched.
#if defined(__AVX512F__)

template <class T>
NK_INLINE Step Load(const T* from, Part part) {
    const __mmask32 inside = (1U << part.count) - 1;
    if constexpr (sizeof(T) == sizeof(float)) {
        return {_mm512_maskz_loadu_ps(inside, from), _mm512_maskz_loadu_ps(inside >> kLanes, from + kLanes)};
    } else {
        const __m256i halves[] = {_mm256_maskz_loadu_epi16(inside, from),
                                  _mm256_maskz_loadu_epi16(inside >> kLanes, from + kLanes)};
        return Load(reinterpret_cast<const T*>(halves));
    }
}

template <class T>
NK_INLINE void Store(T* to, Step values, Part part, bool /*streamed*/ = false) {
    const __mmask32 inside = (1U << part.count) - 1;
    if constexpr (sizeof(T) == sizeof(float)) {
        _mm512_mask_storeu_ps(to, inside, values.low);
        _mm512_mask_storeu_ps(to + kLanes, inside >> kLanes, values.high);
    } else {
        T padded[kStep];
        Store(padded, values);
        _mm512_mask_storeu_epi16(to, inside, ReadAs<__m512i>(padded));
    }
}

#elif defined(__AVX2__)

NK_INLINE __m256i FirstLanes(int64_t count) {
    return BitCast<__m256i>(LaneNumbers() < static_cast<int32_t>(count));
}

// The masks pick 32 bits at a time, so the last of 16-bit values moves by itself.
template <class T>
NK_INLINE Step Load(const T* from, Part part) {
    if constexpr (sizeof(T) == sizeof(float)) {
        return {_mm256_maskload_ps(from, FirstLanes(part.count)),
                _mm256_maskload_ps(from + kLanes, FirstLanes(part.count - kLanes))};
    } else {
        const auto pairs = BitCast<Halves>(
            _mm256_maskload_epi32(reinterpret_cast<const int*>(from), FirstLanes(part.count >> 1)));
        const Halves lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        const auto last = static_cast<uint16_t>(part.count - 1);
        const Halves padded = pairs | (BitCast<Halves>(lanes == last) & ReadAs<uint16_t>(from + last));
        return Load(reinterpret_cast<const T*>(&padded));
    }
}

template <class T>
NK_INLINE void Store(T* to, Step values, Part part, bool /*streamed*/ = false) {
    if constexpr (sizeof(T) == sizeof(float)) {
        _mm256_maskstore_ps(to, FirstLanes(part.count), values.low);
        if (part.count > kLanes) {
            _mm256_maskstore_ps(to + kLanes, FirstLanes(part.count - kLanes), values.high);
        }
    } else {
        T padded[kStep];
        Store(padded, values);
        _mm256_maskstore_epi32(reinterpret_cast<int*>(to), FirstLanes(part.count >> 1),
                               ReadAs<__m256i>(padded));
        to[part.count - 1] = padded[part.count - 1];
    }
}

#else

template <class T>
__attribute__((noinline)) Step Load(const T* from, Part part) {
    T padded[kStep] = {};
    __builtin_memcpy(padded, from, part.count * sizeof(T));
    return Load(padded);
}

template <class T>
__attribute__((noinline)) void Store(T* to, Step values, Part part, bool /*streamed*/ = false) {
    T padded[kStep];
    Store(padded, values);
    __builtin_memcpy(to, padded, part.count * sizeof(T));
}

#endif

}  // namespace normkit::NK_TARGET
