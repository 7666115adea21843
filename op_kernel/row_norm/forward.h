// The forward of every row operator: load, norm, store.
#ifndef NK_ROW_NORM_FORWARD_H
#define NK_ROW_NORM_FORWARD_H

#include "steps.h"

namespace nk {

// RowSchedule::Run() calls these.
template <uint32_t kKey>
class RowForward {
    using Key = Steps<kKey>;

public:
    __aicore__ inline explicit RowForward(Workbench& bench)
        : bench_(bench), load_(bench), norm_(bench), store_(bench) {}

    __aicore__ inline void Prepare() const {
        bench_.earlyIn.PrepareUnpacking();
        store_.Prepare(false);
    }

    __aicore__ inline void Request(const Visit& visit, bool /*band*/, bool columns) const {
        if (NeedsFactors(visit, columns)) {
            bench_.BeginRequests();
            bench_.RequestFactors(visit);
            bench_.EndRequests();
        }
    }

    __aicore__ inline void Open(const Visit& visit, bool band, bool columns) const {
        if constexpr (Key::kNormalises) {
            norm_.Open(visit, band, columns);
        }
        if (NeedsFactors(visit, columns)) {
            bench_.AwaitRequests();
            bench_.BuildFactors(visit.tile.pitch);
            store_.OpenColumns(visit.tile);
        }
    }

    __aicore__ inline void Fetch(const Visit& now, bool inHand, const Visit& next, bool goesOn) const {
        const bool late = Key::Store::kReadsLateInForward & inHand & Key::Finishes(now);
        bench_.Fetch<Key::kShares>(now, late, next, goesOn, load_, store_);
    }

    __aicore__ inline void Unpack(const Visit& visit) const {
        bench_.earlyIn.Acquire();
        bench_.earlyIn.Unpack(visit.tile);
        load_.Unpack(visit);
        if (Key::Finishes(visit)) {
            store_.Unpack(visit.tile);
        }
        bench_.earlyIn.Release();
    }

    __aicore__ inline void Work(const Visit& visit) const {
        load_.Keep(visit, visit.pass == bench_.tiling.partition.firstPass, Key::kStores);
        if constexpr (Key::kNormalises) {
            if (Key::Measures(visit)) {
                norm_.Measure(visit);
            }
            norm_.Conclude(visit);
        }
        if (Key::kStores && Key::Finishes(visit)) {
            store_.Forward(visit, norm_, Key::Measures(visit));
            bench_.lateOut.Put(kOut, bench_.Values(), visit);
        }
    }

    __aicore__ inline void CloseColumns(const Visit& /*visit*/) const {}

    __aicore__ inline void MergeSlice(const Visit& visit, uint32_t merges, bool last) const {
        if constexpr (Key::kNormalises) {
            norm_.MergeSlice(visit, merges, last);
        }
    }

    __aicore__ inline void StoreBand(const Visit& visit) const {
        if constexpr (Key::kNormalises) {
            norm_.StoreBand(visit);
        }
    }

private:
    __aicore__ inline bool NeedsFactors(const Visit& visit, bool opensColumns) const {
        return !Key::kOnlyGates & opensColumns & (Key::Finishes(visit) | bench_.Holds(kHeldGate));
    }

    Workbench& bench_;
    typename Key::Load load_;
    typename Key::Middle norm_;
    typename Key::Store store_;
};

// Rows with no columns have no tile to visit, and statistics of zero. One core writes them.
__aicore__ inline void ZeroStatistics(const RowTiling& tiling, const Operands& operands,
                                      const UnifiedBuffer& ub) {
    const RowPartition& cut = tiling.partition;
    const Floats zeros = ub.FloatsAt(0);
    Fill(zeros, 0.0F, cut.bandRows);
    Fence<HardEvent::V_MTE3>();
    for (uint32_t role = tiling.centrings > 0 ? kMean : kSpread; role <= kSpread; ++role) {
        for (int64_t row = 0; row < cut.groupRows; row += cut.bandRows) {
            const auto rows = static_cast<uint32_t>(Smaller<int64_t>(cut.bandRows, cut.groupRows - row));
            operands[static_cast<Role>(role)].CopyOut(zeros, RowTile(row, rows));
        }
    }
}

template <uint32_t kKey>
__aicore__ inline void RunForward(const RowTiling& tiling, Operands& operands, const UnifiedBuffer& ub) {
    if ((kKey == kKeyTokenModulation || kKey == kKeyRotation || kKey == kKeyGating) &&
        tiling.partition.width == 0) {
        ZeroStatistics(tiling, operands, ub);
        return;
    }
    if constexpr (Steps<kKey>::kOnlyGates) {
        operands.BindHalves(kX, kGate);
    }
    Workbench bench(tiling, operands, ub);
    RowForward<kKey> kernel(bench);
    RowSchedule<Steps<kKey>>(tiling.partition).Run(kernel);
}

}  // namespace nk

#endif  // NK_ROW_NORM_FORWARD_H
