// Rotary embedding of each head of a row, or its gradient.
#pragma once

#include "../part.h"

namespace normkit {

// cos or sin. A row of the operand holds the entries for one head.
struct Table {
    Operand operand;
    int64_t headPitchBytes;  // Where a row of x has several heads.
    // If not 0, each interleaved pair has one entry, and the entries lie this far apart.
    int64_t pairStride;
};

// Turns a table's rows into what the pass reads: float32, with an entry for each interleaved channel.
class TableRows {
public:
    TableRows(Part& part, const Table& table, int64_t turned, int64_t mostHeads)
        : part_(part),
          table_(table),
          turned_(turned),
          pitch_(RoundUp(turned, kBufferStep)),
          inPlace_(table.operand.dtype == kNkFloat32 && table.pairStride == 0),
          entries_(inPlace_ ? nullptr : part.context.Allocate<float>(pitch_)),
          rows_(inPlace_ ? nullptr : part.context.Allocate<float>(mostHeads * pitch_)) {}

    Rows For(const Rows& from, int64_t heads) {
        if (inPlace_) {
            return from;
        }
        const bool shared = from.pitchBytes == 0;
        if (!shared || from.data != lastShared_) {
            for (int64_t head = 0; head < (shared ? 1 : heads); ++head) {
                Convert(from.data + (head * from.pitchBytes), rows_ + (head * pitch_));
            }
            lastShared_ = from.data;
        }
        return {reinterpret_cast<char*>(rows_), shared ? 0 : pitch_ * ElementBytes(kNkFloat32), kNkFloat32,
                false};
    }

private:
    void Convert(const char* from, float* to) {
        const Operand& operand = table_.operand;
        const auto* entries = reinterpret_cast<const float*>(from);
        if (operand.dtype != kNkFloat32) {
            float* wide = table_.pairStride == 0 ? to : entries_;
            part_.kernels.widen[operand.dtype](from, 0, wide, {1, operand.columns, &part_.lookahead});
            entries = wide;
        }
        if (table_.pairStride == 1) {
            Repeat<1>(entries, to);
        } else if (table_.pairStride == 2) {
            Repeat<2>(entries, to);
        }
    }

    template <int64_t kStride>
    void Repeat(const float* from, float* to) const {
#pragma omp simd
        for (int64_t pair = 0; pair < turned_ / 2; ++pair) {
            to[2 * pair] = to[(2 * pair) + 1] = from[kStride * pair];
        }
    }

    Part& part_;
    const Table& table_;
    int64_t turned_, pitch_;
    bool inPlace_;
    float* entries_;
    float* rows_;
    const char* lastShared_ = nullptr;
};

// Unless the step is the last, `out` is absent and the result stays float32.
struct Rotation {
    Table cos, sin;
    Operand out;
    int64_t headsPerRow, turned;
    bool interleaved, gradient;

    void Declare(RowGrid& grid) {
        grid.Add(Use::kTable, {&cos.operand, &sin.operand});
        const int64_t bytes = ElementBytes(out.dtype);
        const int64_t edges = (out.columns / headsPerRow) | (interleaved ? turned : turned / 2);
        grid.Add(edges * bytes % kLineBytes == 0 ? Use::kOutput : Use::kCachedOutput, {&out});
    }

    class Worker {
    public:
        Worker(Part& part, const Rotation& step, bool last)
            : part_(part),
              step_(step),
              headWidth_(part.grid.Width() / step.headsPerRow),
              cos_(part, step.cos, step.turned, std::max(step.headsPerRow, part.grid.TileRows())),
              sin_(part, step.sin, step.turned, std::max(step.headsPerRow, part.grid.TileRows())),
              scratch_(last ? Rows{} : part.Scratch(kNkFloat32)) {}

        Rows Apply(const Tile& tile, const Rows& in) {
            const Rows out = step_.out ? tile.Of(step_.out) : scratch_;
            const Rows cos = tile.Of(step_.cos.operand);
            const Rows sin = tile.Of(step_.sin.operand);
            if (step_.headsPerRow == 1) {
                Turn(in, out, cos, sin, tile.rows);
                return out;
            }
            for (int64_t row = 0; row < tile.rows; ++row) {
                const auto heads = [&](const Rows& rows, int64_t pitchBytes) {
                    return Rows{rows.data + (row * rows.pitchBytes), pitchBytes, rows.dtype, rows.streamed};
                };
                Turn(heads(in, headWidth_ * ElementBytes(in.dtype)),
                     heads(out, headWidth_ * ElementBytes(out.dtype)), heads(cos, step_.cos.headPitchBytes),
                     heads(sin, step_.sin.headPitchBytes), step_.headsPerRow);
            }
            return out;
        }

    private:
        void Turn(const Rows& from, const Rows& to, const Rows& cos, const Rows& sin, int64_t heads) {
            const int64_t secondHalf = step_.cos.operand.columns - (step_.turned / 2);
            (step_.gradient ? part_.kernels.rotateGrad : part_.kernels.rotate)[from.dtype][to.dtype](
                {from, to, cos_.For(cos, heads), sin_.For(sin, heads), step_.turned, step_.interleaved,
                 secondHalf},
                {heads, headWidth_, &part_.lookahead});
        }

        Part& part_;
        const Rotation& step_;
        int64_t headWidth_;
        TableRows cos_, sin_;
        Rows scratch_;
    };
};

}  // namespace normkit
