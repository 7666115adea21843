// The forward. With m = scaleOffset + scale, each group of rows folds its small operands once:
//     out = x_hat * (m * weight) + (m * bias + shift).
#include <vector>

#include "row_buffers.h"
#include "row_norm.h"

namespace normkit {

void RunForward(const KernelTable& kernels, const NkRowProblem& problem, const ForwardOperands& operands) {
    const RowGrid grid(problem, {operands.x, operands.out, operands.mean, operands.rstd, operands.variance});
    const int64_t width = grid.Width();
    const WideParameter weight(kernels, operands.weight, width);
    const WideParameter bias(kernels, operands.bias, width);
    std::vector<RowBuffer<float>> multipliers;
    std::vector<RowBuffer<float>> addends;
    for (int64_t part = 0; part < grid.Parts(); ++part) {
        multipliers.emplace_back(width);
        addends.emplace_back(width);
    }
    const auto kernel = kernels.forward[operands.x->dtype][operands.out->dtype];

    grid.ForEachPart([&](int64_t part) {
        float* multiplier = multipliers[part].Data();
        float* addend = addends[part].Data();
        grid.ForEachGroup(grid.RowsOf(part), [&](RowRange group) {
            const RowGrid::Index groupIndex = grid.IndexOf(group.begin);
            WidenGroupRow(kernels, grid, operands.scale, groupIndex, problem.scaleOffset, multiplier);
            WidenGroupRow(kernels, grid, operands.shift, groupIndex, 0, addend);
            if (bias.Data() != nullptr) {
                kernels.multiplyAdd(multiplier, bias.Data(), addend, addend, width);
            }
            if (weight.Data() != nullptr) {
                kernels.multiplyAdd(multiplier, weight.Data(), nullptr, multiplier, width);
            }
            grid.ForEachRun(group, [&](RowRange run) {
                const RowGrid::Index index = grid.IndexOf(run.begin);
                kernel({run.end - run.begin, width, grid.PerColumn(), problem.epsilon,
                        grid.RowsFrom(operands.x, index), grid.RowsFrom(operands.out, index),
                        grid.RowsFrom(operands.mean, index), grid.RowsFrom(operands.rstd, index),
                        grid.RowsFrom(operands.variance, index), multiplier, addend});
            });
        });
    });
}

}  // namespace normkit
