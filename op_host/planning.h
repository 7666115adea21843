// What every planner shares. Planning is a pure function of shapes, dtypes and the chip: no CANN header.
#pragma once

#include <cstdint>

#include "../op_kernel/common/pitch.h"

namespace nk {

struct Chip {
    uint32_t cores;
    uint64_t unifiedBufferBytes;
    uint64_t cacheBytes = 0;  // L2
};

template <class Tiling>
struct Plan {
    Tiling tiling;
    uint32_t cores;
    uint64_t key;
    uint64_t workspaceBytes;
    bool synchronisesCores;
};

constexpr int64_t kMaxBursts = 4095;  // of one copy

// Of one instruction with a repeat count. RowOps covers a whole tile with one.
constexpr int64_t kMaxInstructionLanes = int64_t{kMaxRepeats} * kRepeatFloats;

// Runs of this many elements start on 512 bytes in every dtype, where copies are fastest.
constexpr int64_t kCopyStep = 256;

constexpr double Real(int64_t value) {
    return static_cast<double>(value);
}

// Planners mix the widths of their operands.
inline int64_t CeilDiv64(int64_t value, int64_t divisor) {
    return CeilDiv(value, divisor);
}

inline int64_t RoundUp64(int64_t value, int64_t step) {
    return RoundUp(value, step);
}

constexpr bool Present(ElementType type) {
    return type != ElementType::kAbsent;
}

constexpr int64_t BytesOf(ElementType type) {
    if (!Present(type)) {
        return 0;
    }
    return type == ElementType::kFloat32 ? 4 : 2;
}

// The largest n in [1, most] that fits, or 0, where smaller ones fit whenever a larger one does.
template <class Fits>
int64_t LargestFitting(int64_t most, const Fits& fits) {
    int64_t least = 0;
    while (least < most) {
        const int64_t middle = (least + most + 1) / 2;
        if (fits(middle)) {
            least = middle;
        } else {
            most = middle - 1;
        }
    }
    return least;
}

// A repeat reads eight of the sixteen bank groups. Two sources of one instruction are clear of each other
// only when they start in opposite halves, 256 bytes apart modulo 512; otherwise it takes twice as long.
// A destination is clear of a lone source in either half; of two, one must be in another 64 KiB.
enum class BankHalf : uint8_t { kLow, kHigh };

// Hands out the Unified Buffer from its start. The caller checks Bytes() against the chip.
class UbAllocator {
public:
    uint32_t Floats(int64_t count) { return Take(count * static_cast<int64_t>(sizeof(float))); }

    uint32_t Floats(int64_t count, BankHalf half) {
        constexpr int64_t kHalfBytes = 256;
        if (count > 0) {
            const int64_t start = half == BankHalf::kHigh ? kHalfBytes : 0;
            next_ = RoundUp64(next_ - start, 2 * kHalfBytes) + start;
        }
        return Floats(count);
    }

    Staging Stage(ElementType type, int64_t lanes, int64_t slots) {
        const int64_t slotBytes = lanes * BytesOf(type);
        return Staging{Take(slots * slotBytes), static_cast<uint32_t>(slotBytes),
                       static_cast<uint32_t>(Present(type) ? slots : 0)};
    }

    // For RowOps on tiles of up to `rows` by `pitch`.
    RowScratch Scratch(int64_t rows, int64_t pitch) {
        const int64_t blockResults = CeilDiv64(pitch, kRepeatFloats) * kBlockFloats;
        const int64_t repeatResults = CeilDiv64(blockResults, kRepeatFloats) * kBlockFloats;
        RowScratch scratch{};
        scratch.blockResults =
            Floats(pitch > kRepeatFloats ? RoundUp64(rows * blockResults, kRepeatFloats) : 0);
        scratch.repeatResults =
            Floats(blockResults > kRepeatFloats ? RoundUp64(rows * repeatResults, kRepeatFloats) : 0);
        scratch.rowBlocks = Floats(RoundUp64(rows, kBlockFloats) * kBlockFloats *
                                   (pitch < 2 * int64_t{kRepeatFloats} ? 1 : 2));
        return scratch;
    }

    // Memory that shares its place with whatever is handed out next.
    uint32_t Overlay(int64_t floats) {
        const int64_t start = next_;
        const uint32_t offset = Floats(floats);
        overlayEnd_ = next_;
        next_ = start;
        return offset;
    }

    uint64_t Bytes() const { return static_cast<uint64_t>(next_ > overlayEnd_ ? next_ : overlayEnd_); }

private:
    // An unused buffer gets offset 0, which is always inside the allocation.
    uint32_t Take(int64_t bytes) {
        const int64_t offset = bytes > 0 ? next_ : 0;
        next_ += RoundUp64(bytes, kBlockBytes);
        return static_cast<uint32_t>(offset);
    }

    int64_t next_ = 0;
    int64_t overlayEnd_ = 0;
};

}  // namespace nk
