#include "memory_system.h"

#include <algorithm>
#include <new>
#include <utility>

namespace ascsim {
namespace {

constexpr int64_t kSectorBytes = 128;

double UsableL2Bytes(const ChipInfo& chip, const Settings& settings) {
    return static_cast<double>(chip.l2Bytes) * settings.l2_usable_share;
}

// The traffic that L2 takes in before it must write back. In a step it has no room: each write pushes out an
// earlier kernel's.
double FreeL2Bytes(const ChipInfo& chip, const Settings& settings) {
    return settings.timedAlone ? UsableL2Bytes(chip, settings) : 0;
}

}  // namespace

double StreamNs(const ChipInfo& chip, const Settings& settings, double readBytes, double writtenBytes) {
    const double evictedShare =
        std::max(0.0, 1 - FreeL2Bytes(chip, settings) / std::max(1.0, readBytes + writtenBytes));
    return (readBytes + writtenBytes * evictedShare * settings.write_back_cost) /
           (chip.hbmGbPerSecond * settings.hbm_scale);
}

double Channel::Book(double start, double bytes, double coreRate) {
    totalBytes_ += bytes;
    double now = start;
    for (auto number = static_cast<uint32_t>(start / kSliceCycles); bytes > 0; ++number) {
        Slice& slice = slices_[number % kSlices];
        if (slice.number != number) {
            slice = {number, 0};
        }
        const double sliceEnd = (number + 1.0) * kSliceCycles;
        const double room = std::max(0.0, bytesPerCycle_ * kSliceCycles - slice.booked);
        const double moved = std::min({bytes, room, (sliceEnd - now) * coreRate});
        slice.booked += static_cast<float>(moved);
        bytes -= moved;
        now = bytes > 0 ? sliceEnd : now + moved / coreRate;
    }
    return now;
}

MemorySystem::MemorySystem(const ChipInfo& chip, const Settings& settings, uint32_t cores)
    : chip_(chip),
      settings_(settings),
      l2Bytes_(static_cast<uint64_t>(UsableL2Bytes(chip, settings))),
      readLatencyNs_(settings.read_latency_ns + settings.read_queueing_ns * cores),
      hbm_(chip.hbmGbPerSecond * settings.hbm_scale / chip.gigahertz),
      l2_(settings.l2_gb_per_s / chip.gigahertz),
      shifters_(cores) {}

void MemorySystem::AddRegion(int64_t bytes) {
    // calloc, because it leaves the pages of a large, sparsely used argument untouched.
    void* sectors = std::calloc(bytes / kSectorBytes + 1, sizeof(uint32_t));
    if (sectors == nullptr) {
        throw std::bad_alloc();
    }
    regionBytes_.push_back(bytes);
    lastUse_.emplace_back(static_cast<uint32_t*>(sectors), std::free);
}

// A burst is served in aligned requests of 128, 256 or 512 bytes, whichever its length rounds up to.
double MemorySystem::RequestedBytes(int64_t offset, int64_t bytes) const {
    const int64_t request = bytes <= 128 ? 128 : bytes <= 256 ? 256 : 512;
    const double overhead = request == 128   ? settings_.request_128_overhead
                            : request == 256 ? settings_.request_256_overhead
                                             : 1;
    const int64_t requests = (offset + bytes - 1) / request - offset / request + 1;
    return static_cast<double>(requests * request) * overhead;
}

// A read hits if all its sectors were used within the last L2-ful of traffic. A write must find them
// dirty as well: the first write to a sector is charged for its write-back.
bool MemorySystem::TouchL2(size_t region, int64_t offset, int64_t bytes, bool isWrite) {
    const auto now = static_cast<uint32_t>(filledBytes_ / 1024 + 1);
    const int64_t end = std::min(offset + bytes, regionBytes_[region]);
    bool isHit = true;
    for (int64_t sector = offset / kSectorBytes; sector * kSectorBytes < end; ++sector) {
        uint32_t& use = lastUse_[region][sector];
        const bool isResident = use != 0 && now - use / 2 < l2Bytes_ / 1024;
        const bool isDirty = isResident && use % 2 != 0;
        isHit = isHit && (isWrite ? isDirty : isResident);
        filledBytes_ += isResident ? 0 : kSectorBytes;
        use = 2 * now + (isWrite || isDirty ? 1 : 0);
    }
    return isHit;
}

// Writes back what later traffic has pushed out of L2, and returns when the room is free.
double MemorySystem::Evict(double start) {
    const auto room = static_cast<uint64_t>(FreeL2Bytes(chip_, settings_));
    double bytes = 0;
    while (!heldWrites_.empty() && filledBytes_ - heldWrites_.front().filledBytes >= room) {
        bytes += heldWrites_.front().bytes;
        heldWrites_.pop_front();
    }
    return hbm_.Book(start, bytes * settings_.write_back_cost, settings_.l2_gb_per_s / chip_.gigahertz);
}

MemorySystem::Timing MemorySystem::Transfer(const GlobalSpan& span, bool isWrite, bool bypassL2,
                                            double start) {
    double hbmBytes = 0;
    double l2Bytes = 0;
    double unalignedBursts = 0;
    for (int64_t burst = 0; burst < span.count; ++burst) {
        const int64_t offset = span.offset + burst * span.pitch;
        const bool isHit = !bypassL2 && TouchL2(span.region, offset, span.bytes, isWrite);
        (isHit ? l2Bytes : hbmBytes) += RequestedBytes(offset, span.bytes);
        unalignedBursts += (offset | span.bytes) % kBlockBytes != 0 ? 1 : 0;
    }
    if (isWrite && !bypassL2 && hbmBytes > 0) {
        heldWrites_.push_back({filledBytes_, hbmBytes});
        l2Bytes += std::exchange(hbmBytes, 0);
    }
    // Only reads that hit in L2 reach a core's peak rate.
    const double peak = isWrite ? chip_.coreOutGbPerSecond : chip_.coreInGbPerSecond;
    const double coreRate = peak * settings_.core_rate_share / chip_.gigahertz;
    const double fetched = hbm_.Book(Evict(start), hbmBytes, coreRate);
    const double moved = l2_.Book(fetched, l2Bytes, isWrite ? coreRate : peak / chip_.gigahertz);
    const double shifted =
        shifters_.Book(start, unalignedBursts * settings_.unaligned_burst_ns * chip_.gigahertz, 1);
    const double readLatency = hbmBytes > 0 ? readLatencyNs_ : settings_.l2_read_latency_ns;
    const double free = std::max({moved, shifted, start + settings_.copy_interval_cycles});
    return {free, free + (isWrite ? settings_.write_latency_ns : readLatency) * chip_.gigahertz};
}

}  // namespace ascsim
