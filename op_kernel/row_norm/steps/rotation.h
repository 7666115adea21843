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
            const auto which = SwappedIf(true, static_cast<Factor>(factor));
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
        for (uint32_t copy = 0; copy < Choose(SwapsWords(), 2U, 1U); ++copy) {
            const Floats data = bench_.At(Choose(copy == 0, bench_.values, bench_.spare));
            if (!centred | (copy > 0)) {
                norm.Centre(data, visit);
            }
            if (!isLinear) {
                norm.Normalise(data, visit);
            }
            if (plan_.folded != TableFactor::kWeight) {
                bench_.Apply<Op::kMul>(SwappedIf(copy > 0, kMultiplier), data, tile);
                bench_.Apply<Op::kAdd>(SwappedIf(copy > 0, kAddend), data, tile);
            }
        }
        const Heads shape = tables_.HeadsOf(visit);
        bench_.lateIn.Acquire();
        if (visit.opensShare) {
            Visit ofTables = visit;
            ofTables.tile = tables_.Unpack(bench_.lateIn, shape);
            for (uint32_t table = 0; plan_.folded != TableFactor::kNone && table <= RotationTables::kSinTable;
                 ++table) {
                if (plan_.folded == TableFactor::kWeight) {
                    bench_.Apply<Op::kMul>(SwappedIf(table > 0, kMultiplier), tables_.Data(table),
                                           ofTables.tile);
                } else {
                    norm.Normalise(tables_.Data(table), ofTables);
                }
            }
        }
        bench_.lateIn.Release();
        Rotate(shape, tile, false);
        if (isLinear & (plan_.folded != TableFactor::kRstd)) {
            norm.Normalise(bench_.Values(), visit);
        }
    }

    // Leaves the gradient of what was rotated in the values.
    __aicore__ inline void UnpackGrad(const Visit& visit) const {
        const Heads shape = tables_.HeadsOf(visit);
        bench_.earlyIn.Widen(kGrad, bench_.Values(), RepeatsOver(visit.tile));
        SwapWords(kGrad, visit.tile);
        WidenSwapped(kGrad, visit.tile);
        if (visit.opensShare) {
            tables_.Unpack(bench_.earlyIn, shape);
        }
        Rotate(shape, visit.tile, plan_.offsets[RotationTables::kSinTable] == kNoBuffer);
    }

    __aicore__ inline void TakeGrad(const Visit& visit, const ColumnSums& sums) const {
        sums.Add(kSumOfGrad, bench_.Values(), visit.tile);
    }

    __aicore__ inline void TakeProduct(const Visit& visit, const ColumnSums& sums) const {
        sums.Add(kSumOfProduct, bench_.Product(), visit.tile);
    }

    __aicore__ inline void FoldFactors(const Visit& /*visit*/) const {}

    __aicore__ inline void Weigh(const Floats& terms, const Visit& visit, bool /*ofGrad*/) const {
        bench_.Apply<Op::kMul>(kMultiplier, terms, visit.tile);
    }

private:
    __aicore__ inline bool SwapsWords() const { return plan_.pairing == Pairing::kSwapWords; }

    __aicore__ static inline Factor SwappedIf(bool swapped, Factor factor) {
        return static_cast<Factor>(factor + Choose<uint32_t>(swapped, kSwappedMultiplier, 0));
    }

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
        // Whole heads with a table row each lie just as their tables do, so all of them make one long row.
        const bool byHalves = plan_.pairing == Pairing::kHalves;
        const bool isFlat = plan_.tablePerHead & !byHalves & (plan_.turned == plan_.tablePitch) &
                            (shape.tokenPitch == shape.heads * shape.headPitch) &
                            (Lanes(tile) % kRepeatFloats == 0);
        Runs runs{Choose(isFlat, 1U, shape.tokens), Choose(isFlat, 1U, shape.heads), 0};
        const uint32_t turned = Choose<uint32_t>(isFlat, Lanes(tile), plan_.turned);
        // The sin terms, by halves or at once, then the cos term. As a loop, the long code stands once.
        const uint32_t sinTerms = Choose(byHalves, 2U, 1U);
        uint32_t term = 0;
        do {
            const bool ofCos = term == sinTerms;
            runs.columns = turned / Choose(ofCos, 1U, sinTerms);
            const uint32_t column = Choose(ofCos, 0U, term * runs.columns);
            const uint32_t partner = Choose(byHalves & !ofCos, runs.columns - column, 0U);
            if (ofCos) {
                AscendC::PipeBarrier<PIPE_V>();
            }
            IssueByRun<Op::kMul>(
                ViewOf(bench_.At(Choose(ofCos, bench_.spare, bench_.tiling.product))[column], shape),
                ViewOf(bench_.At(Choose(ofCos | byHalves, bench_.values, bench_.spare))[partner], shape),
                tables_.View(Choose<uint32_t>(ofCos, RotationTables::kCosTable, RotationTables::kSinTable),
                             shape, Choose(readsPartnersSin, partner, column)),
                runs);
        } while (++term <= sinTerms);
        AscendC::PipeBarrier<PIPE_V>();
        if (plan_.turned == plan_.headWidth) {
            Compute<Op::kAdd>(values, spare, bench_.Product(), RepeatsOver(tile));
        } else {
            IssueByRun<Op::kAdd>(ViewOf(values, shape), ViewOf(spare, shape), ViewOf(bench_.Product(), shape),
                                 Runs{shape.tokens, shape.heads, plan_.turned});
            AscendC::PipeBarrier<PIPE_V>();
        }
    }

    __aicore__ static inline RunView ViewOf(const Floats& data, const Heads& shape) {
        return RunView{data, shape.tokenPitch, shape.headPitch};
    }

    Workbench& bench_;
    const RotationPlan& plan_;
    RotationTables tables_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_ROTATION_H
