#include "row_partition.h"

#include <algorithm>
#include <limits>

#include "cost.h"

namespace nk {
namespace {

// With one staging slot a core's copies pause while it converts a tile.
constexpr double kSingleSlotSlowdown = 1.04;
constexpr double kScalarCyclesPerTile = 400;

// Whole blocks of per-row statistics, within an instruction's repeat count.
constexpr int64_t kMaxTileRows = int64_t{kMaxRepeats} / kBlockFloats * kBlockFloats;
// Each band costs a round trip for its statistics, which take Unified Buffer from the tiles.
constexpr int64_t kTilesPerBand = 8;
constexpr int64_t kLeastBandRows = 256;
constexpr int64_t kMostBandRows = 1024;
constexpr int64_t kMaxExchangedRows = 512;
// Each unit leaves a row of partial sums. This bounds them by cores and groups, whatever the row count.
constexpr int64_t kExtraUnitsPerCore = 8;

constexpr double kNever = std::numeric_limits<double>::infinity();

// How many instructions a tile takes for each column factor, and for each running column sum.
struct Chunks {
    int64_t factors;
    int64_t sums;
};
constexpr Chunks kChunkChoices[] = {{1, 1}, {1, 2}, {2, 2}, {4, 4}, {kMaxTileRows, kMaxTileRows}};

struct Split {
    int64_t parts;
    int64_t teamCores;
    int64_t sliceWidth;
    int64_t slices;
    int64_t slicesPerCore;
    bool sliced;
};

struct Candidate {
    Split split{};
    TileShape tile{};
    double cycles = kNever;
};

const Candidate& Faster(const Candidate& a, const Candidate& b) {
    return b.cycles < a.cycles ? b : a;
}

// The least step that cuts `length` into as few pieces as `most` does.
int64_t EvenStep(int64_t length, int64_t most) {
    return CeilDiv64(length, CeilDiv64(length, most));
}

class Planner {
public:
    Planner(const RowGeometry& geometry, const KernelCosts& costs, const BytesNeeded& bytesNeeded,
            const Chip& chip)
        : geometry_(geometry), costs_(costs), bytesNeeded_(bytesNeeded), chip_(chip), grain_(Grain()) {}

    Candidate Best() const {
        const bool mayBeWhole = geometry_.width <= geometry_.widestSlice;
        const Candidate whole =
            mayBeWhole ? WithBestParts(Split{1, 1, geometry_.width, 1, 1, geometry_.alwaysSliced})
                       : Candidate{};
        return whole.cycles < kNever ? whole : BestSliced();
    }

    void Describe(const Candidate& chosen, RowPartition& partition) const {
        const Split& split = chosen.split;
        const auto narrow = [](int64_t value) { return static_cast<uint32_t>(value); };
        partition.groups = geometry_.groups;
        partition.groupRows = geometry_.groupRows;
        partition.grain = narrow(grain_);
        partition.parts = narrow(split.parts);
        partition.teams = narrow(Teams(split));
        partition.teamCores = narrow(split.teamCores);
        partition.width = narrow(geometry_.width);
        partition.sliceWidth = narrow(split.sliceWidth);
        partition.slices = narrow(split.slices);
        partition.slicesPerCore = narrow(split.slicesPerCore);
        partition.tileInner = narrow(chosen.tile.inner);
        partition.tileOuter = narrow(chosen.tile.outer);
        partition.bandRows = narrow(chosen.tile.bandRows);
        partition.bandLanes = narrow(chosen.tile.bandLanes);
    }

private:
    // Units, bands and tiles are whole runs where those are short, or so many that the cores stay even.
    int64_t Grain() const {
        const int64_t run = geometry_.innerRows;
        const bool isShort = run * geometry_.width <= kMaxInstructionLanes;
        const bool areMany = geometry_.groups * geometry_.groupRows / run >= 16 * int64_t{chip_.cores};
        const bool stacks = geometry_.stacksRuns && run < geometry_.groupRows && run <= kLeastBandRows;
        return stacks && (isShort || areMany) ? run : 1;
    }

