// A call of any row operator, as the row kernel's planner sees it: rows numbered by up to four axes, and
// operands by their role.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "../op_graph/call.h"
#include "../op_kernel/row_norm/row_norm_tiling.h"
#include "planning.h"

namespace nk {

// Up to this width the counts of slices and of partial sums fit their 32-bit fields.
constexpr int64_t kMaxRowWidth = int64_t{1} << 26;

// A band keeps a block of statistics for each lap, and wider rows need that room for their slices' totals.
constexpr int64_t kMaxLaps = 64;
constexpr int64_t kWidestSharedRow = 32768;

constexpr std::array<Role, 6> kModulationRoles{kGate, kScale, kShift, kGradGate, kGradScale, kGradShift};

using RowAxes = std::array<int64_t, kRowAxes>;

struct RowOperand {
    ElementType type = ElementType::kAbsent;
    RowAxes strides{};  // 0 along an axis whose rows share it
    int64_t elements = 0;
};

struct RotationProblem {
    int64_t headWidth;
    int64_t turned;
    int64_t entries;  // in a table's row
    int64_t entryStride;
    std::array<int64_t, 2> headStrides;  // of cos and sin, where a row is many heads
    bool interleaved;
    bool acrossHeads;
};

class RowProblem {
public:
    // A row is the last `columnAxes` axes of `shape`, and at most kRowAxes others come before them.
    RowProblem(const Dims& shape, size_t columnAxes);

    // An operand of the shape's rank, whose size on each axis is the shape's or 1.
    void Add(Role role, const Operand& operand);
    // A contiguous operand that holds `rowsShape` rows, however its own axes are cut.
    void Add(Role role, const Operand& operand, const Dims& rowsShape);
    // An operand that lies as `other` does.
    void AddLike(Role other, Role role, const Operand& operand);
    // A weight, a statistic or a result of x's shape, whose place the kernel knows.
    void AddDense(Role role, const Operand& operand);

    // Drops the axes of size 1, and joins neighbours that every operand steps through as one.
    void MergeAxes();

    // For steps that treat each element alike: makes one row of each run of rows that lie end to end, so that
    // copies are long and aligned whatever the width.
    void JoinRows();

    // Finds the few rows that share each row of a scale, shift, gate or table: see RowPartition.
    void FindShares(const Chip& chip);

    bool Has(Role role) const { return Present(operands[role].type); }
    bool Varies(Role role, size_t axis) const { return operands[role].strides[axis] != 0; }
    int64_t ShareRows() const { return sharesRuns ? sizes.back() : laps; }
    int64_t SharedElements() const { return Rows(0, kRowAxes - (sharesRuns ? 1 : 0)) * width; }
    int64_t Rows(size_t firstAxis = 0, size_t endAxis = kRowAxes) const;

    RowAxes sizes{1, 1, 1, 1};
    int64_t width;
    std::array<RowOperand, kRoles> operands{};
    std::optional<RotationProblem> rotation;
    std::optional<Activation> activation;  // with it, kGate is a gate of the result and not of a residual
    Halves halves = Halves::kNone;
    int64_t laps = 1;  // along the axis before the last, whose size is then 1
    bool sharesRuns = false;
    bool shifts = false;  // in a backward, whether or not the shift's gradient is wanted
    bool keepsRows = false;
    bool holdsAll = false;  // even in groups of one row
    int64_t period = 0;     // of a weight and bias that repeat along the row
    float epsilon = 0;
    float scaleOffset = 0;
    bool spreadIsVariance = false;
    bool gatePerRow = false;

private:
    void Place(Role role, const Operand& operand, const Dims& shape, const Dims& strides);

    size_t axes_;
};

Plan<RowTiling> PlanRows(RowProblem problem, const Chip& chip);
Plan<RowGradTiling> PlanRowGrads(RowProblem problem, const Chip& chip);

// For an operator that is compiled with one key for whole rows, and one for sliced rows.
template <class Tiling>
Plan<Tiling> WithTwoKeys(Plan<Tiling> plan) {
    plan.key |= kKeyTokenModulation;
    return plan;
}

}  // namespace nk
