#include "row_partition.h"

#include <algorithm>
#include <limits>

#include "cost.h"

namespace nk {
namespace {

constexpr double kCoreLaunch = 40;
// With one staging slot a core's copies pause while it converts a tile.
constexpr double kSingleSlotSlowdown = 1.04;
// Copies and arithmetic never overlap fully. This also keeps all cores in use where memory is the limit,
// which pays whenever the data is already in L2.
constexpr double kExposedShare = 0.15;

// Whole blocks of per-row statistics, within an instruction's repeat count.
constexpr int64_t kMaxTileRows = int64_t{kMaxRepeats} / kBlockFloats * kBlockFloats;
// Each block of rows costs a round trip for its statistics, which take Unified Buffer from the tiles.
constexpr int64_t kBlockSlots = 256;
constexpr int64_t kLeastTilesPerBlock = 4;
constexpr int64_t kMaxExchangedSlots = 512;
// Each unit leaves a row of partial sums. This bounds them by cores and batches, whatever the row count.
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
    int64_t columnGroups;
    int64_t sliceWidth;
    int64_t slicesPerPeriod;
    int64_t slices;
    int64_t slicesPerGroup;
    bool sliced;
};

struct Candidate {
    Split split{};
    TileShape tile{};
    double cycles = kNever;
};

Candidate Faster(const Candidate& a, const Candidate& b) {
    return b.cycles < a.cycles ? b : a;
}

int64_t SlotsPerTile(int64_t rows) {
    return RoundUp64(rows, kBlockFloats);
}

class Planner {
public:
    Planner(const RowGeometry& geometry, const KernelCosts& costs, const BytesNeeded& bytesNeeded,
            const Chip& chip)
        : geometry_(geometry), costs_(costs), bytesNeeded_(bytesNeeded), chip_(chip) {}

    RowPlan Best() const {
        const bool whole = geometry_.width > 0 && geometry_.period == geometry_.width &&
                           geometry_.width <= WidestSlice(false);
        const Candidate best =
            whole ? WithBestParts(Split{1, 1, geometry_.width, 1, 1, 1, false}) : BestSliced();
        return RowPlan{Describe(best), best.tile};
    }

private:
    Candidate BestSliced() const {
        const int64_t widest = WidestSlice(true);
        Candidate best = WithBestParts(Slices(widest, 1, 1));
        // With few rows, cores share each row rather than idle or each leave a whole row of partial sums.
        const int64_t coresPerBatch = chip_.cores / std::max<int64_t>(geometry_.batches, 1);
        if (geometry_.batches * geometry_.rowsPerBatch * geometry_.width == 0) {
            return best;
        }
        for (int64_t groups = coresPerBatch; groups > 1;
             groups = coresPerBatch / (coresPerBatch / groups + 1)) {
            const Split split =
                Slices(widest, groups, std::min(coresPerBatch / groups, geometry_.rowsPerBatch));
            best = Faster(best, WithBestTile(split));
        }
        return best;
    }

    // Slices of equal width, at most `widest`, for up to `groups` cores.
    Split Slices(int64_t widest, int64_t groups, int64_t parts) const {
        if (geometry_.width == 0) {
            return Split{parts, 1, 1, 1, 0, 0, true};
        }
        const int64_t periods = geometry_.width / geometry_.period;
        const int64_t fewest = periods * CeilDiv64(geometry_.period, widest);
        const int64_t wanted = CeilDiv64(RoundUp64(fewest, groups), periods);
        const int64_t width =
            std::min(RoundUp64(CeilDiv64(geometry_.period, wanted), kCopyStep), geometry_.period);
        const int64_t slicesPerPeriod = CeilDiv64(geometry_.period, width);
        const int64_t slices = periods * slicesPerPeriod;
        const int64_t slicesPerGroup = CeilDiv64(slices, groups);
        return Split{parts, CeilDiv64(slices, slicesPerGroup), width, slicesPerPeriod, slices, slicesPerGroup,
                     true};
    }

