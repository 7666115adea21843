// One core's on-chip memory, and for each byte whether its value stems from unwritten memory.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <string>
#include <vector>

#include "ascsim/engine.h"
#include "footprint.h"

namespace ascsim {

// Zero for a byte with a defined value. Otherwise it indexes the launch's TaintOrigins. Computing on
// such a byte is harmless, so it only spreads: the fault comes when it reaches an output or a scalar.
using Taint = uint8_t;
constexpr Taint kClean = 0;
constexpr Taint kNeverWritten = 1;  // and not yet read by anything

class TaintOrigins {
public:
    // `what` must outlive the launch. When the table is full, the origin goes unnamed.
    Taint Add(const char* what, const Site& site);
    std::string Describe(Taint taint) const;

private:
    struct Origin {
        const char* what;
        Site site;
    };
    std::vector<Origin> origins_;
};

class UnifiedBuffer {
public:
    void Forget() { prepared_.reset(); }

    // Poisons pages on their first use in a launch, so that a small kernel pays only for what it touches.
    void Prepare(int64_t begin, int64_t end);

    bool AnyTaint(int64_t begin, int64_t end) const;
    void ClearTaint(const Footprint& footprint);

    alignas(64) std::array<uint8_t, kMostUnifiedBufferBytes> data;
    alignas(64) std::array<Taint, kMostUnifiedBufferBytes> taint;

private:
    static constexpr int64_t kPageBytes = 512;
    std::bitset<kMostUnifiedBufferBytes / kPageBytes> prepared_;
};

// A footprint's bytes side by side: in place if they already are, else copied into `spare`.
const uint8_t* Gather(const uint8_t* memory, const Footprint& footprint, std::vector<uint8_t>& spare);
void Scatter(uint8_t* memory, const Footprint& footprint, const uint8_t* packed);

// Grows a reusable work area.
inline uint8_t* AtLeast(std::vector<uint8_t>& spare, int64_t bytes) {
    if (static_cast<int64_t>(spare.size()) < bytes) {
        spare.resize(bytes);
    }
    return spare.data();
}

}  // namespace ascsim
