// Rectangles of an array in global memory: copying them, and converting them to and from float32.
#ifndef NK_COMMON_GLOBAL_ARRAY_H
#define NK_COMMON_GLOBAL_ARRAY_H

#include "vector_ops.h"

namespace nk {

// Lanes between `columns` and `pitch` hold garbage. Element-wise steps run over them; reductions and
// copies leave them out.
struct Tile {
    int64_t offset;  // of the first element in global memory, in elements
    int64_t stride;  // between rows in global memory
    uint32_t rows;
    uint32_t columns;
    uint32_t pitch;  // between rows in the Unified Buffer
};

__aicore__ inline uint32_t Lanes(const Tile& tile) {
    return tile.rows * tile.pitch;
}

__aicore__ inline Tile RowTile(int64_t offset, uint32_t columns) {
    return Tile{offset, columns, 1, columns, PitchFor(columns)};
}

class GlobalArray {
public:
    __aicore__ inline GlobalArray() {}
    __aicore__ inline GlobalArray(GM_ADDR address, ElementType type) : address_(address), type_(type) {}

    __aicore__ inline bool Present() const { return type_ != ElementType::kAbsent; }
    // For an optional output. GE gives one that no node reads a null address, and need not tell tiling.
    __aicore__ inline GlobalArray UnlessNull() const { return address_ == nullptr ? GlobalArray() : *this; }
    __aicore__ inline uint32_t ElementBytes() const { return type_ == ElementType::kFloat32 ? 4 : 2; }

    __aicore__ inline void CopyIn(const Bytes& dst, const Tile& tile) const {
        const Bursts bursts = BurstsFor(tile);
        const AscendC::DataCopyExtParams params(bursts.count, bursts.bytes, bursts.globalGapBytes,
                                                bursts.localGapBlocks, 0);
        AscendC::DataCopyPad(dst, At(tile), params, AscendC::DataCopyPadExtParams<uint8_t>(false, 0, 0, 0));
    }

    __aicore__ inline void CopyOut(const Bytes& src, const Tile& tile) const {
        const Bursts bursts = BurstsFor(tile);
        const AscendC::DataCopyExtParams params(bursts.count, bursts.bytes, bursts.localGapBlocks,
                                                bursts.globalGapBytes, 0);
        AscendC::DataCopyPad(At(tile), src, params);
    }

    // For float32 arrays, which need no staging.
    __aicore__ inline void CopyIn(const Floats& dst, const Tile& tile) const {
        CopyIn(dst.ReinterpretCast<uint8_t>(), tile);
    }
    __aicore__ inline void CopyOut(const Floats& src, const Tile& tile) const {
        CopyOut(src.ReinterpretCast<uint8_t>(), tile);
    }

    __aicore__ inline void Widen(const Floats& dst, const Bytes& stored, uint32_t count) const {
        if (type_ == ElementType::kBfloat16) {
            AscendC::Cast(dst, stored.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, count);
        } else if (type_ == ElementType::kFloat16) {
            AscendC::Cast(dst, stored.ReinterpretCast<half>(), AscendC::RoundMode::CAST_NONE, count);
        } else {
            AscendC::Muls(dst, stored.ReinterpretCast<float>(), 1.0F, static_cast<int32_t>(count));
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    // The one rounding of a result: to nearest, ties to even.
    __aicore__ inline void Narrow(const Bytes& stored, const Floats& src, uint32_t count) const {
        if (type_ == ElementType::kBfloat16) {
            AscendC::Cast(stored.ReinterpretCast<bfloat16_t>(), src, AscendC::RoundMode::CAST_RINT, count);
        } else if (type_ == ElementType::kFloat16) {
            AscendC::Cast(stored.ReinterpretCast<half>(), src, AscendC::RoundMode::CAST_RINT, count);
        } else {
            AscendC::Muls(stored.ReinterpretCast<float>(), src, 1.0F, static_cast<int32_t>(count));
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

private:
    struct Bursts {
        uint16_t count;
        uint32_t bytes;
        uint32_t globalGapBytes;
        uint32_t localGapBlocks;
    };

    __aicore__ inline AscendC::GlobalTensor<uint8_t> At(const Tile& tile) const {
        AscendC::GlobalTensor<uint8_t> start;
        start.SetGlobalBuffer(address_ + tile.offset * ElementBytes());
        return start;
    }

    __aicore__ inline Bursts BurstsFor(const Tile& tile) const {
        const uint32_t rowBytes = tile.columns * ElementBytes();
        if (tile.rows == 1 || (tile.stride == tile.columns && tile.pitch == tile.columns)) {
            return Bursts{1, tile.rows * rowBytes, 0, 0};
        }
        return Bursts{static_cast<uint16_t>(tile.rows), rowBytes,
                      static_cast<uint32_t>((tile.stride - tile.columns) * ElementBytes()),
                      (tile.pitch * ElementBytes() - rowBytes) / kBlockBytes};
    }

    GM_ADDR address_ = nullptr;
    ElementType type_ = ElementType::kAbsent;
};

}  // namespace nk

#endif  // NK_COMMON_GLOBAL_ARRAY_H
