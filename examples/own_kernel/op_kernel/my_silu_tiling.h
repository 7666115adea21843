#ifndef MY_SILU_TILING_H
#define MY_SILU_TILING_H

#include <cstdint>

struct MySiluTiling {
    int64_t count;
    int32_t tile;  // elements
};

#endif  // MY_SILU_TILING_H
