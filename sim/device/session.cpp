#include "session.h"

#include <cstdlib>
#include <mutex>
#include <optional>

#include "c_api.h"
#include "json.h"

namespace ascsim {
namespace {

std::mutex sessionMutex;
std::optional<Settings> configured;
std::string launchLog;

}  // namespace

std::mutex& SessionMutex() {
    return sessionMutex;
}

Settings CurrentSettings() {
    const std::lock_guard lock(sessionMutex);
    if (configured) {
        return *configured;
    }
    const char* text = std::getenv("ASCSIM_SETTINGS");
    return ParseSettings(text == nullptr ? "" : text);
}

void LogLaunch(std::string json) {
    const std::lock_guard lock(sessionMutex);
    launchLog = launchLog.empty() ? std::move(json) : std::move(launchLog) + "," + json;
}

}  // namespace ascsim

const char* ascsim_configure(const char* settings) {
    thread_local std::string error;
    try {
        const std::lock_guard lock(ascsim::sessionMutex);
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
    const std::lock_guard lock(ascsim::sessionMutex);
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
