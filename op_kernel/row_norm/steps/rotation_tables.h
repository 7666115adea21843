// Rotary tables, from their stored form to one float32 entry for each channel, with the sign folded into sin:
//
//     forward    out[i] = v[i] * cos[i] + v[partner(i)] * sign(i) * sin[i]
//     backward  pd_v[i] = dy[i] * cos[i] + dy[partner(i)] * sign(partner(i)) * sin[partner(i)]
//
// sign is -1 for the first channel of a pair. So both directions are one rotation, with different tables.
#ifndef NK_ROW_NORM_STEPS_ROTATION_TABLES_H
#define NK_ROW_NORM_STEPS_ROTATION_TABLES_H

#include "../workbench.h"

namespace nk {

// A tile, seen as tokens of heads.
struct Heads {
    uint32_t tokens;
    uint32_t heads;
    uint32_t tokenPitch;
    uint32_t headPitch;
};

class RotationTables {
public:
    enum Table : uint8_t { kCosTable, kSinTable };

    __aicore__ inline explicit RotationTables(const Workbench& bench)
        : bench_(bench), plan_(bench.tiling.rotation) {}

    __aicore__ inline Heads HeadsOf(const Visit& visit) const {
        const Tile& tile = visit.tile;
        // A row is a token of many heads, or one head. Then a run is a token, if its heads share their
        // tables.
        const bool across = plan_.acrossHeads;
        const uint32_t rows = Choose(across | plan_.tablePerHead, 1U, visit.inner);
        return Heads{tile.rows / rows, Choose(across, tile.columns / plan_.headWidth, rows),
                     rows * tile.pitch, plan_.tablePitch};
    }

    // The table rows of a tile, given where its rows of x would lie in the table.
    __aicore__ inline void Reshape(Role role, const Visit& visit, TileStack& stack) const {
        Tile& rows = stack.first;
        if (plan_.acrossHeads) {
            const int64_t headStride = plan_.headStrides[role - kCos];
            stack.stride = rows.stride;
            stack.count = rows.rows;
            rows.offset += visit.column / plan_.headWidth * headStride - visit.column;
            rows.stride = headStride;
            rows.rows = rows.columns / plan_.headWidth;
        }
        rows.rows = Choose(plan_.tablePerHead, rows.rows, 1U);
        rows.columns = plan_.span;
        rows.pitch = plan_.entryPitch;
    }

    // Builds the signs and Gather's offsets, with float32 arithmetic on the channel numbers.
    __aicore__ inline void Prepare(bool backward) const {
        const Repeats all = RepeatsOver(uint32_t{plan_.tablePitch});
        const uint32_t pairs = plan_.turned / 2;
        const Floats signs = Signs().FirstRow();
        Fill(signs, 1.0F, all.count * kRepeatFloats);
        if (plan_.interleaved) {
            uint64_t evenLanes[] = {0x5555555555555555, 0};
            AscendC::Duplicate(signs, -1.0F, evenLanes, all.count, 1, kBlockFloats);
            AscendC::PipeBarrier<PIPE_V>();
        } else {
            Fill(signs, -1.0F, pairs);
        }
        // Without a Gather the backward reads sin at the partner's place, and finds its sign there.
        const bool swapsSin = backward & (plan_.offsets[kSinTable] != kNoBuffer);
        if (plan_.partners != kNoBuffer) {
            PrepareOffsets(swapsSin, CountAsFloat(Choose(plan_.interleaved, 1U, pairs)));
        }
        if (swapsSin) {
            Scale(signs, signs, -1.0F, all);
        }
        Signs().Repeat(plan_.tablePitch);
    }

    // Takes the tile's tables out of the ring, and returns their shape.
    __aicore__ inline Tile Unpack(const InputRing& ring, const Heads& shape) const {
        const Tile rows{0, 0, shape.tokens * Choose(plan_.tablePerHead, shape.heads, 1U), plan_.turned,
                        plan_.tablePitch};
        for (uint32_t table = kCosTable; table <= kSinTable; ++table) {
            const bool gathers = plan_.offsets[table] != kNoBuffer;
            const auto role = static_cast<Role>(kCos + table);
            Floats entries = ring.Staged(role).ReinterpretCast<float>();
            if (!gathers | (bench_.tiling.arrays[role].type != ElementType::kFloat32)) {
                entries = bench_.At(Choose(gathers, plan_.entries, plan_.tables[table]));
                ring.Widen(role, entries, RepeatsOver(rows.rows * plan_.entryPitch));
            }
            if (gathers) {
                GatherRows(Data(table), entries, plan_.entryPitch, plan_.offsets[table], rows.rows);
            }
        }
        if (!bench_.Holds(kSwappedMultiplier)) {
            ApplySigns(Data(kSinTable), rows.rows);
        }
        return rows;
    }

