// How host code tells its caller why it failed. The text comes back from aclGetRecentErrMsg().
#pragma once

#include <cstdint>

#include "ascsim/export.h"

namespace ascsim::host {
// Weak, as in CANN. Text of 1024 characters or more is dropped, as in CANN.
ASCSIM_HOST_API int32_t ReportUserDefinedErrMsg(const char* errorCode, const char* format, ...)
    __attribute__((format(printf, 2, 3), weak));
}  // namespace ascsim::host

namespace error_message {
using ascsim::host::ReportUserDefinedErrMsg;  // NOLINT(misc-unused-using-decls)
}

#define REPORT_USER_DEFINED_ERR_MSG(error_code, format, ...) \
    (void)error_message::ReportUserDefinedErrMsg((error_code), (format), ##__VA_ARGS__)
