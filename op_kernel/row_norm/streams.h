// The row kernel's operands in global memory, and the rings through which their tiles come and go.
#ifndef NK_ROW_NORM_STREAMS_H
#define NK_ROW_NORM_STREAMS_H

#include "../common/tile_stream.h"
#include "schedule.h"

namespace nk {

// Each direction has two rings, with an event for each slot. Fence() needs one more, and so do the
// Workbench's requests. CANN keeps the last two of a direction's eight for itself.
constexpr uint32_t kRingsEachWay = 2;
constexpr uint32_t kUsableEvents = 6;
static_assert(kRingsEachWay * kMaxStagingSlots + 2 <= kUsableEvents, "the rings would run out of events");

using RowAxisValues = int64_t[kRowAxes];

// An entry function binds its arguments to their roles here.
class Operands {
public:
    __aicore__ inline Operands(const RowTiling& tiling, GM_ADDR workspace)
        : tiling_(tiling), workspace_(AscendC::GetUserWorkspace(workspace)) {
        static_assert(kWorkspaceArrays == 3);
        addresses_[kRoles] = workspace_ + tiling.workspaceAt[0] * kWorkspaceStep;
        addresses_[kRoles + 1] = workspace_ + tiling.workspaceAt[1] * kWorkspaceStep;
        addresses_[kRoles + 2] = workspace_ + tiling.workspaceAt[2] * kWorkspaceStep;
    }

    __aicore__ inline void Bind(Role role, GM_ADDR address) { addresses_[role] = address; }

    // Where the gate and x are the halves of one array, which is bound as `ofX`: binds each to its half.
    __aicore__ inline void BindHalves(Role ofX, Role ofGate) {
        const Halves halves = tiling_.gating.halves;
        if (halves != Halves::kNone && tiling_.arrays[ofX].streamed) {
            addresses_[ofGate] = addresses_[ofX];
            addresses_[halves == Halves::kGateFirst ? ofX : ofGate] +=
                tiling_.partition.width * Converter(ofX).ElementBytes();
        }
    }

    __aicore__ inline GlobalArray operator[](Role role) const {
        const RowArray& array = tiling_.arrays[role];
        return GlobalArray(
            addresses_[Choose<uint32_t>(array.workspace > 0, kRoles - 1 + array.workspace, role)],
            array.type);
    }

    __aicore__ inline GlobalArray Own(Role role, ElementType type) const {
        return GlobalArray(addresses_[role], type);
    }

    __aicore__ inline GlobalArray Workspace(uint32_t at) const {
        return GlobalArray(workspace_ + at * kWorkspaceStep, ElementType::kFloat32);
    }

    // Only for converting, which needs no address.
    __aicore__ inline GlobalArray Converter(Role role) const {
        return GlobalArray(nullptr, tiling_.arrays[role].type);
    }

    __aicore__ inline const RowAxisValues& Strides(Role role) const {
        return tiling_.strides[tiling_.arrays[role].strides];
    }

    __aicore__ inline int64_t RowOffset(Role role, const RowAxisValues& index) const {
        static_assert(kRowAxes == 4);
        const RowAxisValues& strides = Strides(role);
        return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2] + index[3] * strides[3];
    }

    __aicore__ inline uint32_t StagingOf(Role role) const {
        return tiling_.arrays[role].staging * kBlockBytes;
    }

private:
    const RowTiling& tiling_;
    GM_ADDR workspace_;
    GM_ADDR addresses_[kRoles + kWorkspaceArrays];
};

__aicore__ inline bool IsPacked(const Ring& ring, uint32_t stream) {
    return (ring.packed >> stream & 1) != 0;
}

// Fetch() a tile, then Acquire() it, Widen() each stream and Release() it. The ring must have a stream.
class InputRing {
public:
    __aicore__ inline InputRing(const Ring& ring, const RowTiling& tiling, const Operands& operands,
                                const UnifiedBuffer& ub)
        : ring_(ring),
          tiling_(tiling),
          operands_(operands),
          offsets_(ub.FloatsAt(tiling.unpacking * kBlockBytes)),
          slots_(ub, ring.staging) {}

    // A step's Reshape() may change what is copied of an operand whose tile is not like x's.
    template <bool kShares, class Load, class Store>
    __aicore__ inline void Fetch(const Visit& visit, const Load& load, const Store& store) const {
        const Bytes slot = slots_.BeginFill();
        uint32_t stream = 0;
        do {
            const Role role = ring_.roles[stream];
            const bool isShared = (kSharedRoles >> role & 1) != 0;
            TileStack stack{
                Tile{operands_.RowOffset(role, visit.index) + visit.column,
                     operands_.Strides(role)[kRowAxes - 1],
                     Choose(isShared & tiling_.partition.sharesRuns, 1U, visit.inner), visit.tile.columns,
                     Choose(IsPacked(ring_, stream), visit.tile.columns, visit.tile.pitch)},
                operands_.Strides(role)[kRowAxes - 2], visit.outer};
            load.Reshape(role, visit, stack);
            store.Reshape(role, visit, stack);
            if (!kShares | !isShared | visit.opensShare) {
                operands_[role].CopyIn(slot[ring_.copied[stream] * kBlockBytes], stack);
            }
        } while (++stream < ring_.count);
        slots_.EndFill();
    }

    __aicore__ inline void Acquire() { slot_ = slots_.BeginDrain(); }

