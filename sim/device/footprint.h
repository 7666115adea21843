// The exact bytes of the Unified Buffer that one operand of one instruction touches.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <tuple>

#include "model.h"

namespace ascsim {

// `repeats` pieces of `bytes` each (`lastBytes` for the last), cut into 32-byte blocks. For a copy a
// piece is a burst. With `laneBytes` set, only the lanes named by `laneBits` count.
struct Footprint {
    int64_t base = 0;
    int64_t repeats = 0;
    int64_t repeatStride = 0;
    int64_t blockStride = kBlockBytes;
    int64_t bytes = 0;
    int64_t lastBytes = 0;
    int64_t laneBytes = 0;
    std::array<uint64_t, 2> laneBits = {0, 0};

    static Footprint Bursts(int64_t base, int64_t count, int64_t bytes, int64_t pitch) {
        return {base, count, pitch, kBlockBytes, bytes, bytes};
    }
    static Footprint Range(int64_t base, int64_t bytes) { return Bursts(base, 1, bytes, bytes); }

    auto Key() const {
        return std::tie(base, repeats, repeatStride, blockStride, bytes, lastBytes, laneBytes, laneBits[0],
                        laneBits[1]);
    }
    int64_t BytesOf(int64_t repeat) const { return repeat == repeats - 1 ? lastBytes : bytes; }
    int64_t OffsetOf(int64_t byte) const { return byte / kBlockBytes * blockStride + byte % kBlockBytes; }
    bool HasLane(int64_t lane) const { return ((laneBits[lane / 64] >> (lane % 64)) & 1U) != 0; }
    bool IsContiguous() const {
        return laneBytes == 0 && blockStride == kBlockBytes && (repeats == 1 || repeatStride == bytes);
    }

    Footprint Repeat(int64_t repeat) const;
    int64_t End() const;
    int64_t ActiveBytes() const;

    // Calls visit(address, bytes) for each run of adjacent bytes, in lane order.
    template <typename Visit>
    void ForEachRun(Visit&& visit) const {
        if (IsContiguous()) {
            visit(base, (repeats - 1) * bytes + lastBytes);
            return;
        }
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            const int64_t start = base + repeat * repeatStride;
            const int64_t length = BytesOf(repeat);
            if (laneBytes != 0) {
                for (int64_t lane = 0; lane * laneBytes < length; ++lane) {
                    if (HasLane(lane)) {
                        visit(start + OffsetOf(lane * laneBytes), laneBytes);
                    }
                }
            } else if (blockStride == kBlockBytes) {
                visit(start, length);
            } else {
                for (int64_t done = 0; done < length; done += kBlockBytes) {
                    visit(start + OffsetOf(done), std::min(kBlockBytes, length - done));
                }
            }
        }
    }
};

// A set of bytes of the Unified Buffer. One exists at a time: they share their storage.
class ByteSet {
public:
    ByteSet() = default;
    ByteSet(const ByteSet&) = delete;
    ByteSet& operator=(const ByteSet&) = delete;
    ~ByteSet();

    void Add(const Footprint& footprint);
    std::optional<int64_t> FirstShared(const Footprint& footprint) const;

private:
    int64_t begin_ = kMostUnifiedBufferBytes;
    int64_t end_ = 0;
};

std::optional<int64_t> FirstSharedByte(const Footprint& a, const Footprint& b);

}  // namespace ascsim
