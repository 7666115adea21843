// The one walk over rows that serves every operator. It knows none of the steps.
//
// A step is a struct of operands and options, with
//     void Declare(RowGrid&)                        which names its operands, and
//     class Worker                                  which does one thread's share:
//         Worker(Part&, const Step&, bool last)     takes all the memory that it needs;
//         Apply(const Tile&, in)                    gets the rows that the step before it returned.
#pragma once

#include <atomic>

#include "column_sum.h"

namespace normkit {

template <class Step, class... Later>
class Chain {
public:
    Chain(Part& part, const Step& step, const Later&... later)
        : first_(part, step, false), later_(part, later...) {}
    template <class Flow>
    void Apply(const Tile& tile, const Flow& in) {
        later_.Apply(tile, first_.Apply(tile, in));
    }

private:
    typename Step::Worker first_;
    Chain<Later...> later_;
};

template <class Step>
class alignas(kLineBytes) Chain<Step> {
public:
    Chain(Part& part, const Step& step) : last_(part, step, true) {}
    template <class Flow>
    void Apply(const Tile& tile, const Flow& in) {
        last_.Apply(tile, in);
    }

private:
    typename Step::Worker last_;
};

// Takes each row of `source` through the steps.
template <class... Steps>
void RunRows(Context& context, const RowShape& shape, Operand source, Steps... steps) {
    RowGrid grid;
    grid.Add(Use::kInput, {&source});
    (steps.Declare(grid), ...);
    grid.Plan(context, shape);

    // All memory is taken here, since an exception cannot leave an OpenMP region.
    std::pmr::vector<Part> parts(context.Memory());
    std::pmr::vector<Chain<Steps...>> chains(context.Memory());
    parts.reserve(grid.Parts());
    chains.reserve(grid.Parts());
    for (int64_t part = 0; part < grid.Parts(); ++part) {
        chains.emplace_back(parts.emplace_back(context, grid, part), steps...);
    }
    context.ForEachPart(grid.Parts(), [&](int64_t part) {
        grid.Walk(part, [&](const Tile& tile) { chains[part].Apply(tile, tile.Of(source)); });
        std::atomic_thread_fence(std::memory_order_seq_cst);  // Streamed stores are not otherwise ordered.
    });
    WriteShares(context, parts);
}

}  // namespace normkit
