// What one launch cost and raised, and the process-wide log that Python reads.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "fault.h"
#include "launch.h"
#include "model.h"
#include "ordering.h"

namespace ascsim {

struct LineCost {
    uint64_t calls = 0;
    double cycles = 0;
    double conflictCycles = 0;
};

struct TraceEvent {
    Stamp stamp;
    double start;
    double end;
};

class Report {
public:
    void AddAlarm(Check check, const Site& site, const Site& other, const std::string& message);
    LineCost& CostOf(const Stamp& stamp) {
        return lines_[{stamp.site.line, stamp.site.file, stamp.call, stamp.pipe}];
    }
    void PrintAlarms(const std::string& opType) const;
    std::string ToJson(const KernelLaunch& launch, const ChipModel& chip, const Settings& settings) const;

    double cycles = 0;
    std::array<double, kPipes> busyCycles = {};  // of the busiest core
    double hbmBusyCycles = 0;
    uint64_t globalBytes = 0;
    uint64_t instructions = 0;
    int64_t unifiedBufferBytes = 0;
    std::set<std::string> syncs;
    std::vector<TraceEvent> trace;

private:
    struct AlarmRecord {
        std::string message;
        uint64_t count = 0;
    };

    std::map<std::tuple<int, const char*, const char*, Pipe>, LineCost> lines_;
    std::map<std::tuple<Check, std::string, std::string>, AlarmRecord> alarms_;
};

// The settings given to ascsim_configure, or else those in the environment's ASCSIM_SETTINGS.
Settings CurrentSettings();
void LogLaunch(std::string json);

}  // namespace ascsim

#pragma GCC visibility push(default)
extern "C" {

// Replaces the settings ("name=value,..."; null for the environment's). Returns null, or why it did not.
const char* ascsim_configure(const char* settings);

// The launches recorded since the last call, as a JSON array. Valid until this thread calls it again.
const char* ascsim_take_launches();

// The cycle model's constants as a JSON array of {name, value, source}.
const char* ascsim_constants();
}
#pragma GCC visibility pop
