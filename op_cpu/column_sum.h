// Sums over rows, column by column: within a part, and then across the parts in a fixed order.
#pragma once

#include "part.h"

namespace normkit {

// Callers add rows to Recent(). After kCapacity of them the sum moves to doubles, so its error is that
// of a short sum, and short sums never pay for the doubles.
class ColumnSum {
public:
    // With no rows to add, it has no memory and gives null.
    ColumnSum(Part& part, int64_t mostRows);

    // Where to add `rows` more rows, a tile's at most.
    float* Recent(int64_t rows) {
        if (recent_ != nullptr && (recentRows_ == 0 || recentRows_ + rows > kCapacity)) {
            Restart();
        }
        recentRows_ += rows;
        return recent_;
    }

    // The total, which the caller may change. The next Recent() starts a new sum.
    float* Finish();

private:
    static constexpr int64_t kCapacity = 128;
    static_assert(kMostTileRows <= kCapacity);

    void Restart();

    int64_t width_;
    float* recent_;
    double* earlier_;
    int64_t recentRows_ = 0;
    bool spilled_ = false;
};

// The gradient of a shared operand. The rows that share one of its rows come one after another in the walk.
// A row whose terms all lie in this part is written at once; only the first and the last can become Shares.
class SummedGradient {
public:
    SummedGradient(Part& part, const Operand& gradient);

    // A pass adds the tile's terms here, unless this is null. EndTile() must follow.
    float* Recent(int64_t rows) { return sum_.Recent(rows); }
    void EndTile(const Tile& tile);

    // Adds factor * terms, which are already summed over the `sharedAxes` innermost axes. The factor may be
    // null.
    void Add(const Tile& tile, int sharedAxes, const float* factor, const float* terms);

private:
    Part& part_;
    const Operand& gradient_;
    ColumnSum sum_;
    bool begunByOthers_;
    float* firstShare_;
};

// Adds up the shares of each gradient row in the order of the parts, and writes it.
void WriteShares(Context& context, std::pmr::vector<Part>& parts);

}  // namespace normkit
