// How a rule or a tiling function turns down an operator call, and tells the caller why.
#pragma once

#include <sstream>
#include <stdexcept>

namespace nk {

template <class... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    throw std::invalid_argument(text.str());
}

template <class... Parts>
void Require(bool condition, const Parts&... parts) {
    if (!condition) {
        Refuse(parts...);
    }
}

}  // namespace nk
