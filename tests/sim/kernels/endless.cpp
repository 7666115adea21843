// Kernels that run until they are stopped, and one that ends at once.
#include "kernel_operator.h"

// `started` is the caller's own memory, so it can see that the launch is under way.
extern "C" __global__ __aicore__ void Calls(GM_ADDR started, GM_ADDR /*workspace*/, GM_ADDR /*tiling*/) {
    volatile uint8_t* flag = started;
    for (*flag = 1; *flag != 0;) {
        AscendC::PipeBarrier<PIPE_ALL>();
    }
}

extern "C" __global__ __aicore__ void Spins(GM_ADDR started, GM_ADDR /*workspace*/, GM_ADDR /*tiling*/) {
    volatile uint8_t* flag = started;
    for (*flag = 1; *flag != 0;) {
    }
}

extern "C" __global__ __aicore__ void Ends(GM_ADDR /*workspace*/, GM_ADDR /*tiling*/) {}
