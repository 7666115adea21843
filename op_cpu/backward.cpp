// The backward. With m = scaleOffset + scale, the rows of a group need only two column sums,
// A = sum(dy) and C = sum(dy * x_hat):
//     grad_shift = A                     grad_scale  = weight * C + bias * A
//     grad_bias  = sum over groups m * A     grad_weight = sum over groups m * C
// All four are linear in A and C, so a thread that holds part of a group computes its share of each.
// The shares are then added in the order of the threads, which makes the result repeatable.
#include <functional>
#include <vector>

#include "column_sum.h"
#include "row_norm.h"

namespace normkit {
namespace {

// One thread's term of a gradient row.
struct Share {
    char* row;
    int64_t dtype;
    float* values;
};

struct Shared {
    const KernelTable& kernels;
    const NkRowProblem& problem;
    const BackwardOperands& operands;
    const RowGrid& grid;
    const float* weight;
    const float* bias;
};

// One thread's work. All memory is allocated on construction: an exception cannot leave an OpenMP region.
class alignas(64) Worker {
public:
    explicit Worker(const Shared& shared)
        : shared_(shared),
          width_(shared.grid.Width()),
          modulation_(width_),
          weighted_(shared.weight == nullptr ? 0 : width_),
          gradWeight_(shared.operands.gradWeight == nullptr ? 0 : width_),
          gradBias_(shared.operands.gradBias == nullptr ? 0 : width_),
          firstSums_{ColumnSum(WantsSums() ? width_ : 0), ColumnSum(WantsSums() ? width_ : 0)},
          laterSums_{ColumnSum(WantsSums() ? width_ : 0), ColumnSum(WantsSums() ? width_ : 0)} {
        shares_.reserve(kMostShares);
    }

    void Run(RowRange rows) {
        gradWeight_.Clear();
        gradBias_.Clear();
        shared_.grid.ForEachGroup(rows, [&](RowRange group) {
            // Only the first and the last group can be shared with other threads. The first keeps its
            // own sums, so that both are still there when the shares are added.
            RunGroup(group, shares_.empty() ? firstSums_ : laterSums_);
        });
        ShareParameter(shared_.operands.gradWeight, gradWeight_);
        ShareParameter(shared_.operands.gradBias, gradBias_);
    }

    [[nodiscard]] const std::vector<Share>& Shares() const { return shares_; }

private:
    static constexpr int kMostShares = 6;
    struct GroupSums {
        ColumnSum dy, dyXHat;
    };

    [[nodiscard]] bool WantsSums() const {
        const BackwardOperands& operands = shared_.operands;
        return operands.gradScale != nullptr || operands.gradShift != nullptr ||
               operands.gradWeight != nullptr || operands.gradBias != nullptr;
    }

    void RunGroup(RowRange group, GroupSums& sums) {
        const auto& [kernels, problem, operands, grid, weight, bias] = shared_;
        const RowGrid::Index index = grid.IndexOf(group.begin);
        float* modulation = modulation_.Data();
        WidenGroupRow(kernels, grid, operands.scale, index, problem.scaleOffset, modulation);
        if (weight != nullptr) {
            kernels.multiplyAdd(modulation, weight, nullptr, weighted_.Data(), width_);
        }
        sums.dy.Clear();
        sums.dyXHat.Clear();
        grid.ForEachRun(group, [&](RowRange run) { RunRows(run, sums); });

        float* sumDy = sums.dy.Finish();
        float* sumDyXHat = sums.dyXHat.Finish();
        if (operands.gradWeight != nullptr) {
            float* total = gradWeight_.Recent(1);
            kernels.multiplyAdd(modulation, sumDyXHat, total, total, width_);
        }
        if (operands.gradBias != nullptr) {
            float* total = gradBias_.Recent(1);
            kernels.multiplyAdd(modulation, sumDy, total, total, width_);
        }
        if (operands.gradScale != nullptr) {
            if (weight != nullptr) {
                kernels.multiplyAdd(weight, sumDyXHat, nullptr, sumDyXHat, width_);
            }
            if (bias != nullptr) {
                kernels.multiplyAdd(bias, sumDy, sumDyXHat, sumDyXHat, width_);
            }
            WriteOrShare(*operands.gradScale, group, index, sumDyXHat);
        }
        if (operands.gradShift != nullptr) {
            WriteOrShare(*operands.gradShift, group, index, sumDy);
        }
    }

