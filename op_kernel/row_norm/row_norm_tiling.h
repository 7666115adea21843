// Tiling data of the row kernel, which serves every row operator, forward and backward.
// docs/architecture.md has a picture of the words used here: group, unit, band, tile and slice.
#ifndef NK_ROW_NORM_ROW_NORM_TILING_H
#define NK_ROW_NORM_ROW_NORM_TILING_H

#include "../common/tiling_types.h"

namespace nk {

// A tiling key is a sum of these. Each key is compiled with only the steps that it names. CANN reads
// the keys from the text of an entry file, so there they are plain numbers.
constexpr uint32_t kKeySliced = 1;
constexpr uint32_t kKeyTokenModulation = 2;
constexpr uint32_t kKeyResidual = 4;
constexpr uint32_t kKeyRotation = 8;
constexpr uint32_t kKeyNoNorm = 16;
constexpr uint32_t kKeyGating = 32;
constexpr uint32_t kKeyKeptRows = 64;

// What an operand is to the kernel. kGradX is the gradient of kX, and so on; kGrad is that of the result.
enum Role : uint8_t {
    kX,
    kY,
    kGrad,
    kGradTotal,
    kGate,
    kScale,
    kShift,
    kCos,
    kSin,  // the last that may be strided
    kWeight,
    kBias,
    kMean,
    kSpread,  // rstd, or the variance
    kOut,
    kTotal,
    kGradX,
    kGradY,
    kGradGate,
    kGradScale,
    kGradShift,
    kGradWeight,
    kGradBias,
    kNoRole,
};
constexpr uint32_t kRoles = 22;
static_assert(kRoles == kNoRole);

// The operands that have a row for each share: see RowPartition.
constexpr uint32_t kSharedRoles = 1U << kGate | 1U << kScale | 1U << kShift | 1U << kCos | 1U << kSin |
                                  1U << kGradGate | 1U << kGradScale | 1U << kGradShift;

// Every core copies the tiling data before it starts, which is modelled at a microsecond for 1.3 KB. So a
// buffer is named by the block of the Unified Buffer where it starts. One that the plan leaves out is far
// outside, so a use faults.
using Buffer = uint16_t;
constexpr Buffer kNoBuffer = UINT16_MAX;

// Places in the workspace count in steps of this many bytes.
constexpr int64_t kWorkspaceStep = 512;

constexpr uint32_t kRowAxes = 4;

// A row of up to this many columns fits a tile whatever its operands. The backward sums a wider one in pairs,
// so that slices of this width give it the same bits.
constexpr uint32_t kNeverSlicedWidth = 2048;

// RepeatParameters() copies this many at a time.
constexpr uint32_t kRepeatedColumns = 4096;

// A whole row is measured and finished in one visit. A sliced row is visited once for each pass.
enum Pass : uint8_t { kMeasurePass, kFinishPass };

// How the rows and columns of x are dealt out.
//
// A group is a run of rows that share one row of each held operand. Each group is cut into `parts` units of
// nearly equal length, and each team of cores takes a run of units. A unit is worked in bands, whose row
// statistics stay in the Unified Buffer, and a band in tiles.
//
// A row too wide for a tile is cut into slices. A team then has `teamCores` cores, each with a run of slices.
// Where that is more than one they meet at a SyncAll, so the team has one unit of one band.
//
// A backward may keep a sliced row instead, if the two float32 tiles that it ends with fit at full width. It
// then takes the slices of one row in turn, and finishes the whole row without reading it again.
//
// A share is the rows that use one row of each streamed scale, shift, gate or table. The schedule takes them
// one after another, so such a row is read once and its gradient is summed on the core. A share is one row,
// unless it is a run along the last axis, or there are laps. Laps go along the axis before the last, which
// then has a size of 1 here: each tile is followed by the same rows of every other lap.
struct RowPartition {
    int64_t sizes[kRowAxes];  // of the axes that number the rows, with leading ones as padding
    int64_t groups;
    int64_t groupRows;
    uint32_t grain;  // units are cut at multiples of this many rows
    uint32_t parts;
    uint32_t teams;
    uint32_t teamCores;
    uint32_t width;
    uint32_t pitch;  // of whole rows in a tile
    uint32_t sliceWidth;
    uint32_t slices;
    uint32_t slicesPerCore;
    // A tile is up to `tileInner` rows along the last axis. If that is all of it, the tile is up to
    // `tileOuter` such runs along the axis before.
    uint32_t tileInner;
    uint32_t tileOuter;
    uint32_t bandRows;
    uint32_t bandLanes;  // of each array of row statistics
    uint32_t lapLanes;   // of each lap in those: bandRows, rounded up to blocks
    uint32_t laps;
    bool sharesRuns;
    Pass firstPass;
    Pass lastPass;
};

// An operand is streamed tile by tile through a ring, or held: read once for all the rows of a group.
struct RowArray {
    Buffer staging;     // where a tile lies within its ring's slot, or where a held row lands
    uint8_t strides;    // an index into RowTiling::strides. Those at 0 are all 0
    uint8_t workspace;  // from 1, an index into RowTiling::workspaceAt: there, in place of its own memory
    ElementType type;
    bool streamed;
};
constexpr uint32_t kStrideSets = 7;
constexpr uint32_t kWorkspaceArrays = 3;

// Streams that share their staging slots' flags, so that the number of events does not grow with them.
//
// A row that ends inside a block is a slow burst of its own. So a packed stream is copied with its rows end
// to end, and the vector unit spreads them to the tile's pitch, or closes them up.
constexpr uint32_t kMaxRingStreams = 4;
struct Ring {
    Staging staging;
    Role roles[kMaxRingStreams];
    Buffer copied[kMaxRingStreams];  // within a slot. It is the stream's staging, unless that is packed
    uint8_t count;
    uint8_t packed;  // a bit for each stream
};

// Vectors with one value for each column, built from the held operands.
enum Factor : uint8_t { kMultiplier, kAddend, kHeldGate, kSwappedMultiplier, kSwappedAddend };
constexpr uint32_t kFactors = 5;

// One step of building a factor: factor = value, factor *= value or factor += value.
enum class FoldOp : uint8_t { kSet, kMultiply, kAdd };
struct Fold {
    Role role;
    Factor factor;
    FoldOp op;
};
constexpr uint32_t kMaxFolds = 6;

struct ColumnFactorPlan {
    Buffer buffers[kFactors];
    uint8_t copies;  // rows of each; see ColumnVector
    uint8_t foldCount;
    Fold folds[kMaxFolds];
};

// Arrays with one value for each row of a band, but for `widths` and `spare`, which are for each row of a
// tile.
struct RowValues {
    Buffer mean;  // backward
    Buffer rstd;
    Buffer sums;    // forward: of x, then of x less its mean
    Buffer totals;  // see RowTotals
    Buffer table;   // of a team's exchange. It overlays buffers that are idle between the passes
    Buffer widths;
    Buffer spare;
    uint8_t arrays;  // in each level of the totals
};
constexpr uint32_t kMomentArrays = 4;
constexpr uint32_t kRowSumArrays = 2;

// Float32, with a row for each share of a tile. Where shares are single rows, most of these are other tiles.
struct ShareBuffers {
    Buffer scales;       // m
    Buffer multipliers;  // m * weight
    Buffer terms;        // forward: m * bias + shift. Backward: of a parameter's gradient
    Buffer gates;
    Buffer sumOfGrad;  // kNoBuffer where there is nothing to add up
    Buffer sumOfProduct;
    Buffer sumOfGateTerm;
};

// How each channel meets the other of its pair.
enum class Pairing : uint8_t {
    kSwapWords,    // neighbours of 16 bits are the two halves of a word
    kHalves,       // the two halves of the turned channels each start on a block
    kGatherPairs,  // any other case; Gather moves 5 lanes a cycle, not 64
};

// What the forward multiplies into a token's tables, in place of all its heads.
enum class TableFactor : uint8_t { kNone, kWeight, kRstd };

constexpr uint32_t kOffsetScratchRows = 3;  // of RotationPlan::spare

struct RotationPlan {
    int64_t headStrides[2];  // of cos and sin, where a row is many heads
    uint16_t headWidth;
    uint16_t turned;  // channels
    uint16_t span;    // elements from a table row's first entry to its last
    uint8_t entryStride;
    uint16_t entryPitch;  // of table rows as they are loaded
    uint16_t tablePitch;  // and with an entry for each channel
    Buffer entries;
    Buffer tables[2];    // cos, sin
    Buffer offsets[2];   // Gather's, from entries to channels. kNoBuffer where the two are alike
    Buffer partners;     // Gather's, from each channel to the other of its pair
    uint8_t gatherRows;  // that each array of offsets covers
    Buffer signs;
    uint8_t signCopies;
    Buffer spare;
    Pairing pairing;
    TableFactor folded;
    bool interleaved;
    bool entryPerPair;
    bool acrossHeads;
    bool tablePerHead;  // if not, one table row serves all the heads of a token
};

enum class Activation : uint8_t { kSilu, kGeluTanh, kSigmoid };

// Whether x and the gate are the halves of each row of one array. So are their gradients then.
enum class Halves : uint8_t { kNone, kGateFirst, kGateSecond };

struct GatingPlan {
    Buffer ones;       // one repeat
    Buffer activated;  // float32 tiles of the backward
    Buffer slopes;
    Buffer steepness;  // for the slope of gelu_tanh
    Activation activation;
    Halves halves;
};

struct RowTiling {
    RowPartition partition;
    int64_t strides[kStrideSets][kRowAxes];
    RotationPlan rotation;
    GatingPlan gating;
    RowArray arrays[kRoles];
    // The early rings serve the start of a tile's work, and the late ones its end.
    Ring earlyIn;
    Ring lateIn;
    Ring earlyOut;
    Ring lateOut;
    // Float32 tiles.
    Buffer values;
    Buffer spare;
    Buffer product;
    ShareBuffers shares;
    Buffer unpacking;       // Gather's offsets, from packed rows to the tile
    uint8_t unpackedBytes;  // that it moves as one
    ColumnFactorPlan factors;
    RowValues rowValues;
    RowScratch scratch;
    uint32_t totalBytes;
    uint32_t workspaceAt[kWorkspaceArrays];
    uint32_t period;  // of a weight and bias that repeat along the row, or 0
    float epsilon;
    float scaleOffset;
    float inverseWidth;
    uint8_t centrings;  // 0 for RMS
    bool spreadIsVariance;
    bool gatePerRow;  // its last axis is 1
    bool byScalars;
};

// The backward's running sums over the rows of a unit. m is a streamed scale, plus the offset.
enum ColumnSum : uint8_t {
    kSumOfGrad,           // dy
    kSumOfProduct,        // dy * z, times m
    kSumOfModulatedGrad,  // dy * m
    kSumOfGateTerm,       // y times the gradient of total; the only one of the finish pass
};
constexpr uint32_t kColumnSums = 4;

struct ColumnSumPlan {
    Buffer buffers[kColumnSums];
    uint32_t workspaceAt[kColumnSums];  // of [part][group][column]
    uint32_t copies;
};

// Float32 [part][axes...][column] in the workspace, times a held operand or kNoRole.
struct SumTerm {
    uint32_t workspaceAt;
    Role factor;
};
constexpr uint32_t kMaxSumTerms = 2;

// A parameter's gradient: the sum of its terms over the parts and over each axis that it does not keep.
struct SumJob {
    int64_t width;
    uint32_t parts;
    uint32_t pieces;  // tiles of the gradient; the cores take them in turn
    SumTerm terms[kMaxSumTerms];
    uint16_t tileParts;
    uint16_t tileRows;  // along the last of its axes
    uint16_t tileColumns;
    uint8_t termCount;
    uint8_t axes;      // the first so many of the partition's
    uint8_t keptAxes;  // a bit for each
    bool keepsColumns;
    Role gradient;
    ElementType type;
};
constexpr uint32_t kMaxSumJobs = 5;

struct SumPlan {
    SumJob jobs[kMaxSumJobs];
    uint32_t jobCount;
    Buffer landing;
    Buffer total;
    Buffer factor;
    Buffer staging;
};

struct RowGradTiling {
    RowTiling rows;
    ColumnSumPlan columnSums;
    SumPlan gradients;
};

}  // namespace nk

#endif  // NK_ROW_NORM_ROW_NORM_TILING_H