    // For the one ring that may have packed streams, once.
    __aicore__ inline void PrepareUnpacking() const {
        if (ring_.packed == 0) {
            return;
        }
        const RowPartition& cut = tiling_.partition;
        const uint32_t bytes = operands_.Converter(kX).ElementBytes();
        const uint32_t pitch = PitchFor(cut.width) * bytes / tiling_.unpackedBytes;
        const uint32_t rows = cut.tileInner * cut.tileOuter;
        CountUp(offsets_, pitch, tiling_.unpackedBytes);
        ContinueRows(offsets_, rows, pitch, cut.width * bytes);
        AscendC::Cast(offsets_.ReinterpretCast<int32_t>(), offsets_, AscendC::RoundMode::CAST_RINT,
                      rows * pitch);
        AscendC::PipeBarrier<PIPE_V>();
    }

    // And after each Acquire(). Gather takes as long for 16 bits as for 32, so it moves pairs where it can.
    __aicore__ inline void Unpack(const Tile& tile) const {
        for (uint32_t stream = 0; ring_.packed >> stream != 0; ++stream) {
            if (IsPacked(ring_, stream) & (tiling_.unpackedBytes == sizeof(uint32_t))) {
                Unpack<uint32_t>(stream, tile);
            } else if (IsPacked(ring_, stream)) {
                Unpack<uint16_t>(stream, tile);
            }
        }
    }

    __aicore__ inline Bytes Staged(Role role) const { return slot_[operands_.StagingOf(role)]; }

    __aicore__ inline void Widen(Role role, const Floats& dst, const Repeats& repeats) const {
        operands_.Converter(role).Widen(dst, Staged(role), repeats);
    }

    __aicore__ inline void Release() { slots_.EndDrain(); }

private:
    template <class Unit>
    __aicore__ inline void Unpack(uint32_t stream, const Tile& tile) const {
        AscendC::Gather(
            Staged(ring_.roles[stream]).template ReinterpretCast<Unit>(),
            slot_[ring_.copied[stream] * kBlockBytes].template ReinterpretCast<Unit>(),
            offsets_.ReinterpretCast<uint32_t>(), 0,
            static_cast<uint32_t>(Lanes(tile) * operands_.Converter(kX).ElementBytes() / sizeof(Unit)));
        AscendC::PipeBarrier<PIPE_V>();
    }

    const Ring& ring_;
    const RowTiling& tiling_;
    const Operands& operands_;
    Floats offsets_;
    SlotRing<HardEvent::MTE2_V, HardEvent::V_MTE2> slots_;
    Bytes slot_;
};

// Acquire() a slot, Narrow() each stream into it and Send() them. Every output lies as the visit says. The
// ring must have a stream.
class OutputRing {
public:
    __aicore__ inline OutputRing(const Ring& ring, const Operands& operands, const UnifiedBuffer& ub)
        : ring_(ring), operands_(operands), slots_(ub, ring.staging) {}

    __aicore__ inline void Acquire() { slot_ = slots_.BeginFill(); }

    __aicore__ inline Bytes Staged(Role role) const { return slot_[operands_.StagingOf(role)]; }

    __aicore__ inline void Narrow(Role role, const Floats& src, const Tile& tile) const {
        operands_.Converter(role).Narrow(Staged(role), src, RepeatsOver(tile));
    }

    // All three, for a ring of one stream.
    __aicore__ inline void Put(Role role, const Floats& src, const Visit& visit) {
        Acquire();
        Narrow(role, src, visit.tile);
        Send(visit);
    }

    // With `copies` false the slot is only given back.
    __aicore__ inline void Send(const Visit& visit, bool copies = true) {
        for (uint32_t stream = 0; ring_.packed >> stream != 0; ++stream) {
            if (IsPacked(ring_, stream)) {
                Pack(stream, visit.tile);
            }
        }
        slots_.EndFill();
        slot_ = slots_.BeginDrain();
        uint32_t stream = 0;
        do {
            const Role role = ring_.roles[stream];
            const GlobalArray array = operands_[role];
            const bool isShared = (kSharedRoles >> role & 1) != 0;
            Tile tile = visit.tile;
            tile.offset = Choose(isShared, visit.shared.offset, tile.offset);
            tile.rows = Choose(isShared, visit.shared.rows, tile.rows);
            tile.pitch = Choose(IsPacked(ring_, stream), tile.columns, tile.pitch);
            if (copies & array.HasMemory() & (visit.closesShare | !isShared)) {
                array.CopyOut(slot_[ring_.copied[stream] * kBlockBytes], tile);
            }
        } while (++stream < ring_.count);
        slots_.EndDrain();
    }

private:
    // In its counter mode GatherMask takes so many elements of each repeat, and writes them end to end.
    __aicore__ inline void Pack(uint32_t stream, const Tile& tile) const {
        constexpr uint8_t kEveryElement = 7;
        const Role role = ring_.roles[stream];
        const uint32_t bytes = operands_.Converter(role).ElementBytes();
        uint64_t kept = 0;
        AscendC::GatherMask(
            slot_[ring_.copied[stream] * kBlockBytes].ReinterpretCast<uint16_t>(),
            Staged(role).ReinterpretCast<uint16_t>(), kEveryElement, true, tile.columns * bytes / 2,
            AscendC::GatherMaskParams(1, static_cast<uint16_t>(tile.rows),
                                      static_cast<uint16_t>(tile.pitch * bytes / kBlockBytes), 0),
            kept);
    }

    const Ring& ring_;
    const Operands& operands_;
    SlotRing<HardEvent::V_MTE3, HardEvent::MTE3_V> slots_;
    Bytes slot_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STREAMS_H
