// Prefetches the rows that a thread will need next, at the pace of the arithmetic.
//
// A tile of rows goes through several passes, and most of them read only the cache. Memory would idle
// meanwhile. So every pass reports its progress here, and the next tile arrives evenly during all of them.
#pragma once

#include <cstdint>

#define NK_INLINE inline __attribute__((always_inline))

namespace normkit {

constexpr int64_t kLineBytes = 64;
constexpr int kMostOperands = 20;

// Each instruction set's code calls this class, so all of it is inlined: see simd/vector.h.
class Lookahead {
public:
    // Drops what is left of the last tile. Add() then lists the next one, and Start() sets the pace.
    NK_INLINE void Clear() {
        next_ = end_ = nullptr;
        count_ = current_ = 0;
        bytes_ = 0;
    }

    NK_INLINE void Add(const char* first, int64_t rowBytes, int64_t pitchBytes, int64_t rows) {
        const bool oneSpan = pitchBytes == rowBytes || pitchBytes == 0;
        const Spans spans = {first, oneSpan ? rowBytes + (pitchBytes * (rows - 1)) : rowBytes, pitchBytes,
                             oneSpan ? 1 : rows};
        spans_[count_++] = spans;
        bytes_ += (spans.bytes + (rowBytes % kLineBytes == 0 ? 0 : kLineBytes)) * spans.count;
    }

    // The coming `rows` are expected to report as much progress each as those of the last tile did.
    NK_INLINE void Start(int64_t rows) {
        const float columns = static_cast<float>(progress_) * static_cast<float>(rows);
        pace_ = progress_ == 0
                    ? 0
                    : 1 + static_cast<int64_t>(static_cast<float>(bytes_ * rows_ * kUnit) / columns);
        rows_ = rows;
        progress_ = credit_ = 0;
    }

    NK_INLINE void Advance(int64_t columns) {
        progress_ += columns;
        int64_t credit = credit_ + (columns * pace_);
        const char* next = next_;
        for (; credit > 0; credit -= kLineBytes * kUnit, next += kLineBytes) {
            if (__builtin_expect(static_cast<long>(next >= end_), 0) != 0) {
                if (current_ == count_) {
                    break;
                }
                Spans& spans = spans_[current_];
                next = spans.first - (reinterpret_cast<uintptr_t>(spans.first) % kLineBytes);
                end_ = spans.first + spans.bytes;
                spans.first += spans.pitchBytes;
                current_ += --spans.count == 0 ? 1 : 0;
            }
            // Into L2. Lines bound for L1 hold its few miss buffers, and took 1.5 times as long on Zen 4.
            __builtin_prefetch(next, 0, 2);
        }
        next_ = next;
        credit_ = credit;
    }

private:
    static constexpr int64_t kUnit = 256;  // Pace and credit count in this fraction of a byte.

    struct Spans {
        const char* first;
        int64_t bytes, pitchBytes, count;
    };

    const char* next_ = nullptr;
    const char* end_ = nullptr;
    int64_t pace_ = 0, credit_ = 0, progress_ = 0;
    int64_t rows_ = 0, bytes_ = 0;
    int64_t count_ = 0, current_ = 0;
    Spans spans_[kMostOperands];
};

}  // namespace normkit