    void RunRows(RowRange run, GroupSums& sums) {
        const auto& [kernels, problem, operands, grid, weight, bias] = shared_;
        for (int64_t row = run.begin; row < run.end; row += ColumnSum::kCapacity) {
            const int64_t count = std::min(ColumnSum::kCapacity, run.end - row);
            const RowGrid::Index index = grid.IndexOf(row);
            kernels.backward[operands.x->dtype][operands.dy->dtype](
                {count, width_, grid.PerColumn(), grid.RowsFrom(operands.dy, index),
                 grid.RowsFrom(operands.x, index), grid.RowsFrom(operands.mean, index),
                 grid.RowsFrom(operands.rstd, index), grid.RowsFrom(operands.gradX, index),
                 weight == nullptr ? modulation_.Data() : weighted_.Data(),
                 WantsSums() ? sums.dy.Recent(count) : nullptr,
                 WantsSums() ? sums.dyXHat.Recent(count) : nullptr});
        }
    }

    void WriteOrShare(const NkOperand& gradient, RowRange group, const RowGrid::Index& index, float* values) {
        const Rows rows = shared_.grid.GroupRowsFrom(gradient, index);
        if (group.end - group.begin == shared_.grid.GroupRows()) {
            shared_.kernels.narrow[gradient.dtype](values, rows, width_);
        } else {
            shares_.push_back({rows.data, gradient.dtype, values});
        }
    }

    void ShareParameter(const NkOperand* gradient, ColumnSum& sum) {
        if (gradient != nullptr) {
            shares_.push_back({static_cast<char*>(gradient->data), gradient->dtype, sum.Finish()});
        }
    }

    const Shared& shared_;
    int64_t width_;
    RowBuffer<float> modulation_;
    RowBuffer<float> weighted_;
    ColumnSum gradWeight_;
    ColumnSum gradBias_;
    GroupSums firstSums_;
    GroupSums laterSums_;
    std::vector<Share> shares_;
};

// Adds up the shares of each gradient row, which are adjacent, over `count` columns from `begin`.
void AddShares(const KernelTable& kernels, const std::vector<Share>& shares, int64_t begin, int64_t count) {
    for (auto first = shares.begin(), next = first; first != shares.end(); first = next) {
        float* total = first->values + begin;
        for (++next; next != shares.end() && next->row == first->row; ++next) {
            std::transform(total, total + count, next->values + begin, total, std::plus<>());
        }
        kernels.narrow[first->dtype](total, {first->row + (begin * ElementBytes(first->dtype)), 0}, count);
    }
}

}  // namespace

void RunBackward(const KernelTable& kernels, const NkRowProblem& problem, const BackwardOperands& operands) {
    const RowGrid grid(problem, {operands.dy, operands.x, operands.mean, operands.rstd, operands.gradX});
    const int64_t width = grid.Width();
    const WideParameter weight(kernels, operands.weight, width);
    const WideParameter bias(kernels, operands.bias, width);
    const Shared shared{kernels, problem, operands, grid, weight.Data(), bias.Data()};
    std::vector<Worker> workers;
    workers.reserve(grid.Parts());
    for (int64_t part = 0; part < grid.Parts(); ++part) {
        workers.emplace_back(shared);
    }
    grid.ForEachPart([&](int64_t part) { workers[part].Run(grid.RowsOf(part)); });

    std::vector<Share> shares;
    for (const Worker& worker : workers) {
        shares.insert(shares.end(), worker.Shares().begin(), worker.Shares().end());
    }
    std::stable_sort(shares.begin(), shares.end(),
                     [](const Share& a, const Share& b) { return std::less<>()(a.row, b.row); });
    if (static_cast<int64_t>(shares.size()) * width < 2 * kGrain) {
        AddShares(kernels, shares, 0, width);
        return;
    }
    const int64_t columns = PaddedWidth((width + grid.Parts() - 1) / grid.Parts());
    grid.ForEachPart([&](int64_t part) {
        if (part * columns < width) {
            AddShares(kernels, shares, part * columns, std::min(columns, width - (part * columns)));
        }
    });
}

}  // namespace normkit
