#include "scalar_cache.h"

#include <algorithm>

#include "fault.h"

namespace ascsim {

void ScalarCaches::NoteCopy(size_t region, int64_t begin, int64_t end, bool isWrite, const Stamp& stamp) {
    const auto last = lines_.lower_bound({region, end, 0});
    for (auto at = lines_.lower_bound({region, begin - begin % kLineBytes, 0}); at != last; ++at) {
        Line& line = at->second;
        if (stamp.pipe == Pipe::kScalar && std::get<2>(at->first) == stamp.core) {
            continue;
        }
        // A dirty line goes back whole, so it undoes a write to any of its bytes.
        if (line.written.serial != 0 && (isWrite || (begin < line.dirtyEnd && line.dirtyBegin < end))) {
            Alarm(Check::kScalarCache,
                  Text(isWrite ? "writes" : "reads", " the 64-byte line at byte ", std::get<1>(at->first),
                       " of ", memory_.Name(region), ", which SetValue at ", line.written.site,
                       " left in the scalar cache of core ", line.written.core,
                       ". Missing DataCacheCleanAndInvalid; cores must not share a line"),
                  line.written.site);
        }
        if (isWrite) {
            line.overwritten = stamp;
        }
    }
}

bool ScalarCaches::Access(const GlobalSpan& span, bool isWrite, const Stamp& stamp) {
    const int64_t end = span.offset + span.bytes;
    NoteCopy(span.region, span.offset, end, isWrite, stamp);
    const auto [at, isMiss] =
        lines_.try_emplace({span.region, span.offset - span.offset % kLineBytes, stamp.core});
    Line& line = at->second;
    if (isMiss) {
        line.fetched = stamp;
    } else if (line.overwritten.serial != 0) {
        Alarm(Check::kScalarCache,
              Text("byte ", span.offset, " of ", memory_.Name(span.region), " is in a line cached at ",
                   line.fetched.site, " and since written by ", line.overwritten.call, " at ",
                   line.overwritten.site, " on core ", line.overwritten.core,
                   ". Missing DataCacheCleanAndInvalid"),
              line.overwritten.site);
    }
    if (isWrite) {
        line.written = stamp;
        line.dirtyBegin = std::min(line.dirtyBegin, span.offset);
        line.dirtyEnd = std::max(line.dirtyEnd, end);
        memory_.OrderLine(span.region, std::get<1>(at->first), kLineBytes, stamp);
    } else {
        memory_.Order(span.region, span.offset, end, GlobalUse::kRead, stamp);
    }
    return isMiss;
}

void ScalarCaches::Flush(const std::optional<GlobalSpan>& span, const Stamp& stamp) {
    auto at = lines_.begin();
    auto last = lines_.end();
    if (span) {
        std::tie(at, last) =
            lines_.equal_range({span->region, span->offset - span->offset % kLineBytes, stamp.core});
    }
    while (at != last) {
        const auto [region, offset, core] = at->first;
        if (core == stamp.core && at->second.written.serial != 0) {
            memory_.OrderLine(region, offset, kLineBytes, stamp);
        }
        at = core == stamp.core ? lines_.erase(at) : std::next(at);
    }
}

}  // namespace ascsim
