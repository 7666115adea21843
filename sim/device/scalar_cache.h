// Each core's scalar unit reaches global memory through its own cache, which nothing keeps coherent.
// Values go straight to memory here; what is kept is which lines the chip would hold, to report misuse.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>

#include "global_memory.h"

namespace ascsim {

class ScalarCaches {
public:
    static constexpr int64_t kLineBytes = 64;

    explicit ScalarCaches(GlobalMemory& memory) : memory_(memory) {}

    // Brings the span's line into the running core's cache. Returns whether it was a miss.
    bool Access(const GlobalSpan& span, bool isWrite, const Stamp& stamp);
    void NoteCopy(size_t region, int64_t begin, int64_t end, bool isWrite, const Stamp& stamp);
    // Writes back and drops the span's line, or all the running core's lines.
    void Flush(const std::optional<GlobalSpan>& span, const Stamp& stamp);

private:
    using Key = std::tuple<size_t, int64_t, uint16_t>;  // region, the line's offset, core

    struct Line {
        Stamp fetched;
        Stamp written;      // by this core's scalar unit
        Stamp overwritten;  // in memory, since the fetch
        int64_t dirtyBegin = INT64_MAX;
        int64_t dirtyEnd = 0;
    };

    GlobalMemory& memory_;
    std::map<Key, Line> lines_;
};

}  // namespace ascsim
