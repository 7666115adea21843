#include "row_problem.h"

#include <algorithm>
#include <utility>

#include "element_type.h"
#include "row_partition.h"

namespace nk {
namespace {

// A smaller group costs less streamed than held, with its round trips for factors and column sums.
constexpr int64_t kLeastHeldRows = 32;
constexpr int64_t kLeastHeldElements = 65536;
constexpr int64_t kLeastRunsPerCore = 4;  // a run is never split between cores
constexpr int64_t kPreferredLaps = 32;
constexpr int64_t kLeastLapElements = 1024;  // of a tile, which cannot span laps

}  // namespace

RowProblem::RowProblem(const Dims& shape, size_t columnAxes)
    : width(shape.Elements(shape.size() - columnAxes, shape.size())), axes_(shape.size() - columnAxes) {
    Require(width <= kMaxRowWidth, "a row of x may have at most 2^26 elements, got ",
            shape.Axes(axes_, shape.size()));
    std::copy_n(shape.begin(), axes_, sizes.end() - axes_);
}

void RowProblem::Add(Role role, const Operand& operand) {
    Place(role, operand, operand.sizes, operand.strides);
}

void RowProblem::Add(Role role, const Operand& operand, const Dims& rowsShape) {
    Dims shape = rowsShape;
    shape.push_back(width);
    Place(role, operand, shape, DenseStrides(shape));
}

void RowProblem::AddLike(Role other, Role role, const Operand& operand) {
    AddDense(role, operand);
    operands[role].strides = Has(role) ? operands[other].strides : RowAxes{};
}

void RowProblem::AddDense(Role role, const Operand& operand) {
    operands[role].type = TypeOf(operand);
    operands[role].elements = Has(role) ? operand.sizes.Elements() : 0;
}

void RowProblem::Place(Role role, const Operand& operand, const Dims& shape, const Dims& strides) {
    AddDense(role, operand);
    for (size_t axis = 0; Has(role) && axis < axes_; ++axis) {
        operands[role].strides[kRowAxes - axes_ + axis] = shape[axis] == 1 ? 0 : strides[axis];
    }
}

void RowProblem::MergeAxes() {
    size_t placed = kRowAxes;  // the axes from here on are done
    for (size_t axis = kRowAxes; axis-- > 0;) {
        const int64_t size = std::exchange(sizes[axis], 1);
        const auto continues = [&](const RowOperand& operand) {
            int64_t span = 0;
            return !__builtin_mul_overflow(operand.strides[placed], sizes[placed], &span) &&
                   operand.strides[axis] == span;
        };
        const bool merges =
            size == 1 || (placed < kRowAxes && std::all_of(operands.begin(), operands.end(), continues));
        placed -= merges ? 0 : 1;
        for (RowOperand& operand : operands) {
            const int64_t stride = std::exchange(operand.strides[axis], 0);
            if (!merges) {
                operand.strides[placed] = stride;
            }
        }
        if (size != 1) {
            sizes[placed] *= size;
        }
    }
}

void RowProblem::JoinRows() {
    const auto isPacked = [this](Role role) { return !Has(role) || operands[role].strides.back() == width; };
    if (halves == Halves::kNone && isPacked(kX) && isPacked(kGate) && isPacked(kGrad) &&
        sizes.back() * width <= INT32_MAX) {
        width *= std::exchange(sizes.back(), 1);
        MergeAxes();
    }
}

void RowProblem::FindShares(const Chip& chip) {
    constexpr size_t kLast = kRowAxes - 1;
    const auto sharedVary = [this](size_t axis) {
        bool varies = false;
        for (size_t role = 0; role < kRoles; ++role) {
            varies |= (kSharedRoles >> role & 1U) != 0 && Varies(static_cast<Role>(role), axis);
        }
        return varies;
    };
    if (activation || gatePerRow || (rotation && rotation->acrossHeads) || width > kWidestSharedRow) {
        return;
    }
    if (!sharedVary(kLast)) {
        const int64_t run = sizes[kLast];
        sharesRuns = !rotation && sharedVary(kLast - 1) && Rows() / run >= kLeastRunsPerCore * chip.cores &&
                     run <= kLeastBandRows && (run < kLeastHeldRows || run * width < kLeastHeldElements);
        return;
    }
    // One copy moves the statistics of all laps, and the gap between two of them is a 32-bit count of bytes.
    if (sizes[kLast] > static_cast<int64_t>(UINT32_MAX / sizeof(float))) {
        return;
    }
    // Many rows are cut into several shares, along an axis that is free.
    const int64_t sharers = sizes[kLast - 1];
    int64_t count = sizes[0] == 1 ? std::min(sharers, kPreferredLaps) : sharers;
    while (sharers % count != 0) {
        --count;
    }
    count = sharers <= kMaxLaps && count < kPreferredLaps / 4 ? sharers : count;
    const int64_t rows = Rows() / count;
    if (sharedVary(kLast - 1) || count == 1 || count > kMaxLaps || rows < chip.cores ||
        std::min(sizes[kLast], rows / chip.cores) * width < kLeastLapElements) {
        return;
    }
    if (count < sharers) {
        sizes = {sizes[1], sharers / count, count, sizes[kLast]};
        for (RowOperand& operand : operands) {
            const RowAxes old = operand.strides;
            operand.strides = {old[1], old[2] * count, old[2], old[kLast]};
        }
    }
    laps = std::exchange(sizes[kLast - 1], 1);
}

int64_t RowProblem::Rows(size_t firstAxis, size_t endAxis) const {
    int64_t rows = 1;
    for (size_t axis = firstAxis; axis < endAxis; ++axis) {
        rows *= sizes[axis];
    }
    return rows;
}

}  // namespace nk
