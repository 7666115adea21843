// The host's side of the row kernel's steps: which ones a problem takes, and the streams, factors and column
// sums that they need. None of this depends on the size of a tile.
#pragma once

#include "row_partition.h"
#include "row_problem.h"

namespace nk {

struct RowSteps {
    uint32_t key = 0;
    size_t groupAxes = 0;  // the leading axes that number the groups
    int64_t pitch = 0;     // of whole rows in a tile
    bool backward = false;
    bool normalises = false;
    std::array<bool, kFactors> factors{};
    std::array<bool, kColumnSums> sums{};
    std::array<bool, 2> gathersTable{};  // cos, sin
    RowTiling tiling{};                  // but for its partition and its places in the Unified Buffer

    bool Streams(Role role) const { return tiling.arrays[role].streamed; }
};

inline Buffer BufferAt(int64_t bytes) {
    return static_cast<Buffer>(bytes / kBlockBytes);
}

RowSteps ChooseSteps(const RowProblem& problem, bool backward);

KernelCosts CostsOf(const RowProblem& problem, const RowSteps& steps);

// Fills in the places of steps.tiling and of the column sums, and returns the bytes that they take. Any
// unused bytes are spread between them, to keep them off each other's banks.
uint64_t LayOut(const RowProblem& problem, const TileShape& tile, RowSteps& steps, ColumnSumPlan& sums,
                uint64_t unusedBytes = 0);

// Plans the gradients of shared operands, and returns the bytes of Unified Buffer that they take.
uint64_t PlanParameterSums(const RowProblem& problem, const RowSteps& steps, RowGradTiling& tiling);

}  // namespace nk
