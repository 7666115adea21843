// The order in which one core visits its tiles, and the loop that takes a kernel through them.
// Nothing here knows what is computed.
#ifndef NK_ROW_NORM_SCHEDULE_H
#define NK_ROW_NORM_SCHEDULE_H

#include "../common/global_array.h"
#include "row_norm_tiling.h"

namespace nk {

struct RowRange {
    int64_t begin;
    int64_t end;
};

// One tile, in one pass.
struct Visit {
    Tile tile;    // as it lies in a dense array of x's shape
    Tile shared;  // a row for each of its shares, as they lie in a dense array of shares
    bool opensShare;
    bool closesShare;
    uint32_t lap;
    int64_t row;              // of the first lap
    int64_t index[kRowAxes];  // of that row
    int64_t run;              // along the last axis, that the row is in
    uint32_t inner;           // tile.rows is outer * inner
    uint32_t outer;
    uint32_t lane;  // where the tile's row statistics start, in the band's arrays
    uint32_t column;
    uint32_t slice;
    uint32_t level;  // of RowTotals, which the slice is measured into
    Pass pass;
    int64_t unit;
    int64_t partialSumRow;  // of the unit, in [part][group]
    RowRange unitRows;
    RowRange band;
};

// For each unit, for each band, for each pass, for each slice, for each tile, for each lap. The slices of a
// kept row come last instead, and each visit's tile is then the whole row.
template <class Key>
class RowSchedule {
    static constexpr bool kSliced = Key::kSliced;
    static constexpr bool kShares = Key::kShares;
    static constexpr bool kKeepsRows = Key::kKeepsRows;

public:
    __aicore__ inline explicit RowSchedule(const RowPartition& partition) : cut_(partition) {
        const auto core = static_cast<uint32_t>(AscendC::GetBlockIdx());
        team_ = kSliced ? core / cut_.teamCores : core;
        firstSlice_ = kSliced ? core % cut_.teamCores * cut_.slicesPerCore : 0;
        lastSlice_ = kSliced || kKeepsRows ? Smaller(firstSlice_ + cut_.slicesPerCore, cut_.slices) - 1 : 0;
        endUnit_ = UnitsBefore(team_ + 1);
    }

    // Each tile is fetched while the one before it is worked on. So the first round only fetches, which
    // keeps the kernel's long methods to one call: the device compiler inlines them all.
    template <class Kernel>
    __aicore__ inline void Run(Kernel& kernel) const {
        Visit now{};
        now.unit = UnitsBefore(team_) - 1;
        now.slice = lastSlice_;
        now.pass = cut_.lastPass;
        now.closesShare = true;
        for (bool goesOn = true; goesOn;) {
            const bool inHand = now.tile.rows > 0;
            if (inHand) {
                if (OpensSweep(now)) {
                    kernel.Open(now, OpensBand(now), OpensColumns(now));
                }
                kernel.Unpack(now);
            }
            Visit next = now;
            goesOn = Advance(next);
            if (!inHand & goesOn) {
                // Ahead of the first tile, so that the factors are built while that loads.
                kernel.Request(next, true, true);
            }
            kernel.Fetch(now, inHand, next, goesOn);
            if (inHand) {
                kernel.Work(now);
                Close(kernel, now);
                if (goesOn & OpensSweep(next)) {
                    kernel.Request(next, OpensBand(next), OpensColumns(next));
                }
            } else if (goesOn) {
                kernel.Prepare();
            }
            now = next;
        }
    }

private:
    // A sweep is the tiles of one slice of one band.
    __aicore__ static inline bool OpensSweep(const Visit& visit) {
        return (visit.lane == 0) & (!kKeepsRows | (visit.slice == 0));
    }

    __aicore__ inline bool OpensPass(const Visit& visit) const { return visit.slice == firstSlice_; }

    __aicore__ inline bool OpensBand(const Visit& visit) const {
        return !kSliced | (OpensPass(visit) & (visit.pass == cut_.firstPass));
    }

    // Column factors and column sums last for a unit, or for a slice of a band.
    __aicore__ static inline bool OpensColumns(const Visit& visit) {
        return kSliced || visit.row == visit.unitRows.begin;
    }

    template <class Kernel>
    __aicore__ inline void Close(Kernel& kernel, const Visit& visit) const {
        if constexpr (kKeepsRows) {
            MergeSlice(kernel, visit);
            if (visit.slice < lastSlice_) {
                return;
            }
        }
        if ((visit.row + visit.tile.rows != visit.band.end) | (kShares & !visit.closesShare)) {
            return;
        }
        if (kSliced || visit.band.end == visit.unitRows.end) {
            kernel.CloseColumns(visit);
        }
        if constexpr (kSliced) {
            if (visit.pass == kMeasurePass) {
                MergeSlice(kernel, visit);
            }
        }
        if (!kSliced || (visit.pass == cut_.lastPass && visit.slice == 0)) {
            kernel.StoreBand(visit);
        }
    }

    template <class Kernel>
    __aicore__ inline void MergeSlice(Kernel& kernel, const Visit& visit) const {
        const bool last = visit.slice == lastSlice_;
        kernel.MergeSlice(visit, Choose(last, visit.level, visit.level + 1 - Level(visit.slice + 1)), last);
    }

    // The core's earlier slices have merged into one total for each set bit of their number.
    __aicore__ inline uint32_t Level(uint32_t slice) const {
        uint32_t level = 0;
        for (uint32_t before = slice - firstSlice_; (kSliced || kKeepsRows) && before > 0;
             before &= before - 1) {
            ++level;
        }
        return level;
    }