    Candidate BestSliced() const {
        const int64_t widest = WidestSlice();
        Candidate best = WithBestParts(Slices(widest, 1, 1));
        // With few rows, cores share each row rather than idle or each leave a whole row of partial sums.
        const int64_t coresPerGroup = chip_.cores / geometry_.groups;
        for (int64_t cores = coresPerGroup; cores > 1; cores = coresPerGroup / (coresPerGroup / cores + 1)) {
            best =
                Faster(best, WithBestTile(Slices(widest, cores, std::min(coresPerGroup / cores, Grains()))));
        }
        return best;
    }

    // Slices of equal width, at most `widest`, for up to `cores` cores.
    Split Slices(int64_t widest, int64_t cores, int64_t parts) const {
        const int64_t wanted = RoundUp64(CeilDiv64(geometry_.width, widest), cores);
        const int64_t width =
            std::min(RoundUp64(CeilDiv64(geometry_.width, wanted), geometry_.sliceStep), geometry_.width);
        const int64_t slices = CeilDiv64(geometry_.width, width);
        const int64_t slicesPerCore = CeilDiv64(slices, cores);
        return Split{parts, CeilDiv64(slices, slicesPerCore), width, slices, slicesPerCore, true};
    }

    int64_t WidestSlice() const {
        TileShape leanest{1, 1, 0, 1, 1, 1, 1, kMaxExchangedRows, kMaxExchangedRows, 0, true};
        const int64_t most = std::min(geometry_.widestSlice, kMaxInstructionLanes) / geometry_.sliceStep;
        return geometry_.sliceStep * LargestFitting(most, [&](int64_t steps) {
                   leanest.pitch = PitchFor(steps * geometry_.sliceStep);
                   return Fits(leanest);
               });
    }

    // The tile barely depends on the number of parts, so one tile ranks them all.
    Candidate WithBestParts(Split split) const {
        const int64_t most = std::min(
            {int64_t{chip_.cores}, Grains(), 1 + kExtraUnitsPerCore * chip_.cores / geometry_.groups});
        split.parts = std::clamp<int64_t>(chip_.cores / geometry_.groups, 1, most);
        const Candidate first = WithBestTile(split);
        Candidate best = first;
        for (split.parts = 1; first.cycles < kNever && split.parts <= most; ++split.parts) {
            best = Faster(best, Candidate{split, first.tile, Cycles(split, first.tile)});
        }
        return best.split.parts == first.split.parts ? first : WithBestTile(best.split);
    }

    // Taller tiles, more copies of the column vectors and a second staging slot compete for memory.
    Candidate WithBestTile(const Split& split) const {
        Candidate best;
        for (int64_t slots = kMaxStagingSlots; slots > 0; --slots) {
            for (const Chunks& chunks : kChunkChoices) {
                const int64_t rows = TileRows(split, chunks, slots);
                if (rows == 0) {
                    continue;
                }
                const TileShape tile = Shape(split, rows, chunks, slots);
                if (Fits(tile) && (tile.tableLanes == 0 || tile.bandRows <= kMaxExchangedRows)) {
                    best = Faster(best, Candidate{split, tile, Cycles(split, tile)});
                }
            }
        }
        return best;
    }

