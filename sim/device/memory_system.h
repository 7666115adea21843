// The time that global memory takes: request sizes, the L2 cache, and bandwidth shared among cores.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <deque>
#include <memory>
#include <vector>

#include "model.h"

namespace ascsim {

// `count` runs of `bytes`, `pitch` apart, within one kernel argument.
struct GlobalSpan {
    size_t region;
    int64_t offset;
    int64_t count;
    int64_t bytes;
    int64_t pitch;
};

// A shared channel, as the bytes booked in each slice of time. Cores book in order of modelled time,
// so it serves first come, first served.
class Channel {
public:
    explicit Channel(double bytesPerCycle) : bytesPerCycle_(bytesPerCycle), slices_(kSlices) {}

    // Moves `bytes` from `start` on, no faster than `coreRate`, and returns when that ends.
    double Book(double start, double bytes, double coreRate);
    double BusyCycles() const { return totalBytes_ / bytesPerCycle_; }

private:
    static constexpr double kSliceCycles = 64;
    static constexpr uint32_t kSlices = 4096;  // a ring: far more time than cores ever lie apart

    struct Slice {
        uint32_t number = 0;
        float booked = 0;
    };

    double bytesPerCycle_;
    double totalBytes_ = 0;
    std::vector<Slice> slices_;
};

// How long memory is busy with a launch that reads and writes each of these bytes once.
double StreamNs(const ChipInfo& chip, const Settings& settings, double readBytes, double writtenBytes);

class MemorySystem {
public:
    struct Timing {
        double free;
        double landed;
    };

    MemorySystem(const ChipInfo& chip, const Settings& settings, uint32_t cores);

    void AddRegion(int64_t bytes);
    Timing Transfer(const GlobalSpan& span, bool isWrite, bool bypassL2, double start);
    double HbmBusyCycles() const { return hbm_.BusyCycles(); }

private:
    double RequestedBytes(int64_t offset, int64_t bytes) const;
    bool TouchL2(size_t region, int64_t offset, int64_t bytes, bool isWrite);
    double Evict(double start);

    const ChipInfo& chip_;
    const Settings& settings_;
    const uint64_t l2Bytes_;  // usable
    const double readLatencyNs_;
    Channel hbm_;
    Channel l2_;
    Channel shifters_;  // in cycles of one core's unit, which realigns the bursts of both directions
    // For each 128-byte sector: twice the KiB that L2 had taken in at its last use, plus 1 if it is dirty.
    std::vector<std::unique_ptr<uint32_t[], void (*)(void*)>> lastUse_;
    std::vector<int64_t> regionBytes_;
    uint64_t filledBytes_ = 0;

    struct HeldWrite {
        uint64_t filledBytes;  // when it was made
        double bytes;
    };
    std::deque<HeldWrite> heldWrites_;  // oldest first
};

}  // namespace ascsim
