#include "row_partition.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "../op_graph/refusal.h"
#include "cost.h"

namespace nk {
namespace {

// With one staging slot a core's copies pause while it converts a tile.
constexpr double kSingleSlotSlowdown = 1.025;
constexpr double kScalarCyclesPerTile = 800;

// Whole blocks of per-row statistics, within an instruction's repeat count.
constexpr int64_t kMaxTileRows = int64_t{kMaxRepeats} / kBlockFloats * kBlockFloats;
// Each band costs a round trip for its statistics, which take Unified Buffer from the tiles.
constexpr int64_t kTilesPerBand = 8;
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
        if (geometry_.keepsRows) {
            Split split = Slices(1);
            split.sliced = false;
            return WithBestParts(split);
        }
        const Candidate whole =
            geometry_.mayBeWhole ? WithBestParts(Split{1, 1, geometry_.width, 1, 1, geometry_.alwaysSliced})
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
        partition.pitch = narrow(geometry_.pitch);
        partition.sliceWidth = narrow(split.sliceWidth);
        partition.slices = narrow(split.slices);
        partition.slicesPerCore = narrow(split.slicesPerCore);
        partition.tileInner = narrow(chosen.tile.inner);
        partition.tileOuter = narrow(chosen.tile.outer);
        partition.bandRows = narrow(chosen.tile.bandRows);
        partition.bandLanes = narrow(chosen.tile.bandLanes);
        partition.lapLanes = narrow(RoundUp64(chosen.tile.bandRows, kBlockFloats));
    }

private:
    // Units, bands and tiles are whole runs where those are short, or so many that the cores stay even.
    int64_t Grain() const {
        const int64_t run = geometry_.innerRows;
        const bool isShort = run * geometry_.width <= kMaxInstructionLanes;
        const bool areMany = geometry_.groups * geometry_.groupRows / run >= 16 * int64_t{chip_.cores};
        const bool stacks = geometry_.stacksRuns && run < geometry_.groupRows && run <= kLeastBandRows;
        return stacks && (isShort || areMany || geometry_.sharesRuns) ? run : 1;
    }

    Candidate BestSliced() const {
        Candidate best = WithBestParts(Slices(1));
        // With few rows, cores share each row rather than idle or each leave a whole row of partial sums.
        const int64_t coresPerGroup = chip_.cores / geometry_.groups;
        for (int64_t cores = coresPerGroup; cores > 1;) {
            Split split = Slices(cores);
            split.parts = std::min(coresPerGroup / split.teamCores, Grains());
            best = Faster(best, WithBestTile(split));
            cores = coresPerGroup / (coresPerGroup / split.teamCores + 1);
        }
        return best;
    }

    // For a team of up to `cores`. Where rows are summed, the team has no say in the slices, and each core
    // takes a whole branch of their tree: see RowTotals.
    Split Slices(int64_t cores) const {
        int64_t width = geometry_.sliceWidth;
        if (!geometry_.hasStatistics) {
            const int64_t wanted = RoundUp64(CeilDiv64(geometry_.width, width), cores);
            width = RoundUp64(CeilDiv64(geometry_.width, wanted), kCopyStep);
        }
        const int64_t slices = CeilDiv64(geometry_.width, width);
        int64_t run = geometry_.hasStatistics ? 1 : CeilDiv64(slices, cores);
        while (run * cores < slices) {
            run *= 2;
        }
        return Split{1,      CeilDiv64(slices, run), std::min(width, geometry_.width),
                     slices, std::min(run, slices),  true};
    }

    // The tile barely depends on the number of parts, so one tile ranks them all: each that gives the busiest
    // core one more unit, and a few that leave cores idle.
    Candidate WithBestParts(Split split) const {
        const int64_t cores = chip_.cores;
        const auto partsFor = [&](int64_t units) {
            return std::clamp<int64_t>(units / geometry_.groups, 1, std::min(cores, Grains()));
        };
        split.parts = partsFor(cores);
        const Candidate first = WithBestTile(split);
        Candidate best = first;
        for (int64_t units = 1; first.cycles < kNever && units <= (1 + kExtraUnitsPerCore) * cores;
             units = units < cores ? std::min(cores, units + (units + 1) / 2) : units + cores) {
            if (std::exchange(split.parts, partsFor(units)) != partsFor(units)) {
                best = Faster(best, Candidate{split, first.tile, Cycles(split, first.tile)});
            }
        }
        return best.split.parts == first.split.parts ? first : WithBestTile(best.split);
    }

