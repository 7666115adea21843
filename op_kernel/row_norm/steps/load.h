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

    __aicore__ inline void Unpack(const Tile& tile) const {
        bench_.earlyIn.Widen(kX, bench_.Values(), RepeatsOver(tile));
    }

    __aicore__ inline void Keep(const Tile& /*tile*/, bool /*stores*/, bool /*goesOn*/) const {}

    __aicore__ inline void Backward(const Tile& tile, const ColumnSums& /*sums*/) const {
        bench_.lateOut.Put(kGradX, bench_.Values(), tile);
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
        if (role == kGate && bench_.tiling.gatePerRow) {
            stack.first.offset -= visit.column;
            stack.first.columns = 1;
            stack.first.pitch = kShortPitchStep;
        }
    }

    __aicore__ inline void Unpack(const Tile& tile) const {
        bench_.earlyIn.Widen(kY, bench_.Values(), RepeatsOver(tile));
        ApplyGate(bench_.earlyIn, tile);
        bench_.earlyIn.Widen(kX, bench_.Spare(), RepeatsOver(tile));
    }

    // The norm is that of total as it is stored, since that is what the backward will be given.
    __aicore__ inline void Keep(const Tile& tile, bool stores, bool goesOn) const {
        const Floats values = bench_.Values();
        Update<Op::kAdd>(values, bench_.Spare(), RepeatsOver(tile));
        bench_.earlyOut.Acquire();
        bench_.earlyOut.Narrow(kTotal, values, tile);
        if (goesOn && bench_.tiling.arrays[kTotal].type != ElementType::kFloat32) {
            bench_.operands.Converter(kTotal).Widen(values, bench_.earlyOut.Staged(kTotal),
                                                    RepeatsOver(tile));
        }
        bench_.earlyOut.Send(tile, stores);
    }

    __aicore__ inline void Backward(const Tile& tile, const ColumnSums& sums) const {
        const Floats values = bench_.Values();
        const Floats spare = bench_.Spare();
        bench_.lateIn.Acquire();
        if (bench_.Streams(kGradTotal)) {
            bench_.lateIn.Widen(kGradTotal, spare, RepeatsOver(tile));
            Update<Op::kAdd>(values, spare, RepeatsOver(tile));
        }
        if (bench_.Streams(kY)) {
            bench_.lateIn.Widen(kY, spare, RepeatsOver(tile));
        }
        const bool gateIsStaged = bench_.Streams(kGate);
        if (!gateIsStaged) {
            bench_.lateIn.Release();
        }
        if (bench_.Streams(kY)) {
            Update<Op::kMul>(spare, values, RepeatsOver(tile));
            sums.Add(kSumOfGateTerm, spare, tile);
        }
        bench_.lateOut.Acquire();
        // In the order of the roles: pd_x, then pd_gate while the spare tile holds its terms, then pd_y.
        const Ring& outputs = bench_.tiling.lateOut;
        for (uint32_t stream = 0; stream < outputs.count; ++stream) {
            const Role role = outputs.roles[stream];
            if (role == kGradY) {
                ApplyGate(bench_.lateIn, tile);
            }
            bench_.lateOut.Narrow(role, role == kGradGate ? spare : values, tile);
        }
        if (gateIsStaged) {
            bench_.lateIn.Release();
        }
        bench_.lateOut.Send(tile);
    }

private:
    // values *= gate. The spare tile may be overwritten.
    __aicore__ inline void ApplyGate(const InputRing& ring, const Tile& tile) const {
        const Floats values = bench_.Values();
        const Floats spare = bench_.Spare();
        if (!bench_.Streams(kGate)) {
            bench_.Apply<Op::kMul>(kHeldGate, values, tile);
            return;
        }
        const bool perRow = bench_.tiling.gatePerRow;
        ring.Widen(kGate, spare, RepeatsOver(tile.rows * (perRow ? kShortPitchStep : tile.pitch)));
        if (!perRow) {
            Update<Op::kMul>(values, spare, RepeatsOver(tile));
            return;
        }
        // Sums of one lane each, which brings the rows' gates side by side.
        const Floats gates = bench_.At(bench_.tiling.rowValues.spare);
        AscendC::WholeReduceSum(gates, spare, 1, static_cast<int32_t>(tile.rows), 1, 1,
                                kShortPitchStep / kBlockFloats);
        AscendC::PipeBarrier<PIPE_V>();
        bench_.rowOps.Broadcast<Op::kMul>(values, gates, tile);
    }

    Workbench& bench_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_LOAD_H
