// The plan of NkTokenLogProbs and of its gradient.
//
// A token's logits are a row. Each row is cut into the same slices, and one slice of one row is a piece.
#ifndef NK_LOSS_LOSS_TILING_H
#define NK_LOSS_LOSS_TILING_H

#include "../common/tiling_types.h"

#define NK_KEY_LOG_PROBS 0
#define NK_KEY_WITH_ENTROPY 1

namespace nk {

constexpr uint32_t kMaxTokenAxes = 7;

// The inputs, in the gradient's order. The forward has the first two.
enum LossInput : uint8_t {
    kLogitsIn,
    kTargetsIn,
    kMaximumIn,
    kTotalIn,
    kMomentIn,
    kGradLogProbsIn,
    kGradEntropyIn
};
constexpr uint32_t kLossInputs = 7;

struct TokenAxis {
    int64_t size;
    int64_t strides[kLossInputs];
};

// Two block reductions and one of whole repeats leave a value for each 4096 lanes.
constexpr uint32_t kLanesPerPartial = kBlockFloats * kBlockFloats * kRepeatFloats;

// What the forward finds in a piece. The workspace is [rows, kFindings, slicePitch].
enum Finding : uint8_t { kFoundMaximum, kFoundTotal, kFoundTargetLogit, kFoundMoment };
constexpr uint32_t kFindings = 4;
template <bool kWithEntropy>
constexpr uint32_t kFindingCount = kWithEntropy ? kFindings : kFindings - 1;

// The forward's outputs, in their order.
enum LossOutput : uint8_t { kLogProbsOut, kEntropyOut, kMaximumOut, kTotalOut, kMomentOut };
constexpr uint32_t kLossOutputs = 5;

// The forward's buffers while it measures pieces.
struct MeasureLayout {
    uint32_t maximumBlocks;  // a result for each block of the piece, as is the next
    uint32_t sumBlocks;
    uint32_t repeatResults;
    uint32_t partials;  // a block for the maximum, and two for the sums
    uint32_t findings;  // a block for each
};

// Its buffers while it merges the slices of a band of rows. They lie over all the others.
struct MergeLayout {
    uint32_t bandRows;
    uint32_t slicePitch;
    uint32_t findings[kFindings];
    uint32_t factors;
    uint32_t outputs[kLossOutputs];
    RowScratch scratch;
};

struct LossTiling {
    int64_t rows;
    int64_t ignoreIndex;
    int64_t run;                    // cores take this many pieces in turn
    TokenAxis axes[kMaxTokenAxes];  // the innermost first
    uint32_t axisCount;
    uint32_t classes;
    uint32_t slices;
    uint32_t sliceWidth;
    float inverseTemperature;
    ElementType type;
    bool wideTargets;  // int64, not int32
    bool hasGradLogProbs;
    uint32_t totalBytes;
    uint32_t shifted;       // (logits - maximum) / temperature
    uint32_t exponentials;  // of those; without the entropy they replace them
    Staging in;
    Staging out;
    MeasureLayout measure;
    MergeLayout merge;
};

}  // namespace nk

#endif  // NK_LOSS_LOSS_TILING_H
