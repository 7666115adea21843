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
          values(plan.values),
          spare(plan.spare),
          rowOps(ub, plan.scratch),
          earlyIn(plan.earlyIn, plan, given, ub),
          lateIn(plan.lateIn, plan, given, ub),
          earlyOut(plan.earlyOut, given, ub),
          lateOut(plan.lateOut, given, ub),
          ub_(ub),
          landed_(GetTPipePtr()->AllocEventID<HardEvent::MTE2_V>()) {}

    __aicore__ inline ~Workbench() { GetTPipePtr()->ReleaseEventID<HardEvent::MTE2_V>(landed_); }

    __aicore__ inline Floats At(Buffer buffer) const { return ub_.FloatsAt(buffer * kBlockBytes); }
    __aicore__ inline Floats Values() const { return At(values); }
    __aicore__ inline Floats Spare() const { return At(spare); }
    __aicore__ inline Floats Product() const { return At(tiling.product); }

    // Within a kept row, moves the values, the spare tile and the column vectors on to a slice's columns.
    __aicore__ inline void MoveTo(uint32_t column) {
        values = static_cast<Buffer>(tiling.values + column / kBlockFloats);
        spare = static_cast<Buffer>(tiling.spare + column / kBlockFloats);
    }
    __aicore__ inline Floats AtColumn(Buffer buffer) const {
        return At(static_cast<Buffer>(buffer + values - tiling.values));
    }

    __aicore__ inline bool Streams(Role role) const { return tiling.arrays[role].streamed; }
    __aicore__ inline bool Holds(Factor factor) const { return tiling.factors.buffers[factor] != kNoBuffer; }

    __aicore__ inline ColumnVector Held(Factor factor) const {
        return ColumnVector(AtColumn(tiling.factors.buffers[factor]), tiling.factors.copies);
    }

    // data[row, :] = data[row, :] op the factor, if the plan has it.
    template <Op kOp>
    __aicore__ inline void Apply(Factor factor, const Floats& data, const Tile& tile) const {
        if (Holds(factor)) {
            Held(factor).Apply<kOp>(data, data, tile);
        }
    }

    // data[row, :] = data[row, :] op shared[the row's share, :]
    template <Op kOp>
    __aicore__ inline void Spread(const Floats& data, const Floats& shared, const Visit& visit) const {
        if (tiling.partition.sharesRuns) {
            const RunView rows = RowsOf(data, visit);
            IssueByRun<kOp>(rows, rows, RunView{shared, rows.rowPitch, 0}, RunsOf(visit));
            AscendC::PipeBarrier<PIPE_V>();
        } else {
            Update<kOp>(data, shared, RepeatsOver(visit.tile));
        }
    }

    // Adds a tile of terms to the sums of its shares, and returns those. Without a buffer they are the terms.
    __aicore__ inline Floats Collect(Buffer buffer, const Floats& terms, const Visit& visit) const {
        if (buffer == kNoBuffer) {
            return terms;
        }
        const Floats sums = At(buffer);
        if (visit.opensShare) {
            Fill(sums, 0.0F, Lanes(visit.shared));
        }
        if (tiling.partition.sharesRuns) {
            const RunView shares{sums, visit.tile.pitch, 0};
            IssueByRun<Op::kAdd, true>(shares, RowsOf(terms, visit), shares, RunsOf(visit));
        } else {
            Update<Op::kAdd>(sums, terms, RepeatsOver(visit.tile));
        }
        return sums;
    }

    // Where the statistics of the visit's band lie, with a row for each lap.
    __aicore__ inline Tile BandOf(const Visit& visit) const {
        const RowPartition& cut = tiling.partition;
        return Tile{visit.band.begin + (visit.row - visit.index[kRowAxes - 1]) * (cut.laps - 1),
                    cut.sizes[kRowAxes - 1], cut.laps,
                    static_cast<uint32_t>(visit.band.end - visit.band.begin), cut.lapLanes};
    }

    // Starts the late copies of the tile in hand, then the early ones of the next. Either may be left out. As
    // a loop, the long code of a strided copy stands once.
    template <bool kShares, class Load, class Store>
    __aicore__ inline void Fetch(const Visit& now, bool late, const Visit& next, bool early, const Load& load,
                                 const Store& store) const {
        const InputRing* rings[] = {&lateIn, &earlyIn};
        const Visit* visits[] = {&now, &next};
        for (uint32_t ring = Choose(late & (tiling.lateIn.count > 0), 0U, 1U); ring < Choose(early, 2U, 1U);
             ++ring) {
            rings[ring]->Fetch<kShares>(*visits[ring], load, store);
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
    Buffer values;
    Buffer spare;
    RowOps rowOps;
    InputRing earlyIn;
    InputRing lateIn;
    OutputRing earlyOut;
    OutputRing lateOut;

private:
    __aicore__ static inline Runs RunsOf(const Visit& visit) {
        return Runs{visit.outer, visit.inner, visit.tile.pitch};
    }

    __aicore__ static inline RunView RowsOf(const Floats& data, const Visit& visit) {
        return RunView{data, visit.inner * visit.tile.pitch, visit.tile.pitch};
    }

    const UnifiedBuffer& ub_;
    AscendC::TEventID landed_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_WORKBENCH_H
