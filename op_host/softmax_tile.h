// One way to tile a softmax: its partition, its Unified Buffer layout and a sketch of its time.
#pragma once

#include "softmax_plan.h"

namespace nk {

// In kSlabLines the slabs are those of each line.
struct SoftmaxTile {
    AxisLayout layout;
    int64_t lines;
    int64_t columns;
    int64_t slabs;
    int64_t rows;  // of the axis
    int64_t groups;
    int64_t abreast = 1;
    bool sharesUnits = false;
};

SoftmaxPartition PartitionOf(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip);
// `idleBytes` is memory that the tile does not need, which then keeps operands off each other's banks.
SoftmaxLayout LayOut(const SoftmaxProblem& problem, const SoftmaxTile& tile, int64_t idleBytes);

// Whether the Unified Buffer and the instructions' fields can hold the tile.
bool Fits(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip);

// Where each core takes whole units, this is for all of the chip's cores.
int64_t WorkspaceBytes(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip);

// It only ranks tiles; no figure is ever reported from it.
double SketchCycles(const SoftmaxProblem& problem, const SoftmaxTile& tile, const Chip& chip);

}  // namespace nk