    // Taller tiles, more copies of the column vectors and a second staging slot compete for memory.
    Candidate WithBestTile(const Split& split) const {
        Candidate best;
        for (int64_t slots = kMaxStagingSlots; slots > 0; --slots) {
            for (const Chunks& chunks : kChunkChoices) {
                // Nothing overlaps a core's first and last tile, so a short unit may do better in more tiles.
                const int64_t tallest = TallestTile(split, chunks, slots);
                double cycles = kNever;
                for (int64_t most = tallest; most > 0;) {
                    const TileShape tile = Shape(split, EvenRows(split, most), chunks, slots);
                    const Candidate next{split, tile, Cycles(split, tile)};
                    if (next.cycles >= std::exchange(cycles, next.cycles)) {
                        break;
                    }
                    const bool exchanges = tile.tableLanes > 0;
                    if (next.cycles < best.cycles &&
                        (!exchanges || geometry_.laps * tile.bandRows <= kMaxExchangedRows) && Fits(tile)) {
                        best = next;
                    }
                    most = UnitRows(split) * geometry_.laps > kTilesPerBand * tile.Rows()
                               ? 0
                               : tile.Rows() * 3 / 4;
                }
                if (tallest + grain_ <= chunks.factors) {
                    break;  // one copy of each vector is too many for a taller tile, so the rest are the same
                }
            }
        }
        return best;
    }

    // The most rows that fit, or 0. The bytes are nearly linear in them, so interpolation takes few layouts.
    int64_t TallestTile(const Split& split, const Chunks& chunks, int64_t slots) const {
        const auto room = static_cast<int64_t>(chip_.unifiedBufferBytes);
        const auto bytesFor = [&](int64_t rows) {
            TileShape tile = Shape(split, rows, chunks, slots);
            tile.tableLanes = 0;  // it does not grow with the tile, and is checked afterwards
            return static_cast<int64_t>(std::min<uint64_t>(bytesNeeded_(tile), 8 * chip_.unifiedBufferBytes));
        };
        int64_t fitting = 0;
        int64_t fittingBytes = 0;
        int64_t tooTall = std::min({Span(split), kMaxTileRows, kMaxInstructionLanes / Pitch(split)});
        int64_t tooManyBytes = tooTall > 0 ? bytesFor(tooTall) : 0;
        if (tooManyBytes <= room) {
            return tooTall;
        }
        // Rows beyond a whole number of runs add nothing.
        const auto step = [this](int64_t rows) { return rows < grain_ ? 1 : grain_; };
        while (fitting + step(fitting) < tooTall) {
            const int64_t guess =
                fitting + (tooTall - fitting) * (room - fittingBytes) / (tooManyBytes - fittingBytes);
            const int64_t rows = std::max(fitting + step(fitting), guess / step(guess) * step(guess));
            const int64_t bytes = bytesFor(rows);
            (bytes <= room ? fitting : tooTall) = rows;
            (bytes <= room ? fittingBytes : tooManyBytes) = bytes;
        }
        return fitting;
    }

    // The most rows that one tile could take.
    int64_t Span(const Split& split) const {
        if (geometry_.keepsRows) {
            return 1;
        }
        return grain_ > 1 ? UnitRows(split) : std::min(UnitRows(split), geometry_.innerRows);
    }

    // The shortest tile that cuts a unit into as few tiles as one of `most` rows does.
    int64_t EvenRows(const Split& split, int64_t most) const {
        const int64_t span = Span(split);
        if (grain_ > 1) {
            return most < grain_ ? EvenStep(grain_, most) : grain_ * EvenStep(span / grain_, most / grain_);
        }
        const int64_t rows = EvenStep(span, most);
        if (rows < 4 * int64_t{kBlockFloats} || rows == span) {
            return rows;
        }
        // A tile whose statistics start on a block is reduced by the quicker instructions.
        return std::min(RoundUp64(rows, kBlockFloats), most / kBlockFloats * kBlockFloats);
    }

