// The device language's own words, element types and enumerations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "engine.h"
#include "float16.h"

// The lint reads kernels with clang, which can tell device functions and global pointers from others.
#ifdef ASCSIM_LINT
#define __aicore__ __attribute__((annotate("aicore")))
#define __gm__ __attribute__((address_space(1)))
#else
#define __aicore__
#define __gm__
#endif
#define __global__ __attribute__((flatten))  // the device compiler inlines every call
#define __vector__
#define __ubuf__
#define GM_ADDR __gm__ uint8_t*
#define __CCE_AICORE__ 220
#define __NPU_ARCH__ 2201
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)

// The values of ORIG_DTYPE_<ARG> and FORMAT_<ARG>.
#define DT_FLOAT 0
#define DT_FLOAT16 1
#define DT_INT8 2
#define DT_INT32 3
#define DT_UINT8 4
#define DT_INT16 6
#define DT_UINT16 7
#define DT_UINT32 8
#define DT_INT64 9
#define DT_UINT64 10
#define DT_BOOL 12
#define DT_BF16 27
#define FORMAT_ND 2

struct half {
    half() = default;
    template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
    half(T value) : bits(ascsim::FloatToHalf(static_cast<float>(value))) {}
    operator float() const { return ascsim::HalfToFloat(bits); }

    uint16_t bits;
};

// The device compiler cannot cast a bfloat16_t: use ToFloat and ToBfloat16. Constants convert,
// because it folds them; the lint refuses any other use of this constructor.
struct bfloat16_t {
    bfloat16_t() = default;
    template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
    bfloat16_t(T value) : bits(ascsim::FloatToBfloat16(static_cast<float>(value))) {}

    uint16_t bits;
};

inline float sqrt(float value) {
    return __builtin_sqrtf(value);
}

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_ALL };  // in ascsim::Pipe's order
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

namespace ascsim {

// An instruction field of type T. The simulator holds it wide, so that a value that the chip would
// wrap is seen and refused. The lint uses the true type, under which narrowing in braces is an error.
#ifdef ASCSIM_LINT
template <typename T>
using Field = T;
#else
template <typename T>
using Field = int64_t;
#endif

template <typename T, typename... Allowed>
inline constexpr bool kIsOneOf = (std::is_same_v<T, Allowed> || ...);

template <typename T>
inline constexpr Element kElement = {std::is_same_v<T, float>        ? Type::kFloat
                                     : std::is_same_v<T, half>       ? Type::kHalf
                                     : std::is_same_v<T, bfloat16_t> ? Type::kBfloat16
                                     : std::is_same_v<T, int32_t>    ? Type::kInt32
                                     : std::is_same_v<T, int16_t>    ? Type::kInt16
                                     : std::is_same_v<T, int8_t>     ? Type::kInt8
                                                                     : Type::kOther,
                                     sizeof(T)};

}  // namespace ascsim

namespace AscendC {

constexpr int32_t MIX = 0;
constexpr int32_t AIC = 1;
constexpr int32_t AIV = 2;
constexpr uint16_t ONE_BLK_SIZE = 32;
constexpr int32_t ONE_REPEAT_BYTE_SIZE = 256;
constexpr int32_t MAX_REPEAT_TIMES = 255;
constexpr int32_t DEFAULT_BLK_NUM = 8;
constexpr int32_t DEFAULT_BLK_STRIDE = 1;
constexpr uint8_t DEFAULT_REPEAT_STRIDE = 8;
constexpr uint64_t MASK_PLACEHOLDER = 0;
constexpr uint16_t SYNC_AIV_ONLY_ALL = 14;

using TEventID = int8_t;

enum class TPosition : uint8_t { GM, VECIN, VECOUT, VECCALC, LCM = VECCALC };
using QuePosition = TPosition;

// Each value is 4 * source + target, with pipes numbered as in pipe_t.
enum class HardEvent : uint8_t {
    S_V = 1,
    S_MTE2 = 2,
    S_MTE3 = 3,
    V_S = 4,
    V_V = 5,
    V_MTE2 = 6,
    V_MTE3 = 7,
    MTE2_S = 8,
    MTE2_V = 9,
    MTE2_MTE3 = 11,
    MTE3_S = 12,
    MTE3_V = 13,
    MTE3_MTE2 = 14,
};

// These two are in the order of ascsim::Rounding and ascsim::ReduceLayout.
enum class RoundMode : uint8_t {
    CAST_NONE,
    CAST_RINT,
    CAST_FLOOR,
    CAST_CEIL,
    CAST_ROUND,
    CAST_TRUNC,
    CAST_ODD
};
enum class ReduceOrder : uint8_t { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };

enum class Hardware : uint8_t { UB = 1 };
enum class MaskMode : uint8_t { NORMAL, COUNTER };
enum class CacheMode : uint8_t { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL };
enum class CacheLine : uint8_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst : uint8_t { CACHELINE_ALL = 0, CACHELINE_OUT = 2 };

template <typename T, typename U>
struct IsSameType : std::is_same<T, U> {};

constexpr uint32_t DivCeil(uint32_t a, uint32_t b) {
    return (a + b - 1) / b;
}

constexpr uint32_t AlignUp(uint32_t a, uint32_t b) {
    return DivCeil(a, b) * b;
}

namespace Std {

template <typename T>
constexpr T max(T a, T b) {
    return a > b ? a : b;
}

template <typename T>
constexpr T min(T a, T b) {
    return a < b ? a : b;
}

}  // namespace Std

template <typename T>
inline float ToFloat(const T& value) {
    static_assert(std::is_same_v<T, bfloat16_t>, "ToFloat takes a bfloat16_t");
    return ascsim::Bfloat16ToFloat(value.bits);
}

inline bfloat16_t ToBfloat16(const float& value) {
    return {value};
}

}  // namespace AscendC

constexpr int32_t g_coreType = AscendC::AIV;
#define ASCEND_IS_AIV constexpr(g_coreType == AscendC::AIV)
#define ASCEND_IS_AIC constexpr(g_coreType == AscendC::AIC)

namespace ascsim {

constexpr Event EventOf(AscendC::HardEvent event) {
    return {static_cast<Pipe>(static_cast<int>(event) / 4), static_cast<Pipe>(static_cast<int>(event) % 4)};
}

}  // namespace ascsim