    int64_t WidestSlice(bool sliced) const {
        const int64_t step = sliced ? kCopyStep : kRepeatFloats;
        TileShape leanest{};
        leanest.rows = leanest.copies = leanest.sumCopies = leanest.slots = 1;
        leanest.blockSlots = sliced ? kMaxExchangedSlots : kBlockSlots;
        leanest.sliced = sliced;
        const auto most = static_cast<int64_t>(chip_.unifiedBufferBytes / sizeof(float)) / step;
        return step * LargestFitting(most, [&](int64_t steps) {
                   leanest.pitch = steps * step;
                   return Fits(leanest);
               });
    }

    // The tile barely depends on the number of parts, so one tile ranks them all.
    Candidate WithBestParts(Split split) const {
        const int64_t batches = std::max<int64_t>(geometry_.batches, 1);
        const int64_t most = std::min(
            {int64_t{chip_.cores}, geometry_.rowsPerBatch, 1 + kExtraUnitsPerCore * chip_.cores / batches});
        Candidate best = WithBestTile(split);
        for (split.parts = 2; split.parts <= most; ++split.parts) {
            best = Faster(best, Candidate{split, best.tile, Cycles(split, best.tile)});
        }
        return best.split.parts == 1 ? best : WithBestTile(best.split);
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
                if (Fits(tile) && (split.columnGroups == 1 || tile.blockSlots <= kMaxExchangedSlots)) {
                    best = Faster(best, Candidate{split, tile, Cycles(split, tile)});
                }
            }
        }
        return best;
    }

    // The shortest tile that cuts a unit into as few tiles as memory allows; 0 if none fits.
    int64_t TileRows(const Split& split, const Chunks& chunks, int64_t slots) const {
        const int64_t unitRows = std::max<int64_t>(UnitRows(split), 1);
        const int64_t most = geometry_.interleaved ? 1 : std::min(unitRows, kMaxTileRows);
        const int64_t tallest = LargestFitting(most, [&](int64_t rows) {
            TileShape tile = Shape(split, rows, chunks, slots);
            tile.tableSlots = 0;  // it shrinks as tiles grow, which would mislead the search
            return Fits(tile);
        });
        if (tallest == 0) {
            return 0;
        }
        const int64_t rows = CeilDiv64(unitRows, CeilDiv64(unitRows, tallest));
        if (rows < kRepeatFloats || rows == unitRows) {
            return rows;
        }
        // Whole blocks of statistics need no padding, and are copied in one burst.
        return std::min(RoundUp64(rows, kBlockFloats), tallest / kBlockFloats * kBlockFloats);
    }

    TileShape Shape(const Split& split, int64_t rows, const Chunks& chunks, int64_t slots) const {
        const int64_t unitTiles = std::max<int64_t>(CeilDiv64(UnitRows(split), rows), 1);
        const int64_t blockTiles = std::max(kLeastTilesPerBlock, kBlockSlots / SlotsPerTile(rows));
        const bool shared = split.columnGroups > 1;
        TileShape tile{};
        tile.rows = rows;
        tile.pitch = PitchFor(split.sliceWidth);
        tile.copies = CeilDiv64(rows, chunks.factors);
        tile.sumCopies = CeilDiv64(rows, chunks.sums);
        tile.slots = slots;
        tile.blockSlots = (shared ? unitTiles : std::min(unitTiles, blockTiles)) * SlotsPerTile(rows);
        tile.tableSlots = shared ? split.columnGroups * tile.blockSlots : 0;
        tile.sliced = split.sliced;
        return tile;
    }

    double Cycles(const Split& split, const TileShape& tile) const {
        const int64_t units = geometry_.batches * split.parts;
        const double cores = Real(RowGroups(split) * split.columnGroups);
        const double sweeps = Real(CeilDiv64(units, RowGroups(split)) * split.slicesPerGroup);
        const double rows = Real(UnitRows(split));
        const double repeats = Real(tile.pitch) / kRepeatFloats;
        const double tiles = Real(CeilDiv64(UnitRows(split), tile.rows));
        const double rowInstructions = std::min(rows, tiles * 2 * Real(CeilDiv64(tile.pitch, kRepeatFloats)));
        const double perTile = costs_.perTile + Real(CeilDiv64(tile.rows, tile.copies)) * costs_.perChunk +
                               Real(CeilDiv64(tile.rows, tile.sumCopies)) * costs_.perSumChunk;
        const double setUp =
            Real(tile.copies + tile.sumCopies) / 2 * repeats * costs_.setUpPasses + 2 * kCopyLatency;
        const double vector =
            rows * repeats * costs_.perRepeat + rowInstructions * costs_.perRow + tiles * perTile + setUp;

        const double coreRate = std::min(kCoreBytesPerCycle / 2, MemoryBytesPerCycle(chip_) / cores);
        const double rowTime = Real(split.sliceWidth) * costs_.elementBytes / coreRate;
        const double memory = rows * rowTime * (tile.slots == 1 ? kSingleSlotSlowdown : 1);
        const double columnTime = Real(split.sliceWidth) * costs_.columnBytes / coreRate;
        // Nothing overlaps the first tile's load or the last one's store.
        const double ramp = std::min(rows, Real(tile.rows)) * rowTime / 2;
        const double exchange = Real(tile.tableSlots) * costs_.exchangeBytes / coreRate;
        const double overlapped = std::max(vector, memory) + kExposedShare * std::min(vector, memory);
        return sweeps * (overlapped + columnTime + ramp) + exchange + cores * kCoreLaunch;
    }

    RowPartition Describe(const Candidate& chosen) const {
        const Split& split = chosen.split;
        const auto narrow = [](int64_t value) { return static_cast<uint32_t>(value); };
        RowPartition partition{};
        partition.batches = geometry_.batches;
        partition.rowsPerBatch = geometry_.rowsPerBatch;
        partition.batchStep = geometry_.interleaved ? 1 : geometry_.rowsPerBatch;
        partition.rowStep = geometry_.interleaved ? geometry_.batches : 1;
        partition.width = narrow(geometry_.width);
        partition.period = narrow(geometry_.period);
        partition.parts = narrow(split.parts);
        partition.rowGroups = narrow(RowGroups(split));
        partition.columnGroups = narrow(split.columnGroups);
        partition.sliceWidth = narrow(split.sliceWidth);
        partition.slicesPerPeriod = narrow(split.slicesPerPeriod);
        partition.slices = narrow(split.slices);
        partition.slicesPerGroup = narrow(split.slicesPerGroup);
        partition.tileRows = narrow(chosen.tile.rows);
        partition.slotsPerTile = narrow(SlotsPerTile(chosen.tile.rows));
        partition.blockSlots = narrow(chosen.tile.blockSlots);
        partition.blockRows = partition.blockSlots / partition.slotsPerTile * partition.tileRows;
        return partition;
    }

    bool Fits(const TileShape& tile) const {
        return tile.rows * tile.pitch <= kMaxInstructionLanes &&
               bytesNeeded_(tile) <= chip_.unifiedBufferBytes;
    }

    int64_t UnitRows(const Split& split) const { return CeilDiv64(geometry_.rowsPerBatch, split.parts); }

    int64_t RowGroups(const Split& split) const {
        return std::clamp<int64_t>(geometry_.batches * split.parts, 1, chip_.cores / split.columnGroups);
    }

    const RowGeometry& geometry_;
    const KernelCosts& costs_;
    const BytesNeeded& bytesNeeded_;
    const Chip& chip_;
};

}  // namespace

RowPlan PartitionRows(const RowGeometry& geometry, const KernelCosts& costs, const BytesNeeded& bytesNeeded,
                      const Chip& chip) {
    return Planner(geometry, costs, bytesNeeded, chip).Best();
}

}  // namespace nk
