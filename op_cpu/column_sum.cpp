#include "column_sum.h"

namespace normkit {
namespace {

// A gradient with one column gets the sum of them all.
void WriteRow(Part& part, const Operand& gradient, const Rows& row, const float* values) {
    float total[kBufferStep];
    if (gradient.columns < part.grid.Width()) {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t column = 0; column < part.grid.Width(); ++column) {
            sum += values[column];
        }
        std::fill_n(total, kBufferStep, static_cast<float>(sum));
        values = total;
    }
    part.kernels.narrow[gradient.dtype](values, row, gradient.columns);
}

}  // namespace

ColumnSum::ColumnSum(Part& part, int64_t mostRows)
    : width_(RoundUp(part.grid.Width(), kBufferStep)),
      recent_(part.Buffer(mostRows > 0)),
      earlier_(mostRows > kCapacity ? part.context.Allocate<double>(width_) : nullptr) {}

void ColumnSum::Restart() {
    if (recentRows_ > 0) {
        if (!spilled_) {
            std::fill_n(earlier_, width_, 0.0);
        }
#pragma omp simd
        for (int64_t column = 0; column < width_; ++column) {
            earlier_[column] += recent_[column];
        }
        spilled_ = true;
    }
    std::fill_n(recent_, width_, 0.0F);
    recentRows_ = 0;
}

float* ColumnSum::Finish() {
    if (spilled_) {
#pragma omp simd
        for (int64_t column = 0; column < width_; ++column) {
            recent_[column] = static_cast<float>(earlier_[column] + recent_[column]);
        }
    }
    recentRows_ = 0;
    spilled_ = false;
    return recent_;
}

SummedGradient::SummedGradient(Part& part, const Operand& gradient)
    : part_(part),
      gradient_(gradient),
      sum_(part, gradient ? part.grid.Period(gradient) : 0),
      begunByOthers_(gradient && part.grid.FirstRow(part.index) % part.grid.Period(gradient) != 0),
      firstShare_(part.Buffer(begunByOthers_)) {
    if (gradient && part.grid.Parts() > 1) {
        part.shares.reserve(part.shares.capacity() + 2);
    }
}

void SummedGradient::EndTile(const Tile& tile) {
    const bool ended = tile.endedAxes >= gradient_.sharedAxes;
    if (!gradient_ || !(ended || tile.rowsLeft == 0)) {
        return;
    }
    float* values = sum_.Finish();
    if (ended && !begunByOthers_) {
        WriteRow(part_, gradient_, tile.Of(gradient_), values);
        return;
    }
    if (tile.rowsLeft > 0) {
        std::copy_n(values, RoundUp(part_.grid.Width(), kBufferStep), firstShare_);
        values = firstShare_;
    }
    part_.shares.push_back({&gradient_, tile.Of(gradient_), values});
    begunByOthers_ = false;
}

void SummedGradient::Add(const Tile& tile, int sharedAxes, const float* factor, const float* terms) {
    if (!gradient_) {
        return;
    }
    const bool whole = sharedAxes == gradient_.sharedAxes && tile.endedAxes >= sharedAxes && !begunByOthers_;
    if (whole && factor == nullptr) {
        WriteRow(part_, gradient_, tile.Of(gradient_), terms);
        return;
    }
    float* sum = Recent(1);
    part_.MultiplyAdd(factor, terms, sum, sum);
    EndTile(tile);
}

void WriteShares(Context& context, std::pmr::vector<Part>& parts) {
    std::pmr::vector<Share> shares(context.Memory());
    for (const Part& part : parts) {
        shares.insert(shares.end(), part.shares.begin(), part.shares.end());
    }
    if (shares.empty()) {
        return;
    }
    std::stable_sort(shares.begin(), shares.end(),
                     [](const Share& a, const Share& b) { return std::less<>()(a.row.data, b.row.data); });

    // The first share of each row collects the others. Threads split the columns.
    const int64_t width = parts[0].grid.Width();
    const int64_t steps = RoundUp(width, kBufferStep) / kBufferStep;
    const int64_t slices = context.PartsFor(steps, kBufferStep * static_cast<int64_t>(shares.size()));
    context.ForEachPart(slices, [&](int64_t slice) {
        const int64_t begin = steps * slice / slices * kBufferStep;
        const int64_t end = std::min(steps * (slice + 1) / slices * kBufferStep, width);
        const Share* first = shares.data();
        for (const Share& share : shares) {
            if (share.row.data != first->row.data) {
                first = &share;
            } else if (&share != first) {
#pragma omp simd
                for (int64_t column = begin; column < end; ++column) {
                    first->values[column] += share.values[column];
                }
            }
        }
    });
    const char* written = nullptr;
    for (const Share& share : shares) {
        if (share.row.data != written) {
            WriteRow(parts[0], *share.gradient, share.row, share.values);
            written = share.row.data;
        }
    }
}

}  // namespace normkit
