// One core's share of a RowPartition.
#ifndef NK_ROW_NORM_ROW_SCHEDULE_H
#define NK_ROW_NORM_ROW_SCHEDULE_H

#include "../common/tile_stream.h"
#include "row_norm_tiling.h"

namespace nk {

struct RowRange {
    int64_t first;  // a row of x
    int64_t count;
};

struct Unit {
    int64_t batch;
    int64_t part;
    RowRange rows;
};

struct Slice {
    uint32_t column;
    uint32_t parameterColumn;  // in gamma and beta
    uint32_t columns;
    uint32_t pitch;
};

class RowSchedule {
public:
    __aicore__ inline explicit RowSchedule(const RowPartition& partition)
        : partition_(partition),
          rowGroup_(static_cast<uint32_t>(AscendC::GetBlockIdx()) / partition.columnGroups),
          columnGroup_(static_cast<uint32_t>(AscendC::GetBlockIdx()) % partition.columnGroups),
          firstUnit_(UnitsBefore(rowGroup_)),
          endUnit_(UnitsBefore(rowGroup_ + 1)) {}

    __aicore__ inline int64_t FirstUnit() const { return firstUnit_; }
    __aicore__ inline int64_t EndUnit() const { return endUnit_; }
    __aicore__ inline uint32_t FirstSlice() const { return columnGroup_ * partition_.slicesPerGroup; }
    __aicore__ inline uint32_t EndSlice() const {
        return Smaller(FirstSlice() + partition_.slicesPerGroup, partition_.slices);
    }
    __aicore__ inline bool LeadsRowGroup() const { return columnGroup_ == 0; }

    __aicore__ inline Unit UnitAt(int64_t index) const {
        const int64_t parts = partition_.parts;
        const int64_t batch = index / parts;
        const int64_t part = index - batch * parts;
        const int64_t begin = partition_.rowsPerBatch * part / parts;
        const int64_t end = partition_.rowsPerBatch * (part + 1) / parts;
        return Unit{batch, part,
                    RowRange{batch * partition_.batchStep + begin * partition_.rowStep, end - begin}};
    }

    // The block that starts `row` rows into the unit.
    __aicore__ inline RowRange BlockAt(const Unit& unit, int64_t row) const {
        return RowRange{unit.rows.first + row * partition_.rowStep,
                        Smaller<int64_t>(partition_.blockRows, unit.rows.count - row)};
    }

    __aicore__ inline Slice SliceAt(uint32_t index) const {
        const uint32_t parameterColumn = index % partition_.slicesPerPeriod * partition_.sliceWidth;
        const uint32_t columns = Smaller(partition_.sliceWidth, partition_.period - parameterColumn);
        return Slice{index / partition_.slicesPerPeriod * partition_.period + parameterColumn,
                     parameterColumn, columns, PitchFor(columns)};
    }

    __aicore__ inline TileWalk Walk(const RowRange& rows, const Slice& slice) const {
        const int64_t width = partition_.width;
        return TileWalk{Tile{rows.first * width + slice.column, partition_.rowStep * width,
                             partition_.tileRows, slice.columns, slice.pitch},
                        rows.count};
    }

    // Whole rows are read as one stream from unit to unit. Call this as each unit begins.
    __aicore__ inline void KeepReading(TileReader& reader, int64_t unit, const Slice& slice) const {
        if (unit == firstUnit_) {
            reader.Start(Walk(UnitAt(unit).rows, slice));
        }
        if (unit + 1 < endUnit_) {
            reader.Follow(Walk(UnitAt(unit + 1).rows, slice));
        }
    }

    // Where the statistics of the tile that starts `row` rows into its block are kept.
    __aicore__ inline uint32_t SlotOf(uint32_t row) const {
        return row / partition_.tileRows * partition_.slotsPerTile;
    }

    // Copies a block's statistics in or out. They are dense in global memory and padded tile by tile here.
    template <bool kInwards>
    __aicore__ inline void CopyStatistics(const GlobalArray& array, const Floats& slots,
                                          const RowRange& block) const {
        const uint32_t wholeTiles = static_cast<uint32_t>(block.count) / partition_.tileRows;
        const uint32_t rest = static_cast<uint32_t>(block.count) % partition_.tileRows;
        const int64_t stride = partition_.tileRows * partition_.rowStep;
        if (wholeTiles > 0) {
            Copy<kInwards>(
                array, slots,
                Tile{block.first, stride, wholeTiles, partition_.tileRows, partition_.slotsPerTile});
        }
        if (rest > 0) {
            Copy<kInwards>(array, slots[wholeTiles * partition_.slotsPerTile],
                           RowTile(block.first + wholeTiles * stride, rest));
        }
    }

    // Shares `arrays` arrays of blockSlots among the cores of a row group. Each core ends with all of
    // them in `table`, as [array][column group][slot]. Every core of the launch must call this.
    __aicore__ inline void Exchange(const GlobalArray& workspace, int64_t workspaceAt, const Floats& own,
                                    uint32_t arrays, const Floats& table) const {
        const uint32_t slots = partition_.blockSlots;
        const uint32_t tablePitch = partition_.columnGroups * slots;
        const int64_t tableAt = workspaceAt + static_cast<int64_t>(rowGroup_) * arrays * tablePitch;
        Fence<HardEvent::V_MTE3>();
        workspace.CopyOut(own, Tile{tableAt + static_cast<int64_t>(columnGroup_) * slots, tablePitch, arrays,
                                    slots, slots});
        AscendC::SyncAll();
        workspace.CopyIn(table, RowTile(tableAt, arrays * tablePitch));
        Fence<HardEvent::MTE2_V>();
    }

private:
    __aicore__ inline int64_t UnitsBefore(uint32_t rowGroup) const {
        return partition_.batches * partition_.parts * rowGroup / partition_.rowGroups;
    }

    template <bool kInwards>
    __aicore__ static inline void Copy(const GlobalArray& array, const Floats& slots, const Tile& tile) {
        if constexpr (kInwards) {
            array.CopyIn(slots, tile);
        } else {
            array.CopyOut(slots, tile);
        }
    }

    const RowPartition& partition_;
    uint32_t rowGroup_;
    uint32_t columnGroup_;
    int64_t firstUnit_;
    int64_t endUnit_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_ROW_SCHEDULE_H
