// The order in which a call's rows are walked, and where each operand's rows lie.
#pragma once

#include <algorithm>

#include "operand.h"

namespace normkit {

// The axes that pick a row of x, and the columns of one.
struct RowShape {
    int axes;
    const int64_t* sizes;
    int64_t width;
};

// What a step does with an operand. The first three draw the axes that share their rows to the inside of the
// walk, in this order of precedence. The first two also limit a tile to rows that share one row of theirs.
enum class Use : uint8_t {
    kSum,     // A gradient that adds up the rows that share it.
    kFactor,  // An input that is converted once for all the rows that share it.
    kTable,
    kInput,
    kOutput,
    kCachedOutput,  // An output that cannot be streamed, since it is not written in whole cache lines.
};

// A position in the walk, and the rows from there that go through the steps together. Axis 0 is the
// innermost.
struct Tile {
    int64_t index[kMostRowAxes];
    int64_t lead[kMostRowAxes];  // How far on, along each axis, the tile to prefetch lies.
    int axes;
    int64_t rows;
    int64_t rowsLeft;  // Of the thread's part, after these.
    int endedAxes;     // How many of the innermost axes end with these rows.

    [[nodiscard]] Rows Of(const Operand& operand) const {
        char* data = operand.data;
        int64_t aheadBytes = 0;
        for (int axis = 0; axis < axes; ++axis) {
            data += index[axis] * operand.strideBytes[axis];
            aheadBytes += lead[axis] * operand.strideBytes[axis];
        }
        return {data, operand.strideBytes[0], aheadBytes, operand.dtype, operand.streamed};
    }
};

class RowGrid {
public:
    // The steps name their operands. Absent ones are ignored.
    void Add(Use use, std::initializer_list<Operand*> operands);

    // A step that works on pieces of a row names the columns where they start.
    void CutRowsAt(int64_t columns) { cuts_ |= columns; }

    // Orders and merges the axes, in the operands too, and settles the rest of the plan.
    void Plan(const Context& context, const RowShape& shape);

    [[nodiscard]] const KernelTable& Kernels() const { return *kernels_; }
    [[nodiscard]] int64_t Width() const { return width_; }
    [[nodiscard]] int64_t Parts() const { return parts_; }
    [[nodiscard]] int64_t TileRows() const { return tileRows_; }
    [[nodiscard]] int64_t FirstRow(int64_t part) const { return rows_ * part / parts_; }

    // How many consecutive rows of the walk share one row of the operand.
    [[nodiscard]] int64_t Period(const Operand& operand) const;

    // Calls body(tile) for each tile of a part.
    template <class Body>
    void Walk(int64_t part, Body body) const {
        Tile tile = FirstTile(part);
        Tile ahead = tile;
        for (int64_t lead = 0; lead < leadTiles_; ++lead) {
            Next(ahead);
        }
        for (; tile.rows > 0; Next(tile), Next(ahead)) {
            for (int axis = 0; axis < axes_; ++axis) {
                tile.lead[axis] = ahead.rows > 0 ? ahead.index[axis] - tile.index[axis] : 0;
            }
            body(tile);
        }
    }

private:
    struct Entry {
        Use use;
        Operand* operand;
    };

    void OrderAxes(const RowShape& shape);
    void ChooseKernels(const KernelTable& general);
    void PlanTraffic(const Context& context);
    [[nodiscard]] Tile FirstTile(int64_t part) const;
    void Next(Tile& tile) const;

    static constexpr int kMostOperands = 20;
    Entry entries_[kMostOperands];
    int entryCount_ = 0;

    const KernelTable* kernels_ = nullptr;
    int64_t cuts_ = 0;
    int64_t sizes_[kMostRowAxes] = {1};
    int axes_ = 0;
    int64_t rows_ = 1;
    int64_t width_ = 0;
    int64_t parts_ = 1;
    int64_t tileRows_ = 1;
    int64_t leadTiles_ = 0;
};

}  // namespace normkit
