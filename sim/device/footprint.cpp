#include "footprint.h"

namespace ascsim {
namespace {

std::array<uint32_t, kMostUnifiedBufferBytes / kBlockBytes> byteBits;  // all clear outside a ByteSet's life

template <typename Visit>
void ForEachBlock(const Footprint& footprint, Visit&& visit) {
    footprint.ForEachRun([&](int64_t address, int64_t bytes) {
        for (const int64_t end = address + bytes; address < end;) {
            const int64_t first = address % kBlockBytes;
            const int64_t count = std::min(kBlockBytes - first, end - address);
            visit(address / kBlockBytes, static_cast<uint32_t>(((uint64_t{1} << count) - 1) << first));
            address += count;
        }
    });
}

}  // namespace

Footprint Footprint::Repeat(int64_t repeat) const {
    Footprint one = *this;
    one.base += repeat * repeatStride;
    one.repeats = 1;
    one.bytes = one.lastBytes = BytesOf(repeat);
    return one;
}

int64_t Footprint::End() const {
    const auto reach = [&](int64_t length) {
        return blockStride == 0 ? std::min(length, kBlockBytes) : OffsetOf(length - 1) + 1;
    };
    const int64_t last = base + (repeats - 1) * repeatStride;
    return std::max(last + reach(lastBytes), repeats > 1 ? last - repeatStride + reach(bytes) : 0);
}

int64_t Footprint::ActiveBytes() const {
    if (laneBytes == 0) {
        return (repeats - 1) * bytes + lastBytes;
    }
    return repeats * laneBytes * (__builtin_popcountll(laneBits[0]) + __builtin_popcountll(laneBits[1]));
}

ByteSet::~ByteSet() {
    if (begin_ < end_) {
        std::fill(byteBits.begin() + begin_ / kBlockBytes, byteBits.begin() + (end_ - 1) / kBlockBytes + 1,
                  0);
    }
}

void ByteSet::Add(const Footprint& footprint) {
    begin_ = std::min(begin_, footprint.base);
    end_ = std::max(end_, footprint.End());
    ForEachBlock(footprint, [](int64_t block, uint32_t bits) { byteBits[block] |= bits; });
}

std::optional<int64_t> ByteSet::FirstShared(const Footprint& footprint) const {
    std::optional<int64_t> first;
    if (footprint.base < end_) {
        ForEachBlock(footprint, [&](int64_t block, uint32_t bits) {
            if ((byteBits[block] & bits) != 0 && !first) {
                first = block * kBlockBytes + __builtin_ctz(byteBits[block] & bits);
            }
        });
    }
    return first;
}

std::optional<int64_t> FirstSharedByte(const Footprint& a, const Footprint& b) {
    if (a.base >= b.End() || b.base >= a.End()) {
        return std::nullopt;
    }
    if (a.IsContiguous() && b.IsContiguous()) {
        return std::max(a.base, b.base);
    }
    ByteSet set;
    set.Add(a);
    return set.FirstShared(b);
}

}  // namespace ascsim
