// Tiling data of the row norms: AdaLayerNorm, its RMS mode and LayerNorm, forward and backward.
#ifndef NK_ROW_NORM_ROW_NORM_TILING_H
#define NK_ROW_NORM_ROW_NORM_TILING_H

#include "../common/tiling_types.h"

// TILING_KEY_IS takes only literals and macros.
#define NK_KEY_WHOLE_ROWS 0
#define NK_KEY_SLICED_ROWS 1

namespace nk {

// The backward passes each row's statistics as an instruction's scalar operand, in tiles of up to this many
// rows that are this many times as wide as tall. In others an instruction a row costs more than it saves.
constexpr uint32_t kMaxScalarRows = 16;
constexpr uint32_t kColumnsPerScalarRow = 32;

constexpr uint32_t kMomentArrays = 4;       // see Moments
constexpr uint32_t kRowSumArrays = 2;       // see RowTerms
constexpr uint32_t kFinishLandingRows = 2;  // of PartialSumPlan::landing: gamma and beta

// How the rows and columns of x are dealt out.
//
// A batch is the rows that share one row of scale and shift. Each batch is cut into `parts` units of
// nearly equal length, and each row group of cores takes a run of units. A unit is worked in blocks, whose
// statistics stay in the Unified Buffer, and a block in tiles.
//
// A row too wide for a tile is cut into slices. A row group then has `columnGroups` cores, each with a run
// of slices. Where that is more than one core they meet at a SyncAll, so it has one unit of one block.
struct RowPartition {
    int64_t batches;
    int64_t rowsPerBatch;
    int64_t batchStep;  // row s of batch b is row b * batchStep + s * rowStep of x
    int64_t rowStep;    // above 1, a tile is one row
    uint32_t width;
    uint32_t period;  // the length of gamma and beta, which repeat along the row; no slice crosses it
    uint32_t parts;
    uint32_t rowGroups;
    uint32_t columnGroups;
    uint32_t sliceWidth;
    uint32_t slicesPerPeriod;
    uint32_t slices;
    uint32_t slicesPerGroup;
    uint32_t tileRows;
    uint32_t blockRows;
    uint32_t slotsPerTile;  // a tile's statistics start on a block, so they are padded to this many
    uint32_t blockSlots;
};

// The types of the small operands; kAbsent for one that is not given, or not needed.
struct ParameterTypes {
    ElementType scale;
    ElementType shift;
    ElementType gamma;
    ElementType beta;
};

struct FactorLayout {
    uint32_t multiplier;
    uint32_t addend;
    uint32_t copies;
};

struct RowNormLayout {
    uint32_t values;
    uint32_t squares;
    FactorLayout factors;
    uint32_t moments;       // kMomentArrays of blockSlots
    uint32_t sliceMoments;  // the same
    uint32_t rstd;
    uint32_t ones;
    uint32_t table;  // overlays buffers that are idle between the two reads of a sliced row
    RowScratch scratch;
    Staging x;
    Staging out;
    Staging scale;
    Staging shift;
    uint32_t totalBytes;
};

struct RowNormTiling {
    RowPartition partition;
    RowNormLayout layout;
    ElementType xType;
    ElementType outType;
    ParameterTypes parameters;
    bool centred;         // false for RMS
    bool perToken;        // scale and shift have x's shape; all rows are then one batch
    bool storesVariance;  // in place of rstd
    float epsilon;
    float scaleOffset;
    float inverseWidth;
};

// Running column sums of dy and of dy * z, each times the modulation where that is already applied.
struct ColumnSumLayout {
    uint32_t dy;
    uint32_t product;
    uint32_t copies;
    bool sumsDy;
    bool sumsProduct;
};

struct ModulationGradLayout {
    uint32_t modulation;
    uint32_t spare;
    Staging scale;
    Staging gradScale;
    Staging gradShift;
};

struct RowNormGradLayout {
    uint32_t grad;
    uint32_t centred;
    uint32_t product;
    FactorLayout factors;
    ColumnSumLayout sums;
    ModulationGradLayout token;
    uint32_t mean;
    uint32_t rstd;
    uint32_t rowSums;    // kRowSumArrays of blockSlots
    uint32_t sliceSums;  // the same
    uint32_t coefficients;
    uint32_t table;  // as in the forward
    RowScratch scratch;
    Staging x;
    Staging dy;
    Staging dx;
};

// After the rows, the cores share out the columns of the partial sums, which are [parts][batches][width].
struct PartialSumPlan {
    int64_t batches;
    uint32_t width;
    uint32_t tileBatches;
    uint32_t tileColumns;
    uint32_t dySums;
    uint32_t productSums;
    uint32_t landing;
    FactorLayout factors;
    ColumnSumLayout totals;
    ModulationGradLayout modulation;
    Staging gradGamma;
    Staging gradBeta;
};

struct RowNormGradTiling {
    RowPartition partition;
    RowNormGradLayout layout;
    PartialSumPlan finish;
    uint32_t totalBytes;
    int64_t productSumsAt;  // in the workspace, in floats; the sums of dy come first
    int64_t exchangeAt;
    ElementType xType;
    ElementType dyType;
    ElementType dxType;
    ParameterTypes parameters;
    ParameterTypes gradients;
    bool centred;
    bool perToken;
    bool loadsVariance;
    float epsilon;
    float scaleOffset;
    float inverseWidth;
};

}  // namespace nk

#endif  // NK_ROW_NORM_ROW_NORM_TILING_H