    __aicore__ inline void ApplySigns(const Floats& heads, uint32_t count) const {
        Signs().Apply<Op::kMul>(heads, heads, Tile{0, 0, count, plan_.turned, plan_.tablePitch});
    }

    __aicore__ inline Floats Data(uint32_t table) const { return bench_.At(plan_.tables[table]); }

    __aicore__ inline RunView View(uint32_t table, const Heads& shape, uint32_t column) const {
        const uint32_t pitch = plan_.tablePitch;
        return RunView{Data(table)[column], Choose(plan_.tablePerHead, shape.heads, 1U) * pitch,
                       Choose(plan_.tablePerHead, pitch, 0U)};
    }

    // dst[row, i] = the element of src[row, :] at the i-th of the byte offsets, for each turned channel.
    __aicore__ inline void GatherRows(const Floats& dst, const Floats& src, uint32_t srcPitch, Buffer offsets,
                                      uint32_t rows) const {
        uint32_t row = 0;
        do {
            AscendC::Gather(dst[row * plan_.tablePitch], src[row * srcPitch],
                            bench_.At(offsets).ReinterpretCast<uint32_t>(), 0,
                            Smaller<uint32_t>(plan_.gatherRows, rows - row) * plan_.turned);
        } while ((row += plan_.gatherRows) < rows);
        AscendC::PipeBarrier<PIPE_V>();
    }

private:
    __aicore__ inline void PrepareOffsets(bool swapsSin, float distance) const {
        const uint32_t count = plan_.turned;
        const uint32_t pitch = RoundUp(count, kRepeatFloats);
        const Repeats all = RepeatsOver(count);
        const Floats channels = bench_.At(plan_.spare);
        const Floats partners = channels[pitch];
        const Floats pairs = channels[2 * pitch];
        CountUp(channels, pitch, 1);
        Scale(partners, bench_.At(plan_.signs), -distance, all);
        Update<Op::kAdd>(partners, channels, all);
        // The lower of the two channels, which interleaved pairs have at twice their number.
        Compute<Op::kAdd>(pairs, channels, partners, all);
        Offset(pairs, pairs, -distance, all);
        Scale(pairs, pairs, 0.25F * CountAsFloat(Choose(plan_.interleaved, 1U, 2U)), all);

        const Buffer targets[] = {plan_.offsets[kCosTable], plan_.offsets[kSinTable], plan_.partners};
        for (uint32_t index = 0; index <= kSinTable + 1; ++index) {
            if (targets[index] == kNoBuffer) {
                continue;
            }
            const bool ofTable = index <= kSinTable;
            const bool ofPartner = !ofTable | (swapsSin & (index == kSinTable));
            const Floats source =
                channels[Choose(ofTable & plan_.entryPerPair, 2 * pitch, Choose(ofPartner, pitch, 0U))];
            const Floats offsets = bench_.At(targets[index]);
            Scale(offsets, source,
                  CountAsFloat(Choose<uint32_t>(ofTable, plan_.entryStride, 1) * sizeof(float)), all);
            ContinueRows(offsets, plan_.gatherRows, count,
                         Choose(ofTable, plan_.entryPitch, plan_.tablePitch) * sizeof(float));
            // Other barriers come before the first Gather.
            AscendC::Cast(offsets.ReinterpretCast<int32_t>(), offsets, AscendC::RoundMode::CAST_RINT,
                          plan_.gatherRows * count);
        }
    }

    __aicore__ inline ColumnVector Signs() const {
        return ColumnVector(bench_.At(plan_.signs), plan_.signCopies);
    }

    const Workbench& bench_;
    const RotationPlan& plan_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_STEPS_ROTATION_TABLES_H
