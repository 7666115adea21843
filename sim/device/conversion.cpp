#include "conversion.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ascsim/float16.h"
#include "fault.h"

namespace ascsim {
namespace {

// Moves a magnitude that was rounded to nearest even to where `rounding` wants it. `valueOf` decodes
// a magnitude's bits; neighbouring magnitudes have neighbouring bits in every floating format.
template <typename ValueOf>
uint32_t Redirect(double exact, uint32_t nearest, Rounding rounding, ValueOf valueOf) {
    const double magnitude = std::fabs(exact);
    if (!std::isfinite(exact) || valueOf(nearest) == magnitude) {
        return nearest;
    }
    const uint32_t below = valueOf(nearest) > magnitude ? nearest - 1 : nearest;
    switch (rounding) {
        case Rounding::kFloor:
            return exact < 0 ? below + 1 : below;
        case Rounding::kCeil:
            return exact > 0 ? below + 1 : below;
        case Rounding::kNearestAway:
            return magnitude - valueOf(below) == valueOf(below + 1) - magnitude ? below + 1 : nearest;
        case Rounding::kTruncate:
            return below;
        case Rounding::kOdd:
            return below | 1U;
        default:
            return nearest;
    }
}

float RoundToWhole(float value, Rounding rounding) {
    switch (rounding) {
        case Rounding::kFloor:
            return std::floor(value);
        case Rounding::kCeil:
            return std::ceil(value);
        case Rounding::kNearestAway:
            return std::round(value);
        case Rounding::kTruncate:
            return std::trunc(value);
        default:
            return std::nearbyint(value);
    }
}

void NarrowWith(Type to, Rounding rounding, const float* source, uint8_t* result, int64_t count) {
    Narrow(to, source, result, count);
    if (rounding == Rounding::kNone || rounding == Rounding::kNearestEven) {
        return;
    }
    auto* bits = reinterpret_cast<uint16_t*>(result);
    const auto valueOf = [to](uint32_t code) -> double {
        return to == Type::kHalf ? HalfToFloat(code) : Bfloat16ToFloat(code);
    };
    for (int64_t i = 0; i < count; ++i) {
        bits[i] = (bits[i] & 0x8000U) | Redirect(source[i], bits[i] & 0x7FFFU, rounding, valueOf);
    }
}

float IntegerToFloat(int32_t value, Rounding rounding) {
    const auto nearest = BitCast<uint32_t>(static_cast<float>(value));
    const auto valueOf = [](uint32_t code) -> double { return BitCast<float>(code); };
    return BitCast<float>((nearest & 0x80000000U) |
                          Redirect(value, nearest & 0x7FFFFFFFU, rounding, valueOf));
}

int32_t Saturate(float whole) {
    return std::isnan(whole) ? 0 : static_cast<int32_t>(std::clamp<double>(whole, INT32_MIN, INT32_MAX));
}

}  // namespace

void RequireCast(Type to, Type from, Rounding rounding) {
    const bool isNone = rounding == Rounding::kNone;
    const bool isDirected = !isNone && rounding != Rounding::kOdd;
    const char* wanted = nullptr;
    if (to == Type::kFloat && (from == Type::kHalf || from == Type::kBfloat16)) {
        wanted = isNone ? nullptr : "CAST_NONE";
    } else if (from == Type::kFloat && (to == Type::kBfloat16 || to == Type::kInt32 || to == Type::kFloat)) {
        wanted = isDirected ? nullptr : "CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND or CAST_TRUNC";
    } else if (from == Type::kInt32 && to == Type::kFloat) {
        wanted = rounding != Rounding::kOdd ? nullptr : "any mode but CAST_ODD";
    }
    if (wanted != nullptr) {
        Refuse(Check::kDtype, Text("from ", from, " to ", to, " takes ", wanted));
    }
}

void Widen(Type from, const uint8_t* source, float* result, int64_t count) {
    const auto* bits = reinterpret_cast<const uint16_t*>(source);
    if (from == Type::kHalf) {
        std::transform(bits, bits + count, result, [](uint16_t code) { return HalfToFloat(code); });
    } else if (from == Type::kBfloat16) {
        std::transform(bits, bits + count, result, [](uint16_t code) { return Bfloat16ToFloat(code); });
    } else {
        std::memcpy(result, source, count * sizeof(float));
    }
}

void Narrow(Type to, const float* source, uint8_t* result, int64_t count) {
    auto* bits = reinterpret_cast<uint16_t*>(result);
    if (to == Type::kHalf) {
        std::transform(source, source + count, bits, [](float value) { return FloatToHalf(value); });
    } else if (to == Type::kBfloat16) {
        std::transform(source, source + count, bits, [](float value) { return FloatToBfloat16(value); });
    } else {
        std::memcpy(result, source, count * sizeof(float));
    }
}

void Convert(Type to, Type from, Rounding rounding, uint8_t* result, const uint8_t* source, int64_t count) {
    const auto* floats = reinterpret_cast<const float*>(source);
    auto* floatResult = reinterpret_cast<float*>(result);
    if (from == Type::kInt32) {
        const auto* integers = reinterpret_cast<const int32_t*>(source);
        std::transform(integers, integers + count, floatResult,
                       [=](int32_t x) { return IntegerToFloat(x, rounding); });
    } else if (from != Type::kFloat) {
        Widen(from, source, floatResult, count);
    } else if (to == Type::kFloat) {
        std::transform(floats, floats + count, floatResult,
                       [=](float x) { return RoundToWhole(x, rounding); });
    } else if (to == Type::kInt32) {
        std::transform(floats, floats + count, reinterpret_cast<int32_t*>(result),
                       [=](float x) { return Saturate(RoundToWhole(x, rounding)); });
    } else {
        NarrowWith(to, rounding, floats, result, count);
    }
}

}  // namespace ascsim
