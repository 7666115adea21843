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

__aicore__ inline Repeats RepeatsOver(const Tile& tile) {
    return RepeatsOver(Lanes(tile));
}

__aicore__ inline Tile RowTile(int64_t offset, uint32_t columns) {
    return Tile{offset, columns, 1, columns, PitchFor(columns)};
}

// `count` tiles like `first`, `stride` elements apart in global memory and end to end in the Unified Buffer.
struct TileStack {
    Tile first;
    int64_t stride;
    uint32_t count;
};

class GlobalArray {
public:
    __aicore__ inline GlobalArray() {}
    __aicore__ inline GlobalArray(GM_ADDR address, ElementType type) : address_(address), type_(type) {}

    // GE gives an optional output that no node reads a null address, and need not tell tiling.
    __aicore__ inline bool HasMemory() const { return address_ != nullptr; }
    __aicore__ inline uint32_t ElementBytes() const { return Choose(type_ == ElementType::kFloat32, 4U, 2U); }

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

    // Takes any strides from 0 up, in as few copies as they allow. Rows lie within one burst, or are the
    // bursts of one copy, or take a copy each. So do the tiles, as far as their rows leave them the choice.
    __aicore__ inline void CopyIn(const Bytes& dst, const TileStack& stack) const {
        const Tile& tile = stack.first;
        const bool rowsJoin = IsOneBurst(tile);
        const uint32_t tileColumns = (tile.rows - 1) * tile.pitch + tile.columns;
        const bool rowsAreBursts = !rowsJoin & IsGap(tile.stride - tile.columns);
        const bool tilesAreBursts =
            Choose<uint32_t>(rowsJoin, IsGap(stack.stride - tileColumns),
                             rowsAreBursts & (stack.stride == tile.rows * tile.stride)) != 0;
        const uint32_t rowCopies = Choose(rowsJoin | rowsAreBursts, 1U, tile.rows);
        const uint32_t tileCopies = Choose(tilesAreBursts, 1U, stack.count);
        Tile piece{0, Choose(rowsJoin, stack.stride, tile.stride),
                   Choose(rowsAreBursts, tile.rows, 1U) * Choose(tilesAreBursts, stack.count, 1U),
                   Choose(rowsJoin, tileColumns, tile.columns), Choose(rowsJoin, Lanes(tile), tile.pitch)};
        uint32_t index = 0;
        uint32_t row = 0;
        do {
            piece.offset = tile.offset + index * stack.stride + row * tile.stride;
            CopyIn(dst[(index * tile.rows + row) * tile.pitch * ElementBytes()], piece);
            const bool endsTile = ++row == rowCopies;
            row = Choose(endsTile, 0U, row);
            index += endsTile;
        } while (index < tileCopies);
    }

    // For float32 arrays, which need no staging.
    __aicore__ inline void CopyIn(const Floats& dst, const Tile& tile) const {
        CopyIn(dst.ReinterpretCast<uint8_t>(), tile);
    }
    __aicore__ inline void CopyOut(const Floats& src, const Tile& tile) const {
        CopyOut(src.ReinterpretCast<uint8_t>(), tile);
    }

    __aicore__ inline void Widen(const Floats& dst, const Bytes& stored, uint32_t count) const {
        WidenOver(dst, stored, static_cast<int32_t>(count));
    }

    __aicore__ inline void Widen(const Floats& dst, const Bytes& stored, const Repeats& repeats) const {
        WidenOver(dst, stored, repeats.mask, repeats.count,
                  AscendC::UnaryRepeatParams(1, 1, kBlockFloats, RepeatBlocks()));
    }

    // The one rounding of a result: to nearest, ties to even.
    __aicore__ inline void Narrow(const Bytes& stored, const Floats& src, uint32_t count) const {
        NarrowOver(stored, src, static_cast<int32_t>(count));
    }

    __aicore__ inline void Narrow(const Bytes& stored, const Floats& src, const Repeats& repeats) const {
        NarrowOver(stored, src, repeats.mask, repeats.count,
                   AscendC::UnaryRepeatParams(1, 1, RepeatBlocks(), kBlockFloats));
    }

private:
    struct Bursts {
        uint16_t count;
        uint32_t bytes;
        uint32_t globalGapBytes;
        uint32_t localGapBlocks;
    };

    __aicore__ static inline bool IsOneBurst(const Tile& tile) {
        return (tile.rows == 1) | ((tile.stride == tile.columns) & (tile.pitch == tile.columns));
    }

    // The gap between two bursts of one copy is an unsigned 32-bit number of bytes.
    __aicore__ static inline bool IsGap(int64_t elements) {
        return static_cast<uint64_t>(elements) <= UINT32_MAX / sizeof(float);
    }

    __aicore__ inline uint8_t RepeatBlocks() const {
        return static_cast<uint8_t>(kRepeatFloats * ElementBytes() / kBlockBytes);
    }

    template <class... Extent>
    __aicore__ inline void WidenOver(const Floats& dst, const Bytes& stored, const Extent&... extent) const {
        if (type_ == ElementType::kBfloat16) {
            AscendC::Cast(dst, stored.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE,
                          extent...);
        } else if (type_ == ElementType::kFloat16) {
            AscendC::Cast(dst, stored.ReinterpretCast<half>(), AscendC::RoundMode::CAST_NONE, extent...);
        } else {
            AscendC::Muls(dst, stored.ReinterpretCast<float>(), 1.0F, extent...);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    template <class... Extent>
    __aicore__ inline void NarrowOver(const Bytes& stored, const Floats& src, const Extent&... extent) const {
        if (type_ == ElementType::kBfloat16) {
            AscendC::Cast(stored.ReinterpretCast<bfloat16_t>(), src, AscendC::RoundMode::CAST_RINT,
                          extent...);
        } else if (type_ == ElementType::kFloat16) {
            AscendC::Cast(stored.ReinterpretCast<half>(), src, AscendC::RoundMode::CAST_RINT, extent...);
        } else {
            AscendC::Muls(stored.ReinterpretCast<float>(), src, 1.0F, extent...);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    __aicore__ inline AscendC::GlobalTensor<uint8_t> At(const Tile& tile) const {
        AscendC::GlobalTensor<uint8_t> start;
        start.SetGlobalBuffer(address_ + tile.offset * ElementBytes());
        return start;
    }

    __aicore__ inline Bursts BurstsFor(const Tile& tile) const {
        const uint32_t rowBytes = tile.columns * ElementBytes();
        const bool joins = IsOneBurst(tile);
        return Bursts{static_cast<uint16_t>(Choose(joins, 1U, tile.rows)),
                      Choose(joins, tile.rows, 1U) * rowBytes,
                      Choose(joins, 0U, static_cast<uint32_t>((tile.stride - tile.columns) * ElementBytes())),
                      Choose(joins, 0U, (tile.pitch * ElementBytes() - rowBytes) / kBlockBytes)};
    }

    GM_ADDR address_ = nullptr;
    ElementType type_ = ElementType::kAbsent;
};

}  // namespace nk

#endif  // NK_COMMON_GLOBAL_ARRAY_H
