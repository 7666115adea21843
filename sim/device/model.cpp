#include "model.h"

#include <cmath>
#include <cstdlib>
#include <sstream>
#include <utility>

namespace ascsim {
namespace {

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = kKiB * kKiB;

// clang-format off
constexpr ChipInfo A2(const char* name, const char* unit, uint32_t cores, uint64_t l2MiB, double gigahertz,
                      double hbm, double in, double out) {
    return {name, unit, Architecture::kA2, cores, 192 * kKiB, 256, 16, 64 * kKiB, l2MiB * kMiB, 16 * kMiB,
            gigahertz, hbm, in, out};
}

// The banks and rates are a 910B1's, and only decide in which order cores take their turns.
constexpr ChipInfo A950(const char* name, uint32_t cores, double gigahertz) {
    return {name, "ascend950", Architecture::k950, cores, 248 * kKiB, 0, 16, 64 * kKiB, 128 * kMiB, 16 * kMiB,
            gigahertz, 1440, 220, 187};
}

// Cores, L2 and clock: CANN's platform files, but ARC's clock for the 910B4 and 910B4-1. One core's rates:
// msopprof. Memory's read rate: measured on a 910B1 (COPY), and taken for all whose memory is nominally as
// fast. ARC gives the 910B4 half the rate of the 910B4-1.
constexpr ChipInfo kChips[] = {
    // SoC               compute unit    cores L2   GHz   HBM   in   out (GB/s)
    A2("Ascend910B1",    "ascend910b",   48,   192, 1.85, 1440, 220, 187),
    A2("Ascend910B2",    "ascend910b",   48,   192, 1.80, 1440, 214, 182),
    A2("Ascend910B3",    "ascend910b",   40,   192, 1.80, 1440, 214, 182),
    A2("Ascend910B4",    "ascend910b",   40,    96, 1.65,  720, 195, 177),
    A2("Ascend910B4-1",  "ascend910b",   40,   168, 1.65, 1440, 195, 177),
    A2("Ascend910_9391", "ascend910_93", 48,   192, 1.85, 1440, 220, 187),
    A2("Ascend910_9392", "ascend910_93", 48,   192, 1.85, 1440, 220, 187),
    A2("Ascend910_9381", "ascend910_93", 48,   192, 1.80, 1440, 214, 182),
    A2("Ascend910_9382", "ascend910_93", 48,   192, 1.80, 1440, 214, 182),
    A2("Ascend910_9372", "ascend910_93", 40,   192, 1.80, 1440, 214, 182),
    A2("Ascend910_9362", "ascend910_93", 40,   168, 1.50, 1440, 195, 177),
    A950("Ascend950PR_9579", 56, 1.65),
    A950("Ascend950PR_9599", 72, 1.80),
};

constexpr std::pair<const char*, double Settings::*> kConstants[] = {
#define ASCSIM_ENTRY(name, value, source) {#name, &Settings::name},
    ASCSIM_CONSTANTS(ASCSIM_ENTRY)
#undef ASCSIM_ENTRY
};

constexpr std::pair<const char*, bool Settings::*> kSwitches[] = {
    {"auto_sync", &Settings::autoSync},
    {"keep_going", &Settings::keepGoing},
    {"fuse_multiply_add", &Settings::fuseMultiplyAdd},
    {"timed_alone", &Settings::timedAlone},
    {"timing_only", &Settings::timingOnly},
    {"record", &Settings::record},
    {"trace", &Settings::trace},
    {"callers", &Settings::callers},
    {"list_syncs", &Settings::listSyncs},
    {"drop_outright", &Settings::dropOutright},
};
// clang-format on

double ParseNumber(const std::string& name, const std::string& text) {
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    double value = 0;
    if (!(stream >> value) || !stream.eof() || value < 0 || value > 1e9) {
        throw std::invalid_argument(name + " must be a number from 0 to 1e9, got '" + text + "'");
    }
    return value;
}

void Apply(Settings& settings, const std::string& name, const std::string& value) {
    if (name == "drop_sync" || name == "logs") {
        (name == "logs" ? settings.logs : settings.droppedSync) = value;
        return;
    }
    std::string known;
    for (const auto& [key, field] : kSwitches) {
        if (name == key) {
            settings.*field = ParseNumber(name, value) != 0;
            return;
        }
    }
    for (const auto& [key, field] : kConstants) {
        if (name == key) {
            settings.*field = ParseNumber(name, value);
            return;
        }
        known += std::string(known.empty() ? "" : ", ") + key;
    }
    throw std::invalid_argument("unknown simulator setting '" + name + "'; the constants are " + known);
}

}  // namespace

const ChipInfo& FindChip(const std::string& socName) {
    std::string known;
    for (const ChipInfo& chip : kChips) {
        if (socName == chip.socName) {
            return chip;
        }
        known += std::string(known.empty() ? "" : ", ") + chip.socName;
    }
    throw std::invalid_argument("unknown chip '" + socName + "'; the simulator has " + known);
}

Settings ParseSettings(const std::string& text) {
    Settings settings;
    std::istringstream items(text);
    for (std::string item; std::getline(items, item, ',');) {
        const size_t equals = item.find('=');
        if (!item.empty()) {
            Apply(settings, item.substr(0, equals),
                  equals == std::string::npos ? "" : item.substr(equals + 1));
        }
    }
    if (settings.hbm_scale < 1e-3 || settings.core_rate_share < 1e-3 || settings.l2_gb_per_s < 1 ||
        settings.run_ahead_instructions < 1 || settings.gather_elements_per_cycle < 1) {
        throw std::invalid_argument(
            "core_rate_share and hbm_scale must be at least 0.001, and l2_gb_per_s, run_ahead_instructions "
            "and "
            "gather_elements_per_cycle at least 1");
    }
    return settings;
}

}  // namespace ascsim
