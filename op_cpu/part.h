// One thread's share of a call, and the working memory that steps build from it.
#pragma once

#include <vector>

#include "row_grid.h"

namespace normkit {

// One part's term of a row of a summed gradient, whose other terms belong to its neighbours.
struct Share {
    const Operand* gradient;
    Rows row;
    float* values;
};

// Rows that a step has made for the next one, and the rows that it made them from.
struct HandedOn {
    Rows rows, source;
};

struct alignas(kLineBytes) Part {
    Part(Context& context, const RowGrid& grid, int64_t index)
        : context(context), kernels(grid.Kernels()), grid(grid), index(index), shares(context.Memory()) {}

    [[nodiscard]] Extent ExtentOf(int64_t rows) const { return {rows, grid.Width()}; }

    // A row of float32, or null if it is not needed. A step may be read from any of its columns.
    float* Buffer(bool needed = true) {
        return needed ? context.Allocate<float>(grid.Width() + kBufferStep) : nullptr;
    }

    // Where a step leaves a tile for the next step.
    Rows Scratch(int32_t dtype) {
        const int64_t pitchBytes = RoundUp(grid.Width(), kBufferStep) * ElementBytes(dtype);
        return {context.Allocate<char>(grid.TileRows() * pitchBytes), pitchBytes, 0, dtype, false};
    }

    void MultiplyAdd(const float* a, const float* b, const float* c, float* to) const {
        kernels.multiplyAdd(a, b, c, to, grid.Width());
    }

    Context& context;
    const KernelTable& kernels;
    const RowGrid& grid;
    int64_t index;

    std::pmr::vector<Share> shares;
};

// offset + the row of an operand that a tile shares, as float32. An operand with one column fills the row.
// An absent one counts as zero, or gives null if there is no offset either.
class Factor {
public:
    Factor(Part& part, const Operand& operand)
        : part_(part), operand_(operand), values_(part.Buffer(bool{operand})) {}
    Factor(Part& part, const Operand& operand, double offset)
        : part_(part), operand_(operand), offset_(static_cast<float>(offset)), values_(part.Buffer()) {}

    // Returns whether the values are new.
    bool MoveTo(const Tile& tile) {
        const Rows row = tile.Of(operand_);
        if (values_ == nullptr || (loaded_ && row.data == row_)) {
            return false;
        }
        loaded_ = true;
        row_ = row.data;
        const int64_t width = part_.grid.Width();
        if (operand_) {
            part_.kernels.widen[operand_.dtype](row, offset_, values_, operand_.columns);
        }
        if (operand_.columns < width) {
            std::fill_n(values_, RoundUp(width, kBufferStep), operand_ ? values_[0] : offset_);
        }
        return true;
    }

    [[nodiscard]] const float* Values() const { return values_; }

private:
    Part& part_;
    const Operand& operand_;
    float offset_ = 0;
    float* values_;
    const char* row_ = nullptr;
    bool loaded_ = false;
};

}  // namespace normkit
