// Where the row kernel's buffers lie in the Unified Buffer.
//
// Nearly every pass updates the values or the product tile in place, or adds one of them into something. So
// those come first and in the low bank half, and what meets them comes last, in the high half and in another
// 64 KiB: see BankHalf.
#include <algorithm>

#include "row_steps.h"

namespace nk {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
constexpr int64_t kMostSmallCopies = 8;  // rows of the signs
constexpr uint8_t kGatherRows = 4;       // a power of two

class RowLayout {
public:
    RowLayout(const RowProblem& problem, const TileShape& tile, RowSteps& steps)
        : problem_(problem),
          tile_(tile),
          steps_(steps),
          tiling_(steps.tiling),
          lanes_(tile.Rows() * tile.pitch),
          rowPitch_(std::max(tile.pitch, tile.keptPitch)),
          sharedLanes_(problem.sharesRuns ? tile.outer * tile.pitch : lanes_),
          tableRows_(problem.rotation ? TableRows() : 0) {}

    // `slack` floats are left out before the rings, and as many after them.
    uint64_t Fill(ColumnSumPlan& sums, int64_t slack) {
        const bool multiplies = steps_.backward && steps_.normalises;
        tiling_.values = Floats(tile_.Rows() * rowPitch_, BankHalf::kLow);
        tiling_.product =
            Floats(multiplies || problem_.rotation || problem_.activation ? lanes_ : 0, BankHalf::kLow);
        // A forward that only squares into the spare tile is better off with that tile keeping the rings out
        // of the first 64 KiB.
        const bool spareComesEarly = !steps_.backward && (steps_.key & ~kKeySliced) == 0;
        const int64_t centrings = tiling_.centrings;
        const bool mergesMoments = tile_.sliced && !steps_.backward && centrings > 0;
        tiling_.rowValues.arrays = static_cast<uint8_t>(mergesMoments ? kMomentArrays : 1 + centrings);
        BorrowIdleTiles();
        tiling_.spare = Floats(spareComesEarly ? lanes_ : 0, BankHalf::kHigh);
        PlaceColumnVectors(sums, BankHalf::kLow);
        PlaceRowValues();
        Floats(slack);
        PlaceRing(tiling_.lateIn, 1);
        PlaceRing(tiling_.earlyOut, 1);
        if (problem_.rotation) {
            PlaceRotation();
        }
        PlaceRing(tiling_.earlyIn, tile_.slots);
        const bool unpacks = tiling_.earlyIn.packed != 0;
        tiling_.unpacking =
            unpacks ? Floats(lanes_ * BytesOf(tiling_.arrays[kX].type) / tiling_.unpackedBytes) : 0;
        if (!spareComesEarly) {
            PlaceScratch();
        }
        PlaceRing(tiling_.lateOut, tile_.slots);
        Floats(slack);
        const bool gates = steps_.backward && problem_.activation;
        tiling_.gating.activated = Floats(gates ? lanes_ : 0, BankHalf::kHigh);
        tiling_.gating.slopes = Floats(gates ? lanes_ : 0, BankHalf::kHigh);
        const bool isSteep = problem_.activation == Activation::kGeluTanh && steps_.Streams(kGradGate);
        tiling_.gating.steepness = Floats(isSteep ? lanes_ : 0, BankHalf::kHigh);
        tiling_.gating.ones = Floats(gates ? kRepeatFloats : 0);
        PlaceColumnVectors(sums, BankHalf::kHigh);
        for (size_t index = 0; index < tiling_.factors.foldCount; ++index) {
            const Fold& fold = tiling_.factors.folds[index];
            if (LandsInFactor(fold)) {
                tiling_.arrays[fold.role].staging = tiling_.factors.buffers[fold.factor];
            }
        }
        if (spareComesEarly) {
            PlaceScratch();
        } else {
            tiling_.spare = Floats(tile_.Rows() * rowPitch_, BankHalf::kHigh);
        }
        PlaceShares();
        return tableRows_ * tiling_.rotation.entryPitch > kMaxInstructionLanes ? UINT64_MAX : ub_.Bytes();
    }

private:
    // The kernel's instructions run on to the end of a repeat, of 32-bit words where it swaps 16-bit pairs.
    static int64_t Padded(int64_t lanes) { return RoundUp64(lanes, 2 * int64_t{kRepeatFloats}); }

    Buffer Floats(int64_t count) {
        return count > 0 ? BufferAt(ub_.Floats(RoundUp64(count, kRepeatFloats))) : kNoBuffer;
    }
    Buffer Floats(int64_t count, BankHalf half) {
        return count > 0 ? BufferAt(ub_.Floats(Padded(count), half)) : kNoBuffer;
    }

    // Tiles are reduced into this, so it lies away from them.
    void PlaceScratch() {
        tiling_.scratch =
            ub_.Scratch(tile_.Rows(), steps_.normalises || tiling_.gatePerRow ? tile_.pitch : 0);
        Floats(
            2 *
            int64_t{kRepeatFloats});  // extends rowBlocks, since a tile's row values may start inside a block
    }

