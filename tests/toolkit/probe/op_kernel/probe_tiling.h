#pragma once

#include <cstdint>

constexpr int32_t kReportLength = 16;
constexpr int32_t kStateLength = 8;

struct ProbeTiling {
    float report[kReportLength];  // the kernel fills in the first two
    int32_t overrun;
};
