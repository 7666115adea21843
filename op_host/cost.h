// The speeds that planners reckon with, and their one estimate of a plan's time. All times are in core
// cycles, and follow the simulator's model (docs/cycle-model.md). They rank plans, and are never reported.
#pragma once

#include <algorithm>
#include <cstdint>

#include "planning.h"

namespace nk {

constexpr double kInstructionCycles = 22;     // of a vector instruction, besides one or more for each repeat
constexpr double kCallCycles = 14;            // scalar, for one call to Ascend C with the code around it
constexpr double kCopyLatency = 540;          // from asking for a short tile to having it
constexpr double kUnalignedBurstCycles = 43;  // for a burst that starts or ends inside a 32-byte block
constexpr double kSyncAllCycles = 1850;
constexpr double kCoreBytesPerCycle = 75;     // in and out together
constexpr double kCacheBytesPerCycle = 2800;  // L2's, shared by all cores

// CANN tells tiling neither the clock nor the memory's true rate, and gives one SocVersion for all of Atlas
// A2 and A3. The cores and the size of L2 tell them apart. The 950 is planned as a 910B1.
// This is the rate of reading.
inline double MemoryBytesPerCycle(const Chip& chip) {
    constexpr uint64_t kSmallCacheBytes = uint64_t{96} << 20;
    return chip.cores <= 40 && chip.cacheBytes <= kSmallCacheBytes ? 435 : 800;  // 910B4 : the others
}

// What memory moves for one burst: aligned requests of 128, 256 or 512 bytes. Bursts start `strideBytes`
// apart, so unless that is whole requests they straddle one more, on average.
inline double RequestedBytes(int64_t bytes, int64_t strideBytes) {
    const int64_t request = bytes <= 128 ? 128 : bytes <= 256 ? 256 : 512;
    const double overhead = request == 128 ? 1.09 : request == 256 ? 1.03 : 1;
    const int64_t step = strideBytes % request == 0 ? request : strideBytes & -strideBytes;
    return Real(RoundUp64(bytes, step) + request - step) * overhead;
}

// What a plan asks of its busiest core, but for the two totals.
struct Work {
    double tiles = 1;
    double vectorCycles = 0;
    double scalarCycles = 0;
    double coreBytes = 0;        // read and written
    double unalignedBursts = 0;  // read and written
    double serialCycles = 0;     // that nothing overlaps: set-up, SyncAll, round trips to the workspace
    double memoryBytes = 0;      // of all cores, to and from HBM
    double cachedBytes = 0;      // of all cores, read or written again and so served by L2
};

inline double EstimateCycles(const Work& work, const Chip& chip) {
    const double copying =
        std::max({work.memoryBytes / MemoryBytesPerCycle(chip), work.cachedBytes / kCacheBytesPerCycle,
                  work.coreBytes / kCoreBytesPerCycle, work.unalignedBursts * kUnalignedBurstCycles});
    // A tile is asked for one tile ahead, so a short one waits out the latency.
    const double computing = std::max({work.vectorCycles, work.scalarCycles, work.tiles * kCopyLatency});
    // Nothing overlaps the first tile's load or the last one's store, and the rest overlaps imperfectly.
    const double exposedShare = std::min(1.0, 1 / work.tiles + 0.1);
    return std::max(computing, copying) + exposedShare * std::min(computing, copying) + work.serialCycles;
}

}  // namespace nk
