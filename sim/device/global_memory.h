// The kernel's arguments: what may be touched, what has been written, and by whom.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "launch.h"
#include "memory_system.h"
#include "ordering.h"
#include "unified_buffer.h"

namespace ascsim {

enum class GlobalUse : uint8_t { kRead, kWrite, kAtomic };

class GlobalMemory {
public:
    // Poisons the outputs and the workspace.
    GlobalMemory(const KernelLaunch& launch, MemorySystem& timing, bool poisons);

    // Refuses a span that leaves its argument, and a write to an input. With `mayOverrun`, a span that
    // runs past the end is an alarm instead, and the caller must stop at Bytes().
    GlobalSpan Locate(const GlobalRef& at, int64_t count, int64_t bytes, int64_t pitch, bool isWrite,
                      bool mayOverrun = false) const;
    int64_t Bytes(size_t region) const { return regions_[region].bytes; }
    uint8_t* Data(size_t region) const { return regions_[region].data; }
    bool IsWritable(size_t region) const { return regions_[region].isWritable; }
    const std::string& Name(size_t region) const { return regions_[region].name; }

    // Checks one run of bytes against every earlier access to it by any core, and records it.
    void Order(size_t region, int64_t begin, int64_t end, GlobalUse use, const Stamp& stamp);
    // A cache line's write-back, which may reach past the end of the argument.
    void OrderLine(size_t region, int64_t begin, int64_t bytes, const Stamp& stamp) {
        Order(region, begin, std::min(begin + bytes, regions_[region].bytes), GlobalUse::kWrite, stamp);
    }

    void LoadTaint(size_t region, int64_t begin, int64_t end, Taint* taint);
    // The workspace carries taint; an output refuses it. Null stands for all clean.
    void StoreTaint(size_t region, int64_t begin, int64_t end, const Taint* taint);

    // Describes the first output bytes that no core wrote; empty if there are none.
    std::string FindUnwrittenOutput() const;

private:
    // The latest access of a kind, and one by another core that is not known to precede it.
    struct Witnesses {
        Stamp latest;
        Stamp other;
    };

    // Bytes with one history, up to the next segment.
    struct Segment {
        Taint taint = kNeverWritten;
        Stamp write;
        Witnesses copyReads;
        Witnesses scalarReads;
        Witnesses atomics;
    };
    using Segments = std::map<int64_t, Segment>;

    struct Region {
        std::string name;
        uint8_t* data;
        int64_t bytes;
        bool isWritable;
        bool isWorkspace;
        Segments segments;  // only if writable; the last one is a sentinel at `bytes`
    };

    static Segments::iterator SplitAt(Segments& segments, int64_t offset);

    std::vector<Region> regions_;
};

}  // namespace ascsim
