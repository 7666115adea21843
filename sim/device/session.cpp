#include "session.h"

#include <cmath>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>

#include "c_api.h"
#include "json.h"
#include "memory_system.h"

namespace ascsim {
namespace {

std::mutex sessionMutex;
std::optional<Settings> configured;
std::map<std::string, std::string> logs;

thread_local std::optional<Settings> threadSettings;
thread_local const ChipInfo* threadChip = nullptr;

std::optional<Settings> ParseUnlessNull(const char* text) {
    return text == nullptr ? std::nullopt : std::optional(ParseSettings(text));
}

template <typename Action>
const char* RefusalOf(Action&& action) {
    thread_local std::string error;
    try {
        action();
        return nullptr;
    } catch (const std::invalid_argument& refusal) {
        error = refusal.what();
        return error.c_str();
    }
}

}  // namespace

std::mutex& SessionMutex() {
    return sessionMutex;
}

const ChipInfo* ThreadChip() {
    return threadChip;
}

Settings CurrentSettings() {
    const std::lock_guard lock(sessionMutex);
    if (const auto& chosen = threadSettings ? threadSettings : configured) {
        return *chosen;
    }
    const char* text = std::getenv("ASCSIM_SETTINGS");
    return ParseSettings(text == nullptr ? "" : text);
}

void LogLaunch(const Settings& settings, const std::string& json) {
    const std::lock_guard lock(sessionMutex);
    std::istringstream names(settings.logs);
    do {
        std::string name;
        names >> name;
        std::string& log = logs[name];
        log += (log.empty() ? "" : ",") + json;
    } while (!names.eof());
}

}  // namespace ascsim

const char* ascsim_configure(const char* settings) {
    using namespace ascsim;
    return RefusalOf([&] {
        const std::lock_guard lock(sessionMutex);
        configured = ParseUnlessNull(settings);
    });
}

const char* ascsim_configure_thread(const char* soc, const char* settings) {
    using namespace ascsim;
    return RefusalOf([&] {
        const ChipInfo* chip = soc == nullptr ? nullptr : &FindChip(soc);
        threadSettings = ParseUnlessNull(settings);
        threadChip = chip;
    });
}

const char* ascsim_take_log(const char* name) {
    thread_local std::string taken;
    const std::lock_guard lock(ascsim::sessionMutex);
    const auto log = ascsim::logs.extract(name);
    taken = "[" + (log ? log.mapped() : "") + "]";
    return taken.c_str();
}

const char* ascsim_take_launches() {
    return ascsim_take_log("");
}

const char* ascsim_floor_micros(const char* soc, double readBytes, double writtenBytes, double* micros) {
    using namespace ascsim;
    return RefusalOf([&] {
        const ChipInfo& chip = FindChip(soc);
        const Settings settings = CurrentSettings();
        const double ns =
            settings.LaunchNs(chip.vectorCores) + StreamNs(chip, settings, readBytes, writtenBytes);
        *micros = chip.IsTimed() ? ns / 1000 : NAN;
    });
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