    // The shortest tile that cuts a unit into as few tiles as memory allows; 0 if none fits.
    int64_t TileRows(const Split& split, const Chunks& chunks, int64_t slots) const {
        const int64_t unitRows = UnitRows(split);
        const int64_t span = grain_ > 1 ? unitRows : std::min(unitRows, geometry_.innerRows);
        const int64_t most =
            std::min({span, kMaxTileRows, kMaxInstructionLanes / PitchFor(split.sliceWidth)});
        const int64_t tallest = LargestFitting(most, [&](int64_t rows) {
            TileShape tile = Shape(split, rows, chunks, slots);
            tile.tableLanes = 0;  // it shrinks as tiles grow, which would mislead the search
            return Fits(tile);
        });
        if (tallest == 0) {
            return 0;
        }
        if (grain_ > 1) {
            return tallest < grain_ ? EvenStep(grain_, tallest)
                                    : grain_ * EvenStep(unitRows / grain_, tallest / grain_);
        }
        const int64_t rows = EvenStep(span, tallest);
        if (rows < 4 * int64_t{kBlockFloats} || rows == span) {
            return rows;
        }
        // A tile whose statistics start on a block is reduced by the quicker instructions.
        return std::min(RoundUp64(rows, kBlockFloats), tallest / kBlockFloats * kBlockFloats);
    }

    TileShape Shape(const Split& split, int64_t rows, const Chunks& chunks, int64_t slots) const {
        TileShape tile{};
        tile.inner = grain_ > 1 ? std::min(rows, grain_) : rows;
        tile.outer = rows / tile.inner;
        tile.pitch = PitchFor(split.sliceWidth);
        tile.copies = CeilDiv64(tile.Rows(), chunks.factors);
        tile.sumCopies = CeilDiv64(tile.Rows(), chunks.sums);
        tile.slots = slots;
        tile.sideSlots = 1;
        tile.bandRows = BandRows(split, std::max(tile.Rows(), grain_));
        // Arithmetic on more than a repeat of row values runs on to the end of its last, from any block.
        const bool overruns = tile.Rows() + kBlockFloats > kRepeatFloats;
        const int64_t lanes = tile.bandRows + (overruns ? kRepeatFloats : 0);
        tile.bandLanes = RoundUp64(lanes, lanes > kRepeatFloats ? kRepeatFloats : kBlockFloats);
        tile.tableLanes =
            split.teamCores > 1 && geometry_.hasStatistics ? split.teamCores * tile.bandLanes : 0;
        tile.sliced = split.sliced;
        return tile;
    }

    // A multiple of `step`, or a whole unit.
    int64_t BandRows(const Split& split, int64_t step) const {
        constexpr int64_t kLongestBand = int64_t{1} << 30;
        int64_t rows = std::clamp(kTilesPerBand * step, kLeastBandRows, kMostBandRows);
        if (split.teamCores > 1 || !geometry_.hasStatistics) {
            rows = kLongestBand;
        } else if (split.sliced) {
            // The second pass should find the first one's rows in L2.
            const double rowBytes = Real(geometry_.width) * costs_.elementBytes;
            const double fitting = Real(static_cast<int64_t>(chip_.cacheBytes / chip_.cores)) / rowBytes;
            rows = std::clamp<int64_t>(static_cast<int64_t>(fitting), 2 * kBlockFloats, rows);
        }
        const int64_t unitRows = UnitRows(split);
        return unitRows <= rows ? unitRows : RoundUp64(EvenStep(unitRows, rows), step);
    }

