// What one launch cost and raised.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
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
    // Counts an alarm that was raised before, so that its message need not be worded again.
    bool RepeatAlarm(Check check, const Site& site, const Site& other);
    void AddAlarm(Check check, const Site& site, const Site& other, const std::string& message);
    LineCost& CostOf(const Stamp& stamp, std::vector<std::string> callers) {
        return lines_[{stamp.site.line, stamp.site.file, stamp.call, stamp.pipe, std::move(callers)}];
    }
    void PrintAlarms(const std::string& opType) const;
    std::string ToJson(const KernelLaunch& launch, const Settings& settings) const;

    double cycles = 0;
    std::array<double, kPipes> busyCycles = {};  // of the busiest core
    double hbmBusyCycles = 0;
    uint64_t globalBytes = 0;
    uint64_t instructions = 0;
    int tilingReads = 0;  // by one core
    int64_t unifiedBufferBytes = 0;
    std::set<std::string> syncs;
    std::vector<TraceEvent> trace;

private:
    struct AlarmRecord {
        std::string message;
        uint64_t count = 0;
    };

    std::map<std::tuple<int, const char*, const char*, Pipe, std::vector<std::string>>, LineCost> lines_;
    std::map<std::tuple<Check, int, int, std::string_view, std::string_view>, AlarmRecord> alarms_;
};

std::string CopyToJson(const ChipInfo& chip, const Settings& settings, uint64_t readBytes,
                       uint64_t writtenBytes);

}  // namespace ascsim