    TileShape Shape(const Split& split, int64_t rows, const Chunks& chunks, int64_t slots) const {
        TileShape tile{};
        tile.inner = grain_ > 1 ? std::min(rows, grain_) : rows;
        tile.outer = rows / tile.inner;
        tile.pitch = Pitch(split);
        tile.copies = CeilDiv64(tile.Rows(), chunks.factors);
        tile.sumCopies = CeilDiv64(tile.Rows(), chunks.sums);
        tile.slots = slots;
        tile.bandRows = BandRows(split, tile.Rows());
        // Arithmetic on more than a repeat of row values runs on to the end of its last, from any block.
        const bool overruns = tile.Rows() + kBlockFloats > kRepeatFloats;
        const int64_t lanes =
            geometry_.laps * RoundUp64(tile.bandRows, kBlockFloats) + (overruns ? kRepeatFloats : 0);
        tile.bandLanes = RoundUp64(lanes, lanes > kRepeatFloats ? kRepeatFloats : kBlockFloats);
        while (split.slicesPerCore >> tile.levels > 0) {
            ++tile.levels;
        }
        tile.tableLanes =
            split.teamCores > 1 && geometry_.hasStatistics ? split.teamCores * tile.bandLanes : 0;
        tile.sliced = split.sliced;
        tile.keptPitch = geometry_.keepsRows ? geometry_.pitch : 0;
        return tile;
    }

    // Whole tiles and grains, or a whole unit.
    int64_t BandRows(const Split& split, int64_t tileRows) const {
        const int64_t step = std::max(tileRows, grain_);
        constexpr int64_t kLongestBand = int64_t{1} << 30;
        const int64_t least = split.slices > 1 ? kLeastSlicedBandRows : kLeastBandRows;
        int64_t rows = std::clamp(kTilesPerBand * tileRows, least, kMostBandRows);
        if (split.teamCores > 1 || !geometry_.hasStatistics) {
            rows = kLongestBand;
        } else if (split.sliced) {
            const double fitting = CacheRoom() / (chip_.cores * Real(geometry_.width) * costs_.elementBytes);
            rows = std::clamp<int64_t>(static_cast<int64_t>(fitting), 2 * int64_t{kBlockFloats}, rows);
        }
        rows = std::max<int64_t>(rows / geometry_.laps, 1);
        const int64_t unitRows = UnitRows(split);
        return unitRows <= rows
                   ? unitRows
                   : step * EvenStep(CeilDiv64(unitRows, step), std::max<int64_t>(rows / step, 1));
    }

    // A second pass finds its rows in L2 if the bands in hand take no more than this.
    double CacheRoom() const { return Real(static_cast<int64_t>(chip_.cacheBytes)) / 2; }

    // Of one tile, if it is visited once.
    double Instructions(const TileShape& tile) const {
        // A pass with a number for each row: see RowOps::Broadcast and NormGrad.
        const int64_t stripes = CeilDiv64(tile.pitch, kRepeatFloats);
        int64_t forRows = 1 + (tile.pitch % kRepeatFloats != 0 || stripes <= 2 ? stripes : tile.Rows());
        if (costs_.byScalars) {
            forRows = tile.Rows();
        } else if (tile.pitch % kRepeatFloats == 0 && SpreadsRowValues(tile.Rows(), stripes)) {
            forRows = 2 + CeilDiv64(stripes, kBlockFloats);
        }
        constexpr double kForReduction = 5;
        return costs_.passes + costs_.smallSteps + kForReduction * costs_.reductions +
               costs_.rowPasses * Real(forRows) +
               costs_.factorPasses * Real(CeilDiv64(tile.Rows(), tile.copies)) +
               costs_.sumPasses * Real(CeilDiv64(tile.Rows(), tile.sumCopies));
    }