    double Cycles(const Split& split, const TileShape& tile) const {
        const double passes = split.sliced && costs_.rereadBytes > 0 ? 2 : 1;
        const double units = Real(CeilDiv64(geometry_.groups * split.parts, Teams(split)));
        const double bands = Real(CeilDiv64(UnitRows(split), tile.bandRows));
        const double sweeps = units * Real(split.slicesPerCore) * (split.sliced ? bands : 1);
        const double rows = units * Real(split.slicesPerCore * UnitRows(split));
        const double tiles = units * Real(split.slicesPerCore * TilesOf(UnitRows(split), tile));
        const double repeats = Real(tile.pitch) / kRepeatFloats;
        const double stripes = Real(CeilDiv64(tile.pitch, kRepeatFloats));

        // A pass with a number for each row takes an instruction for each row, or for each stripe of 64
        // columns, and its bank conflicts if it broadcasts.
        const bool scalars = costs_.backward && TakesScalars(tile);
        const double rowInstructions = scalars ? rows : std::min(rows, tiles * stripes) + 2 * tiles;
        const double instructions = costs_.rowPasses * rowInstructions +
                                    tiles * (costs_.passes + costs_.smallSteps + 5 * costs_.reductions +
                                             costs_.factorPasses * Real(CeilDiv64(tile.Rows(), tile.copies)) +
                                             costs_.sumPasses * Real(CeilDiv64(tile.Rows(), tile.sumCopies)));
        const double perRepeat = costs_.passes + costs_.factorPasses + costs_.sumPasses +
                                 1.2 * costs_.reductions + (scalars ? 1 : 1.6) * costs_.rowPasses;
        const double setUp =
            repeats * (costs_.factorPasses * Real(tile.copies) + 2 * costs_.sumPasses * Real(tile.sumCopies));
        const double again = passes > 1 ? 1.4 : 1;

        const double elements = Real(geometry_.groups * geometry_.groupRows) * Real(geometry_.width);
        const double columns = Real(geometry_.groups * split.parts) * Real(geometry_.width);
        const double sumBytes = costs_.sumPasses * sizeof(float);
        const double slowdown = tile.slots == 1 ? kSingleSlotSlowdown : 1;
        Work work;
        work.tiles = tiles * passes;
        work.vectorCycles =
            again * (rows * repeats * perRepeat + instructions * kInstructionCycles) + sweeps * setUp;
        work.scalarCycles = again * instructions * kCallCycles + work.tiles * kScalarCyclesPerTile;
        work.coreBytes =
            rows * Real(split.sliceWidth) * (costs_.elementBytes + (passes - 1) * costs_.rereadBytes);
        work.memoryBytes = slowdown * elements * costs_.elementBytes + columns * sumBytes;
        work.cachedBytes =
            (passes - 1) * elements * costs_.rereadBytes + columns * (costs_.heldBytes + sumBytes);
        work.serialCycles = sweeps * passes * 2 * kCopyLatency + columns * sumBytes / kCacheBytesPerCycle;
        if (tile.tableLanes > 0) {
            work.serialCycles +=
                kSyncAllCycles + kCopyLatency + Real(tile.tableLanes * 16) / kCoreBytesPerCycle;
        }
        return EstimateCycles(work, chip_);
    }

    int64_t TilesOf(int64_t rows, const TileShape& tile) const {
        const int64_t run = geometry_.innerRows;
        if (tile.outer > 1 || rows <= run) {
            return CeilDiv64(rows, tile.Rows());
        }
        return rows / run * CeilDiv64(run, tile.inner) + CeilDiv64(rows % run, tile.inner);
    }

    bool Fits(const TileShape& tile) const {
        return tile.Rows() * tile.pitch <= kMaxInstructionLanes &&
               bytesNeeded_(tile) <= chip_.unifiedBufferBytes;
    }

    int64_t Grains() const { return geometry_.groupRows / grain_; }
    int64_t UnitRows(const Split& split) const { return CeilDiv64(Grains(), split.parts) * grain_; }

    int64_t Teams(const Split& split) const {
        return std::min<int64_t>(geometry_.groups * split.parts, chip_.cores / split.teamCores);
    }

    const RowGeometry& geometry_;
    const KernelCosts& costs_;
    const BytesNeeded& bytesNeeded_;
    const Chip& chip_;
    int64_t grain_;
};

}  // namespace

TileShape PartitionRows(const RowGeometry& geometry, const KernelCosts& costs, const BytesNeeded& bytesNeeded,
                        const Chip& chip, RowPartition& partition) {
    const Planner planner(geometry, costs, bytesNeeded, chip);
    const Candidate best = planner.Best();
    planner.Describe(best, partition);
    return best.tile;
}

}  // namespace nk
