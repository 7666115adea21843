#include "core.h"

#include "call_stack.h"
#include "chip.h"
#include "fault.h"

namespace ascsim {

Core::Core(Chip& owner, uint16_t number, UnifiedBuffer& memory)
    : chip(owner),
      settings(owner.settings),
      index(number),
      ub(memory),
      timeline(static_cast<size_t>(settings.run_ahead_instructions)),
      seenOfCores(owner.launch.blockDim) {
    ub.Forget();
}

void Core::RequireValid(const LocalRef& tensor, const Footprint& footprint, const char* operand,
                        int64_t alignment) {
    buffers.RequireHeld(tensor, operand);
    if (footprint.base % alignment != 0) {
        Refuse(Check::kAlignment, Text(operand, " is at byte ", footprint.base,
                                       " of the Unified Buffer, not a multiple of ", alignment));
    }
    const int64_t end = footprint.End();
    if (footprint.base < 0 || end > static_cast<int64_t>(chip.model.unifiedBufferBytes)) {
        Refuse(Check::kBounds, Text(operand, " covers bytes ", footprint.base, " to ", end,
                                    ", and the Unified Buffer has ", chip.model.unifiedBufferBytes));
    }
    if (footprint.base < tensor.begin || end > tensor.end) {
        Alarm(Check::kBounds,
              Text(operand, " covers bytes ", footprint.base, " to ", end,
                   " of the Unified Buffer, and its own buffer is ", tensor.begin, " to ", tensor.end));
    }
    if (!settings.timingOnly) {
        ub.Prepare(footprint.base, end);
    }
    chip.report.unifiedBufferBytes = std::max(chip.report.unifiedBufferBytes, end);
}

void Core::CheckAgainst(Pipe other, Pipe pipe, const LocalAccess& access) {
    const auto conflict = ordering.FindConflict(pipe, access, other);
    if (!conflict) {
        return;
    }
    const bool compilerAddsIt = settings.autoSync && (pipe == Pipe::kScalar || other == Pipe::kScalar ||
                                                      (pipe == Pipe::kVector && other == Pipe::kVector));
    const Stamp& earlier = conflict->earlier;
    const Check check = compilerAddsIt ? Check::kAutoSync : Check::kHazard;
    if (!chip.report.RepeatAlarm(check, site, earlier.site)) {
        AlarmUnordered(check,
                       Text(access.isWrite ? "writes" : "reads", " byte ", conflict->address,
                            " of the Unified Buffer on pipe ", pipe, ", and ", earlier.call, " at ",
                            earlier.site, conflict->earlierIsWrite ? " writes" : " reads", " it on pipe ",
                            other, ". Nothing orders them: missing ", SyncBetween(other, pipe)),
                       earlier);
    }
    if (compilerAddsIt && pipe == other) {
        Barrier(pipe);
    } else if (compilerAddsIt) {
        Handoff({other, pipe});
    }
}

Stamp Core::Issue(Pipe pipe, const LocalAccess* accesses, size_t count) {
    count = settings.ChecksOrder() || settings.autoSync ? count : 0;
    for (const LocalAccess* access = accesses; access != accesses + count; ++access) {
        for (int other = 0; other < kPipes; ++other) {
            CheckAgainst(static_cast<Pipe>(other), pipe, *access);
        }
    }
    const Stamp stamp{ordering.NextSerial(), site, call, index, pipe};
    for (const LocalAccess* access = accesses; access != accesses + count; ++access) {
        ordering.Record(stamp, *access);
    }
    if (stamp.serial == chip.sought.serial && index == chip.sought.core) {
        throw KernelFault(DescribeCallers(site));
    }
    ++chip.report.instructions;
    if (pipe != Pipe::kScalar) {
        SpendScalar(settings.issue_cycles);
    }
    return stamp;
}

bool Core::Follows(Pipe pipe, const Stamp& earlier) const {
    return earlier.core == index ? ordering.Follows(pipe, earlier)
                                 : earlier.serial <= seenOfCores[earlier.core][Index(earlier.pipe)];
}

void Core::EnterBlock(const void* address) {
    isFetching_ = fetchedBlocks_.insert(address).second;
    SpendScalar(settings.basic_block_cycles);
}

// Scalar cycles stand for instructions, and so also for the bytes of code that a first pass must fetch.
void Core::SpendScalar(double cycles) {
    const double start = timeline.Now();
    const double end = start + cycles * (isFetching_ ? 1 + settings.code_fetch_cycles : 1);
    timeline.Occupy(Pipe::kScalar, start, end, end);
}

void Core::Execute(const Stamp& stamp, double cycles) {
    const double start = timeline.Enqueue(stamp.pipe);
    Occupy(stamp, start, start + cycles, start + cycles);
}

void Core::Occupy(const Stamp& stamp, double start, double free, double landed, double conflictCycles) {
    // Copies overlap while in flight. Each is credited with the time that no earlier one covers.
    const double ownStart = std::max(start, timeline.Covered(stamp.pipe));
    const double ownEnd = std::max(ownStart, landed);
    timeline.Occupy(stamp.pipe, start, free, landed);
    if (settings.record) {
        LineCost& cost =
            chip.report.CostOf(stamp, settings.callers ? CallersOf(stamp.site) : std::vector<std::string>());
        ++cost.calls;
        cost.cycles += ownEnd - ownStart;
        cost.conflictCycles += conflictCycles;
    }
    if (settings.trace) {
        chip.report.trace.push_back({stamp, ownStart, ownEnd});
    }
}

Core::Flag Core::Raise(Event event) {
    SpendScalar(settings.sync_issue_cycles);
    timeline.Enqueue(event.source);
    const bool isScalar = event.source == Pipe::kScalar || event.target == Pipe::kScalar;
    const double delay = isScalar ? settings.scalar_flag_cycles : settings.flag_cycles;
    return {ordering.Release(event.source), timeline.Finished(event.source) + delay, site};
}

void Core::Lower(Event event, const Flag& flag) {
    SpendScalar(settings.sync_issue_cycles);
    timeline.Enqueue(event.target, flag.fires);
    ordering.Acquire(event.target, flag.clock);
}

void Core::Handoff(Event event) {
    Lower(event, Raise(event));
}

void Core::SetFlag(Event event, int64_t id, bool orders) {
    RequireField("the event id", id, kEventIds - 1);
    constexpr int kFirstSystemId = 6;
    if (id >= kFirstSystemId && !buffers.IsHandedOut(event, id)) {
        Alarm(Check::kEvent, Text("id ", id, " was picked by hand, and CANN reserves 6 and 7"));
    }
    std::optional<Flag>& flag = flags_[Index(event.source)][Index(event.target)][id];
    if (flag) {
        Alarm(Check::kEvent,
              Text("flag ", id, " of ", event, " is still set from ", flag->site, ": missing WaitFlag"),
              flag->site);
    }
    flag = Raise(event);
    flag->clock = orders ? flag->clock : Clock{};
}

void Core::WaitFlag(Event event, int64_t id, bool orders) {
    RequireField("the event id", id, kEventIds - 1);
    std::optional<Flag>& flag = flags_[Index(event.source)][Index(event.target)][id];
    if (!flag) {
        Alarm(Check::kDeadlock, Text("flag ", id, " of ", event, " is not set: missing SetFlag"));
        return;
    }
    flag->clock = orders ? flag->clock : Clock{};
    Lower(event, *flag);
    flag.reset();
}

void Core::Barrier(Pipe pipe) {
    SpendScalar(settings.sync_issue_cycles);
    if (pipe != Pipe::kAll) {
        timeline.Enqueue(pipe, timeline.Finished(pipe));
        ordering.Acquire(pipe, ordering.Release(pipe));
        return;
    }
    timeline.Enqueue(Pipe::kScalar, timeline.AllFinished() + settings.scalar_flag_cycles);
    for (int each = 0; each < kPipes; ++each) {
        ordering.Acquire(Pipe::kScalar, ordering.Release(static_cast<Pipe>(each)));
    }
}

void Core::Finish() {
    call = "the kernel's end";
    if (modes.isCounter) {
        site = modes.counterSite;
        Alarm(Check::kState, "counter mode is left on for the next kernel: missing SetMaskNorm");
    }
    if (modes.atomicAdd.type != Type::kOther) {
        site = modes.atomicSite;
        Alarm(Check::kState, "atomic add is left on for the next kernel: missing SetAtomicNone");
    }
    for (int pair = 0; pair < kPipes * kPipes; ++pair) {
        const Event event{static_cast<Pipe>(pair / kPipes), static_cast<Pipe>(pair % kPipes)};
        for (int id = 0; id < kEventIds; ++id) {
            if (const auto& flag = flags_[Index(event.source)][Index(event.target)][id]) {
                site = flag->site;
                Alarm(Check::kEvent,
                      Text("flag ", id, " of ", event, " is left set for the next kernel: missing WaitFlag"));
            }
        }
    }
}

}  // namespace ascsim
