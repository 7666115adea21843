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
        : tiling_(tiling), workspace_(AscendC::GetUserWorkspace(workspace)) {}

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
        return array.workspace > 0 ? Workspace(tiling_.workspaceAt[array.workspace - 1], array.type)
                                   : Own(role, array.type);
    }

    __aicore__ inline GlobalArray Own(Role role, ElementType type) const {
        return GlobalArray(addresses_[role], type);
    }

    __aicore__ inline GlobalArray Workspace(uint32_t at, ElementType type = ElementType::kFloat32) const {
        return GlobalArray(workspace_ + at * kWorkspaceStep, type);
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
    GM_ADDR addresses_[kRoles];
};

// Fetch() a tile, then Acquire() it, Widen() each stream and Release() it.
class InputRing {
public:
    __aicore__ inline InputRing(const Ring& ring, const Operands& operands, const UnifiedBuffer& ub)
        : ring_(ring), operands_(operands), slots_(ub, ring.staging) {}

    // A step's Reshape() may change what is copied of an operand whose tile is not like x's.
    template <class Load, class Store>
    __aicore__ inline void Fetch(const Visit& visit, const Load& load, const Store& store) const {
        if (ring_.count == 0) {
            return;
        }
        const Bytes slot = slots_.BeginFill();
        for (uint32_t stream = 0; stream < ring_.count; ++stream) {
            const Role role = ring_.roles[stream];
            TileStack stack{Tile{operands_.RowOffset(role, visit.index) + visit.column,
                                 operands_.Strides(role)[kRowAxes - 1], visit.inner, visit.tile.columns,
                                 visit.tile.pitch},
                            operands_.Strides(role)[kRowAxes - 2], visit.outer};
            load.Reshape(role, visit, stack);
            store.Reshape(role, visit, stack);
            operands_[role].CopyIn(slot[operands_.StagingOf(role)], stack);
        }
        slots_.EndFill();
    }

    __aicore__ inline void Acquire() {
        if (ring_.count > 0) {
            slot_ = slots_.BeginDrain();
        }
    }

    __aicore__ inline Bytes Staged(Role role) const { return slot_[operands_.StagingOf(role)]; }

    __aicore__ inline void Widen(Role role, const Floats& dst, const Repeats& repeats) const {
        operands_.Converter(role).Widen(dst, Staged(role), repeats);
    }

    __aicore__ inline void Release() {
        if (ring_.count > 0) {
            slots_.EndDrain();
        }
    }

private:
    const Ring& ring_;
    const Operands& operands_;
    SlotRing<HardEvent::MTE2_V, HardEvent::V_MTE2> slots_;
    Bytes slot_;
};

// Acquire() a slot, Narrow() each stream into it and Send() them. Every output lies as the tile says.
class OutputRing {
public:
    __aicore__ inline OutputRing(const Ring& ring, const Operands& operands, const UnifiedBuffer& ub)
        : ring_(ring), operands_(operands), slots_(ub, ring.staging) {}

    __aicore__ inline void Acquire() {
        if (ring_.count > 0) {
            slot_ = slots_.BeginFill();
        }
    }

    __aicore__ inline Bytes Staged(Role role) const { return slot_[operands_.StagingOf(role)]; }

    __aicore__ inline void Narrow(Role role, const Floats& src, const Tile& tile) const {
        operands_.Converter(role).Narrow(Staged(role), src, RepeatsOver(tile));
    }

    // All three, for a ring of one stream.
    __aicore__ inline void Put(Role role, const Floats& src, const Tile& tile) {
        Acquire();
        Narrow(role, src, tile);
        Send(tile);
    }

    // With `copies` false the slot is only given back.
    __aicore__ inline void Send(const Tile& tile, bool copies = true) {
        if (ring_.count == 0) {
            return;
        }
        slots_.EndFill();
        slot_ = slots_.BeginDrain();
        for (uint32_t stream = 0; copies && stream < ring_.count; ++stream) {
            const GlobalArray array = operands_[ring_.roles[stream]];
            if (array.HasMemory()) {
                array.CopyOut(Staged(ring_.roles[stream]), tile);
            }
        }
        slots_.EndDrain();
    }

private:
    const Ring& ring_;
    const Operands& operands_;
    SlotRing<HardEvent::V_MTE3, HardEvent::MTE3_V> slots_;
    Bytes slot_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STREAMS_H
