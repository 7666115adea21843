// Plain data and constants that host planning and the kernels share.
#ifndef NK_COMMON_TILING_TYPES_H
#define NK_COMMON_TILING_TYPES_H

#include <cstdint>

namespace nk {

constexpr uint32_t kBlockBytes = 32;        // the Unified Buffer's unit of alignment and of strides
constexpr uint32_t kBlockFloats = 8;        // float32 lanes in a block
constexpr uint32_t kRepeatFloats = 64;      // float32 lanes in one repeat of a vector instruction
constexpr uint32_t kMaxRepeats = 255;       // the repeat count is an 8-bit field
constexpr uint32_t kMaxStrideBlocks = 255;  // and so is a repeat stride

// Element types travel in the tiling data. CANN builds one binary for all combinations that differ only
// in optional operands, so a compile-time DTYPE_<ARG> can be wrong, and a type costs one branch a tile.
enum class ElementType : uint8_t { kAbsent, kFloat32, kFloat16, kBfloat16 };

// Where one operand's tiles wait, in their stored type, between a copy and the vector unit.
struct Staging {
    uint32_t offset;  // bytes, as every Unified Buffer offset
    uint32_t slotBytes;
    uint32_t slots;
};
constexpr uint32_t kMaxStagingSlots = 2;

// Scratch of the row reductions and broadcasts.
struct RowScratch {
    uint32_t blockResults;   // a value for each block of the tile
    uint32_t repeatResults;  // a value for each block of the above
    uint32_t rowBlocks;      // a block or two for each row
};

}  // namespace nk

#endif  // NK_COMMON_TILING_TYPES_H
