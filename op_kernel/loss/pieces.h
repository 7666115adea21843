// What both directions share: finding a token's operands, and reading this core's pieces one ahead.
#ifndef NK_LOSS_PIECES_H
#define NK_LOSS_PIECES_H

#include "../common/tile_stream.h"
#include "loss_tiling.h"

namespace nk::loss {

// Reads a token's own numbers on the scalar unit, which is otherwise idle.
class Tokens {
public:
    __aicore__ inline Tokens(const LossTiling& plan, GM_ADDR targets) : plan_(plan), targets_(targets) {}

    __aicore__ inline int64_t OffsetOf(LossInput input, int64_t row) const {
        int64_t offset = 0;
        for (uint32_t axis = 0; axis + 1 < plan_.axisCount; ++axis) {
            offset += row % plan_.axes[axis].size * plan_.axes[axis].strides[input];
            row /= plan_.axes[axis].size;
        }
        return offset + row * plan_.axes[plan_.axisCount - 1].strides[input];
    }

    template <class T>
    __aicore__ inline T Read(LossInput input, GM_ADDR address, int64_t row) const {
        AscendC::GlobalTensor<T> values;
        values.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
        return values.GetValue(OffsetOf(input, row));
    }

    __aicore__ inline int64_t TargetOf(int64_t row) const {
        return plan_.wideTargets ? Read<int64_t>(kTargetsIn, targets_, row)
                                 : Read<int32_t>(kTargetsIn, targets_, row);
    }

private:
    const LossTiling& plan_;
    GM_ADDR targets_;
};

struct Piece {
    int64_t row;
    int64_t target;
    uint32_t slice;
    uint32_t firstColumn;
    uint32_t columns;  // 0 past the core's last piece
    bool ignored;

    __aicore__ inline bool HoldsTarget() const {
        return target >= firstColumn && target < int64_t{firstColumn} + columns;
    }
    __aicore__ inline uint32_t TargetLane() const { return static_cast<uint32_t>(target) - firstColumn; }
};

// An ignored token's pieces are never copied. The forward does not even visit them.
template <bool kVisitsIgnored>
class PieceReader {
public:
    __aicore__ inline PieceReader(const LossTiling& plan, const UnifiedBuffer& ub, const Tokens& tokens,
                                  GM_ADDR logits)
        : plan_(plan),
          tokens_(tokens),
          logits_(logits, plan.type),
          ring_(ub, plan.in),
          turn_(static_cast<int64_t>(AscendC::GetBlockIdx())),
          index_(turn_ * plan.run),
          runEnd_(index_ + plan.run) {
        Prefetch();
    }

    __aicore__ inline bool HasNext() const { return next_.columns > 0; }

    __aicore__ inline Piece Next(const Floats& dst) {
        const Piece piece = next_;
        if (!piece.ignored) {
            logits_.Widen(dst, ring_.BeginDrain(), piece.columns);
            ring_.EndDrain();
        }
        Prefetch();
        return piece;
    }

private:
    __aicore__ inline Piece Advance() {
        if (index_ == runEnd_) {
            // A core's turn moves on in each round, or some would get all the rows' short last slices.
            const auto cores = static_cast<int64_t>(AscendC::GetBlockNum());
            turn_ = turn_ + 1 == cores ? 0 : turn_ + 1;
            index_ += turn_ == 0 ? 0 : cores * plan_.run;
            runEnd_ = index_ + plan_.run;
        }
        const int64_t row = index_ / plan_.slices;
        if (row >= plan_.rows) {
            return Piece{};
        }
        const auto slice = static_cast<uint32_t>(index_++ - row * plan_.slices);
        const uint32_t first = slice * plan_.sliceWidth;
        const uint32_t columns = Smaller(plan_.sliceWidth, plan_.classes - first);
        const int64_t target = tokens_.TargetOf(row);
        return Piece{row, target, slice, first, columns, target == plan_.ignoreIndex};
    }

    __aicore__ inline void Prefetch() {
        do {
            next_ = Advance();
        } while (!kVisitsIgnored && next_.ignored);
        if (HasNext() && !next_.ignored) {
            const int64_t offset = tokens_.OffsetOf(kLogitsIn, next_.row) + next_.firstColumn;
            logits_.CopyIn(ring_.BeginFill(), RowTile(offset, next_.columns));
            ring_.EndFill();
        }
    }

    const LossTiling& plan_;
    const Tokens& tokens_;
    GlobalArray logits_;
    SlotRing<HardEvent::MTE2_V, HardEvent::V_MTE2> ring_;
    int64_t turn_;
    int64_t index_;
    int64_t runEnd_;
    Piece next_ = {};
};

// shifted = (shifted - maximum) / temperature. Dividing first would round the differences of large logits.
__aicore__ inline void Shift(const Floats& shifted, float maximum, const LossTiling& plan, uint32_t count) {
    Offset(shifted, shifted, -maximum, count);
    if (plan.inverseTemperature != 1.0F) {
        Scale(shifted, shifted, plan.inverseTemperature, count);
    }
}

// Leaves their exponentials as they were, and keeps a product with those from being -inf * 0.
__aicore__ inline void MakeFinite(const Floats& shifted, uint32_t count) {
    constexpr float kBelowUnderflow = -128.0F;
    AscendC::Maxs(shifted, shifted, kBelowUnderflow, static_cast<int32_t>(count));
    AscendC::PipeBarrier<PIPE_V>();
}

}  // namespace nk::loss

#endif  // NK_LOSS_PIECES_H
