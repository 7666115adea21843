// The forward: all cores measure pieces, and then merge each row's pieces into its results.
//
// A piece's findings depend on its logits alone, and the order of the merge on the vocabulary alone. So a
// token has the same bits in any batch, and a few tokens still keep every core busy.
#ifndef NK_LOSS_FORWARD_H
#define NK_LOSS_FORWARD_H

#include "../common/row_ops.h"
#include "measure.h"

namespace nk::loss {

struct Addresses {
    GM_ADDR logits;
    GM_ADDR targets;
    GM_ADDR outputs[kLossOutputs];
    GM_ADDR workspace;
};

template <bool kWithEntropy>
class RowMerger {
public:
    __aicore__ inline RowMerger(const LossTiling& plan, const UnifiedBuffer& ub, const Tokens& tokens,
                                const Addresses& at)
        : plan_(plan), layout_(plan.merge), ub_(ub), tokens_(tokens), at_(at), rows_(ub, layout_.scratch) {}

    __aicore__ inline void Run() const {
        const int64_t band = layout_.bandRows;
        const int64_t step = band * static_cast<int64_t>(AscendC::GetBlockNum());
        for (int64_t first = band * static_cast<int64_t>(AscendC::GetBlockIdx()); first < plan_.rows;
             first += step) {
            const auto rows = static_cast<uint32_t>(Smaller(band, plan_.rows - first));
            Load(first, rows);
            Merge();
            Store(first, rows);
        }
    }

private:
    __aicore__ static inline bool IsWritten(uint32_t output) {
        return kWithEntropy || (output != kEntropyOut && output != kMomentOut);
    }

    __aicore__ inline Floats Found(uint32_t finding) const { return ub_.FloatsAt(layout_.findings[finding]); }
    __aicore__ inline Floats Output(uint32_t output) const { return ub_.FloatsAt(layout_.outputs[output]); }

    __aicore__ inline void Load(int64_t first, uint32_t rows) const {
        const GlobalArray workspace(at_.workspace, ElementType::kFloat32);
        const uint32_t pitch = layout_.slicePitch;
        for (uint32_t finding = 0; finding < kFindingCount<kWithEntropy>; ++finding) {
            workspace.CopyIn(Found(finding), Tile{(first * kFindings + finding) * pitch,
                                                  int64_t{kFindings} * pitch, rows, pitch, pitch});
        }
        Fence<HardEvent::MTE2_V>();
    }

    __aicore__ inline void Merge() const {
        const Tile band{0, 0, layout_.bandRows, plan_.slices, layout_.slicePitch};
        const Floats gaps = Found(kFoundMaximum);
        const Floats factors = ub_.FloatsAt(layout_.factors);
        rows_.Reduce<Op::kMax>(Output(kMaximumOut), gaps, band);
        rows_.Broadcast<Op::kSub>(gaps, Output(kMaximumOut), band);
        Scale(gaps, gaps, plan_.inverseTemperature, Lanes(band));
        Exponentiate(factors, gaps, Lanes(band));
        Update<Op::kMul>(Found(kFoundTotal), factors, Lanes(band));
        rows_.Reduce<Op::kAdd>(Output(kTotalOut), Found(kFoundTotal), band);

        // Adding the logarithm to a large maximum first would round it away.
        const Floats logProbs = Output(kLogProbsOut);
        const Floats logTotal = Output(kEntropyOut);
        AscendC::Ln(logTotal, Output(kTotalOut), static_cast<int32_t>(band.rows));
        rows_.Reduce<Op::kAdd>(logProbs, Found(kFoundTargetLogit), band);
        Update<Op::kSub>(logProbs, Output(kMaximumOut), band.rows);
        Scale(logProbs, logProbs, plan_.inverseTemperature, band.rows);
        Update<Op::kSub>(logProbs, logTotal, band.rows);
        // The scalar comparisons that found the maximum pass over a NaN. The total has it.
        AscendC::Axpy(Output(kMaximumOut), Output(kTotalOut), 0.0F, static_cast<int32_t>(band.rows));

        if constexpr (kWithEntropy) {
            // Each d of a slice moves by that slice's gap to the row's maximum.
            MakeFinite(gaps, Lanes(band));
            Update<Op::kMul>(gaps, Found(kFoundTotal), Lanes(band));
            Compute<Op::kMulAdd>(gaps, Found(kFoundMoment), factors, Lanes(band));
            rows_.Reduce<Op::kAdd>(Output(kMomentOut), gaps, band);
            Compute<Op::kDiv>(factors, Output(kMomentOut), Output(kTotalOut), band.rows);
            Update<Op::kSub>(Output(kEntropyOut), factors, band.rows);
        }
    }

    // An ignored token's pieces were not measured, so its lanes hold garbage until now.
    __aicore__ inline void Store(int64_t first, uint32_t rows) const {
        Fence<HardEvent::V_S>();
        for (uint32_t row = 0; row < rows; ++row) {
            if (tokens_.TargetOf(first + row) == plan_.ignoreIndex) {
                for (uint32_t output = 0; output < kLossOutputs; ++output) {
                    Output(output).SetValue(row, 0.0F);
                }
            }
        }
        Fence<HardEvent::S_MTE3>();
        for (uint32_t output = 0; output < kLossOutputs; ++output) {
            if (IsWritten(output)) {
                GlobalArray(at_.outputs[output], ElementType::kFloat32)
                    .CopyOut(Output(output), RowTile(first, rows));
            }
        }
        Fence<HardEvent::MTE3_MTE2>();
    }

    const LossTiling& plan_;
    const MergeLayout& layout_;
    const UnifiedBuffer& ub_;
    const Tokens& tokens_;
    const Addresses& at_;
    RowOps rows_;
};

template <bool kWithEntropy>
__aicore__ inline void RunForward(const Addresses& at, const LossTiling& plan) {
    AscendC::TPipe pipe;
    const UnifiedBuffer ub(pipe, plan.totalBytes);
    const Tokens tokens(plan, at.targets);
    {
        PieceReader<false> reader(plan, ub, tokens, at.logits);
        PieceMeasurer<kWithEntropy>(plan, ub, at.workspace).Run(reader);
    }
    AscendC::SyncAll();
    RowMerger<kWithEntropy>(plan, ub, tokens, at).Run();
}

}  // namespace nk::loss

#endif  // NK_LOSS_FORWARD_H
