// What the steps of the row kernel work with: its buffers, its rings and the column factors.
#ifndef NK_ROW_NORM_WORKBENCH_H
#define NK_ROW_NORM_WORKBENCH_H

#include "../common/column_ops.h"
#include "../common/row_ops.h"
#include "streams.h"

namespace nk {

class Workbench {
public:
    __aicore__ inline Workbench(const RowTiling& plan, const Operands& given, const UnifiedBuffer& ub)
        : tiling(plan),
          operands(given),
          rowOps(ub, plan.scratch),
          earlyIn(plan.earlyIn, given, ub),
          lateIn(plan.lateIn, given, ub),
          earlyOut(plan.earlyOut, given, ub),
          lateOut(plan.lateOut, given, ub),
          ub_(ub),
          landed_(GetTPipePtr()->AllocEventID<HardEvent::MTE2_V>()) {}

    __aicore__ inline ~Workbench() { GetTPipePtr()->ReleaseEventID<HardEvent::MTE2_V>(landed_); }

    __aicore__ inline Floats At(Buffer buffer) const { return ub_.FloatsAt(buffer * kBlockBytes); }
    __aicore__ inline Floats Values() const { return At(tiling.values); }
    __aicore__ inline Floats Spare() const { return At(tiling.spare); }
    __aicore__ inline Floats Product() const { return At(tiling.product); }

    __aicore__ inline bool Streams(Role role) const { return tiling.arrays[role].streamed; }
    __aicore__ inline bool Holds(Factor factor) const { return tiling.factors.buffers[factor] != kNoBuffer; }

    __aicore__ inline ColumnVector Held(Factor factor) const {
        return ColumnVector(At(tiling.factors.buffers[factor]), tiling.factors.copies);
    }

    // data[row, :] = data[row, :] op the factor, if the plan has it.
    template <Op kOp>
    __aicore__ inline void Apply(Factor factor, const Floats& data, const Tile& tile) const {
        if (Holds(factor)) {
            Held(factor).Apply<kOp>(data, data, tile);
        }
    }

    // Starts the late copies of the tile in hand, then the early ones of the next. Either may be null. As a
    // loop, the long code of a strided copy stands once.
    template <class Load, class Store>
    __aicore__ inline void Fetch(const Visit* late, const Visit* early, const Load& load,
                                 const Store& store) const {
        for (uint32_t ring = late == nullptr ? 1 : 0; ring < (early == nullptr ? 1 : 2); ++ring) {
            (ring == 0 ? lateIn : earlyIn).Fetch(ring == 0 ? *late : *early, load, store);
        }
    }

    // Around the copies that open a sweep, and before their first use.
    __aicore__ static inline void BeginRequests() { Fence<HardEvent::V_MTE2>(); }
    __aicore__ inline void EndRequests() const { AscendC::SetFlag<HardEvent::MTE2_V>(landed_); }
    __aicore__ inline void AwaitRequests() const { AscendC::WaitFlag<HardEvent::MTE2_V>(landed_); }

    // The held operands land in the float32 tiles, which are idle between two visits.
    __aicore__ inline void RequestFactors(const Visit& visit) const {
        const ColumnFactorPlan& plan = tiling.factors;
        uint32_t requested = 0;
        for (uint32_t index = 0; index < plan.foldCount; ++index) {
            const Role role = plan.folds[index].role;
            if ((requested >> role & 1) == 0) {
                operands[role].CopyIn(
                    ub_.BytesAt(operands.StagingOf(role)),
                    RowTile(operands.RowOffset(role, visit.index) + visit.column, visit.tile.columns));
            }
            requested |= 1U << role;
        }
    }

    __aicore__ inline void BuildFactors(uint32_t pitch) const {
        const ColumnFactorPlan& plan = tiling.factors;
        const Repeats row = RepeatsOver(pitch);
        for (uint32_t index = 0; index < plan.foldCount; ++index) {
            const Fold& fold = plan.folds[index];
            const ColumnVector factor = Held(fold.factor);
            const Floats value = fold.op == FoldOp::kSet ? factor.FirstRow() : Spare();
            operands.Converter(fold.role).Widen(value, ub_.BytesAt(operands.StagingOf(fold.role)), row);
            if (fold.role == kScale) {
                Offset(value, value, tiling.scaleOffset, row);
            }
            if (fold.op == FoldOp::kMultiply) {
                Update<Op::kMul>(factor.FirstRow(), value, row);
            } else if (fold.op == FoldOp::kAdd) {
                Update<Op::kAdd>(factor.FirstRow(), value, row);
            }
            if (index + 1 == plan.foldCount || plan.folds[index + 1].factor != fold.factor) {
                factor.Repeat(pitch);
            }
        }
    }

    const RowTiling& tiling;
    const Operands& operands;
    RowOps rowOps;
    InputRing earlyIn;
    InputRing lateIn;
    OutputRing earlyOut;
    OutputRing lateOut;

private:
    const UnifiedBuffer& ub_;
    AscendC::TEventID landed_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_WORKBENCH_H
