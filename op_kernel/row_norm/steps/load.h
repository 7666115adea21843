// The first step: what is normalised. The backward ends with it, given that tile's gradient in the values.
#ifndef NK_ROW_NORM_STEPS_LOAD_H
#define NK_ROW_NORM_STEPS_LOAD_H

#include "../column_sums.h"

namespace nk {

// x itself.
class PlainLoad {
public:
    static constexpr bool kReadsLateInBackward = false;

    __aicore__ inline explicit PlainLoad(Workbench& bench) : bench_(bench) {}

    __aicore__ inline void Reshape(Role /*role*/, const Visit& /*visit*/, TileStack& /*stack*/) const {}

    __aicore__ inline void Unpack(const Visit& visit) const {
        bench_.earlyIn.Widen(kX, bench_.Values(), RepeatsOver(visit.tile));
    }

    __aicore__ inline void Keep(const Visit& /*visit*/, bool /*stores*/, bool /*goesOn*/) const {}

    __aicore__ inline void Backward(const Visit& visit, const ColumnSums& /*sums*/) const {
        bench_.lateOut.Put(kGradX, bench_.Values(), visit);
    }

private:
    Workbench& bench_;
};

// total = x + gate * y, which is also an output.
class ResidualLoad {
public:
    static constexpr bool kReadsLateInBackward = true;

    __aicore__ inline explicit ResidualLoad(Workbench& bench) : bench_(bench) {}

    __aicore__ inline void Reshape(Role role, const Visit& visit, TileStack& stack) const {
        const bool isNumber = (role == kGate) & bench_.tiling.gatePerRow;
        stack.first.offset -= Choose(isNumber, visit.column, 0U);
        stack.first.columns = Choose(isNumber, 1U, stack.first.columns);
        stack.first.pitch = Choose(isNumber, kShortPitchStep, stack.first.pitch);
    }

    __aicore__ inline void Unpack(const Visit& visit) const {
        const Tile& tile = visit.tile;
        bench_.earlyIn.Widen(kY, bench_.Values(), RepeatsOver(tile));
        ApplyGate(bench_.earlyIn, visit);
        bench_.earlyIn.Widen(kX, bench_.Spare(), RepeatsOver(tile));
    }

    // The norm is that of total as it is stored, since that is what the backward will be given.
    __aicore__ inline void Keep(const Visit& visit, bool stores, bool goesOn) const {
        const Tile& tile = visit.tile;
        const Floats values = bench_.Values();
        Update<Op::kAdd>(values, bench_.Spare(), RepeatsOver(tile));
        bench_.earlyOut.Acquire();
        bench_.earlyOut.Narrow(kTotal, values, tile);
        if (goesOn & (bench_.tiling.arrays[kTotal].type != ElementType::kFloat32)) {
            bench_.operands.Converter(kTotal).Widen(values, bench_.earlyOut.Staged(kTotal),
                                                    RepeatsOver(tile));
        }
        bench_.earlyOut.Send(visit, stores);
    }

    __aicore__ inline void Backward(const Visit& visit, const ColumnSums& sums) const {
        const Tile& tile = visit.tile;
        const Floats values = bench_.Values();
        const Floats spare = bench_.Spare();
        const bool reads = bench_.tiling.lateIn.count > 0;
        if (reads) {
            bench_.lateIn.Acquire();
        }
        if (bench_.Streams(kGradTotal)) {
            bench_.lateIn.Widen(kGradTotal, spare, RepeatsOver(tile));
            Update<Op::kAdd>(values, spare, RepeatsOver(tile));
        }
        if (bench_.Streams(kY)) {
            bench_.lateIn.Widen(kY, spare, RepeatsOver(tile));
        }
        const bool gateIsStaged = bench_.Streams(kGate);
        if (reads & !gateIsStaged) {
            bench_.lateIn.Release();
        }
        Floats gateTerms = spare;
        if (bench_.Streams(kY)) {
            Update<Op::kMul>(spare, values, RepeatsOver(tile));
            sums.Add(kSumOfGateTerm, spare, tile);
            gateTerms = bench_.Collect(bench_.tiling.shares.sumOfGateTerm, spare, visit);
        }
        const Ring& outputs = bench_.tiling.lateOut;
        if (outputs.count == 0) {
            return;
        }
        bench_.lateOut.Acquire();
        // In the order of the roles: pd_x, then pd_gate while the spare tile may hold its terms, then pd_y.
        for (uint32_t stream = 0; stream < outputs.count; ++stream) {
            const Role role = outputs.roles[stream];
            if (role == kGradY) {
                ApplyGate(bench_.lateIn, visit);
            }
            const bool ofGate = role == kGradGate;
            if (!ofGate | visit.closesShare) {
                bench_.lateOut.Narrow(role, ofGate ? gateTerms : values, ofGate ? visit.shared : tile);
            }
        }
        if (gateIsStaged) {
            bench_.lateIn.Release();
        }
        bench_.lateOut.Send(visit);
    }

private:
    // values *= gate. The spare tile may be overwritten.
    __aicore__ inline void ApplyGate(const InputRing& ring, const Visit& visit) const {
        const Tile& tile = visit.tile;
        const Floats values = bench_.Values();
        const Floats widened = bench_.At(bench_.tiling.shares.gates);
        if (!bench_.Streams(kGate)) {
            bench_.Apply<Op::kMul>(kHeldGate, values, tile);
            return;
        }
        const bool perRow = bench_.tiling.gatePerRow;
        if (visit.opensShare) {
            ring.Widen(kGate, widened,
                       RepeatsOver(visit.shared.rows * Choose(perRow, kShortPitchStep, tile.pitch)));
        }
        if (!perRow) {
            bench_.Spread<Op::kMul>(values, widened, visit);
            return;
        }
        // Sums of one lane each, which brings the rows' gates side by side.
        const Floats gates = bench_.At(bench_.tiling.rowValues.spare);
        AscendC::WholeReduceSum(gates, widened, 1, static_cast<int32_t>(tile.rows), 1, 1,
                                kShortPitchStep / kBlockFloats);
        AscendC::PipeBarrier<PIPE_V>();
        bench_.rowOps.Broadcast<Op::kMul>(values, gates, tile);
    }

    Workbench& bench_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_LOAD_H