    int64_t TableRows() const {
        const RotationPlan& plan = tiling_.rotation;
        if (plan.acrossHeads) {
            return tile_.Rows() *
                   (plan.tablePerHead ? std::max<int64_t>(tile_.pitch / plan.tablePitch, 1) : 1);
        }
        return plan.tablePerHead ? tile_.Rows() : tile_.outer;
    }

    // A float32 operand that starts a factor lands right there.
    bool LandsInFactor(const Fold& fold) const {
        return fold.op == FoldOp::kSet && tiling_.arrays[fold.role].type == ElementType::kFloat32;
    }

    // Between two visits the tiles laid out so far take the held operands as they land, or a team's table.
    void BorrowIdleTiles() {
        const Fold* folds = tiling_.factors.folds;
        const Fold* end = folds + tiling_.factors.foldCount;
        int64_t landed = 0;
        for (const Fold* fold = folds; fold != end; ++fold) {
            const bool isReadAgain =
                std::any_of(fold + 1, end, [fold](const Fold& later) { return later.role == fold->role; });
            if (!isReadAgain && !LandsInFactor(*fold)) {
                tiling_.arrays[fold->role].staging = BufferAt(landed);
                landed += Padded(rowPitch_) * BytesOf(tiling_.arrays[fold->role].type);
            }
        }
        tiling_.rowValues.table = tile_.tableLanes > 0 ? 0 : kNoBuffer;
        const int64_t table = tiling_.rowValues.arrays * tile_.tableLanes;
        const int64_t repeated = problem_.period > 0 ? kRepeatedColumns : 0;
        Floats(std::max({landed / kFloatBytes, table, repeated}) -
               static_cast<int64_t>(ub_.Bytes()) / kFloatBytes);
    }

    void PlaceRowValues() {
        RowValues& at = tiling_.rowValues;
        const int64_t band = steps_.normalises ? tile_.bandLanes : 0;
        const int64_t window = tile_.Rows() + kBlockFloats;
        const int64_t centrings = tiling_.centrings;
        at.rstd = Floats(band);
        at.spare = Floats(tile_.sliced && !steps_.backward ? std::max(band, window) : window);
        at.mean = Floats(steps_.backward ? centrings * band : 0);
        at.sums = Floats(steps_.backward ? 0 : centrings * band);
        at.totals = Floats(tile_.levels * at.arrays * band);
        at.widths = Floats(!steps_.backward && centrings > 0 ? window : 0);
    }

    // What a share needs for only a moment may use the spare tile, but for the backward's scales.
    void PlaceShares() {
        ShareBuffers& at = tiling_.shares;
        const bool lasts = problem_.ShareRows() > 1;
        const auto place = [this](bool needed, Buffer otherwise, BankHalf half = BankHalf::kHigh) {
            return needed ? Floats(sharedLanes_, half) : otherwise;
        };
        const auto& sums = steps_.sums;
        const bool scales = steps_.Streams(kScale);
        const bool weighs = steps_.factors[kMultiplier];
        const bool sumsScaled = scales && (sums[kSumOfProduct] || sums[kSumOfModulatedGrad]);
        at.scales = place(scales && (lasts || steps_.backward), tiling_.spare);
        at.multipliers = place(lasts && weighs && sumsScaled, at.scales);
        const bool needsTerms = (scales && steps_.factors[kAddend]) || (lasts && steps_.Streams(kShift)) ||
                                sumsScaled || (steps_.Streams(kGradScale) && weighs);
        at.terms = place(needsTerms, tiling_.spare, steps_.backward ? BankHalf::kLow : BankHalf::kHigh);
        at.gates = place(lasts && steps_.Streams(kGate), tiling_.spare);
        const bool sumsGrad = steps_.Streams(kGradShift) || sums[kSumOfGrad] || sums[kSumOfModulatedGrad] ||
                              (steps_.backward && steps_.factors[kAddend]);
        const bool modulates = lasts && (scales || steps_.Streams(kGradShift));
        at.sumOfGrad = place(modulates && sumsGrad, kNoBuffer);
        at.sumOfProduct = place(modulates && (steps_.Streams(kGradScale) || sums[kSumOfProduct]), kNoBuffer);
        at.sumOfGateTerm = place(lasts && steps_.Streams(kGradGate), kNoBuffer, BankHalf::kLow);
    }

