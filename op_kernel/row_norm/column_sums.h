// The backward's running sums over the rows of a unit, which it leaves in the workspace.
#ifndef NK_ROW_NORM_COLUMN_SUMS_H
#define NK_ROW_NORM_COLUMN_SUMS_H

#include "workbench.h"

namespace nk {

class ColumnSums {
public:
    __aicore__ inline ColumnSums(const Workbench& bench, const ColumnSumPlan& plan)
        : bench_(bench), plan_(plan) {}

    __aicore__ inline bool Wants(uint32_t sum) const { return plan_.buffers[sum] != kNoBuffer; }

    __aicore__ inline void Add(ColumnSum sum, const Floats& terms, const Tile& tile) const {
        if (Wants(sum)) {
            Vector(sum).Accumulate(terms, tile);
        }
    }

    // A slice carries on from the unit's earlier bands, so that the workspace does not grow with its rows.
    template <bool kSliced>
    __aicore__ inline void Open(const Visit& visit) const {
        // The last sums were copied out straight from these buffers.
        Fence<HardEvent::MTE3_V>();
        for (uint32_t sum = 0; sum < kColumnSums; ++sum) {
            if (Runs<kSliced>(sum, visit)) {
                Vector(sum).Clear(visit.tile.pitch);
            }
        }
        if (kSliced && visit.band.begin != visit.unitRows.begin) {
            Fence<HardEvent::V_MTE2>();
            for (uint32_t sum = 0; sum < kColumnSums; ++sum) {
                if (Runs<kSliced>(sum, visit)) {
                    Partials(sum).CopyIn(Vector(sum).FirstRow(), Place(visit));
                }
            }
            Fence<HardEvent::MTE2_V>();
        }
    }

    template <bool kSliced>
    __aicore__ inline void Close(const Visit& visit) const {
        for (uint32_t sum = 0; sum < kColumnSums; ++sum) {
            if (Runs<kSliced>(sum, visit)) {
                const Floats total = Vector(sum).Total(visit.tile.pitch);
                Fence<HardEvent::V_MTE3>();
                Partials(sum).CopyOut(total, Place(visit));
            }
        }
    }

private:
    template <bool kSliced>
    __aicore__ inline bool Runs(uint32_t sum, const Visit& visit) const {
        return Wants(sum) && (!kSliced || (sum == kSumOfGateTerm) == (visit.pass == kFinishPass));
    }

    __aicore__ inline ColumnVector Vector(uint32_t sum) const {
        return ColumnVector(bench_.AtColumn(plan_.buffers[sum]), plan_.copies);
    }

    __aicore__ inline GlobalArray Partials(uint32_t sum) const {
        return bench_.operands.Workspace(plan_.workspaceAt[sum]);
    }

    __aicore__ inline static Tile Place(const Visit& visit) {
        return RowTile(visit.partialSumRow * visit.tile.stride + visit.column, visit.tile.columns);
    }

    const Workbench& bench_;
    const ColumnSumPlan& plan_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_COLUMN_SUMS_H
