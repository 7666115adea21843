// Which instructions of one core are sure to finish before which others: a vector clock per pipe.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ascsim/engine.h"
#include "footprint.h"

namespace ascsim {

constexpr int kPipes = 4;

constexpr int Index(Pipe pipe) {
    return static_cast<int>(pipe);
}

// For each pipe, the serial number up to which its instructions are known to have finished.
using Clock = std::array<uint64_t, kPipes>;

inline void Join(Clock& clock, const Clock& other) {
    for (int pipe = 0; pipe < kPipes; ++pipe) {
        clock[pipe] = std::max(clock[pipe], other[pipe]);
    }
}

// One instruction. Serial 0 stands for none, and is before everything.
struct Stamp {
    uint64_t serial = 0;
    Site site = Site("", 0);
    const char* call = "";
    uint16_t core = 0;
    Pipe pipe = Pipe::kScalar;
};

struct LocalAccess {
    Footprint footprint;
    bool isWrite;
};

struct LocalConflict {
    Stamp earlier;
    bool earlierIsWrite;
    int64_t address;
};

// The sync that would order work on `first` before work on `then`, as a kernel spells it.
std::string SyncBetween(Pipe first, Pipe then);

class Ordering {
public:
    uint64_t NextSerial() { return ++serial_; }

    // What a flag set on `pipe` now would vouch for, and the effect of waiting for one.
    Clock Release(Pipe pipe) const;
    void Acquire(Pipe pipe, const Clock& clock) { Join(known_[Index(pipe)], clock); }

    // Whether an instruction issued now on `pipe` runs after `earlier`, of the same core.
    bool Follows(Pipe pipe, const Stamp& earlier) const {
        return earlier.serial <= Known(pipe, earlier.pipe);
    }

    // The latest access by `other` that conflicts with this one and is not ordered before it.
    std::optional<LocalConflict> FindConflict(Pipe pipe, const LocalAccess& access, Pipe other) const;
    void Record(const Stamp& stamp, const LocalAccess& access);

private:
    struct Entry {
        Stamp stamp;
        LocalAccess access;
        int64_t end;
    };

    uint64_t Known(Pipe pipe, Pipe other) const;
    void Compact(Pipe pipe);

    uint64_t serial_ = 0;
    std::array<Clock, kPipes> known_ = {};
    std::array<std::vector<Entry>, kPipes> history_;  // in serial order
    std::array<size_t, kPipes> compactedSize_ = {};
};

}  // namespace ascsim
