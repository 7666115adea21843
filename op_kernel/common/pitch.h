// The pitch of a tile's rows. The host sizes each buffer by it and the kernels fill them by it, so both
// compile this file.
#ifndef NK_COMMON_PITCH_H
#define NK_COMMON_PITCH_H

#include "tiling_types.h"

// A kernel has included kernel_operator.h by now, which defines __aicore__.
#ifdef __aicore__
#define NK_HOST_AND_DEVICE __aicore__ inline
#else
#define NK_HOST_AND_DEVICE inline
#endif

namespace nk {

template <class T>
NK_HOST_AND_DEVICE T CeilDiv(T value, T divisor) {
    return (value + divisor - 1) / divisor;
}

template <class T>
NK_HOST_AND_DEVICE T RoundUp(T value, T step) {
    return CeilDiv(value, step) * step;
}

// Rows of a tile start on a block in every element type. Long rows start on a repeat, so that one
// instruction spans them all; short ones are not padded that far, as gaps would split their copies.
constexpr uint32_t kShortPitchStep = 16;
constexpr uint32_t kLongestShortRow = 512;

template <class T>
NK_HOST_AND_DEVICE T PitchFor(T columns) {
    return RoundUp<T>(columns,
                      kShortPitchStep + (columns > kLongestShortRow) * (kRepeatFloats - kShortPitchStep));
}

// Whether RowOps::Broadcast is quicker with a block for each repeat, which takes an instruction for every
// eight stripes of 64 columns, than with an instruction for each row.
template <class T>
NK_HOST_AND_DEVICE bool SpreadsRowValues(T rows, T stripes) {
    return stripes > 2 && 4 * (CeilDiv<T>(stripes, kBlockFloats) + 1) < 3 * rows;
}

}  // namespace nk

#endif  // NK_COMMON_PITCH_H
