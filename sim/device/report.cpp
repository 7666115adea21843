#include "report.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <sstream>

#include "c_api.h"

namespace ascsim {
namespace {

std::mutex logMutex;
std::optional<Settings> configured;
std::string launchLog;

// Writes JSON text, and puts the commas in.
class Json {
public:
    Json() {
        out_.imbue(std::locale::classic());
        out_.precision(12);
    }

    Json& Open(char bracket) {
        Separate() << bracket;
        needsComma_ = false;
        return *this;
    }
    Json& Close(char bracket) {
        out_ << bracket;
        needsComma_ = true;
        return *this;
    }
    Json& Key(const char* key) {
        Value(key).out_ << ':';
        needsComma_ = false;
        return *this;
    }

    template <typename T>
    Json& Value(const T& value) {
        if constexpr (std::is_arithmetic_v<T>) {
            Separate() << value;
        } else {
            Separate() << '"';
            for (const char letter : Text(value)) {
                out_ << (letter == '"' || letter == '\\' ? "\\" : "") << letter;
            }
            out_ << '"';
        }
        return *this;
    }

    template <typename T>
    Json& Member(const char* key, const T& value) {
        return Key(key).Value(value);
    }

    std::string String() const { return out_.str(); }

private:
    std::ostream& Separate() {
        out_ << (needsComma_ ? "," : "");
        needsComma_ = true;
        return out_;
    }

    std::ostringstream out_;
    bool needsComma_ = false;
};

uint64_t UserWorkspaceBytes(const KernelLaunch& launch) {
    for (const KernelArgument& argument : launch.arguments) {
        if (argument.role == ArgumentRole::kWorkspace && argument.bytes > launch.chip->systemWorkspaceBytes) {
            return argument.bytes - launch.chip->systemWorkspaceBytes;
        }
    }
    return 0;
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

std::string Report::ToJson(const KernelLaunch& launch, const ChipModel& chip,
                           const Settings& settings) const {
    const auto micros = [&](double count) { return count / chip.gigahertz / 1000; };
    Json json;
    json.Open('{')
        .Member("op", launch.opType)
        .Member("soc", chip.info.socName)
        .Member("cores", launch.blockDim);
    json.Member("tiling_key", launch.tilingKey).Member("instructions", instructions);
    json.Member("micros", micros(cycles) + settings.launch_ns / 1000).Member("core_micros", micros(cycles));
    json.Member("gm_bytes", globalBytes).Member("workspace_bytes", UserWorkspaceBytes(launch));
    json.Member("memory_gb_per_s", chip.hbmGbPerSecond * settings.hbm_scale);
    json.Member("ub_bytes", unifiedBufferBytes).Key("busy_micros").Open('{');
    for (int pipe = 0; pipe < kPipes; ++pipe) {
        json.Member(NameOf(static_cast<Pipe>(pipe)), micros(busyCycles[pipe]));
    }
    json.Member("HBM", micros(hbmBusyCycles)).Close('}').Key("lines").Open('[');
    for (const auto& [key, cost] : lines_) {
        const auto& [line, file, call, pipe] = key;
        json.Open('[').Value(Site(file, line)).Value(call).Value(pipe).Value(cost.calls);
        json.Value(micros(cost.cycles) / launch.blockDim)
            .Value(micros(cost.conflictCycles) / launch.blockDim);
        json.Close(']');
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

Settings CurrentSettings() {
    const std::lock_guard lock(logMutex);
    if (configured) {
        return *configured;
    }
    const char* text = std::getenv("ASCSIM_SETTINGS");
    return ParseSettings(text == nullptr ? "" : text);
}

void LogLaunch(std::string json) {
    const std::lock_guard lock(logMutex);
    launchLog = launchLog.empty() ? std::move(json) : std::move(launchLog) + "," + json;
}

}  // namespace ascsim

const char* ascsim_configure(const char* settings) {
    thread_local std::string error;
    try {
        const std::lock_guard lock(ascsim::logMutex);
        ascsim::configured =
            settings == nullptr ? std::nullopt : std::optional(ascsim::ParseSettings(settings));
        return nullptr;
    } catch (const std::invalid_argument& refusal) {
        error = refusal.what();
        return error.c_str();
    }
}

const char* ascsim_take_launches() {
    thread_local std::string taken;
    const std::lock_guard lock(ascsim::logMutex);
    taken = "[" + ascsim::launchLog + "]";
    ascsim::launchLog = std::string();
    return taken.c_str();
}

const char* ascsim_constants() {
    static const std::string kTable = [] {
        ascsim::Json json;
        json.Open('[');
#define ASCSIM_ROW(name, value, source) \
    json.Open('{').Member("name", #name).Member("value", value).Member("source", source).Close('}');
        ASCSIM_CONSTANTS(ASCSIM_ROW)
#undef ASCSIM_ROW
        return json.Close(']').String();
    }();
    return kTable.c_str();
}
