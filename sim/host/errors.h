// Inside the runtime a failure is an exception. At the C API it becomes a code, and text for
// aclGetRecentErrMsg.
#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>

#include "ascsim/export.h"

namespace ascsim::host {

// CANN's aclnnStatus values.
constexpr int32_t kNullParameter = 161001;
constexpr int32_t kInvalidParameter = 161002;
constexpr int32_t kRuntimeError = 361001;
constexpr int32_t kInnerError = 561000;
constexpr int32_t kInferenceError = 561001;
constexpr int32_t kTilingError = 561002;
constexpr int32_t kKernelNotFound = 561003;
constexpr int32_t kInnerNull = 561103;

struct Failure : std::runtime_error {
    Failure(int32_t failureCode, const std::string& text) : std::runtime_error(text), code(failureCode) {}
    int32_t code;
};

ASCSIM_HOST_API void ReportError(const std::string& text);
ASCSIM_HOST_API const char* TakeErrors();

template <class Body>
int32_t StatusOf(const Body& body) {
    try {
        body();
        return 0;
    } catch (const Failure& failure) {
        ReportError(failure.what());
        return failure.code;
    } catch (const std::exception& error) {
        ReportError(error.what());
        return kInnerError;
    }
}

}  // namespace ascsim::host
