// How a rule or a tiling function turns down an operator call, and tells the caller why.
#pragma once

#include <cstdio>
#include <exception>
#include <sstream>
#include <stdexcept>

#include "base/err_msg.h"
#include "graph/ge_error_codes.h"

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

// Runs the body of a CANN callback. No exception may cross into CANN, so a refusal becomes a status, and
// its text goes where aclGetRecentErrMsg finds it.
template <class Body>
ge::graphStatus Guarded(const char* opType, const Body& body) {
    try {
        body();
        return ge::GRAPH_SUCCESS;
    } catch (const std::exception& refusal) {
        // A weak symbol: null in a process that has not loaded CANN's error manager.
        if (error_message::ReportUserDefinedErrMsg != nullptr) {
            REPORT_USER_DEFINED_ERR_MSG("EU0001", "%s: %s", opType, refusal.what());
        } else {
            (void)std::fprintf(stderr, "%s: %s\n", opType, refusal.what());
        }
        return ge::GRAPH_FAILED;
    }
}

}  // namespace nk
