#include "row_grid.h"

namespace normkit {
namespace {

// A tile of this many elements stays in L1 between its passes, and outlasts the latency of memory.
constexpr int64_t kTileElements = 3072;

// About half of L2. A part that is smaller is probably there already.
constexpr int64_t kNearBytes = 512 << 10;

// The last-level cache that one core can count on. Larger ones are split into slices or among tenants, and
// the C library reports their sum.
constexpr int64_t kCacheBytes = 32 << 20;

}  // namespace

void RowGrid::Add(Use use, std::initializer_list<Operand*> operands) {
    for (Operand* operand : operands) {
        if (*operand) {
            // The entries stay sorted by use.
            int at = entryCount_++;
            for (; at > 0 && entries_[at - 1].use > use; --at) {
                entries_[at] = entries_[at - 1];
            }
            entries_[at] = {use, operand};
        }
    }
}

void RowGrid::Plan(const Context& context, const RowShape& shape) {
    width_ = shape.width;
    OrderAxes(shape);
    parts_ = context.PartsFor(rows_, width_);

    // Tiles share out the innermost axis evenly.
    const int64_t mostRows = std::clamp<int64_t>(kTileElements / width_, kRowGroup, kMostTileRows);
    const int64_t tiles = (sizes_[0] + mostRows - 1) / mostRows;
    tileRows_ = std::min(RoundUp((sizes_[0] + tiles - 1) / tiles, kRowGroup), sizes_[0]);
    for (int i = 0; i < entryCount_; ++i) {
        Operand& operand = *entries_[i].operand;
        while (operand.sharedAxes < axes_ && operand.strideBytes[operand.sharedAxes] == 0) {
            ++operand.sharedAxes;
        }
        if (entries_[i].use <= Use::kFactor && operand.sharedAxes == 0) {
            tileRows_ = 1;
        }
    }
    ChooseKernels(context.Kernels());
    PlanTraffic(context);
}

// The two tables add a row up in different orders, so the choice must not depend on the other rows.
void RowGrid::ChooseKernels(const KernelTable& general) {
    const bool suits = std::all_of(entries_, entries_ + entryCount_, [](const Entry& entry) {
        const bool isStatistic = entry.operand->columns == 1;
        return entry.use <= Use::kTable || isStatistic || entry.operand->dtype == kNkBfloat16;
    });
    const bool whole = (width_ | cuts_) % kEvenOddColumns == 0;
    kernels_ = suits && whole && general.evenOdd != nullptr ? general.evenOdd : &general;
}

void RowGrid::OrderAxes(const RowShape& shape) {
    // An axis's key has a bit for each operand that shares it. Sorted by it, the axes of the first sum come
    // innermost, and so do those of every sum whose axes are a subset or a superset of the others'.
    int order[kMostRowAxes];
    int keys[kMostRowAxes] = {};
    int count = 0;
    for (int axis = shape.axes - 1; axis >= 0; --axis) {
        for (int i = 0; i < entryCount_ && entries_[i].use <= Use::kTable; ++i) {
            keys[axis] = (2 * keys[axis]) + (entries_[i].operand->strideBytes[axis] == 0 ? 1 : 0);
        }
        if (shape.sizes[axis] > 1) {
            int at = count++;
            for (; at > 0 && keys[order[at - 1]] < keys[axis]; --at) {
                order[at] = order[at - 1];
            }
            order[at] = axis;
        }
    }

    // An axis joins the one inside it if it continues that one in every operand.
    int kept[kMostRowAxes] = {};
    for (int at = 0; at < count; ++at) {
        const auto continues = [&](const Entry& entry) {
            const int64_t* strides = entry.operand->strideBytes;
            return strides[order[at]] == sizes_[axes_ - 1] * strides[kept[axes_ - 1]];
        };
        if (at == 0 || !std::all_of(entries_, entries_ + entryCount_, continues)) {
            kept[axes_] = order[at];
            sizes_[axes_++] = 1;
        }
        sizes_[axes_ - 1] *= shape.sizes[order[at]];
        rows_ *= shape.sizes[order[at]];
    }
    // A tile lies along one axis, and a tiny one costs more than its rows do: as for a few heads of keys.
    const bool tiny = sizes_[0] * width_ < kTileElements / 4;
    if (tiny && axes_ > 1 && sizes_[1] > sizes_[0] && keys[kept[0]] == keys[kept[1]]) {
        std::swap(sizes_[0], sizes_[1]);
        std::swap(kept[0], kept[1]);
    }
    axes_ = std::max(axes_, 1);
    for (int i = 0; i < entryCount_; ++i) {
        const Operand before = *entries_[i].operand;
        for (int axis = 0; axis < axes_; ++axis) {
            entries_[i].operand->strideBytes[axis] = before.strideBytes[kept[axis]];
        }
    }
}

void RowGrid::PlanTraffic(const Context& context) {
    const auto bytesOf = [&](const Operand& operand) { return rows_ / Period(operand) * operand.RowBytes(); };
    int64_t bytes = 0;
    for (int i = 0; i < entryCount_; ++i) {
        bytes += bytesOf(*entries_[i].operand);
    }
    if (bytes < parts_ * kNearBytes) {
        return;
    }
    for (int i = 0; i < entryCount_; ++i) {
        const auto [use, operand] = entries_[i];
        const bool inLines =
            (reinterpret_cast<uintptr_t>(operand->data) | operand->RowBytes()) % kLineBytes == 0;
        const bool whole = use == Use::kOutput || (use == Use::kSum && operand->sharedAxes == 0);
        operand->streamed = context.Kernels().canStream && bytes > kCacheBytes && whole && inLines;
        if (whole || use == Use::kCachedOutput) {
            AdviseHugePages(operand->data, bytesOf(*operand));
        }
    }
    leadTiles_ = std::max<int64_t>(kTileElements / (tileRows_ * width_), 1);
}

int64_t RowGrid::Period(const Operand& operand) const {
    int64_t rows = 1;
    for (int axis = 0; axis < operand.sharedAxes; ++axis) {
        rows *= sizes_[axis];
    }
    return rows;
}

Tile RowGrid::FirstTile(int64_t part) const {
    Tile tile{{}, {}, axes_, 0, FirstRow(part + 1) - FirstRow(part), 0};
    int64_t row = FirstRow(part);
    for (int axis = 0; row > 0; ++axis) {
        tile.index[axis] = row % sizes_[axis];
        row /= sizes_[axis];
    }
    Next(tile);
    return tile;
}

// Past the end of the part, the tile has no rows.
void RowGrid::Next(Tile& tile) const {
    tile.index[0] += tile.rows;
    for (int axis = 0; axis + 1 < axes_ && tile.index[axis] == sizes_[axis]; ++axis) {
        tile.index[axis] = 0;
        ++tile.index[axis + 1];
    }
    tile.rows = std::min({tileRows_, sizes_[0] - tile.index[0], tile.rowsLeft});
    tile.rowsLeft -= tile.rows;
    int ended = tile.index[0] + tile.rows == sizes_[0] ? 1 : 0;
    while (ended > 0 && ended < axes_ && tile.index[ended] + 1 == sizes_[ended]) {
        ++ended;
    }
    tile.endedAxes = ended;
}

}  // namespace normkit
