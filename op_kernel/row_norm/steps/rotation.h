// A last step: out = rotate(z * weight + bias), where each pair of channels turns by its angle.
//
// The chip cannot shift lanes by less than a block, and Gather takes 13 cycles for 64 of them. So interleaved
// 16-bit pairs are swapped while they are still one 32-bit word, and that copy of the tile then goes through
// the norm beside the original, with a swapped weight and bias.
#ifndef NK_ROW_NORM_STEPS_ROTATION_H
#define NK_ROW_NORM_STEPS_ROTATION_H

#include "../column_sums.h"
#include "rotation_tables.h"

namespace nk {

class Rotation {
public:
    static constexpr bool kReadsLateInForward = true;

    __aicore__ inline explicit Rotation(Workbench& bench)
        : bench_(bench), plan_(bench.tiling.rotation), tables_(bench) {}

    __aicore__ inline void Prepare(bool backward) const { tables_.Prepare(backward); }

    // Where there is a swapped weight, it takes the signs once, in place of every tile's sin.
    __aicore__ inline void OpenColumns(const Tile& tile) const {
        const uint32_t heads = tile.columns / plan_.headWidth;
        for (uint32_t factor = kMultiplier; factor <= kAddend; ++factor) {
            const auto which = static_cast<Factor>(factor + kSwappedMultiplier);
            if (!bench_.Holds(which)) {
                continue;
            }
            const ColumnVector swapped = bench_.Held(which);
            tables_.GatherRows(swapped.FirstRow(), bench_.Held(static_cast<Factor>(factor)).FirstRow(),
                               plan_.tablePitch, plan_.partners, heads);
            if (bench_.Holds(kSwappedMultiplier)) {
                tables_.ApplySigns(swapped.FirstRow(), heads);
            }
            swapped.Repeat(tile.pitch);
        }
    }

    __aicore__ inline void Reshape(Role role, const Visit& visit, TileStack& stack) const {
        if (role == kCos || role == kSin) {
            tables_.Reshape(role, visit, stack);
        }
    }

    __aicore__ inline void Unpack(const Tile& tile) const { SwapWords(kX, tile); }

    // Turns the values into out.
    template <class Norm>
    __aicore__ inline void Forward(const Visit& visit, const Norm& norm, bool centred) const {
        const Tile& tile = visit.tile;
        // Without a bias the rotation is linear, so a factor can be applied where that costs least: once to
        // the result, or, if it is the same for all the heads of a token, to that token's tables.
        const bool isLinear = !bench_.Holds(kAddend);
        WidenSwapped(kX, tile);
        for (uint32_t copy = 0; copy < (SwapsWords() ? 2 : 1); ++copy) {
            const Floats data = copy == 0 ? bench_.Values() : bench_.Spare();
            if (!centred || copy > 0) {
                norm.Centre(data, visit);
            }
            if (!isLinear) {
                norm.Normalise(data, visit);
            }
            if (plan_.folded != TableFactor::kWeight) {
                bench_.Apply<Op::kMul>(copy == 0 ? kMultiplier : kSwappedMultiplier, data, tile);
                bench_.Apply<Op::kAdd>(copy == 0 ? kAddend : kSwappedAddend, data, tile);
            }
        }
        const Heads shape = tables_.HeadsOf(visit);
        Visit ofTables = visit;
        bench_.lateIn.Acquire();
        ofTables.tile = tables_.Unpack(bench_.lateIn, shape);
        bench_.lateIn.Release();
        for (uint32_t table = 0; plan_.folded != TableFactor::kNone && table <= RotationTables::kSinTable;
             ++table) {
            if (plan_.folded == TableFactor::kWeight) {
                bench_.Apply<Op::kMul>(table == 0 ? kMultiplier : kSwappedMultiplier, tables_.Data(table),
                                       ofTables.tile);
            } else {
                norm.Normalise(tables_.Data(table), ofTables);
            }
        }
        Rotate(shape, tile, false);
        if (isLinear && plan_.folded != TableFactor::kRstd) {
            norm.Normalise(bench_.Values(), visit);
        }
    }

    // Leaves the gradient of what was rotated in the values.
    __aicore__ inline void UnpackGrad(const Visit& visit) const {
        const Heads shape = tables_.HeadsOf(visit);
        bench_.earlyIn.Widen(kGrad, bench_.Values(), RepeatsOver(visit.tile));
        SwapWords(kGrad, visit.tile);
        WidenSwapped(kGrad, visit.tile);
        tables_.Unpack(bench_.earlyIn, shape);
        Rotate(shape, visit.tile, plan_.offsets[RotationTables::kSinTable] == kNoBuffer);
    }

