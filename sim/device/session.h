// What outlasts a launch: the settings, and the log of launches that Python reads.
#pragma once

#include <mutex>
#include <string>

#include "model.h"

namespace ascsim {

// The settings given to ascsim_configure, or else those in the environment's ASCSIM_SETTINGS.
Settings CurrentSettings();
void LogLaunch(std::string json);

// Guards both, and so must be held across a fork.
std::mutex& SessionMutex();

}  // namespace ascsim
