#include "row_steps.h"

#include <algorithm>

#include "cost.h"

namespace nk {
namespace {

// A group costs a round trip for its held operands. Under this many elements the forward is quicker reading
// them again for every row.
constexpr int64_t kLeastForwardGroup = 8192;

// A tile of narrower rows has so many that an instruction for each would cost more than it saves.
constexpr int64_t kLeastWidthForScalars = 512;

class StepChooser {
public:
    StepChooser(const RowProblem& problem, bool backward) : problem_(problem), tiling_(steps_.tiling) {
        steps_.backward = backward;
        steps_.normalises = problem.Has(kSpread);
        steps_.key = steps_.normalises ? 0 : kKeyNoNorm;
        if (problem.ShareRows() > 1 && steps_.normalises && !problem.rotation) {
            steps_.key |= kKeyTokenModulation;
        }
        steps_.groupAxes = problem.activation ? 0 : GroupAxes();
        const bool mayBeWhole = steps_.normalises || problem.rotation;  // a slice is always padded
        steps_.pitch = mayBeWhole && NeedsNoPadding() ? problem.width : PitchFor(problem.width);
        for (size_t role = 0; role < kRoles; ++role) {
            tiling_.arrays[role].type = problem.operands[role].type;
        }
        uint8_t sets = 1;
        for (size_t role = 0; role <= kSin; ++role) {
            if (Present(tiling_.arrays[role].type)) {
                Require(sets < kStrideSets,
                        "the row kernel's steps have more strided operands than its tiling holds");
                std::copy_n(problem.operands[role].strides.begin(), kRowAxes, tiling_.strides[sets]);
                tiling_.arrays[role].strides = sets++;
            }
        }
        tiling_.epsilon = problem.epsilon;
        tiling_.scaleOffset = problem.scaleOffset;
        tiling_.inverseWidth = static_cast<float>(1 / Real(std::max<int64_t>(problem.width, 1)));
        tiling_.period = static_cast<uint32_t>(problem.period);
        tiling_.spreadIsVariance = problem.spreadIsVariance;
        tiling_.gatePerRow = problem.gatePerRow;
        tiling_.partition.laps = static_cast<uint32_t>(problem.laps);
        tiling_.partition.sharesRuns = problem.sharesRuns;
        tiling_.centrings = problem.Has(kMean) ? 1 : 0;
        tiling_.partition.firstPass = steps_.normalises ? kMeasurePass : kFinishPass;
        tiling_.partition.lastPass = kFinishPass;
    }

    RowSteps Forward() {
        Stream(tiling_.earlyIn, kX);
        if (problem_.Has(kY)) {
            steps_.key |= kKeyResidual;
            Stream(tiling_.earlyIn, kY);
            Stream(tiling_.earlyOut, kTotal);
            Gate(tiling_.earlyIn);
        }
        // Sums of 16-bit values have bits to spare, but a float32 output shows their mean's rounding.
        if (tiling_.centrings > 0 && (IsFloat32(kX) || IsFloat32(kOut))) {
            tiling_.centrings = 2;
        }
        // The addend comes before a streamed scale, so the shift cannot be part of it then.
        if (VariesInGroup(kScale) || VariesInGroup(kShift)) {
            steps_.key |= kKeyTokenModulation;
            Stream(tiling_.lateIn, kScale, VariesInGroup(kScale));
            Stream(tiling_.lateIn, kShift);
        }
        // The addend comes first: it reads the scale, which may have landed in the multiplier.
        if (Hold(kAddend, kBias, FoldOp::kAdd)) {
            Hold(kAddend, kScale, FoldOp::kMultiply);
        }
        Hold(kAddend, kShift, FoldOp::kAdd);
        Hold(kMultiplier, kScale, FoldOp::kMultiply);
        Hold(kMultiplier, kWeight, FoldOp::kMultiply);
        if (problem_.rotation) {
            Rotation(*problem_.rotation, tiling_.lateIn, kX);
            ChooseTableFactor();
        }
        if (problem_.activation) {
            Gating();
        }
        Stream(tiling_.lateOut, kOut);
        return steps_;
    }

