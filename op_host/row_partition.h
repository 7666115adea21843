// Deals the rows and columns of a row norm out to cores and tiles.
#pragma once

#include <cstdint>
#include <functional>

#include "../op_kernel/row_norm/row_norm_tiling.h"
#include "planning.h"

namespace nk {

// Sums across slices are added one after another, and at this width their error nears 1e-5.
constexpr int64_t kMaxRowWidth = int64_t{1} << 26;

struct RowGeometry {
    int64_t batches;
    int64_t rowsPerBatch;
    int64_t width;
    int64_t period;    // the length of gamma and beta: the width, or a divisor of it
    bool interleaved;  // batch b is rows b, b + batches, and so on, not a run of rows
};

// All that a kernel's use of the Unified Buffer depends on.
struct TileShape {
    int64_t rows;
    int64_t pitch;
    int64_t copies;     // rows of each column factor
    int64_t sumCopies;  // rows of each running column sum
    int64_t slots;      // of each staging ring
    int64_t blockSlots;
    int64_t tableSlots;  // of each array that the cores of a row group exchange
    bool sliced;
};

// A sketch of a kernel in vector cycles. It only ranks plans; no figure is ever reported from it.
struct KernelCosts {
    double perRepeat;      // passes over 64 lanes
    double perRow;         // instructions issued for each row of a long-rowed tile
    double perChunk;       // for each run of `copies` rows
    double perSumChunk;    // for each run of `sumCopies` rows
    double perTile;        // for each tile
    double setUpPasses;    // over the column vectors, for each unit and slice
    double elementBytes;   // moved for each element of x
    double columnBytes;    // moved for each column of each unit
    double exchangeBytes;  // for each slot of the table
};

using BytesNeeded = std::function<uint64_t(const TileShape&)>;

struct RowPlan {
    RowPartition partition;
    TileShape tile;
};

RowPlan PartitionRows(const RowGeometry& geometry, const KernelCosts& costs, const BytesNeeded& bytesNeeded,
                      const Chip& chip);

}  // namespace nk
