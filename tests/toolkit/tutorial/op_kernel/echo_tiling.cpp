#include "kernel_operator.h"

extern "C" __global__ __aicore__ void echo_tiling(GM_ADDR /*x*/, GM_ADDR /*y*/, GM_ADDR /*workspace*/,
                                                  GM_ADDR tiling) {
    GET_TILING_DATA(data, tiling);
    ascendc_assert(false, "%d %d %f %d, built for %d bytes", data.flag, data.steps[2], data.inner.gain,
                   data.length, sizeof(DTYPE_X));
}