    RowSteps Backward() {
        tiling_.byScalars = problem_.width >= kLeastWidthForScalars;
        Stream(tiling_.earlyIn, kX);
        Stream(tiling_.earlyIn, kGrad);
        if (problem_.rotation) {
            Rotation(*problem_.rotation, tiling_.earlyIn, kGrad);
        }
        ModulationGrad();
        Stream(tiling_.lateOut, kGradX);
        if (problem_.activation) {
            Gating();
            Stream(tiling_.earlyOut, kGradGate);
            tiling_.partition.lastPass = problem_.Has(kGradX) ? kFinishPass : tiling_.partition.firstPass;
            return steps_;
        }
        const bool reachesBranch = problem_.Has(kGradY) || problem_.Has(kGradGate);
        if (!reachesBranch && !problem_.Has(kGradX) && steps_.normalises) {
            tiling_.partition.lastPass = kMeasurePass;
        } else if (reachesBranch || problem_.Has(kGradTotal) || !(steps_.normalises || problem_.rotation)) {
            ResidualGrad();
        }
        return steps_;
    }

private:
    // As many axes as any shared operand varies along, if that leaves the rows of a group something to share.
    size_t GroupAxes() const {
        size_t axes = problem_.laps > 1 ? kRowAxes - 2 : 0;  // a band's laps must be evenly spaced
        for (const Role role : kModulationRoles) {
            size_t end = kRowAxes;
            while (end > 0 && !problem_.Varies(role, end - 1)) {
                --end;
            }
            const int64_t rows = problem_.Rows(end);
            const bool isShare = problem_.sharesRuns && end == kRowAxes - 1;
            if (problem_.holdsAll ||
                (rows > 1 && !isShare && (steps_.backward || rows * problem_.width >= kLeastForwardGroup))) {
                axes = std::max(axes, end);
            }
        }
        return axes;
    }

    // Rows such as 72 wide start on a block in float32 but not in 16 bits. Padded, each would be a burst of
    // its own that starts or ends inside a block. They need no padding if no copy starts at a row within a
    // run.
    bool NeedsNoPadding() const {
        const int64_t width = problem_.width;
        const int64_t run = problem_.sizes[kRowAxes - 1] * width;
        const auto isPacked = [&](Role role) {
            const RowAxes& strides = problem_.operands[role].strides;
            return !problem_.Has(role) || (strides[kRowAxes - 1] == width &&
                                           (run % kShortPitchStep == 0 || strides[kRowAxes - 2] == run ||
                                            problem_.sizes[kRowAxes - 2] == 1));
        };
        const auto isHeld = [&](Role role) {
            return role == kGate && problem_.activation ? isPacked(role) : !VariesInGroup(role);
        };
        const std::array<Role, 4> rows{kX, kY, kGrad, kGradTotal};
        const std::array<Role, 4> shared{kGate, kScale, kShift, kGradScale};
        return width <= kLongestShortRow && width % kBlockFloats == 0 &&
               std::all_of(rows.begin(), rows.end(), isPacked) &&
               std::all_of(shared.begin(), shared.end(), isHeld);
    }

    bool VariesInGroup(Role role) const {
        const RowAxes& strides = problem_.operands[role].strides;
        return std::any_of(strides.begin() + steps_.groupAxes, strides.end(),
                           [](int64_t stride) { return stride != 0; });
    }

    bool IsFloat32(Role role) const { return problem_.operands[role].type == ElementType::kFloat32; }

    bool Stream(Ring& ring, Role role, bool wanted = true) {
        if (!wanted || !problem_.Has(role)) {
            return false;
        }
        Require(ring.count < kMaxRingStreams, "the row kernel's steps have more streams than a ring holds");
        ring.roles[ring.count++] = role;
        tiling_.arrays[role].streamed = true;
        return true;
    }

    // A gradient that varies within a group leaves tile by tile. If rows share it all the same, what leaves
    // is its float32 terms, for the workspace.
    bool StreamGradient(Ring& ring, Role role) {
        if (!Stream(ring, role, VariesInGroup(role))) {
            return false;
        }
        if (problem_.operands[role].elements != problem_.SharedElements()) {
            MoveToWorkspace(role);
            tiling_.arrays[role].type = ElementType::kFloat32;
        }
        return true;
    }

    // Folds an operand that is not streamed into a factor. A factor's folds must follow one another.
    bool Hold(Factor factor, Role role, FoldOp op) {
        if (!problem_.Has(role) || steps_.Streams(role)) {
            return false;
        }
        ColumnFactorPlan& plan = tiling_.factors;
        Require(plan.foldCount < kMaxFolds, "the row kernel's steps have more folds than its tiling holds");
        plan.folds[plan.foldCount++] = Fold{role, factor, steps_.factors[factor] ? op : FoldOp::kSet};
        steps_.factors[factor] = true;
        if (problem_.period > 0) {
            MoveToWorkspace(role);
        }
        return true;
    }

