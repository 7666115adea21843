// Adds up what the loop over rows left in the workspace, into the gradients of the operands that rows share.
// Each element has one writer and one order of summation, so results repeat bit for bit.
#ifndef NK_ROW_NORM_PARAMETER_SUMS_H
#define NK_ROW_NORM_PARAMETER_SUMS_H

#include "streams.h"

namespace nk {

class ParameterSums {
public:
    __aicore__ inline ParameterSums(const RowGradTiling& tiling, const Operands& operands,
                                    const UnifiedBuffer& ub)
        : rows_(tiling.rows), plan_(tiling.gradients), operands_(operands), ub_(ub) {}

    __aicore__ inline void Run() const {
        int64_t piece = AscendC::GetBlockIdx();
        for (uint32_t index = 0; index < plan_.jobCount; ++index) {
            const SumJob& job = plan_.jobs[index];
            for (; piece < job.pieces; piece += AscendC::GetBlockNum()) {
                SumPiece(job, piece);
            }
            piece -= job.pieces;
        }
    }

private:
    // A tile of a job's terms.
    struct Place {
        int64_t index[kRowAxes];
        int64_t column;
        int64_t row;          // among all the terms of a part
        int64_t gradientRow;  // among the gradient's rows
        int64_t partRows;
        uint32_t rows;
        uint32_t columns;
        bool exists;
    };

    // Reads two numbers as mixed-radix ones: `piece` has a digit for each axis that the gradient keeps, and
    // `step` one for each that is summed. A step past the last does not exist.
    __aicore__ inline Place Locate(const SumJob& job, int64_t piece, int64_t step) const {
        Place place{};
        int64_t numbers[] = {step, piece};
        place.column = TakeDigit(numbers[job.keepsColumns], job.width, job.tileColumns);
        place.columns = static_cast<uint32_t>(Smaller<int64_t>(job.tileColumns, job.width - place.column));
        place.rows = 1;
        place.partRows = 1;
        int64_t gradientRows = 1;
        for (uint32_t axis = job.axes; axis-- > 0;) {
            const int64_t size = rows_.partition.sizes[axis];
            const bool kept = (job.keptAxes >> axis & 1) != 0;
            const bool tiled = axis + 1 == job.axes;
            const uint32_t tile = Choose<uint32_t>(tiled, job.tileRows, 1);
            const int64_t index = TakeDigit(numbers[kept], size, tile);
            place.index[axis] = index;
            place.rows *= static_cast<uint32_t>(Smaller<int64_t>(tile, size - index));
            place.row += index * place.partRows;
            place.partRows *= size;
            place.gradientRow += Choose<int64_t>(kept, index * gradientRows, 0);
            gradientRows *= Choose<int64_t>(kept, size, 1);
        }
        place.exists = numbers[0] == 0;
        return place;
    }

    // The start of a tile along an axis of `size`.
    __aicore__ static inline int64_t TakeDigit(int64_t& number, int64_t size, uint32_t tile) {
        const int64_t tiles = CeilDiv<int64_t>(size, tile);
        const int64_t digit = number % tiles;
        number /= tiles;
        return digit * tile;
    }

    __aicore__ inline void SumPiece(const SumJob& job, int64_t piece) const {
        const Floats total = ub_.FloatsAt(plan_.total * kBlockBytes);
        const uint32_t totalPitch =
            Choose(job.keepsColumns, PitchFor<uint32_t>(job.tileColumns), kRepeatFloats);
        Fill(total, 0.0F, job.tileRows * totalPitch);
        Place place{};
        for (int64_t step = 0;; ++step) {
            place = Locate(job, piece, step);
            if (!place.exists) {
                break;
            }
            for (uint32_t term = 0; term < job.termCount; ++term) {
                for (int64_t part = 0; part < job.parts; part += job.tileParts) {
                    AddTerm(job, job.terms[term], place, part);
                }
            }
        }
        // The kept digits are the same at every step, so the last place still tells where the sums go.
        const bool keepsRows = (2U * job.keptAxes >> job.axes & 1) != 0;
        const uint32_t rows = Choose(keepsRows, place.rows, 1U);
        FoldRows<Op::kAdd>(total, Choose<uint32_t>(keepsRows, 1, job.tileRows), totalPitch);
        if (job.keepsColumns) {
            Store(job, total,
                  Tile{place.gradientRow * job.width + place.column, job.width, rows, place.columns,
                       totalPitch});
            return;
        }
        const Floats sums = ub_.FloatsAt(plan_.factor * kBlockBytes);
        AscendC::WholeReduceSum(sums, total, static_cast<int32_t>(kRepeatFloats), static_cast<int32_t>(rows),
                                1, 1, kBlockFloats);
        AscendC::PipeBarrier<PIPE_V>();
        Store(job, sums, RowTile(place.gradientRow, rows));
    }

