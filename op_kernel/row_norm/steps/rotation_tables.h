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

// A buffer that is laid out as some Heads are, with pitches of its own. A pitch of 0 shares it.
struct HeadView {
    Floats data;
    uint32_t tokenPitch;
    uint32_t headPitch;
};

// dst = a op b on the first `columns` of every head, with no barrier. Each instruction runs along the heads
// or along the tokens, whichever are more.
template <Op kOp>
__aicore__ inline void IssueByHead(const HeadView& dst, const HeadView& a, const HeadView& b,
                                   const Heads& shape, uint32_t columns) {
    const bool alongTokens =
        shape.tokens > shape.heads && shape.tokenPitch <= kMaxStrideBlocks * kBlockFloats;
    const uint32_t lines = alongTokens ? shape.heads : shape.tokens;
    const auto repeats = static_cast<uint8_t>(alongTokens ? shape.tokens : shape.heads);
    const AscendC::BinaryRepeatParams strides(1, 1, 1,
                                              (alongTokens ? dst.tokenPitch : dst.headPitch) / kBlockFloats,
                                              (alongTokens ? a.tokenPitch : a.headPitch) / kBlockFloats,
                                              (alongTokens ? b.tokenPitch : b.headPitch) / kBlockFloats);
    const uint32_t dstStep = alongTokens ? dst.headPitch : dst.tokenPitch;
    const uint32_t aStep = alongTokens ? a.headPitch : a.tokenPitch;
    const uint32_t bStep = alongTokens ? b.headPitch : b.tokenPitch;
    for (uint32_t column = 0; column < columns; column += kRepeatFloats) {
        const uint64_t mask = Smaller(columns - column, kRepeatFloats);
        for (uint32_t line = 0; line < lines; ++line) {
            Issue<kOp>(dst.data[line * dstStep + column], a.data[line * aStep + column],
                       b.data[line * bStep + column], mask, repeats, strides);
        }
    }
}

class RotationTables {
public:
    enum Table : uint8_t { kCosTable, kSinTable };

    __aicore__ inline explicit RotationTables(const Workbench& bench)
        : bench_(bench), plan_(bench.tiling.rotation) {}

    __aicore__ inline Heads HeadsOf(const Visit& visit) const {
        const Tile& tile = visit.tile;
        if (plan_.acrossHeads) {
            return Heads{tile.rows, tile.columns / plan_.headWidth, tile.pitch, plan_.tablePitch};
        }
        return plan_.tablePerHead ? Heads{tile.rows, 1, tile.pitch, tile.pitch}
                                  : Heads{visit.outer, visit.inner, visit.inner * tile.pitch, tile.pitch};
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
        rows.rows = plan_.tablePerHead ? rows.rows : 1;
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
        const bool swapsSin = backward && plan_.offsets[kSinTable] != kNoBuffer;
        if (plan_.partners != kNoBuffer) {
            PrepareOffsets(swapsSin, CountAsFloat(plan_.interleaved ? 1 : pairs));
        }
        if (swapsSin) {
            Scale(signs, signs, -1.0F, all);
        }
        Signs().Repeat(plan_.tablePitch);
    }

    // Takes the tile's tables out of the ring, and returns their shape.
    __aicore__ inline Tile Unpack(const InputRing& ring, const Heads& shape) const {
        const Tile rows{0, 0, shape.tokens * (plan_.tablePerHead ? shape.heads : 1), plan_.turned,
                        plan_.tablePitch};
        for (uint32_t table = kCosTable; table <= kSinTable; ++table) {
            const bool gathers = plan_.offsets[table] != kNoBuffer;
            const Floats entries = gathers ? bench_.At(plan_.entries) : Data(table);
            ring.Widen(static_cast<Role>(kCos + table), entries, RepeatsOver(rows.rows * plan_.entryPitch));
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

    __aicore__ inline HeadView View(Table table, const Heads& shape, uint32_t column) const {
        const uint32_t pitch = plan_.tablePitch;
        const Floats data = Data(table)[column];
        return plan_.tablePerHead ? HeadView{data, shape.heads * pitch, pitch} : HeadView{data, pitch, 0};
    }

    // dst[row, i] = the element of src[row, :] at the i-th of the byte offsets, for each turned channel.
    __aicore__ inline void GatherRows(const Floats& dst, const Floats& src, uint32_t srcPitch, Buffer offsets,
                                      uint32_t rows) const {
        for (uint32_t row = 0; row < rows; row += plan_.gatherRows) {
            AscendC::Gather(dst[row * plan_.tablePitch], src[row * srcPitch],
                            bench_.At(offsets).ReinterpretCast<uint32_t>(), 0,
                            Smaller<uint32_t>(plan_.gatherRows, rows - row) * plan_.turned);
        }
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
        for (uint32_t lane = 0; lane < kBlockFloats; ++lane) {
            channels.SetValue(lane, CountAsFloat(lane));
        }
        Fence<HardEvent::S_V>();
        for (uint32_t done = kBlockFloats; done < pitch; done *= 2) {
            Offset(channels[done], channels, CountAsFloat(done), Smaller(done, pitch - done));
        }
        Scale(partners, bench_.At(plan_.signs), -distance, all);
        Update<Op::kAdd>(partners, channels, all);
        // The lower of the two channels, which interleaved pairs have at twice their number.
        Compute<Op::kAdd>(pairs, channels, partners, all);
        Offset(pairs, pairs, -distance, all);
        Scale(pairs, pairs, plan_.interleaved ? 0.25F : 0.5F, all);

        const Buffer targets[] = {plan_.offsets[kCosTable], plan_.offsets[kSinTable], plan_.partners};
        for (uint32_t index = 0; index <= kSinTable + 1; ++index) {
            if (targets[index] == kNoBuffer) {
                continue;
            }
            const bool ofTable = index <= kSinTable;
            const Floats& source = !ofTable || (swapsSin && index == kSinTable) ? partners : channels;
            const Floats offsets = bench_.At(targets[index]);
            Scale(offsets, ofTable && plan_.entryPerPair ? pairs : source,
                  CountAsFloat((ofTable ? plan_.entryStride : 1) * sizeof(float)), all);
            const uint32_t rowBytes = (ofTable ? plan_.entryPitch : plan_.tablePitch) * sizeof(float);
            for (uint32_t done = 1; done < plan_.gatherRows; done *= 2) {
                Offset(offsets[done * count], offsets, CountAsFloat(done * rowBytes), done * count);
            }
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
