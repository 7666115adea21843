// A sum of any number of float32 rows that stays accurate.
#pragma once

#include "row_buffers.h"

namespace normkit {

// Callers add rows to Recent(). After kCapacity of them the sum moves to doubles, so its error is that
// of a short sum, and short sums never pay for the doubles.
class ColumnSum {
public:
    static constexpr int64_t kCapacity = 128;

    explicit ColumnSum(int64_t width) : width_(PaddedWidth(width)), recent_(width), earlier_(width) {}

    void Clear() {
        std::fill_n(recent_.Data(), width_, 0.0F);
        recentRows_ = 0;
        spilled_ = false;
    }

    // Where to add `rows` more rows, kCapacity at most.
    float* Recent(int64_t rows) {
        if (recentRows_ + rows > kCapacity) {
            Spill();
        }
        recentRows_ += rows;
        return recent_.Data();
    }

    // The total, which the caller may change. Clear() must come before the next sum.
    float* Finish() {
        float* recent = recent_.Data();
        const double* earlier = earlier_.Data();
        for (int64_t column = 0; spilled_ && column < width_; ++column) {
            recent[column] = static_cast<float>(earlier[column] + recent[column]);
        }
        return recent;
    }

private:
    void Spill() {
        float* recent = recent_.Data();
        double* earlier = earlier_.Data();
        if (!spilled_) {
            std::fill_n(earlier, width_, 0.0);
        }
        for (int64_t column = 0; column < width_; ++column) {
            earlier[column] += recent[column];
            recent[column] = 0;
        }
        recentRows_ = 0;
        spilled_ = true;
    }

    int64_t width_;
    RowBuffer<float> recent_;
    RowBuffer<double> earlier_;
    int64_t recentRows_ = 0;
    bool spilled_ = false;
};

}  // namespace normkit
