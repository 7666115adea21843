// What outlasts a launch: the settings, and the log of launches that Python reads.
#pragma once

#include <mutex>
#include <string>

#include "model.h"

namespace ascsim {

// This thread's settings, or else those given to ascsim_configure, or else the environment's ASCSIM_SETTINGS.
Settings CurrentSettings();
void LogLaunch(const Settings& settings, const std::string& json);

// Guards both, and so must be held across a fork.
std::mutex& SessionMutex();

}  // namespace ascsim