    double CyclesPerRepeat() const {
        constexpr double kOfReduction = 1.2;
        constexpr double kOfBroadcast = 1.6;  // with its bank conflicts
        return costs_.passes + costs_.factorPasses + costs_.sumPasses + kOfReduction * costs_.reductions +
               (costs_.byScalars ? 1 : kOfBroadcast) * costs_.rowPasses;
    }

    double Cycles(const Split& split, const TileShape& tile) const {
        const bool readsTwice = split.sliced && costs_.rereadBytes > 0;
        const double passes = readsTwice ? 2 : 1;
        // The second pass repeats the conversions and the centring.
        const double again = readsTwice ? 1.4 : 1;
        const int64_t unitRows = UnitRows(split);
        const double sliceUnits =
            Real(CeilDiv64(geometry_.groups * split.parts, Teams(split)) * split.slicesPerCore);
        const double sweeps = sliceUnits * Real(split.sliced ? CeilDiv64(unitRows, tile.bandRows) : 1);
        const double rows = sliceUnits * Real(unitRows * geometry_.laps);
        const double tiles = sliceUnits * Real(TilesOf(unitRows, tile) * geometry_.laps);
        const double instructions = again * tiles * Instructions(tile);
        const double repeats = Real(tile.pitch) / kRepeatFloats;
        const double columnRows =
            costs_.factorPasses * Real(tile.copies) + 2 * costs_.sumPasses * Real(tile.sumCopies);

        const double elements =
            Real(geometry_.groups * geometry_.groupRows * geometry_.laps) * Real(geometry_.width);
        const double columns = Real(geometry_.groups * split.parts) * Real(geometry_.width);
        const double sumBytes = columns * costs_.sumPasses * sizeof(float);
        const double rereadBytes = readsTwice ? costs_.rereadBytes : 0;
        const bool staysInCache = Real(Teams(split) * tile.bandRows * geometry_.laps) *
                                      Real(geometry_.width) * costs_.elementBytes <=
                                  CacheRoom();
        Work work;
        work.tiles = tiles * passes;
        work.vectorCycles = repeats * (again * rows * CyclesPerRepeat() + sweeps * columnRows) +
                            instructions * kInstructionCycles;
        work.scalarCycles = instructions * kCallCycles + work.tiles * kScalarCyclesPerTile;
        work.coreBytes = rows * Real(split.sliceWidth) * (costs_.elementBytes + rereadBytes);
        work.memoryBytes = elements * costs_.elementBytes + sumBytes;
        // Once some cores have run out of units, the others may be too few to keep the memory busy.
        const int64_t units = geometry_.groups * split.parts;
        work.memoryBytes *= (1 + Real(RoundUp64(units, Teams(split))) / Real(units)) / 2;
        work.cachedBytes = columns * costs_.heldBytes + sumBytes;
        (staysInCache ? work.cachedBytes : work.memoryBytes) += elements * rereadBytes;
        work.serialCycles = sweeps * passes * 2 * kCopyLatency + sumBytes / kCacheBytesPerCycle;
        // The vector unit waits for each later unit's held operands, which arrive behind a tile.
        const double tileBytes =
            Real(tile.Rows() * tile.pitch * Teams(split) * split.teamCores) * costs_.elementBytes / 2;
        work.vectorCycles += (sweeps - 1) * tileBytes / MemoryBytesPerCycle(chip_) / Real(tile.slots);
        if (tile.tableLanes > 0) {
            const double tableBytes = Real(kMomentArrays * tile.tableLanes) * sizeof(float);
            work.serialCycles += kSyncAllCycles + kCopyLatency + tableBytes / kCoreBytesPerCycle;
        }
        return EstimateCycles(work, chip_) * (tile.slots == 1 ? kSingleSlotSlowdown : 1);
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

    int64_t Pitch(const Split& split) const {
        return split.sliced || split.slices > 1 ? PitchFor(split.sliceWidth) : geometry_.pitch;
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
    Require(best.cycles < kNever, "no tile of these rows fits the Unified Buffer");
    planner.Describe(best, partition);
    return best.tile;
}

}  // namespace nk
