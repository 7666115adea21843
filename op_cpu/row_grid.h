// Where the rows of a problem lie in memory, and how they are shared among threads.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>

#include "kernel_table.h"

namespace normkit {

// The fewest elements that are worth a thread; PyTorch's own figure.
constexpr int64_t kGrain = 32768;

inline int64_t ElementBytes(int64_t dtype) {
    return dtype == kNkFloat32 ? 4 : 2;
}

struct RowRange {
    int64_t begin, end;
};

// Rows are numbered in x's order. A run is a range of them that is evenly spaced in every operand.
class RowGrid {
public:
    using Index = std::array<int64_t, kNkMaxAxes>;

    RowGrid(const NkRowProblem& problem, std::initializer_list<const NkOperand*> rowOperands)
        : problem_(problem), rowAxes_(problem.rank - 1), runAxis_(std::max<int64_t>(rowAxes_ - 1, 0)) {
        while (runAxis_ > 0 && problem.shape[runAxis_] == 1) {
            --runAxis_;
        }
        bool even = true;
        for (int64_t axis = rowAxes_ - 1; axis >= 0; --axis) {
            const int64_t size = problem.shape[axis];
            for (const NkOperand* operand : rowOperands) {
                even = even && (operand == nullptr || size == 1 ||
                                operand->strides[axis] == rows_ * operand->strides[runAxis_]);
            }
            rows_ *= size;
            runRows_ *= even ? size : 1;
            groupRows_ *= axis >= problem.groupAxes ? size : 1;
        }
        parts_ = std::clamp<int64_t>(rows_ * Width() / kGrain, 1, std::min(problem.threads, rows_));
    }

    [[nodiscard]] int64_t Width() const { return problem_.shape[rowAxes_]; }
    [[nodiscard]] double PerColumn() const { return 1.0 / static_cast<double>(Width()); }
    [[nodiscard]] int64_t GroupRows() const { return groupRows_; }
    [[nodiscard]] int64_t Parts() const { return parts_; }

    [[nodiscard]] Index IndexOf(int64_t row) const {
        Index index{};
        for (int64_t axis = rowAxes_ - 1; axis >= 0; --axis) {
            index[axis] = row % problem_.shape[axis];
            row /= problem_.shape[axis];
        }
        return index;
    }

    // The operand's rows from `index` to the end of its run.
    [[nodiscard]] Rows RowsFrom(const NkOperand* operand, const Index& index) const {
        if (operand == nullptr) {
            return {};
        }
        return {Address(*operand, index, rowAxes_),
                operand->strides[runAxis_] * ElementBytes(operand->dtype)};
    }

    // The rows of a per-group operand, such as scale, from the one that serves the row at `index`.
    [[nodiscard]] Rows GroupRowsFrom(const NkOperand& operand, const Index& index) const {
        const int64_t pitch = problem_.groupAxes == 0 ? 0 : operand.strides[problem_.groupAxes - 1];
        return {Address(operand, index, problem_.groupAxes), pitch * ElementBytes(operand.dtype)};
    }

    [[nodiscard]] RowRange RowsOf(int64_t part) const {
        return {rows_ * part / parts_, rows_ * (part + 1) / parts_};
    }

    // Calls body(range) for each piece of `rows` that lies within one group.
    template <class Body>
    void ForEachGroup(RowRange rows, Body body) const {
        Split(rows, groupRows_, body);
    }

    template <class Body>
    void ForEachRun(RowRange rows, Body body) const {
        Split(rows, runRows_, body);
    }

    // Calls body(part) for each part, in parallel. The results depend on the parts alone, not on how many
    // threads OpenMP grants. The team has PyTorch's size, since libgomp ends the threads that one leaves out.
    template <class Body>
    void ForEachPart(Body body) const {
#pragma omp parallel for schedule(static, 1) num_threads(problem_.threads) if (parts_ > 1)
        for (int64_t part = 0; part < parts_; ++part) {
            body(part);
        }
    }

private:
    template <class Body>
    static void Split(RowRange rows, int64_t period, Body body) {
        int64_t boundary = ((rows.begin / period) + 1) * period;
        for (int64_t begin = rows.begin; begin < rows.end; begin = boundary, boundary += period) {
            body(RowRange{begin, std::min(boundary, rows.end)});
        }
    }

    static char* Address(const NkOperand& operand, const Index& index, int64_t axes) {
        int64_t offset = 0;
        for (int64_t axis = 0; axis < axes; ++axis) {
            offset += index[axis] * operand.strides[axis];
        }
        return static_cast<char*>(operand.data) + (offset * ElementBytes(operand.dtype));
    }

    const NkRowProblem& problem_;
    int64_t rowAxes_;
    int64_t runAxis_;
    int64_t rows_ = 1;
    int64_t runRows_ = 1;
    int64_t groupRows_ = 1;
    int64_t parts_ = 1;
};

}  // namespace normkit
