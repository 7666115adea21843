#include "arithmetic.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <vector>

#include "ascsim/float16.h"
#include "conversion.h"

namespace ascsim {
namespace {

template <typename T>
struct Operands {
    int64_t count;
    const T* a;
    const T* b;
    const T* accumulator;
    T scalar;
    T* out;

    template <typename Formula>
    void Each(Formula formula) const {
        T* __restrict result = out;
        for (int64_t i = 0, n = count; i < n; ++i) {
            result[i] = static_cast<T>(formula(i));
        }
    }
};

// CANN states no error bound for these on A2. An inexact result is moved one place up or down, as its
// own bits decide, so that no kernel comes to rely on correct rounding and runs still repeat.
float Inexact(double exact) {
    const auto rounded = static_cast<float>(exact);
    const auto bits = BitCast<uint32_t>(rounded);
    const bool isUp = ((bits * 0x9E3779B1U) >> 31) != 0;
    const auto moved = BitCast<float>(isUp ? bits + 1 : bits - 1);
    return rounded != exact && std::isnormal(rounded) && std::isnormal(moved) ? moved : rounded;
}

// An 8-bit table look-up: the function of the middle of the input's bucket, rounded to 8 places. This
// gives the sample outputs on CANN's Rsqrt and Reciprocal pages.
float Estimate(float x, bool isRoot) {
    const auto exact = [&](float value) { return isRoot ? 1 / std::sqrt(value) : 1 / value; };
    if (!std::isnormal(x) || !std::isnormal(exact(x))) {
        return exact(x);
    }
    const uint32_t bucket = isRoot ? 1U << 16 : 1U << 15;
    const auto middle = BitCast<float>((BitCast<uint32_t>(x) & ~(bucket - 1)) | bucket / 2);
    return BitCast<float>((BitCast<uint32_t>(exact(middle)) + (1U << 14)) & ~((1U << 15) - 1));
}

template <typename T>
bool ComputeExact(Op op, const Operands<T>& operands) {
    using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, T>;  // so that integers wrap
    const T* a = operands.a;
    const T* b = operands.b;
    const T s = operands.scalar;
    // clang-format off
    switch (op) {
        case Op::kAdd:  operands.Each([=](int64_t i) { return Wide{a[i]} + b[i]; }); return true;
        case Op::kSub:  operands.Each([=](int64_t i) { return Wide{a[i]} - b[i]; }); return true;
        case Op::kMul:  operands.Each([=](int64_t i) { return Wide{a[i]} * b[i]; }); return true;
        case Op::kMax:  operands.Each([=](int64_t i) { return Larger(a[i], b[i]); }); return true;
        case Op::kMin:  operands.Each([=](int64_t i) { return Smaller(a[i], b[i]); }); return true;
        case Op::kAdds: operands.Each([=](int64_t i) { return Wide{a[i]} + s; }); return true;
        case Op::kMuls: operands.Each([=](int64_t i) { return Wide{a[i]} * s; }); return true;
        case Op::kMaxs: operands.Each([=](int64_t i) { return Larger(a[i], s); }); return true;
        case Op::kMins: operands.Each([=](int64_t i) { return Smaller(a[i], s); }); return true;
        default: return false;
    }
    // clang-format on
}

template <typename MultiplyAdd>
void ComputeMultiplyAdd(Op op, const Operands<float>& operands, MultiplyAdd multiplyAdd) {
    const float* a = operands.a;
    const float* b = operands.b;
    const float* d = operands.accumulator;
    const float s = operands.scalar;
    // clang-format off
    switch (op) {
        case Op::kMulAddDst:   return operands.Each([=](int64_t i) { return multiplyAdd(a[i], b[i], d[i]); });
        case Op::kFusedMulAdd: return operands.Each([=](int64_t i) { return multiplyAdd(a[i], d[i], b[i]); });
        case Op::kAxpy:        return operands.Each([=](int64_t i) { return multiplyAdd(a[i], s, d[i]); });
        default: return;
    }
    // clang-format on
}

void ComputeFloat(Op op, const Operands<float>& operands, bool isFused, bool isHalf) {
    const float* a = operands.a;
    const float* b = operands.b;
    // clang-format off
    switch (op) {
        case Op::kAbs:        return operands.Each([=](int64_t i) { return std::fabs(a[i]); });
        case Op::kRelu:       return operands.Each([=](int64_t i) { return Larger(a[i], 0.0F); });
        case Op::kDiv:        return operands.Each([=](int64_t i) { return Inexact(double{a[i]} / b[i]); });
        case Op::kSqrt:       return operands.Each([=](int64_t i) { return Inexact(std::sqrt(double{a[i]})); });
        case Op::kExp:        return operands.Each([=](int64_t i) { return Inexact(std::exp(double{a[i]})); });
        case Op::kLn:         return operands.Each([=](int64_t i) { return Inexact(std::log(double{a[i]})); });
        case Op::kRsqrt:      return operands.Each([=](int64_t i) { return Estimate(a[i], true); });
        case Op::kReciprocal: return operands.Each([=](int64_t i) { return Estimate(a[i], false); });
        default: break;
    }
    // clang-format on
    if (ComputeExact(op, operands)) {
        return;
    }
    if (isFused) {
        ComputeMultiplyAdd(op, operands, [](float x, float y, float z) { return std::fma(x, y, z); });
    } else if (isHalf) {
        ComputeMultiplyAdd(op, operands,
                           [](float x, float y, float z) { return HalfToFloat(FloatToHalf(x * y)) + z; });
    } else {
        ComputeMultiplyAdd(op, operands, [](float x, float y, float z) { return x * y + z; });
    }
}

template <typename T>
void ComputeInteger(const VectorCall& call, const PackedLanes& lanes) {
    ComputeExact<T>(
        call.op, {lanes.count, reinterpret_cast<const T*>(lanes.src0), reinterpret_cast<const T*>(lanes.src1),
                  nullptr, BitCast<T>(call.scalar), reinterpret_cast<T*>(lanes.result)});
}

// A signed shift keeps the sign bit, in either direction.
template <typename T>
void ComputeBits(const VectorCall& call, const PackedLanes& lanes) {
    const auto* a = reinterpret_cast<const T*>(lanes.src0);
    const auto* b = reinterpret_cast<const T*>(lanes.src1);
    const Operands<T> operands{lanes.count, a, b, nullptr, 0, reinterpret_cast<T*>(lanes.result)};
    const uint64_t by = call.scalar;
    constexpr uint64_t kSign = std::is_signed_v<T> ? uint64_t{1} << (8 * sizeof(T) - 1) : 0;
    const bool rounds = kSign != 0 && call.rounding != Rounding::kNone;
    const int64_t half = rounds ? (int64_t{1} << by) / 2 : 0;
    // clang-format off
    switch (call.op) {
        case Op::kAnd:        return operands.Each([=](int64_t i) { return a[i] & b[i]; });
        case Op::kOr:         return operands.Each([=](int64_t i) { return a[i] | b[i]; });
        case Op::kShiftRight: return operands.Each([=](int64_t i) { return (a[i] + half) >> by; });
        default:              return operands.Each([=](int64_t i) {
            return ((static_cast<uint64_t>(a[i]) << by) & ~kSign) | (a[i] & kSign);
        });
    }
    // clang-format on
}

const float* AsFloats(Type type, const uint8_t* lanes, int64_t count, std::vector<float>& spare) {
    if (type == Type::kFloat || lanes == nullptr) {
        return reinterpret_cast<const float*>(lanes);
    }
    spare.resize(count);
    Widen(type, lanes, spare.data(), count);
    return spare.data();
}

template <typename T>
void Fill(uint8_t* result, int64_t count, uint64_t bits) {
    std::fill_n(reinterpret_cast<T*>(result), count, static_cast<T>(bits));
}

template <typename T>
void AddIntegers(uint8_t* sum, const uint8_t* addend, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
        reinterpret_cast<T*>(sum)[i] += reinterpret_cast<const T*>(addend)[i];
    }
}

template <typename Word, Word kExponent>
void Flush(const uint8_t* from, uint8_t* to, int64_t count) {
    constexpr auto kSign = static_cast<Word>(Word{1} << (8 * sizeof(Word) - 1));
    const auto* words = reinterpret_cast<const Word*>(from);
    std::transform(words, words + count, reinterpret_cast<Word*>(to),
                   [](Word bits) -> Word { return (bits & kExponent) == 0 ? bits & kSign : bits; });
}

std::vector<float> spares[4];

}  // namespace

