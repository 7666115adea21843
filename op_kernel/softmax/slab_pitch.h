// The pitches of the softmax layouts other than kRows. Both the host and the kernel compile this file.
#ifndef NK_SOFTMAX_SLAB_PITCH_H
#define NK_SOFTMAX_SLAB_PITCH_H

#include "../common/pitch.h"

namespace nk {

// Of kColumns, whose slabs are never narrow.
template <class T>
NK_HOST_AND_DEVICE T ColumnsPitch(T columns) {
    return RoundUp<T>(columns, columns < kRepeatFloats ? kRepeatFloats : kShortPitchStep);
}

// Of the lines of a transposed layout. An odd multiple of 16 spreads them over the bank groups.
template <class T>
NK_HOST_AND_DEVICE T LinePitch(T length) {
    return RoundUp<T>(length, kShortPitchStep) | kShortPitchStep;
}

// Rows of 16 or 32 would leave most lanes idle. They are narrow: they go several to a repeat, and their
// slab's results are repeated to fill one.
constexpr uint32_t kWidestNarrowPitch = kRepeatFloats / 2;

template <class T>
NK_HOST_AND_DEVICE T ResultPitch(T slabPitch) {
    return slabPitch <= kWidestNarrowPitch ? kRepeatFloats : slabPitch;
}

// Which way the repeats of SlabOps' instructions go, if not along a row. A stride must fit its field.
template <class T>
NK_HOST_AND_DEVICE bool GoesAcrossSlabs(T slabs, T stripes, T slabLanes) {
    return stripes < slabs && slabLanes <= T{kMaxStrideBlocks} * kBlockFloats;
}

template <class T>
NK_HOST_AND_DEVICE bool GoesDownRows(T slabs, T rows, T width, bool goesAcross) {
    return (goesAcross ? slabs : CeilDiv<T>(width, kRepeatFloats)) < rows &&
           width <= T{kMaxStrideBlocks} * kBlockFloats;
}

}  // namespace nk

#endif  // NK_SOFTMAX_SLAB_PITCH_H
