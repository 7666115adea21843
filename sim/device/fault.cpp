#include "fault.h"

#include <iterator>

#include "call_stack.h"
#include "chip.h"

namespace ascsim {
namespace {

std::string Blame(Check check, const std::string& reason) {
    const Core& core = RunningCore();
    return Text(core.site, ": ", check, " on core ", core.index, ": ", core.call, ": ", reason);
}

}  // namespace

const char* NameOf(Check check) {
    constexpr const char* kNames[] = {"bounds", "alignment",    "field",     "dtype",   "overlap",
                                      "hazard", "scalar-cache", "unwritten", "event",   "queue",
                                      "state",  "deadlock",     "launch",    "warning", "auto-sync"};
    static_assert(std::size(kNames) == static_cast<size_t>(Check::kAutoSync) + 1);
    return kNames[static_cast<int>(check)];
}

const char* NameOf(Pipe pipe) {
    constexpr const char* kNames[] = {"S", "V", "MTE2", "MTE3", "ALL"};
    return kNames[static_cast<int>(pipe)];
}

const char* NameOf(Type type) {
    constexpr const char* kNames[] = {"this type", "int8_t",     "int16_t", "int32_t",
                                      "half",      "bfloat16_t", "float"};
    return kNames[static_cast<int>(type)];
}

std::string NameOf(Event event) {
    return Text(event.source, "_", event.target);
}

std::string NameOf(const Site& site) {
    const std::string path = site.file;
    return Text(path.substr(path.rfind('/') + 1), ":", site.line);
}

void Refuse(Check check, const std::string& reason) {
    const Core& core = RunningCore();
    throw KernelFault(Blame(check, reason) + DescribeCallers(core.site));
}

std::string DescribeCallers(const Site& site) {
    constexpr size_t kMostShown = 5;
    const std::vector<std::string> callers = CallersOf(site);
    std::string text;
    for (size_t depth = 0; depth < std::min(callers.size(), kMostShown); ++depth) {
        text += (depth == 0 ? Text("\n  ", site, " is called from ") : ", from ") + callers[depth];
    }
    return text;
}

void AlarmUnordered(Check check, const std::string& reason, const Stamp& earlier) {
    Core& core = RunningCore();
    if (check == Check::kHazard && !core.settings.keepGoing) {
        core.chip.unordered = earlier;
    }
    Alarm(check, reason, earlier.site);
}

void Alarm(Check check, const std::string& reason, const Site& other) {
    Core& core = RunningCore();
    if (!core.settings.keepGoing && check != Check::kAutoSync) {
        Refuse(check, reason);
    }
    core.chip.report.AddAlarm(check, core.site, other, Blame(check, reason));
}

void Warn(Check check, const std::string& reason, const Site& other) {
    Core& core = RunningCore();
    if (core.site.isStrict) {
        Alarm(check, reason, other);
    } else if (!core.chip.report.RepeatAlarm(Check::kWarning, core.site, other)) {
        core.chip.report.AddAlarm(Check::kWarning, core.site, other, Blame(Check::kWarning, reason));
    }
}

}  // namespace ascsim
