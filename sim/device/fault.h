// How a broken rule is worded and raised.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "ascsim/engine.h"

namespace ascsim {

enum class Check : uint8_t {
    kBounds,
    kAlignment,
    kField,
    kDtype,
    kOverlap,
    kHazard,
    kScalarCache,
    kUnwritten,
    kEvent,
    kQueue,
    kState,
    kDeadlock,
    kLaunch,
    kWarning,   // not a fault: see Warn
    kAutoSync,  // nor this: a sync that the compiler would add
};

struct Stamp;

const char* NameOf(Check check);
const char* NameOf(Pipe pipe);
const char* NameOf(Type type);
std::string NameOf(Event event);
std::string NameOf(const Site& site);

template <typename Part>
void Append(std::string& text, const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
        text += std::to_string(part);
    } else if constexpr (std::is_convertible_v<Part, std::string>) {
        text += part;
    } else {
        text += NameOf(part);
    }
}

template <typename... Parts>
[[gnu::cold, gnu::noinline]] std::string Text(const Parts&... parts) {
    std::string text;
    (Append(text, parts), ...);
    return text;
}

// Ends the launch, blaming the running core's current call.
[[noreturn]] void Refuse(Check check, const std::string& reason);

// The same, for a rule past which the simulator can go on if it was told to keep going.
// `other` tells alarms at one site apart.
void Alarm(Check check, const std::string& reason, const Site& other = Site("", 0));

// For what the manual forbids but CANN's own operators do, so that the chip is known to bear it.
// It is an alarm in a strict kernel, and is only listed for any other.
void Warn(Check check, const std::string& reason, const Site& other = Site("", 0));

// An alarm about the current instruction and an earlier one that nothing orders before it.
void AlarmUnordered(Check check, const std::string& reason, const Stamp& earlier);

// A line of text that lists the kernel's callers of the current call; empty if they are not known.
std::string DescribeCallers(const Site& site);

inline void RequireField(const char* name, int64_t value, int64_t most) {
    if (value < 0 || value > most) {
        Refuse(Check::kField, Text(name, " is ", value, ", but its field holds 0 to ", most));
    }
}

}  // namespace ascsim
