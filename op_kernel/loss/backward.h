// The backward: each piece is read once and written once. With d = (logits - maximum) / temperature and
// p = exp(d) / total,
//
//   temperature * grad_logits = grad_log_probs * (is_target - p) - grad_entropy * p * (d - moment / total)
#ifndef NK_LOSS_BACKWARD_H
#define NK_LOSS_BACKWARD_H

#include "pieces.h"

namespace nk::loss {

struct GradAddresses {
    GM_ADDR inputs[kLossInputs];
    GM_ADDR gradLogits;
};

// A mask picks the lane, so that the value need not visit the scalar unit.
__aicore__ inline void AddToLane(const Floats& values, uint32_t lane, float addend) {
    const Floats block = values[lane / kBlockFloats * kBlockFloats];
    uint64_t mask[] = {uint64_t{1} << (lane % kBlockFloats), 0};
    AscendC::Adds(block, block, addend, mask, 1, AscendC::UnaryRepeatParams());
    AscendC::PipeBarrier<PIPE_V>();
}

// Turns the piece's logits, in `values`, into their gradient.
template <bool kWithEntropy>
__aicore__ inline void Differentiate(const Floats& values, const Floats& exponentials, const Piece& piece,
                                     const Tokens& tokens, const GradAddresses& at, const LossTiling& plan) {
    const float maximum = tokens.Read<float>(kMaximumIn, at.inputs[kMaximumIn], piece.row);
    const float total = tokens.Read<float>(kTotalIn, at.inputs[kTotalIn], piece.row);
    float atTarget = 0.0F;
    if (plan.hasGradLogProbs) {
        atTarget = tokens.Read<float>(kGradLogProbsIn, at.inputs[kGradLogProbsIn], piece.row);
        atTarget *= plan.inverseTemperature;
    }
    Shift(values, maximum, plan, piece.columns);
    Exponentiate(exponentials, values, piece.columns);
    if constexpr (kWithEntropy) {
        const float gradEntropy = tokens.Read<float>(kGradEntropyIn, at.inputs[kGradEntropyIn], piece.row);
        const float mean = tokens.Read<float>(kMomentIn, at.inputs[kMomentIn], piece.row) / total;
        const float slope = -gradEntropy * plan.inverseTemperature / total;
        MakeFinite(values, piece.columns);
        Scale(values, values, slope, piece.columns);
        Offset(values, values, -atTarget / total - slope * mean, piece.columns);
        Update<Op::kMul>(values, exponentials, RoundUp(piece.columns, kRepeatFloats));
    } else {
        Scale(values, exponentials, -atTarget / total, piece.columns);
    }
    if (piece.HoldsTarget()) {
        AddToLane(values, piece.TargetLane(), atTarget);
    }
}

template <bool kWithEntropy>
__aicore__ inline void RunBackward(const GradAddresses& at, const LossTiling& plan) {
    AscendC::TPipe pipe;
    const UnifiedBuffer ub(pipe, plan.totalBytes);
    const Tokens tokens(plan, at.inputs[kTargetsIn]);
    const Floats values = ub.FloatsAt(plan.shifted);
    PieceReader<true> reader(plan, ub, tokens, at.inputs[kLogitsIn]);
    TileWriter writer(GlobalArray(at.gradLogits, plan.type), ub, plan.out);
    while (reader.HasNext()) {
        const Piece piece = reader.Next(values);
        if (piece.ignored) {
            Fill(values, 0.0F, piece.columns);
        } else {
            Differentiate<kWithEntropy>(values, ub.FloatsAt(plan.exponentials), piece, tokens, at, plan);
        }
        writer.Put(values, RowTile(piece.row * plan.classes + piece.firstColumn, piece.columns));
    }
}

}  // namespace nk::loss

#endif  // NK_LOSS_BACKWARD_H