    void PlaceRing(Ring& ring, int64_t slots) {
        int64_t slotBytes = 0;
        for (size_t stream = 0; stream < ring.count; ++stream) {
            const Role role = ring.roles[stream];
            int64_t lanes = (kSharedRoles >> role & 1U) != 0 ? sharedLanes_ : lanes_;
            if (role == kGradX) {
                lanes = tile_.Rows() * rowPitch_;
            } else if (role == kCos || role == kSin) {
                lanes = tableRows_ * tiling_.rotation.entryPitch;
            } else if (role == kGate && tiling_.gatePerRow) {
                lanes = tile_.Rows() * kShortPitchStep;
            }
            tiling_.arrays[role].staging = BufferAt(slotBytes);
            const int64_t bytes = Padded(lanes) * BytesOf(tiling_.arrays[role].type);
            slotBytes += bytes;
            const bool landsApart = (ring.packed >> stream & 1) != 0;
            ring.copied[stream] = landsApart ? BufferAt(slotBytes) : tiling_.arrays[role].staging;
            slotBytes += landsApart ? bytes : 0;
        }
        ring.staging = Staging{ub_.Floats(slots * slotBytes / kFloatBytes), static_cast<uint32_t>(slotBytes),
                               static_cast<uint32_t>(ring.count > 0 ? slots : 0)};
    }

    void PlaceRotation() {
        RotationPlan& plan = tiling_.rotation;
        const int64_t channels = RoundUp64(plan.turned, kRepeatFloats);
        const bool gathers = steps_.gathersTable[1] || plan.pairing == Pairing::kGatherPairs ||
                             steps_.factors[kSwappedMultiplier] || steps_.factors[kSwappedAddend];
        plan.tables[0] = Floats(tableRows_ * plan.tablePitch, BankHalf::kHigh);
        const bool readsSinCrosswise =
            steps_.backward && !steps_.gathersTable[1] && plan.turned / 2 % (2 * kRepeatFloats) != 0;
        plan.tables[1] =
            Floats(tableRows_ * plan.tablePitch, readsSinCrosswise ? BankHalf::kHigh : BankHalf::kLow);
        // The forward also swaps and signs a weight, head by head.
        const int64_t signedRows = std::max(tableRows_, steps_.backward ? 1 : tile_.pitch / plan.tablePitch);
        plan.signCopies = static_cast<uint8_t>(std::min(signedRows, kMostSmallCopies));
        plan.signs = Floats(plan.signCopies * int64_t{plan.tablePitch}, BankHalf::kHigh);
        const bool widens = tiling_.arrays[kSin].type != ElementType::kFloat32;
        plan.entries = Floats(steps_.gathersTable[1] && widens ? tableRows_ * plan.entryPitch : 0);
        // One Gather can take several rows if no lane lies between them.
        const bool gathersMany = signedRows > 1 || plan.pairing == Pairing::kGatherPairs;
        plan.gatherRows =
            gathersMany && plan.turned == plan.tablePitch && plan.turned <= 256 ? kGatherRows : 1;
        const int64_t offsets = plan.gatherRows * channels;
        plan.offsets[0] = Floats(steps_.gathersTable[0] ? offsets : 0);
        plan.offsets[1] = Floats(steps_.gathersTable[1] ? offsets : 0);
        plan.partners = Floats(gathers ? offsets : 0);
        plan.spare = Floats(gathers ? kOffsetScratchRows * channels : 0);
    }

    // Those that meet the spare tile are in the low half.
    void PlaceColumnVectors(ColumnSumPlan& sums, BankHalf half) {
        const bool low = half == BankHalf::kLow;
        sums.copies = static_cast<uint32_t>(tile_.sumCopies);
        for (size_t sum = 0; sum < kColumnSums; ++sum) {
            if (low == (sum == kSumOfGateTerm)) {
                sums.buffers[sum] = Floats(steps_.sums[sum] ? tile_.sumCopies * rowPitch_ : 0, half);
            }
        }
        const int64_t copies =
            tiling_.rotation.folded == TableFactor::kWeight && !tiling_.rotation.tablePerHead ? tableRows_
                                                                                              : tile_.copies;
        tiling_.factors.copies = static_cast<uint8_t>(copies);
        for (size_t factor = 0; factor < kFactors; ++factor) {
            if (low == (factor >= kSwappedMultiplier)) {
                tiling_.factors.buffers[factor] =
                    Floats(steps_.factors[factor] ? copies * rowPitch_ : 0, half);
            }
        }
    }

    const RowProblem& problem_;
    const TileShape& tile_;
    RowSteps& steps_;
    RowTiling& tiling_;
    int64_t lanes_;
    int64_t rowPitch_;  // of what lasts until a row is finished
    int64_t sharedLanes_;
    int64_t tableRows_;
    UbAllocator ub_;
};

}  // namespace

uint64_t LayOut(const RowProblem& problem, const TileShape& tile, RowSteps& steps, ColumnSumPlan& sums,
                uint64_t unusedBytes) {
    // Two gaps, in steps that leave every later buffer in its bank half.
    constexpr uint64_t kStep = 512;
    return RowLayout(problem, tile, steps)
        .Fill(sums, static_cast<int64_t>(unusedBytes / (2 * kStep) * kStep) / kFloatBytes);
}

}  // namespace nk
