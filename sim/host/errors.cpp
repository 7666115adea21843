#include "errors.h"

#include <cstdarg>
#include <cstdio>
#include <utility>

#include "base/err_msg.h"

namespace ascsim::host {
namespace {
thread_local std::string pendingErrors;
}

void ReportError(const std::string& text) {
    pendingErrors += (pendingErrors.empty() ? "" : "\n") + text;
}

const char* TakeErrors() {
    thread_local std::string taken;
    taken = std::exchange(pendingErrors, {});
    return taken.empty() ? nullptr : taken.c_str();
}

int32_t ReportUserDefinedErrMsg(const char* errorCode, const char* format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    const int length = std::vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (length < 0 || static_cast<size_t>(length) >= sizeof text) {
        return -1;
    }
    ReportError(std::string(errorCode) + ": " + text);
    return 0;
}

}  // namespace ascsim::host