    __aicore__ inline void TakeGrad(const Tile& tile, const ColumnSums& sums) const {
        sums.Add(kSumOfGrad, bench_.Values(), tile);
    }

    __aicore__ inline void TakeProduct(const Tile& tile, const ColumnSums& sums) const {
        sums.Add(kSumOfProduct, bench_.Product(), tile);
    }

    __aicore__ inline void FoldFactors(const Tile& /*tile*/) const {}

    __aicore__ inline void Weigh(const Floats& terms, const Tile& tile, bool /*ofGrad*/) const {
        bench_.Apply<Op::kMul>(kMultiplier, terms, tile);
    }

private:
    __aicore__ inline bool SwapsWords() const { return plan_.pairing == Pairing::kSwapWords; }

    // Leaves the staged tile, with the halves of each word swapped, in the product tile.
    __aicore__ inline void SwapWords(Role role, const Tile& tile) const {
        if (!SwapsWords()) {
            return;
        }
        constexpr uint32_t kHalfBits = 16;
        const auto words = bench_.earlyIn.Staged(role).ReinterpretCast<uint32_t>();
        const Repeats over = RepeatsOver(Lanes(tile) / 2);
        const AscendC::UnaryRepeatParams dense;
        AscendC::ShiftLeft(bench_.Product().ReinterpretCast<uint32_t>(), words, kHalfBits, over.mask,
                           over.count, dense);
        AscendC::ShiftRight(bench_.Spare().ReinterpretCast<uint32_t>(), words, kHalfBits, over.mask,
                            over.count, dense);
        AscendC::PipeBarrier<PIPE_V>();
        const auto swapped = bench_.Product().ReinterpretCast<uint16_t>();
        AscendC::Or(swapped, swapped, bench_.Spare().ReinterpretCast<uint16_t>(), 2 * over.mask, over.count,
                    AscendC::BinaryRepeatParams());
        AscendC::PipeBarrier<PIPE_V>();
    }

    __aicore__ inline void WidenSwapped(Role role, const Tile& tile) const {
        if (SwapsWords()) {
            bench_.operands.Converter(role).Widen(bench_.Spare(), bench_.Product().ReinterpretCast<uint8_t>(),
                                                  RepeatsOver(tile));
        }
    }

    // Rotates the values, whose swapped copy is in the spare tile if words were swapped. No product is taken
    // in place: with a stride between repeats that would read the bank that it has just written.
    __aicore__ inline void Rotate(const Heads& shape, const Tile& tile, bool readsPartnersSin) const {
        const Floats values = bench_.Values();
        const Floats spare = bench_.Spare();
        if (plan_.pairing == Pairing::kGatherPairs) {
            // Heads lie end to end through the tile, unless the row that they make up is padded.
            const uint32_t runs = plan_.acrossHeads ? shape.tokens : 1;
            for (uint32_t token = 0; token < runs; ++token) {
                const uint32_t at = token * shape.tokenPitch;
                tables_.GatherRows(spare[at], values[at], shape.headPitch, plan_.partners,
                                   shape.tokens * shape.heads / runs);
            }
        }
        const bool byHalves = plan_.pairing == Pairing::kHalves;
        const uint32_t run = byHalves ? plan_.turned / 2 : plan_.turned;
        for (uint32_t column = 0; column < plan_.turned; column += run) {
            IssueByHead<Op::kMul>(
                ViewOf(bench_.Product()[column], shape),
                ViewOf(byHalves ? values[run - column] : spare, shape),
                tables_.View(RotationTables::kSinTable, shape, readsPartnersSin ? run - column : column),
                shape, run);
        }
        AscendC::PipeBarrier<PIPE_V>();
        IssueByHead<Op::kMul>(ViewOf(spare, shape), ViewOf(values, shape),
                              tables_.View(RotationTables::kCosTable, shape, 0), shape, plan_.turned);
        AscendC::PipeBarrier<PIPE_V>();
        if (plan_.turned == plan_.headWidth) {
            Compute<Op::kAdd>(values, spare, bench_.Product(), RepeatsOver(tile));
        } else {
            IssueByHead<Op::kAdd>(ViewOf(values, shape), ViewOf(spare, shape),
                                  ViewOf(bench_.Product(), shape), shape, plan_.turned);
            AscendC::PipeBarrier<PIPE_V>();
        }
    }

    __aicore__ static inline HeadView ViewOf(const Floats& data, const Heads& shape) {
        return HeadView{data, shape.tokenPitch, shape.headPitch};
    }

    Workbench& bench_;
    const RotationPlan& plan_;
    RotationTables tables_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_ROTATION_H