    void MoveToWorkspace(Role role) {
        Require(inWorkspace_ < kWorkspaceArrays,
                "the row kernel's steps have more workspace arrays than its tiling holds");
        tiling_.arrays[role].workspace = ++inWorkspace_;
    }

    void Gate(Ring& ring) {
        Stream(ring, kGate, problem_.gatePerRow || VariesInGroup(kGate));
        Hold(kHeldGate, kGate, FoldOp::kMultiply);
    }

    void Gating() {
        steps_.key |= kKeyGating;
        Stream(tiling_.earlyIn, kGate);
        tiling_.gating.activation = problem_.activation.value_or(Activation::kSilu);
        tiling_.gating.halves = problem_.halves;
    }

    void ModulationGrad() {
        const bool perToken =
            Stream(tiling_.earlyIn, kScale, VariesInGroup(kScale) || VariesInGroup(kGradScale));
        const bool streamsScaleGrad = StreamGradient(tiling_.earlyOut, kGradScale);
        const bool streamsShiftGrad = StreamGradient(tiling_.earlyOut, kGradShift);
        steps_.key |= perToken || streamsShiftGrad ? kKeyTokenModulation : 0;
        Hold(kMultiplier, kScale, FoldOp::kMultiply);
        Hold(kMultiplier, kWeight, FoldOp::kMultiply);
        if (streamsScaleGrad) {
            Hold(kAddend, kBias, FoldOp::kAdd);
        }
        const bool sumsScaleGrad = problem_.Has(kGradScale) && !streamsScaleGrad;
        steps_.sums[kSumOfGrad] = (problem_.Has(kGradShift) && !streamsShiftGrad) ||
                                  (problem_.Has(kGradBias) && !perToken) ||
                                  (sumsScaleGrad && problem_.Has(kBias));
        steps_.sums[kSumOfProduct] = problem_.Has(kGradWeight) || sumsScaleGrad;
        steps_.sums[kSumOfModulatedGrad] = problem_.Has(kGradBias) && perToken;
    }

    void ResidualGrad() {
        steps_.key |= kKeyResidual;
        Stream(tiling_.lateIn, kGradTotal);
        if (Stream(tiling_.lateIn, kY, problem_.Has(kGradGate))) {
            steps_.sums[kSumOfGateTerm] = !StreamGradient(tiling_.lateOut, kGradGate);
        }
        if (Stream(tiling_.lateOut, kGradY)) {
            Gate(tiling_.lateIn);
        }
    }

    void Rotation(const RotationProblem& given, Ring& ring, Role rotated) {
        steps_.key |= kKeyRotation;
        Stream(ring, kCos);
        Stream(ring, kSin);
        RotationPlan& plan = tiling_.rotation;
        const auto narrow = [](int64_t value) { return static_cast<uint16_t>(value); };
        plan.headWidth = narrow(given.headWidth);
        plan.turned = narrow(given.turned);
        plan.entryStride = static_cast<uint8_t>(given.entryStride);
        plan.span = narrow((given.entries - 1) * given.entryStride + 1);
        plan.interleaved = given.interleaved;
        plan.entryPerPair = given.entries != given.turned;
        plan.acrossHeads = given.acrossHeads;
        std::copy(given.headStrides.begin(), given.headStrides.end(), plan.headStrides);
        plan.tablePerHead = given.acrossHeads
                                ? given.headStrides[0] != 0 || given.headStrides[1] != 0
                                : problem_.Varies(kCos, kRowAxes - 1) || problem_.Varies(kSin, kRowAxes - 1);
        const int64_t headPitch =
            given.headWidth % kBlockFloats == 0 ? given.headWidth : PitchFor(given.headWidth);
        plan.tablePitch = narrow(given.acrossHeads ? headPitch : steps_.pitch);

        const bool landsOnBlocks = plan.tablePitch * BytesOf(problem_.operands[kCos].type) % kBlockBytes == 0;
        const bool spreadsEntries = plan.entryPerPair || plan.entryStride != 1 || !landsOnBlocks;
        plan.entryPitch = spreadsEntries ? narrow(RoundUp64(plan.span, kShortPitchStep)) : plan.tablePitch;
        if (given.interleaved) {
            plan.pairing = IsFloat32(rotated) ? Pairing::kGatherPairs : Pairing::kSwapWords;
        } else {
            plan.pairing = plan.turned / 2 % kBlockFloats == 0 ? Pairing::kHalves : Pairing::kGatherPairs;
        }
        const bool swapsSin = steps_.backward && plan.pairing != Pairing::kHalves;
        steps_.gathersTable = {spreadsEntries, spreadsEntries || swapsSin};
    }

