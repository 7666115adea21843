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
class TableReader {
public:
    TableReader(Part& part, const Table& table, int64_t turned, int64_t headsPerRow)
        : part_(part),
          reordered_(&part.kernels != &part.context.Kernels()),
          table_(table),
          turned_(turned),
          heads_(table.headPitchBytes == 0 ? 1 : headsPerRow),
          pitch_(RoundUp(turned, kBufferStep)),
          inPlace_(table.operand.dtype == kNkFloat32 && table.pairStride == 0 && !reordered_),
          entries_(inPlace_ ? nullptr : part.context.Allocate<float>(pitch_)),
          converted_(inPlace_ ? nullptr
                              : part.context.Allocate<float>(part.grid.TileRows() * heads_ * pitch_)) {}

    TableRows RowsOf(const Tile& tile) {
        const Rows from = tile.Of(table_.operand);
        const bool shared = from.pitchBytes == 0;
        if (inPlace_) {
            Fetch(from, shared ? 1 : tile.rows);
            return {from, table_.headPitchBytes};
        }
        if (!shared || from.data != last_) {
            last_ = from.data;
            if (table_.pairStride != 0) {
                Fetch(from, shared ? 1 : tile.rows);
            }
            for (int64_t row = 0; row < (shared ? 1 : tile.rows); ++row) {
                for (int64_t head = 0; head < heads_; ++head) {
                    char* entries = from.data + (row * from.pitchBytes) + (head * table_.headPitchBytes);
                    Convert({entries, 0, from.aheadBytes, from.dtype, false},
                            converted_ + (((row * heads_) + head) * pitch_));
                }
            }
        }
        const int64_t pitchBytes = pitch_ * ElementBytes(kNkFloat32);
        return {{reinterpret_cast<char*>(converted_), shared ? 0 : heads_ * pitchBytes, 0, kNkFloat32, false},
                heads_ == 1 ? 0 : pitchBytes};
    }

private:
    // The passes read a table many times over, so they leave it to this to fetch the later tile's.
    void Fetch(const Rows& from, int64_t rows) const {
        for (int64_t row = 0; row < rows && from.aheadBytes != 0; ++row) {
            const char* later = from.data + from.aheadBytes + (row * from.pitchBytes);
            for (int64_t byte = 0; byte < table_.operand.RowBytes(); byte += kLineBytes) {
                __builtin_prefetch(later + byte, 0, 2);
                asm volatile("");  // GCC deletes a loop that only prefetches.
            }
        }
    }

    void Convert(const Rows& from, float* to) {
        const Operand& operand = table_.operand;
        if (table_.pairStride == 0) {
            part_.kernels.widen[operand.dtype](from, 0, to, operand.columns);
            return;
        }
        const auto* entries = reinterpret_cast<const float*>(from.data);
        if (operand.dtype != kNkFloat32) {
            part_.context.Kernels().widen[operand.dtype](from, 0, entries_, operand.columns);
            entries = entries_;
        }
        if (table_.pairStride == 1) {
            Repeat<1>(entries, to);
        } else {
            Repeat<2>(entries, to);
        }
        if (reordered_) {
            part_.kernels.widen[kNkFloat32]({reinterpret_cast<char*>(to), 0, 0, kNkFloat32, false}, 0, to,
                                            turned_);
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
    bool reordered_;  // Whether the passes take the columns in an order of their own.
    const Table& table_;
    int64_t turned_, heads_, pitch_;
    bool inPlace_;
    float* entries_;
    float* converted_;
    const char* last_ = nullptr;
};

// Unless the step is the last, `out` is absent and the result stays float32.
struct Rotation {
    Table cos, sin;
    Operand out;
    int64_t headWidth, turned;
    bool interleaved, gradient;

    void Declare(RowGrid& grid) {
        grid.Add(Use::kTable, {&cos.operand, &sin.operand});
        const int64_t bytes = ElementBytes(out.dtype);
        const int64_t edges = headWidth | (interleaved ? turned : turned / 2);
        // Tables that differ from head to head are too large to reorder.
        grid.CutRowsAt((cos.headPitchBytes | sin.headPitchBytes) == 0 ? edges : 1);
        grid.Add(edges * bytes % kLineBytes == 0 ? Use::kOutput : Use::kCachedOutput, {&out});
    }

    class Worker {
    public:
        Worker(Part& part, const Rotation& step, bool last)
            : part_(part),
              step_(step),
              cos_(part, step.cos, step.turned, part.grid.Width() / step.headWidth),
              sin_(part, step.sin, step.turned, part.grid.Width() / step.headWidth),
              scratch_(last ? Rows{} : part.Scratch(kNkFloat32)) {}

        Rows Apply(const Tile& tile, const NormalisedRows& from) {
            return Turn(part_.kernels.rotateNormalised[from.x.dtype], tile, from);
        }

        HandedOn Apply(const Tile& tile, const Rows& from) {
            const KernelTable& kernels = part_.kernels;
            const auto& ofGradient = step_.out ? kernels.rotateGrad : kernels.rotateGradToFloat;
            return {Turn((step_.gradient ? ofGradient : kernels.rotate)[from.dtype], tile, from), from};
        }

    private:
        template <class From>
        Rows Turn(Pass<RotatePass<From>> pass, const Tile& tile, const From& from) {
            const Rows to = step_.out ? tile.Of(step_.out) : scratch_;
            const int64_t secondHalf = step_.cos.operand.columns - (step_.turned / 2);
            pass({from, to, cos_.RowsOf(tile), sin_.RowsOf(tile), step_.headWidth, step_.turned,
                  step_.interleaved, secondHalf},
                 part_.ExtentOf(tile.rows));
            return to;
        }

        Part& part_;
        const Rotation& step_;
        TableReader cos_, sin_;
        Rows scratch_;
    };
};

}  // namespace normkit
