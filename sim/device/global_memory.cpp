#include "global_memory.h"

#include <algorithm>
#include <cstring>

#include "chip.h"
#include "fault.h"

namespace ascsim {
namespace {

const char* VerbOf(GlobalUse use) {
    return use == GlobalUse::kRead ? "reads" : use == GlobalUse::kWrite ? "writes" : "adds atomically to";
}

bool AliasesInput(const KernelLaunch& launch, const KernelArgument& output) {
    return std::any_of(launch.arguments.begin(), launch.arguments.end(), [&](const KernelArgument& input) {
        return input.role == ArgumentRole::kInput && input.data < output.data + output.bytes &&
               output.data < input.data + input.bytes;
    });
}

}  // namespace

GlobalMemory::GlobalMemory(const KernelLaunch& launch, MemorySystem& timing, bool poisons) {
    for (const KernelArgument& argument : launch.arguments) {
        const bool isWorkspace = argument.role == ArgumentRole::kWorkspace;
        const bool isWritable =
            argument.role != ArgumentRole::kInput && argument.role != ArgumentRole::kTiling;
        if (argument.data == nullptr) {
            continue;
        }
        // The system's part of the workspace is not the kernel's, so it is no part of the region.
        const uint64_t skipped = isWorkspace ? launch.chip->systemWorkspaceBytes : 0;
        const auto bytes = static_cast<int64_t>(argument.bytes - std::min(skipped, argument.bytes));
        Region region{isWorkspace ? "the user workspace" : argument.name,
                      argument.data + skipped,
                      bytes,
                      isWritable,
                      isWorkspace,
                      {}};
        if (isWritable) {
            const bool hasValues = argument.role == ArgumentRole::kInPlace || AliasesInput(launch, argument);
            if (poisons && !hasValues && bytes > 0) {
                std::memset(region.data, kPoison, bytes);
            }
            region.segments[0].taint = hasValues ? kClean : kNeverWritten;
            region.segments[bytes].taint = kClean;
        }
        regions_.push_back(std::move(region));
        timing.AddRegion(bytes);
    }
}

GlobalSpan GlobalMemory::Locate(const GlobalRef& at, int64_t count, int64_t bytes, int64_t pitch,
                                bool isWrite, bool mayOverrun) const {
    const int64_t reach = (count - 1) * pitch + bytes;
    const auto offsetIn = [](const Region& region, uintptr_t address) {
        return static_cast<int64_t>(address - reinterpret_cast<uintptr_t>(region.data));
    };
    // Arguments may overlap or abut, so several can hold the origin: prefer one that the span fits,
    // and then a writable one, whose accesses are tracked.
    const Region* best = nullptr;
    int bestRank = -1;
    for (const Region& region : regions_) {
        const int64_t origin = offsetIn(region, at.origin);
        const int64_t offset = offsetIn(region, at.address);
        const bool fits = offset >= 0 && offset <= region.bytes - reach;
        const int rank = (origin < region.bytes ? 4 : 0) + (fits ? 2 : 0) + (region.isWritable ? 1 : 0);
        if (origin >= 0 && origin <= region.bytes && rank > bestRank) {
            best = &region;
            bestRank = rank;
        }
    }
    if (best == nullptr) {
        Refuse(Check::kBounds, at.origin == 0
                                   ? "the GlobalTensor is null: an absent operand, or no SetGlobalBuffer"
                                   : "the GlobalTensor lies in no input, output or user workspace (the first "
                                     "16 MiB of the workspace are the system's: see GetUserWorkspace)");
    }
    const int64_t offset = offsetIn(*best, at.address);
    if (offset < 0 || offset > best->bytes - reach) {
        const std::string reason = Text(isWrite ? "writes" : "reads", " bytes ", offset, " to ",
                                        offset + reach, " of ", best->name, ", which has ", best->bytes);
        if (!mayOverrun || offset < 0) {
            Refuse(Check::kBounds, reason);
        }
        Alarm(Check::kBounds, reason);
    }
    if (isWrite && !best->isWritable) {
        Refuse(Check::kBounds, Text("writes to ", best->name, ", which is an input"));
    }
    return {static_cast<size_t>(best - regions_.data()), offset, count, bytes, pitch};
}

GlobalMemory::Segments::iterator GlobalMemory::SplitAt(Segments& segments, int64_t offset) {
    const auto after = segments.upper_bound(offset);
    const auto holder = std::prev(after);
    return holder->first == offset ? holder : segments.emplace_hint(after, offset, holder->second);
}

void GlobalMemory::Order(size_t region, int64_t begin, int64_t end, GlobalUse use, const Stamp& stamp) {
    if (!IsWritable(region)) {
        return;
    }
    const Core& core = RunningCore();
    Segments& segments = regions_[region].segments;
    const auto last = SplitAt(segments, end);
    for (auto at = SplitAt(segments, begin); at != last; ++at) {
        Segment& segment = at->second;
        const auto require = [&](const Stamp& earlier, GlobalUse earlierUse) {
            if (!core.Follows(stamp.pipe, earlier)) {
                const std::string sync =
                    earlier.core == stamp.core ? SyncBetween(earlier.pipe, stamp.pipe) : "SyncAll";
                AlarmUnordered(Check::kHazard,
                               Text(VerbOf(use), " byte ", at->first, " of ", Name(region), " on pipe ",
                                    stamp.pipe, ", and ", earlier.call, " at ", earlier.site, " ",
                                    VerbOf(earlierUse), " it on pipe ", earlier.pipe, " of core ",
                                    earlier.core, ". Nothing orders them: missing ", sync),
                               earlier);
            }
        };
        const auto requireAll = [&](const Witnesses& witnesses, GlobalUse earlierUse) {
            if (use != earlierUse) {
                require(witnesses.latest, earlierUse);
                require(witnesses.other, earlierUse);
            }
        };
        require(segment.write, GlobalUse::kWrite);
        requireAll(segment.copyReads, GlobalUse::kRead);
        requireAll(segment.scalarReads, GlobalUse::kRead);
        requireAll(segment.atomics, GlobalUse::kAtomic);

        if (use == GlobalUse::kWrite) {
            segment = {segment.taint, stamp, {}, {}, {}};
            continue;
        }
        Witnesses& witnesses = use == GlobalUse::kAtomic     ? segment.atomics
                               : stamp.pipe == Pipe::kScalar ? segment.scalarReads
                                                             : segment.copyReads;
        if (witnesses.latest.core != stamp.core && !core.Follows(stamp.pipe, witnesses.latest)) {
            witnesses.other = witnesses.latest;
        }
        witnesses.latest = stamp;
    }
}

void GlobalMemory::LoadTaint(size_t region, int64_t begin, int64_t end, Taint* taint) {
    if (!IsWritable(region)) {
        std::memset(taint, kClean, end - begin);
        return;
    }
    Core& core = RunningCore();
    const Segments& segments = regions_[region].segments;
    for (auto at = std::prev(segments.upper_bound(begin)); at->first < end; ++at) {
        Taint value = at->second.taint;
        if (value == kNeverWritten) {
            value = core.chip.origins.Add(
                "global memory that no core had written (is a SyncAll missing?), read", core.site);
        }
        const int64_t from = std::max(begin, at->first);
        std::memset(taint + (from - begin), value, std::min(end, std::next(at)->first) - from);
    }
}

void GlobalMemory::StoreTaint(size_t region, int64_t begin, int64_t end, const Taint* taint) {
    Region& target = regions_[region];
    for (int64_t from = begin, to = end; from < end; from = to) {
        Taint value = kClean;
        if (taint != nullptr) {
            value = taint[from - begin];
            for (to = from + 1; to < end && taint[to - begin] == value;) {
                ++to;
            }
        }
        if (value != kClean && !target.isWorkspace) {
            Alarm(Check::kUnwritten, Text("byte ", from, " of ", target.name, " depends on ",
                                          RunningCore().chip.origins.Describe(value)));
            value = kClean;
        }
        const auto last = SplitAt(target.segments, to);
        for (auto at = SplitAt(target.segments, from); at != last; ++at) {
            at->second.taint = value;
        }
    }
}

std::string GlobalMemory::FindUnwrittenOutput() const {
    for (const Region& region : regions_) {
        for (auto at = region.segments.begin(); !region.isWorkspace && at != region.segments.end(); ++at) {
            if (at->second.taint != kClean) {
                return Text("no core wrote bytes ", at->first, " to ", std::next(at)->first, " of ",
                            region.name);
            }
        }
    }
    return {};
}

}  // namespace ascsim
