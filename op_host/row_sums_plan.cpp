// The jobs that turn the workspace's column sums and terms into the gradients of shared operands.
#include <algorithm>

#include "row_steps.h"

namespace nk {
namespace {

constexpr int64_t kTileLanes = 6144;
constexpr int64_t kLandingLanes = 4 * kTileLanes;  // a tile of each of several parts
constexpr int64_t kColumnStep = 32;                // 128 bytes, the shortest request to global memory
constexpr int64_t kWidestTile = int64_t{kMaxStrideBlocks} * kBlockFloats / kRepeatFloats * kRepeatFloats;

class JobList {
public:
    JobList(const RowProblem& problem, const RowSteps& steps, RowGradTiling& tiling)
        : problem_(problem), steps_(steps), tiling_(tiling), plan_(tiling.gradients) {}

    void Fill() {
        const bool perToken = steps_.Streams(kScale);
        const Role scale = problem_.Has(kScale) && !perToken ? kScale : kNoRole;
        Add(kGradScale, Term(kSumOfProduct, problem_.Has(kWeight) ? kWeight : kNoRole));
        if (problem_.Has(kGradScale) && problem_.Has(kBias) && !perToken) {
            plan_.jobs[0].terms[plan_.jobs[0].termCount++] = Term(kSumOfGrad, kBias);
        }
        Add(kGradShift, Term(kSumOfGrad, kNoRole));
        Add(kGradGate, Term(kSumOfGateTerm, kNoRole));
        Add(kGradWeight, Term(kSumOfProduct, scale));
        Add(kGradBias, Term(perToken ? kSumOfModulatedGrad : kSumOfGrad, scale));
        const RowPartition& cut = tiling_.rows.partition;
        for (size_t job = 0; job < plan_.jobCount; ++job) {
            Cut(plan_.jobs[job], std::max<int64_t>(cut.teams * cut.teamCores / plan_.jobCount, 1));
        }
    }

private:
    SumTerm Term(ColumnSum sum, Role factor) const { return {tiling_.columnSums.workspaceAt[sum], factor}; }

    void Add(Role gradient, const SumTerm& ofColumnSums) {
        const RowPartition& cut = tiling_.rows.partition;
        const RowArray& array = tiling_.rows.arrays[gradient];
        if (!problem_.Has(gradient) || (array.streamed && array.workspace == 0 && cut.groups > 0)) {
            return;
        }
        SumJob& job = plan_.jobs[plan_.jobCount++];
        job.gradient = gradient;
        job.type = problem_.operands[gradient].type;
        job.keepsColumns = true;
        if (cut.groups == 0) {
            job.width = problem_.operands[gradient].elements;  // a sum of nothing: zeros
            return;
        }
        job.keepsColumns = gradient != kGradGate || !problem_.gatePerRow;
        job.terms[job.termCount++] =
            array.streamed ? SumTerm{tiling_.rows.workspaceAt[array.workspace - 1], kNoRole} : ofColumnSums;
        job.axes = static_cast<uint8_t>(array.streamed ? kRowAxes - (problem_.sharesRuns ? 1 : 0)
                                                       : steps_.groupAxes);
        // Where the parameters repeat along a row, each period of the row counts as one more part.
        job.width = problem_.period > 0 ? problem_.period : problem_.width;
        job.parts = array.streamed ? 1 : cut.parts * static_cast<uint32_t>(problem_.width / job.width);
        for (size_t axis = 0; axis < job.axes; ++axis) {
            job.keptAxes |= problem_.Varies(gradient, axis) ? 1U << axis : 0U;
        }
    }

    // Into how many pieces to cut the columns, so that the rows then deal out most evenly.
    static int64_t ColumnCuts(int64_t rows, bool stacksRows, int64_t cores) {
        constexpr int64_t kMostFurtherCuts = 3;
        const int64_t least = std::max<int64_t>(cores / rows, 1);
        const auto load = [&](int64_t cuts) { return Real(CeilDiv64(rows, cores / cuts)) / Real(cuts); };
        int64_t best = least;
        for (int64_t cuts = least + 1; stacksRows && cuts <= std::min(least + kMostFurtherCuts, cores);
             ++cuts) {
            best = load(cuts) < load(best) ? cuts : best;
        }
        return best;
    }

    // About one piece for each of the job's cores, in tiles that take all the parts at once if they can.
    void Cut(SumJob& job, int64_t cores) const {
        const auto keeps = [&job](size_t axis) { return (job.keptAxes >> axis & 1U) != 0; };
        const int64_t lastSize = job.axes > 0 ? problem_.sizes[job.axes - 1] : 1;
        const bool keepsLast = job.axes > 0 && keeps(job.axes - 1);
        int64_t keptRows = 1;
        for (size_t axis = 0; axis < job.axes; ++axis) {
            keptRows *= keeps(axis) ? problem_.sizes[axis] : 1;
        }
        const int64_t parts = std::clamp<int64_t>(job.parts, 1, kLandingLanes / (8 * kColumnStep));
        const int64_t columnCuts = job.keepsColumns ? ColumnCuts(keptRows, keepsLast, cores) : 1;
        const int64_t share = CeilDiv64(job.width, columnCuts);
        const int64_t widest = std::min(kWidestTile, kLandingLanes / parts / kRepeatFloats * kRepeatFloats);
        const int64_t columns =
            std::min(RoundUp64(CeilDiv64(share, CeilDiv64(share, widest)), kColumnStep), job.width);
        const int64_t pitch = std::max<int64_t>(PitchFor(columns), kRepeatFloats);
        const int64_t rows = std::min({keepsLast ? CeilDiv64(keptRows, cores / columnCuts) : lastSize,
                                       lastSize, kTileLanes / pitch, kLandingLanes / parts / pitch});
        job.tileColumns = static_cast<uint16_t>(columns);
        job.tileRows = static_cast<uint16_t>(rows);
        job.tileParts = static_cast<uint16_t>(kLandingLanes / (rows * pitch));
        const int64_t pieces = (job.keepsColumns ? CeilDiv64(job.width, columns) : 1) *
                               (keepsLast ? keptRows / lastSize * CeilDiv64(lastSize, rows) : keptRows);
        Require(pieces <= UINT32_MAX, "a gradient of this call has too many elements");
        job.pieces = static_cast<uint32_t>(pieces);
    }

    const RowProblem& problem_;
    const RowSteps& steps_;
    RowGradTiling& tiling_;
    SumPlan& plan_;
};

}  // namespace

uint64_t PlanParameterSums(const RowProblem& problem, const RowSteps& steps, RowGradTiling& tiling) {
    JobList(problem, steps, tiling).Fill();
    UbAllocator ub;
    SumPlan& plan = tiling.gradients;
    plan.landing = BufferAt(ub.Floats(kLandingLanes, BankHalf::kLow));
    plan.total = BufferAt(ub.Floats(kTileLanes, BankHalf::kHigh));
    plan.factor = BufferAt(ub.Floats(kTileLanes, BankHalf::kHigh));
    plan.staging = BufferAt(ub.Floats(kTileLanes));
    return ub.Bytes();
}

}  // namespace nk
