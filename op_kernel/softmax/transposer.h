// Between a tile of lines, as it is copied, and [element of a line][line].
#ifndef NK_SOFTMAX_TRANSPOSER_H
#define NK_SOFTMAX_TRANSPOSER_H

#include "../common/global_array.h"
#include "softmax_tiling.h"

namespace nk {

// 16-bit elements are transposed as they are stored, in half the time and memory that float32 would take.
// Lines that the tile lacks, and its padding, come out as garbage lanes.
class Transposer {
public:
    __aicore__ inline Transposer(const SoftmaxTiling& tiling, const UnifiedBuffer& ub)
        : lines_(tiling.partition.lines), stored_(ub.BytesAt(tiling.layout.transposed)) {}

    __aicore__ inline bool IsUsed() const { return lines_ > 1; }

    __aicore__ inline void Widen(const GlobalArray& array, const Floats& dst, const Bytes& staged,
                                 const Tile& tile) const {
        if (array.ElementBytes() == sizeof(float)) {
            Run<true>(dst, staged.ReinterpretCast<float>(), tile);
        } else {
            Run<true>(stored_.ReinterpretCast<half>(), staged.ReinterpretCast<half>(), tile);
            array.Widen(dst, stored_, tile.columns * lines_);
        }
    }

    __aicore__ inline void Narrow(const GlobalArray& array, const Bytes& staged, const Floats& src,
                                  const Tile& tile) const {
        if (array.ElementBytes() == sizeof(float)) {
            Run<false>(src, staged.ReinterpretCast<float>(), tile);
        } else {
            array.Narrow(stored_, src, tile.columns * lines_);
            Run<false>(stored_.ReinterpretCast<half>(), staged.ReinterpretCast<half>(), tile);
        }
    }

private:
    // One repeat of TransDataTo5HD reads 16 blocks, and writes lane i of them all to its i-th block, or for
    // float32 its i-th pair of blocks. It only moves bits, so half serves for bfloat16.
    template <bool kFromLines, class T>
    __aicore__ inline void Run(const AscendC::LocalTensor<T>& work, const AscendC::LocalTensor<T>& staged,
                               const Tile& tile) const {
        constexpr uint32_t kLanes = kBlockBytes / sizeof(T);
        constexpr uint32_t kBlocks = kTransposedLines / kLanes;
        const auto repeats = static_cast<uint8_t>(CeilDiv(tile.columns, kLanes));
        // The chip adds the strides even before a single repeat.
        const uint16_t lineStride = repeats > 1 ? 1 : 0;
        const auto workStride = static_cast<uint16_t>(lineStride * lines_);
        const AscendC::TransDataTo5HDParams params(false, false, repeats,
                                                   kFromLines ? workStride : lineStride,
                                                   kFromLines ? lineStride : workStride);
        AscendC::LocalTensor<T> inLines[kTransposedLines];
        AscendC::LocalTensor<T> inWork[kTransposedLines];
        for (uint32_t first = 0; first < tile.rows; first += kTransposedLines) {
            for (uint32_t index = 0; index < kTransposedLines; ++index) {
                const uint32_t element = kFromLines ? index / kBlocks : index % kLanes;
                const uint32_t block = kFromLines ? index % kBlocks : index / kLanes;
                const uint32_t line = kFromLines ? index : index % kBlocks * kLanes + index / kBlocks;
                inLines[index] = staged[(first + line) * tile.pitch];
                inWork[index] = work[element * lines_ + first + block * kLanes];
            }
            AscendC::TransDataTo5HD<T>(kFromLines ? inWork : inLines, kFromLines ? inLines : inWork, params);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    uint32_t lines_;
    Bytes stored_;
};

}  // namespace nk

#endif  // NK_SOFTMAX_TRANSPOSER_H
