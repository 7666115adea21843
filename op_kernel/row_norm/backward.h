// The backward of every row operator, in one launch: the steps in reverse over all rows, a barrier, then the
// parameters' gradients.
#ifndef NK_ROW_NORM_BACKWARD_H
#define NK_ROW_NORM_BACKWARD_H

#include "parameter_sums.h"
#include "steps.h"

namespace nk {

// RowSchedule::Run() calls these.
template <uint32_t kKey>
class RowBackward {
    using Key = Steps<kKey>;

public:
    __aicore__ inline RowBackward(Workbench& bench, const ColumnSumPlan& sums)
        : bench_(bench), sums_(bench, sums), load_(bench), norm_(bench), store_(bench) {}

    __aicore__ inline void Prepare() const {
        bench_.earlyIn.PrepareUnpacking();
        store_.Prepare(true);
    }

    // The statistics and the held operands share one round trip.
    __aicore__ inline void Request(const Visit& visit, bool band, bool columns) const {
        if constexpr (Key::kOnlyGates) {
            return;
        }
        bench_.BeginRequests();
        if constexpr (Key::kNormalises) {
            if (band) {
                norm_.RequestBand(visit);
            }
        }
        if (columns) {
            bench_.RequestFactors(visit);
        }
        bench_.EndRequests();
    }

    __aicore__ inline void Open(const Visit& visit, bool band, bool columns) const {
        if constexpr (Key::kOnlyGates) {
            return;
        }
        if (columns) {
            sums_.Open<Key::kSliced>(visit);
        }
        bench_.AwaitRequests();
        if constexpr (Key::kNormalises) {
            if (band) {
                norm_.OpenBand(visit);
            }
        }
        if (columns) {
            bench_.BuildFactors(visit.tile.pitch);
        }
    }

    __aicore__ inline void Fetch(const Visit& now, bool inHand, const Visit& next, bool goesOn) const {
        const bool late = Key::Load::kReadsLateInBackward & inHand & Key::Finishes(now);
        bench_.Fetch<Key::kShares>(now, late, SliceOf(next), goesOn, load_, store_);
    }

    __aicore__ inline void Unpack(const Visit& given) const {
        const Visit& visit = SliceOf(given);
        if constexpr (Key::kKeepsRows) {
            bench_.MoveTo(visit.column);
        }
        bench_.earlyIn.Acquire();
        bench_.earlyIn.Unpack(visit.tile);
        store_.UnpackGrad(visit);
        if constexpr (Key::kNormalises || Key::kGates) {
            bench_.earlyIn.Widen(kX, bench_.Spare(), RepeatsOver(visit.tile));
        }
        bench_.earlyIn.Release();
    }

    __aicore__ inline void Work(const Visit& given) const {
        const Visit& visit = SliceOf(given);
        // The finish pass gives the gradient of what was normalised, which nothing may need.
        const bool projects = bench_.tiling.partition.lastPass == kFinishPass;
        if constexpr (Key::kGates) {
            store_.Activate(visit.tile, Key::kOnlyGates || Key::Measures(visit));
        }
        if constexpr (Key::kNormalises) {
            ThroughNorm(visit, projects);
        }
        if constexpr (Key::kOnlyGates) {
            store_.Backward(visit);
        } else if (projects && Key::Finishes(visit)) {
            load_.Backward(visit, sums_);
        }
    }

    __aicore__ inline void CloseColumns(const Visit& visit) const { sums_.Close<Key::kSliced>(visit); }

    __aicore__ inline void MergeSlice(const Visit& visit, uint32_t merges, bool last) const {
        if constexpr (Key::kNormalises) {
            if constexpr (Key::kKeepsRows) {
                bench_.MoveTo(0);
            }
            if (bench_.tiling.partition.lastPass != kFinishPass) {
                return;
            }
            norm_.MergeSlice(visit, merges, last);
            if (Key::kKeepsRows && last) {
                for (uint32_t sum = 0; sum < norm_.RowSums(); ++sum) {
                    norm_.Announce(sum);
                }
                norm_.Project(visit);
                load_.Backward(visit, sums_);
            }
        }
    }

    __aicore__ inline void StoreBand(const Visit& /*visit*/) const {}

private:
    // The visit itself, unless its row is kept.
    __aicore__ inline typename Either<Key::kKeepsRows, Visit, const Visit&>::Type SliceOf(
        const Visit& visit) const {
        if constexpr (Key::kKeepsRows) {
            const uint32_t width = bench_.tiling.partition.sliceWidth;
            Visit slice = visit;
            slice.column = visit.slice * width;
            slice.tile.offset += slice.column;
            slice.tile.columns = Smaller(width, visit.tile.columns - slice.column);
            slice.tile.pitch = PitchFor(slice.tile.columns);
            slice.shared = slice.tile;
            slice.opensShare = !Key::kRotates | (visit.slice == 0) | bench_.tiling.rotation.tablePerHead;
            return slice;
        } else {
            return visit;
        }
    }

    __aicore__ inline void ThroughNorm(const Visit& visit, bool projects) const {
        const Tile& tile = visit.tile;
        const bool measures = Key::Measures(visit);
        const bool finishes = Key::Finishes(visit);
        if (measures) {
            store_.TakeGrad(visit, sums_);
        }
        norm_.CentreAndScale(visit);
        if (measures) {
            Compute<Op::kMul>(bench_.Product(), bench_.Values(), bench_.Spare(), RepeatsOver(tile));
            store_.TakeProduct(visit, sums_);
        }
        store_.FoldFactors(visit);
        if (!projects) {
            return;
        }
        // Multiplies and sums dy * z, then dy. As a loop, the long code of the row reduction stands once.
        for (uint32_t sum = kOfProduct; sum <= kOfGrad; ++sum) {
            const bool ofGrad = sum == kOfGrad;
            const bool needed = sum < norm_.RowSums();
            const Floats terms = bench_.At(Choose(ofGrad, bench_.values, bench_.tiling.product));
            if (ofGrad & !needed & !finishes & !Key::kKeepsRows) {
                break;
            }
            if (ofGrad | measures) {
                store_.Weigh(terms, visit, ofGrad);
            }
            if (needed & measures) {
                norm_.SumRows(sum, terms, visit);
            }
            if (needed & finishes) {
                norm_.Announce(sum);
            }
        }
        if (finishes) {
            norm_.Project(visit);
        }
    }

    Workbench& bench_;
    ColumnSums sums_;
    typename Key::Load load_;
    typename Key::MiddleGrad norm_;
    typename Key::Store store_;
};

template <uint32_t kKey>
__aicore__ inline void RunBackward(const RowGradTiling& tiling, Operands& operands, const UnifiedBuffer& ub) {
    if constexpr (Steps<kKey>::kOnlyGates) {
        operands.BindHalves(kX, kGate);
        operands.BindHalves(kGradX, kGradGate);
    }
    {
        Workbench bench(tiling.rows, operands, ub);
        RowBackward<kKey> kernel(bench, tiling.columnSums);
        RowSchedule<Steps<kKey>>(tiling.rows.partition).Run(kernel);
    }
    if (tiling.gradients.jobCount > 0) {
        // This also drains the core's own pipes, so the Unified Buffer is free for another layout.
        AscendC::SyncAll();
        ParameterSums(tiling, operands, ub).Run();
    }
}

}  // namespace nk

#endif  // NK_ROW_NORM_BACKWARD_H