void Compute(const VectorCall& call, const PackedLanes& lanes, bool fuseMultiplyAdd) {
    const Element target = call.dst.element;
    const Type source = call.src0.element.type;
    if (call.op == Op::kDuplicate) {
        (target.bytes == 2 ? Fill<uint16_t> : Fill<uint32_t>)(lanes.result, lanes.count, call.scalar);
    } else if (call.op == Op::kCopy) {
        std::memcpy(lanes.result, lanes.src0, lanes.count * target.bytes);
    } else if (call.op == Op::kCast) {
        Convert(target.type, source, call.rounding, lanes.result, lanes.src0, lanes.count);
    } else if (call.op == Op::kAnd || call.op == Op::kOr || IsShift(call.op)) {
        (target.type == Type::kInt16   ? ComputeBits<int16_t>
         : target.type == Type::kInt32 ? ComputeBits<int32_t>
         : target.bytes == 2           ? ComputeBits<uint16_t>
                                       : ComputeBits<uint32_t>)(call, lanes);
    } else if (target.type == Type::kInt16) {
        ComputeInteger<int16_t>(call, lanes);
    } else if (target.type == Type::kInt32) {
        ComputeInteger<int32_t>(call, lanes);
    } else {
        const bool isHalf = target.type == Type::kHalf;
        if (isHalf) {
            spares[3].resize(lanes.count);
        }
        const float scalar = source == Type::kHalf ? HalfToFloat(call.scalar) : BitCast<float>(call.scalar);
        const Operands<float> operands{lanes.count,
                                       AsFloats(source, lanes.src0, lanes.count, spares[0]),
                                       AsFloats(source, lanes.src1, lanes.count, spares[1]),
                                       AsFloats(target.type, lanes.accumulator, lanes.count, spares[2]),
                                       scalar,
                                       isHalf ? spares[3].data() : reinterpret_cast<float*>(lanes.result)};
        ComputeFloat(call.op, operands, fuseMultiplyAdd, isHalf);
        if (isHalf) {
            Narrow(Type::kHalf, operands.out, lanes.result, lanes.count);
        }
    }
}

uint8_t* FlushSubnormals(Element element, const uint8_t* from, uint8_t* to, int64_t count) {
    (element.type == Type::kHalf ? Flush<uint16_t, 0x7C00> : Flush<uint32_t, 0x7F800000>)(from, to, count);
    return to;
}

void AddInPlace(Element element, uint8_t* sum, const uint8_t* addend, int64_t count) {
    if (element.type == Type::kInt8) {
        AddIntegers<uint8_t>(sum, addend, count);
    } else if (element.type == Type::kInt16) {
        AddIntegers<uint16_t>(sum, addend, count);
    } else if (element.type == Type::kInt32) {
        AddIntegers<uint32_t>(sum, addend, count);
    } else {
        spares[2].resize(count);
        const float* a = AsFloats(element.type, sum, count, spares[0]);
        const float* b = AsFloats(element.type, addend, count, spares[1]);
        ComputeExact<float>(Op::kAdd, {count, a, b, nullptr, 0, spares[2].data()});
        Narrow(element.type, spares[2].data(), sum, count);
    }
}

}  // namespace ascsim
