// A faster order for rows that are bfloat16 throughout.
//
// Read as 32-bit lanes, a step of bfloat16 splits into its even and its odd columns with one shift and one
// mask, and joins again as cheaply. The float32 buffers must then hold their columns in the same order. A
// row's last, partial step keeps the natural order.
#pragma once

#include "convert.h"

namespace normkit::NK_TARGET {

enum class PairedBfloat16 : uint16_t {};

// Reordering the buffers and back costs about as much as this many rows gain.
constexpr int64_t kFewestPairedRows = 24;

NK_INLINE Step Load(const PairedBfloat16* from, Whole /*extent*/) {
    const auto pairs = ReadAs<Bits>(from);
    return {BitCast<Floats>(pairs << 16), BitCast<Floats>(pairs & 0xffff0000)};
}

NK_INLINE void Store(PairedBfloat16* to, Step values, Whole /*extent*/) {
    const auto even = BitCast<Bits>(values.low);
    const auto odd = BitCast<Bits>(values.high);
    Write(to, RoundUpperHalves(JoinHalves(even >> 16, odd), JoinHalves(even, odd << 16)));
}

NK_INLINE Step Load(const PairedBfloat16* from, Part extent) {
    return Load(reinterpret_cast<const Bfloat16*>(from), extent);
}

NK_INLINE void Store(PairedBfloat16* to, Step values, Part extent) {
    Store(reinterpret_cast<Bfloat16*>(to), values, extent);
}

// Keeps a buffer, unless it is null, in the paired order for as long as it lives.
class PairedOrder {
public:
    PairedOrder(float* buffer, int64_t width) : buffer_(buffer), width_(buffer == nullptr ? 0 : width) {
        Reorder<true>();
    }
    ~PairedOrder() { Reorder<false>(); }
    PairedOrder(const PairedOrder&) = delete;
    PairedOrder& operator=(const PairedOrder&) = delete;

private:
    template <bool kToPaired>
    void Reorder() {
        for (int64_t column = 0; column + kStep <= width_; column += kStep) {
            const Step from = Load(buffer_ + column);
            Store(buffer_ + column, {Pick<kToPaired, 0>(from), Pick<kToPaired, kLanes>(from)});
        }
    }

    template <bool kToPaired, int kFirst>
    NK_INLINE static Floats Pick(Step from) {
        Vector<int32_t> source{};
#pragma GCC unroll 16
        for (int64_t lane = 0; lane < kLanes; ++lane) {
            const int64_t to = kFirst + lane;
            source[lane] = static_cast<int32_t>(kToPaired ? (2 * lane) + (kFirst / kLanes)
                                                          : (to / 2) + (to % 2 * kLanes));
        }
        return Shuffle(from, source);
    }

    float* buffer_;
    int64_t width_;
};

}  // namespace normkit::NK_TARGET