    __aicore__ inline void AddTerm(const SumJob& job, const SumTerm& term, const Place& place,
                                   int64_t part) const {
        const Floats terms = ub_.FloatsAt(plan_.landing * kBlockBytes);
        const Bytes staging = ub_.BytesAt(plan_.staging * kBlockBytes);
        const auto parts = static_cast<uint32_t>(Smaller<int64_t>(job.tileParts, job.parts - part));
        const Tile tile{(part * place.partRows + place.row) * job.width + place.column, job.width, place.rows,
                        place.columns, PitchFor<uint32_t>(job.tileColumns)};
        const bool multiplies = term.factor != kNoRole;
        Fence<HardEvent::V_MTE2>();
        operands_.Workspace(term.workspaceAt)
            .CopyIn(terms.ReinterpretCast<uint8_t>(), TileStack{tile, place.partRows * job.width, parts});
        if (multiplies) {
            TileStack rows{tile, 0, 1};
            rows.first.offset = operands_.RowOffset(term.factor, place.index) + place.column;
            rows.first.stride = job.axes > 0 ? operands_.Strides(term.factor)[job.axes - 1] : 0;
            operands_[term.factor].CopyIn(staging, rows);
        }
        Fence<HardEvent::MTE2_V>();
        FoldRows<Op::kAdd>(terms, parts, Lanes(tile));
        if (multiplies) {
            const Floats factor = ub_.FloatsAt(plan_.factor * kBlockBytes);
            operands_.Converter(term.factor).Widen(factor, staging, RepeatsOver(tile));
            if (term.factor == kScale) {
                Offset(factor, factor, rows_.scaleOffset, RepeatsOver(tile));
            }
            Update<Op::kMul>(terms, factor, RepeatsOver(tile));
        }
        const Floats total = ub_.FloatsAt(plan_.total * kBlockBytes);
        if (job.keepsColumns) {
            // By count: whole repeats would run on into the sums of rows that a short tile lacks.
            Issue<Op::kAdd>(total, total, terms, static_cast<int32_t>(Lanes(tile)));
            AscendC::PipeBarrier<PIPE_V>();
            return;
        }
        const AscendC::BinaryRepeatParams downRows(1, 1, 1, kBlockFloats, kBlockFloats,
                                                   tile.pitch / kBlockFloats);
        for (uint32_t column = 0; column < tile.columns; column += kRepeatFloats) {
            const uint64_t mask = Smaller(tile.columns - column, kRepeatFloats);
            Issue<Op::kAdd>(total, total, terms[column], mask, static_cast<uint8_t>(tile.rows), downRows);
            AscendC::PipeBarrier<PIPE_V>();
        }
    }

    __aicore__ inline void Store(const SumJob& job, const Floats& sums, const Tile& tile) const {
        const GlobalArray gradient = operands_.Own(job.gradient, job.type);
        if (!gradient.HasMemory()) {
            return;
        }
        const Bytes staging = ub_.BytesAt(plan_.staging * kBlockBytes);
        gradient.Narrow(staging, sums, RepeatsOver(tile));
        Fence<HardEvent::V_MTE3>();
        gradient.CopyOut(staging, tile);
        Fence<HardEvent::MTE3_V>();
    }

    const RowTiling& rows_;
    const SumPlan& plan_;
    const Operands& operands_;
    const UnifiedBuffer& ub_;
};

}  // namespace nk

#endif  // NK_ROW_NORM_PARAMETER_SUMS_H