    __aicore__ inline int64_t UnitsBefore(uint32_t team) const {
        return cut_.groups * cut_.parts * team / cut_.teams;
    }

    // Moves on to the next tile, if there is one.
    __aicore__ inline bool Advance(Visit& visit) const {
        if constexpr (kKeepsRows) {
            visit.slice = Choose(visit.slice < lastSlice_, visit.slice + 1, 0U);
            visit.level = Level(visit.slice);
            if (visit.slice > 0) {
                return true;
            }
        }
        if (kShares & !visit.closesShare & (cut_.laps > 1)) {
            visit.index[kRowAxes - 2] = ++visit.lap;
            visit.lane += cut_.lapLanes;
            visit.tile.offset += cut_.sizes[kRowAxes - 1] * cut_.width;
            visit.opensShare = false;
            visit.closesShare = visit.lap + 1 == cut_.laps;
            return true;
        }
        visit.row += visit.tile.rows;
        visit.index[kRowAxes - 1] += visit.inner;
        const bool endsRun = visit.index[kRowAxes - 1] == cut_.sizes[kRowAxes - 1];
        const uint32_t runs = Choose(endsRun, visit.outer, 0U);
        visit.index[kRowAxes - 1] = Choose<int64_t>(endsRun, 0, visit.index[kRowAxes - 1]);
        visit.index[kRowAxes - 2] += int64_t{runs} - visit.lap;
        visit.run += runs;
        visit.lap = 0;
        const bool startsSweep = visit.row == visit.band.end;
        if (startsSweep | (visit.index[kRowAxes - 2] == cut_.sizes[kRowAxes - 2])) {
            if (startsSweep && !NextSweep(visit)) {
                return false;
            }
            Locate(visit);
        }
        const auto left = static_cast<uint32_t>(visit.band.end - visit.row);
        visit.inner = Along(visit, kRowAxes - 1, Smaller(cut_.tileInner, left));
        visit.outer = Along(visit, kRowAxes - 2, Smaller(cut_.tileOuter, left / visit.inner));
        visit.tile.rows = visit.outer * visit.inner;
        visit.lane = static_cast<uint32_t>(visit.row - visit.band.begin);
        const int64_t inRun = visit.index[kRowAxes - 1];
        visit.tile.offset = ((visit.row - inRun) * cut_.laps + inRun) * cut_.width + visit.column;
        visit.shared = visit.tile;
        const bool byRun = kShares & cut_.sharesRuns;
        const int64_t run = cut_.sizes[kRowAxes - 1];
        visit.shared.offset = Choose(byRun, visit.run, visit.row) * cut_.width + visit.column;
        visit.shared.rows = Choose(byRun, visit.outer, visit.tile.rows);
        visit.opensShare = !byRun | (inRun == 0);
        visit.closesShare = (cut_.laps == 1) & (!byRun | (inRun + visit.inner == run));
        return true;
    }

    __aicore__ inline void Locate(Visit& visit) const {
        static_assert(kRowAxes == 4);
        visit.run = visit.row / cut_.sizes[3];
        const int64_t planes = visit.run / cut_.sizes[2];
        visit.index[3] = visit.row - visit.run * cut_.sizes[3];
        visit.index[2] = visit.run - planes * cut_.sizes[2];
        visit.index[0] = planes / cut_.sizes[1];
        visit.index[1] = planes - visit.index[0] * cut_.sizes[1];
    }

    // A tile stops where its axis ends, since a strided operand may jump there.
    __aicore__ inline uint32_t Along(const Visit& visit, uint32_t axis, uint32_t most) const {
        return static_cast<uint32_t>(Smaller<int64_t>(most, cut_.sizes[axis] - visit.index[axis]));
    }

    __aicore__ inline bool NextSweep(Visit& visit) const {
        if (kSliced && visit.slice < lastSlice_) {
            ++visit.slice;
        } else if (kSliced && visit.pass < cut_.lastPass) {
            visit.slice = firstSlice_;
            visit.pass = kFinishPass;
        } else {
            visit.slice = firstSlice_;
            visit.pass = cut_.firstPass;
            if (visit.row == visit.unitRows.end && !NextUnit(visit)) {
                return false;
            }
            visit.band = RowRange{visit.row, Smaller<int64_t>(visit.row + cut_.bandRows, visit.unitRows.end)};
        }
        visit.row = visit.band.begin;
        visit.level = Level(visit.slice);
        visit.column = visit.slice * cut_.sliceWidth;
        visit.tile.stride = cut_.width;
        visit.tile.columns = kSliced ? Smaller(cut_.sliceWidth, cut_.width - visit.column) : cut_.width;
        visit.tile.pitch = kSliced ? PitchFor(visit.tile.columns) : cut_.pitch;
        return true;
    }

    __aicore__ inline bool NextUnit(Visit& visit) const {
        if (++visit.unit == endUnit_) {
            return false;
        }
        const int64_t group = visit.unit / cut_.parts;
        const int64_t part = visit.unit - group * cut_.parts;
        const int64_t grains = cut_.groupRows / cut_.grain;
        visit.partialSumRow = part * cut_.groups + group;
        visit.row = group * cut_.groupRows + grains * part / cut_.parts * cut_.grain;
        visit.unitRows =
            RowRange{visit.row, group * cut_.groupRows + grains * (part + 1) / cut_.parts * cut_.grain};
        return true;
    }

    const RowPartition& cut_;
    uint32_t team_;
    uint32_t firstSlice_;
    uint32_t lastSlice_;
    int64_t endUnit_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_SCHEDULE_H
