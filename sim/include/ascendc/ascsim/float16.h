// Conversions between float and the two 16-bit formats, rounding to nearest even.
#pragma once

#include <cstdint>

namespace ascsim {

template <typename To, typename From>
inline To BitCast(const From& from) {
    To to{};
    __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

inline float Bfloat16ToFloat(uint16_t bits) {
    return BitCast<float>(static_cast<uint32_t>(bits) << 16);
}

inline uint16_t FloatToBfloat16(float value) {
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
    const bool isNan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    return static_cast<uint16_t>((isNan ? bits | 0x00400000U : rounded) >> 16);
}

inline float HalfToFloat(uint16_t bits) {
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t magnitude = (bits & 0x7FFFU) << 13;
    // The product moves the exponent's bias from 15 to 127, and normalises subnormals on the way.
    const auto finite = BitCast<uint32_t>(BitCast<float>(magnitude) * 0x1p112F);
    return BitCast<float>(sign | (magnitude >= 0x0F800000U ? magnitude | 0x7F800000U : finite));
}

inline uint16_t FloatToHalf(float value) {
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7FFFFFFFU;
    // Beside 0.5, a float's last place is a subnormal half's, so the addition does the rounding.
    const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5F) - 0x3F000000U;
    const uint32_t normal = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    const uint32_t tooLarge = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    const uint32_t finite = magnitude < 0x38800000U ? subnormal : normal;
    return static_cast<uint16_t>(((bits >> 16) & 0x8000U) | (magnitude >= 0x47800000U ? tooLarge : finite));
}

}  // namespace ascsim