    void ChooseTableFactor() {
        RotationPlan& plan = tiling_.rotation;
        // Where a row is one head, the batch decides whether rows share a table. It must not change the bits.
        if (steps_.normalises && !steps_.factors[kAddend] && !(plan.acrossHeads && plan.tablePerHead) &&
            plan.turned == plan.headWidth) {
            const TableFactor perHead =
                steps_.factors[kMultiplier] ? TableFactor::kWeight : TableFactor::kNone;
            plan.folded = plan.acrossHeads ? TableFactor::kRstd : perHead;
        }
        const bool swaps = plan.pairing == Pairing::kSwapWords || plan.folded == TableFactor::kWeight;
        steps_.factors[kSwappedMultiplier] = swaps && steps_.factors[kMultiplier];
        steps_.factors[kSwappedAddend] = swaps && steps_.factors[kAddend];
    }

    const RowProblem& problem_;
    RowSteps steps_;
    RowTiling& tiling_;
    uint8_t inWorkspace_ = 0;
};

// Chooses the streams whose padded rows are copied end to end. Closing rows up is cheap, and spreading them
// is not, so inputs are packed only until the vector unit would be the slower.
void PackStreams(const RowProblem& problem, RowSteps& steps) {
    RowTiling& tiling = steps.tiling;
    const int64_t width = problem.width;
    const int64_t bytes = BytesOf(tiling.arrays[kX].type);
    // A wider row gains little, and might not fit with its second staging. Slices are never packed.
    constexpr int64_t kWidestPackedRow = 1536;
    if (steps.pitch == width || width > kWidestPackedRow || tiling.rotation.acrossHeads ||
        problem.Rows() == 1) {
        return;
    }
    const auto isLikeX = [&](Role role) { return (kSharedRoles >> role & 1U) == 0 || problem.activation; };
    for (Ring* ring : {&tiling.earlyOut, &tiling.lateOut}) {
        for (size_t stream = 0; stream < ring->count; ++stream) {
            const bool isDense = !steps.backward || problem.halves == Halves::kNone;
            ring->packed |= isDense && isLikeX(ring->roles[stream]) ? 1U << stream : 0U;
        }
    }
    tiling.unpackedBytes = static_cast<uint8_t>(width * bytes % 4 == 0 ? 4 : 2);
    const KernelCosts costs = CostsOf(problem, steps);
    // The cycles of one row. The first two count its instructions' fixed costs and its share of the memory.
    constexpr double kCyclesPerPass = 1.5;
    constexpr double kCoreMemoryBytesPerCycle = 16;
    constexpr double kGatheredPerCycle = 5;
    double computing =
        kCyclesPerPass * Real(CeilDiv64(steps.pitch, kRepeatFloats)) *
        (costs.passes + costs.rowPasses + costs.factorPasses + costs.sumPasses + costs.reductions);
    double moving = Real(width) * costs.elementBytes / kCoreMemoryBytesPerCycle;
    const double wasted =
        (RequestedBytes(width * bytes, width * bytes) - Real(width * bytes)) / kCoreMemoryBytesPerCycle;
    const RowAxes& sizes = problem.sizes;
    Ring& ring = tiling.earlyIn;
    double padded = ring.count + tiling.lateIn.count;
    for (const Role role : {kCos, kSin, kScale, kShift, kGate}) {
        padded -= steps.Streams(role) && !isLikeX(role) ? 1 : 0;
    }
    for (size_t stream = 0; stream < ring.count; ++stream) {
        const RowOperand& operand = problem.operands[ring.roles[stream]];
        const bool isDense =
            operand.strides[kRowAxes - 1] == width &&
            (sizes[kRowAxes - 2] == 1 || operand.strides[kRowAxes - 2] == sizes.back() * width);
        if (!isDense || !isLikeX(ring.roles[stream]) || BytesOf(operand.type) != bytes) {
            continue;
        }
        const double gathering = Real(steps.pitch * bytes / tiling.unpackedBytes) / kGatheredPerCycle;
        const double bursts = width * bytes % kBlockBytes == 0 ? 0 : padded * kUnalignedBurstCycles;
        if (computing + gathering < std::max(bursts, moving + padded * wasted)) {
            ring.packed |= 1U << stream;
            computing += gathering;
            padded -= 1;
        }
    }
}

// Of a tile like x's, how much a stream takes on average.
double PartOf(const RowProblem& problem, Role role) {
    return (kSharedRoles >> role & 1U) != 0 ? 1 / Real(problem.ShareRows()) : 1;
}

double BytesIn(const RowProblem& problem, const RowTiling& tiling, const Ring& ring) {
    double bytes = 0;
    for (size_t stream = 0; stream < ring.count; ++stream) {
        const Role role = ring.roles[stream];
        const bool isSmall = ((role == kCos || role == kSin) && !tiling.rotation.tablePerHead) ||
                             (role == kGate && tiling.gatePerRow);
        bytes += isSmall ? 0 : PartOf(problem, role) * Real(BytesOf(tiling.arrays[role].type));
    }
    return bytes;
}

template <size_t kCount>
double CountOf(const std::array<bool, kCount>& flags) {
    return Real(std::count(flags.begin(), flags.end(), true));
}

}  // namespace

RowSteps ChooseSteps(const RowProblem& problem, bool backward) {
    StepChooser chooser(problem, backward);
    RowSteps steps = backward ? chooser.Backward() : chooser.Forward();
    PackStreams(problem, steps);
    return steps;
}

KernelCosts CostsOf(const RowProblem& problem, const RowSteps& steps) {
    const RowTiling& tiling = steps.tiling;
    const double centrings = tiling.centrings;
    const double inputs = tiling.earlyIn.count + tiling.lateIn.count;
    const double outputs = tiling.earlyOut.count + tiling.lateOut.count;
    KernelCosts costs{};
    // Each stream is converted, and each input but the first then meets another.
    costs.passes = 2 * inputs - 1 + outputs;
    for (const Role role : kModulationRoles) {
        if (steps.Streams(role) && problem.ShareRows() > 1) {
            costs.passes -= (role < kOut ? 1 : 0) - PartOf(problem, role);
        }
    }
    costs.factorPasses = CountOf(steps.factors);
    costs.sumPasses = CountOf(steps.sums);
    if (steps.normalises && steps.backward) {
        costs.passes += 1;
        costs.factorPasses += steps.factors[kMultiplier] ? 1 : 0;
        costs.rowPasses = 2 + 2 * centrings;
        costs.reductions = 1 + centrings;
    } else if (steps.normalises) {
        costs.passes += 1;
        costs.rowPasses = 1 + centrings;
        costs.reductions = 1 + centrings;
        costs.smallSteps = 4 + centrings;
    }
    if (problem.rotation) {
        const bool foldsWeight =
            tiling.rotation.folded == TableFactor::kWeight && !tiling.rotation.tablePerHead;
        costs.passes += tiling.rotation.pairing == Pairing::kSwapWords ? 1.5 : -1;
        costs.factorPasses -= foldsWeight ? 2 : 0;
        costs.smallSteps += foldsWeight ? 10 : 8;
    }
    if (problem.activation) {
        // An Exp counts as two passes, and a Div as four.
        const bool isGelu = problem.activation == Activation::kGeluTanh;
        costs.passes += steps.backward ? (isGelu ? 18 : 11) + 1 : isGelu ? 11 : 8;
        costs.factorPasses += steps.backward && steps.factors[kMultiplier] ? 1 : 0;
    }
    const double unpacked = __builtin_popcount(tiling.earlyIn.packed);
    costs.passes +=
        __builtin_popcount(tiling.earlyOut.packed) + __builtin_popcount(tiling.lateOut.packed) + unpacked;
    costs.byScalars = tiling.byScalars;
    const double early = BytesIn(problem, tiling, tiling.earlyIn);
    costs.elementBytes = early + BytesIn(problem, tiling, tiling.lateIn) +
                         BytesIn(problem, tiling, tiling.earlyOut) + BytesIn(problem, tiling, tiling.lateOut);
    costs.rereadBytes = tiling.partition.firstPass == tiling.partition.lastPass ? 0 : early;
    for (size_t fold = 0; fold < tiling.factors.foldCount; ++fold) {
        costs.heldBytes += Real(BytesOf(tiling.arrays[tiling.factors.folds[fold].role].type));
    }
    return costs;
}

}  // namespace nk
