#include "loss_plan.h"

#include <algorithm>

namespace nk {
namespace {

// A piece's partial maxima fill one block. The Unified Buffer is the tighter limit on every chip so far.
constexpr int64_t kWidestLossSlice = int64_t{kBlockFloats} * kLanesPerPartial;
// The backward waits for memory, so wider slices would only lengthen its first load and its last store.
constexpr int64_t kWidestLossGradSlice = 8192;
// A band's results fill whole blocks.
constexpr int64_t kLeastBandRows = 8;
constexpr int64_t kMostBandRows = 64;

// Equal slices, as few as `widest` allows.
void CutRows(LossTiling& tiling, int64_t widest) {
    const int64_t classes = std::max<int64_t>(tiling.classes, 1);
    const int64_t width = RoundUp64(CeilDiv64(classes, CeilDiv64(classes, widest)), kCopyStep);
    tiling.sliceWidth = static_cast<uint32_t>(width);
    tiling.slices = static_cast<uint32_t>(CeilDiv64(classes, width));
}

void LayOutWork(UbAllocator& ub, LossTiling& tiling, int64_t lanes, bool withEntropy) {
    tiling.shifted = ub.Floats(lanes, BankHalf::kLow);
    tiling.exponentials = withEntropy ? ub.Floats(lanes, BankHalf::kHigh) : tiling.shifted;
}

uint64_t LayOutMeasuring(LossTiling& tiling, int64_t lanes, bool withEntropy, int64_t slots) {
    UbAllocator ub;
    MeasureLayout& layout = tiling.measure;
    const int64_t terms = lanes + (withEntropy ? RoundUp64(lanes, kLanesPerPartial) : 0);
    // First, so that it shares no bank with the blocks that are reduced into it.
    layout.repeatResults = ub.Floats(terms / kRepeatFloats + kBlockFloats);
    LayOutWork(ub, tiling, lanes, withEntropy);
    tiling.in = ub.Stage(tiling.type, lanes, slots);
    // The exponentials of the piece before have been summed by the time that a maximum is sought.
    layout.maximumBlocks = withEntropy ? tiling.exponentials : ub.Floats(lanes / kBlockFloats);
    layout.sumBlocks = ub.Floats(terms / kBlockFloats);
    layout.partials = ub.Floats(int64_t{3} * kBlockFloats);
    layout.findings = ub.Floats(int64_t{kFindings} * kBlockFloats);
    return ub.Bytes();
}

uint64_t LayOutMerging(LossTiling& tiling, int64_t rows) {
    UbAllocator ub;
    MergeLayout& layout = tiling.merge;
    layout.bandRows = static_cast<uint32_t>(rows);
    layout.slicePitch = PitchFor(tiling.slices);
    for (uint32_t& finding : layout.findings) {
        finding = ub.Floats(rows * layout.slicePitch);
    }
    layout.factors = ub.Floats(rows * layout.slicePitch);
    for (uint32_t& output : layout.outputs) {
        output = ub.Floats(rows);
    }
    layout.scratch = ub.Scratch(rows, layout.slicePitch);
    return ub.Bytes();
}

uint64_t LayOutGradient(LossTiling& tiling, int64_t lanes, bool withEntropy) {
    UbAllocator ub;
    LayOutWork(ub, tiling, lanes, withEntropy);
    tiling.in = ub.Stage(tiling.type, lanes, kMaxStagingSlots);
    tiling.out = ub.Stage(tiling.type, lanes, kMaxStagingSlots);
    return ub.Bytes();
}

// The most lanes, in whole steps of a copy, whose buffers fit.
template <class BytesFor>
int64_t WidestFitting(int64_t most, const Chip& chip, const BytesFor& bytesFor) {
    const auto fits = [&](int64_t steps) { return bytesFor(steps * kCopyStep) <= chip.unifiedBufferBytes; };
    return LargestFitting(most / kCopyStep, fits) * kCopyStep;
}

Plan<LossTiling> Launching(const LossTiling& tiling, bool withEntropy, const Chip& chip) {
    const int64_t cores =
        std::clamp<int64_t>(CeilDiv64(tiling.rows * tiling.slices, tiling.run), 1, chip.cores);
    const uint64_t key = withEntropy ? NK_KEY_WITH_ENTROPY : NK_KEY_LOG_PROBS;
    return {tiling, static_cast<uint32_t>(cores), key, 0, false};
}

}  // namespace

Plan<LossTiling> PlanLoss(const LossTiling& problem, bool withEntropy, const Chip& chip) {
    LossTiling tiling = problem;
    // The slices decide the results' bits, so they are the same for any batch, and with or without entropy.
    const int64_t lanes = WidestFitting(
        kWidestLossSlice, chip, [&](int64_t width) { return LayOutMeasuring(tiling, width, true, 1); });
    CutRows(tiling, lanes);
    const int64_t slots = LargestFitting(kMaxStagingSlots, [&](int64_t count) {
        return LayOutMeasuring(tiling, lanes, withEntropy, count) <= chip.unifiedBufferBytes;
    });
    const int64_t bandRows =
        LargestFitting(std::clamp(RoundUp64(CeilDiv64(tiling.rows, chip.cores), kLeastBandRows),
                                  kLeastBandRows, kMostBandRows),
                       [&](int64_t rows) { return LayOutMerging(tiling, rows) <= chip.unifiedBufferBytes; });
    tiling.totalBytes = static_cast<uint32_t>(
        std::max(LayOutMeasuring(tiling, lanes, withEntropy, slots), LayOutMerging(tiling, bandRows)));
    // Ignored tokens come in stretches, such as a prompt, which would leave a core with longer runs idle.
    tiling.run = 1;

    Plan<LossTiling> plan = Launching(tiling, withEntropy, chip);
    plan.workspaceBytes = tiling.rows * kFindings * tiling.merge.slicePitch * sizeof(float);
    plan.synchronisesCores = true;
    return plan;
}

Plan<LossTiling> PlanLossGrad(const LossTiling& problem, bool withEntropy, const Chip& chip) {
    LossTiling tiling = problem;
    const int64_t lanes = WidestFitting(kWidestLossGradSlice, chip, [&](int64_t width) {
        return LayOutGradient(tiling, width, withEntropy);
    });
    CutRows(tiling, lanes);
    tiling.totalBytes = static_cast<uint32_t>(LayOutGradient(tiling, lanes, withEntropy));
    // One run for each core, so that its tokens' statistics stay in the scalar cache.
    tiling.run = std::max<int64_t>(CeilDiv64(tiling.rows * tiling.slices, chip.cores), 1);
    return Launching(tiling, withEntropy, chip);
}

}  // namespace nk
