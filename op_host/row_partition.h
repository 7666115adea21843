// Deals the rows and columns of a row operator out to cores and tiles.
#pragma once

#include <cstdint>
#include <functional>

#include "../op_kernel/row_norm/row_norm_tiling.h"
#include "planning.h"

namespace nk {

struct RowGeometry {
    int64_t groups;
    int64_t groupRows;
    int64_t innerRows;  // along the last axis: a run, which is evenly spaced in every operand
    int64_t laps;       // each of which has all these rows again
    int64_t width;
    int64_t pitch;       // of whole rows in a tile
    int64_t sliceWidth;  // if rows are sliced. Without statistics it is only the most
    bool mayBeWhole;
    bool keepsRows;
    bool sharesRuns;  // so none is split between units or bands
    bool stacksRuns;  // a tile may hold several runs
    bool alwaysSliced;
    bool hasStatistics;
};

// All that a kernel's use of the Unified Buffer depends on.
struct TileShape {
    int64_t inner;
    int64_t outer;
    int64_t pitch;
    int64_t copies;     // rows of each column factor
    int64_t sumCopies;  // rows of each running column sum
    int64_t slots;      // of the rings of x and of the result; the other two have one
    int64_t bandRows;
    int64_t bandLanes;
    int64_t levels;      // of the stack in which a core merges its slices' totals
    int64_t tableLanes;  // of each array that the cores of a team exchange
    bool sliced;
    int64_t keptPitch = 0;  // of a kept row, whose slices `pitch` is for

    int64_t Rows() const { return inner * outer; }
};

// A tile of one row never has a longer band, unless a team shares its rows. Rows of several slices leave
// little room, and need few to a band.
constexpr int64_t kLeastBandRows = 256;
constexpr int64_t kLeastSlicedBandRows = 64;

// A sketch of a kernel's steps, for one tile. It only ranks plans; no figure is ever reported from it.
struct KernelCosts {
    double passes;        // one instruction over the whole tile
    double rowPasses;     // with one number for each row
    double factorPasses;  // an instruction for each run of `copies` rows
    double sumPasses;     // and of `sumCopies` rows
    double reductions;
    double smallSteps;    // instructions on a few lanes
    double elementBytes;  // moved for each element of x
    double rereadBytes;   // of those, read again in a second pass
    double heldBytes;     // for each column of each unit
    bool byScalars;
};

using BytesNeeded = std::function<uint64_t(const TileShape&)>;

// Fills in `partition`, but for its sizes and passes.
TileShape PartitionRows(const RowGeometry& geometry, const KernelCosts& costs, const BytesNeeded& bytesNeeded,
                        const Chip& chip, RowPartition& partition);

}  // namespace nk
