#include "report.h"

#include <cstdio>

#include "json.h"
#include "memory_system.h"

namespace ascsim {
namespace {

uint64_t UserWorkspaceBytes(const KernelLaunch& launch) {
    const KernelArgument* workspace = launch.Workspace();
    const uint64_t system = launch.chip->systemWorkspaceBytes;
    return workspace != nullptr && workspace->bytes > system ? workspace->bytes - system : 0;
}

}  // namespace

bool Report::RepeatAlarm(Check check, const Site& site, const Site& other) {
    const auto known = alarms_.find({check, site.line, other.line, site.file, other.file});
    return known != alarms_.end() && ++known->second.count > 0;
}

void Report::AddAlarm(Check check, const Site& site, const Site& other, const std::string& message) {
    AlarmRecord& record = alarms_[{check, site.line, other.line, site.file, other.file}];
    if (record.count++ == 0) {
        record.message = message;
    }
}

void Report::PrintAlarms(const std::string& opType) const {
    for (const auto& [key, alarm] : alarms_) {
        if (std::get<Check>(key) != Check::kAutoSync) {
            std::fprintf(stderr, "%s: %s\n", opType.c_str(), alarm.message.c_str());
        }
    }
}

std::string Report::ToJson(const KernelLaunch& launch, const Settings& settings) const {
    const ChipInfo& chip = *launch.chip;
    const auto micros = [&](double count) { return count / chip.gigahertz / 1000; };
    Json json;
    json.Open('{').Member("op", launch.opType).Member("soc", chip.socName).Member("cores", launch.blockDim);
    json.Member("is_timed", chip.IsTimed());
    json.Member("tiling_key", launch.tilingKey).Member("instructions", instructions);
    json.Member("micros", micros(cycles) + settings.LaunchNs(launch.blockDim, tilingReads) / 1000)
        .Member("core_micros", micros(cycles));
    json.Member("gm_bytes", globalBytes).Member("workspace_bytes", UserWorkspaceBytes(launch));
    json.Member("memory_gb_per_s", chip.hbmGbPerSecond * settings.hbm_scale);
    json.Member("ub_bytes", unifiedBufferBytes).Key("busy_micros").Open('{');
    for (int pipe = 0; pipe < kPipes; ++pipe) {
        json.Member(NameOf(static_cast<Pipe>(pipe)), micros(busyCycles[pipe]));
    }
    json.Member("HBM", micros(hbmBusyCycles)).Close('}').Key("lines").Open('[');
    for (const auto& [key, cost] : lines_) {
        const auto& [line, file, call, pipe, callers] = key;
        json.Open('[').Value(Site(file, line)).Value(call).Value(pipe).Value(cost.calls);
        json.Value(micros(cost.cycles) / launch.blockDim)
            .Value(micros(cost.conflictCycles) / launch.blockDim)
            .Open('[');
        for (const std::string& caller : callers) {
            json.Value(caller);
        }
        json.Close(']').Close(']');
    }
    json.Close(']').Key("alarms").Open('[');
    for (const auto& [key, alarm] : alarms_) {
        json.Open('[').Value(std::get<Check>(key)).Value(alarm.message).Value(alarm.count).Close(']');
    }
    json.Close(']').Key("syncs").Open('[');
    for (const std::string& sync : syncs) {
        json.Value(sync);
    }
    json.Close(']').Key("events").Open('[');
    for (const auto& [stamp, start, end] : trace) {
        json.Open('[').Value(stamp.core).Value(stamp.pipe).Value(stamp.call).Value(stamp.site);
        json.Value(micros(start)).Value(micros(end)).Close(']');
    }
    return json.Close(']').Close('}').String();
}

// CANN's copy kernels are not simulated. This is the least that one could take: a load and a store that
// stream at the full rate, however short the runs of adjacent elements are.
std::string CopyToJson(const ChipInfo& chip, const Settings& settings, uint64_t readBytes,
                       uint64_t writtenBytes) {
    Report report;
    report.globalBytes = readBytes + writtenBytes;
    report.hbmBusyCycles =
        StreamNs(chip, settings, static_cast<double>(readBytes), static_cast<double>(writtenBytes)) *
        chip.gigahertz;
    report.cycles =
        report.hbmBusyCycles + (settings.read_latency_ns + settings.write_latency_ns) * chip.gigahertz;
    const KernelArgument workspace{"", ArgumentRole::kWorkspace, nullptr,
                                   chip.systemWorkspaceBytes + writtenBytes};
    return report.ToJson({"Contiguous", &chip, nullptr, {workspace}, chip.vectorCores, 0, false}, settings);
}

}  // namespace ascsim
