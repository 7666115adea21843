#include "ordering.h"

#include <set>

#include "fault.h"

namespace ascsim {

std::string SyncBetween(Pipe first, Pipe then) {
    return first == then ? Text("PipeBarrier<PIPE_", first, ">")
                         : Text("SetFlag and WaitFlag of HardEvent::", Event{first, then});
}

uint64_t Ordering::Known(Pipe pipe, Pipe other) const {
    if (pipe == Pipe::kScalar && other == Pipe::kScalar) {
        return serial_;
    }
    // The scalar pipe issues every instruction, so whatever it has waited for is before all later ones.
    return std::max(known_[Index(pipe)][Index(other)], known_[Index(Pipe::kScalar)][Index(other)]);
}

Clock Ordering::Release(Pipe pipe) const {
    Clock clock = known_[Index(pipe)];
    Join(clock, known_[Index(Pipe::kScalar)]);
    clock[Index(pipe)] = serial_;
    return clock;
}

std::optional<LocalConflict> Ordering::FindConflict(Pipe pipe, const LocalAccess& access, Pipe other) const {
    const uint64_t finished = Known(pipe, other);
    const int64_t end = access.footprint.End();
    const std::vector<Entry>& entries = history_[Index(other)];
    for (auto entry = entries.rbegin(); entry != entries.rend() && entry->stamp.serial > finished; ++entry) {
        const bool isNear = entry->access.footprint.base < end && access.footprint.base < entry->end;
        if (isNear && (access.isWrite || entry->access.isWrite)) {
            if (const auto address = FirstSharedByte(entry->access.footprint, access.footprint)) {
                return LocalConflict{entry->stamp, entry->access.isWrite, *address};
            }
        }
    }
    return std::nullopt;
}

void Ordering::Record(const Stamp& stamp, const LocalAccess& access) {
    // The scalar unit has its value before it issues anything later, so no write can overtake its read.
    if (stamp.pipe == Pipe::kScalar && !access.isWrite) {
        return;
    }
    constexpr size_t kSlack = 64;
    const int pipe = Index(stamp.pipe);
    history_[pipe].push_back({stamp, access, access.footprint.End()});
    if (history_[pipe].size() > 2 * compactedSize_[pipe] + kSlack) {
        Compact(stamp.pipe);
    }
}

// Whatever follows an access also follows the earlier ones of its pipe, so of equal accesses only the
// latest matters. That bounds the history by the kernel's distinct operands, however long it runs.
void Ordering::Compact(Pipe pipe) {
    const auto less = [](const LocalAccess* a, const LocalAccess* b) {
        return a->isWrite != b->isWrite ? b->isWrite : a->footprint.Key() < b->footprint.Key();
    };
    std::set<const LocalAccess*, decltype(less)> seen(less);
    std::vector<Entry>& entries = history_[Index(pipe)];
    std::vector<Entry> kept;
    kept.reserve(entries.size());
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
        if (seen.insert(&entry->access).second) {
            kept.push_back(*entry);
        }
    }
    entries.assign(kept.rbegin(), kept.rend());
    compactedSize_[Index(pipe)] = entries.size();
}

}  // namespace ascsim
