// The values that vector instructions compute, on packed lanes, as imprecisely as the chip does.
#pragma once

#include <cmath>
#include <cstdint>

#include "ascsim/engine.h"

namespace ascsim {

inline bool IsShift(Op op) {
    return op == Op::kShiftLeft || op == Op::kShiftRight;
}

struct PackedLanes {
    int64_t count;
    const uint8_t* src0;
    const uint8_t* src1;
    const uint8_t* accumulator;  // dst as it was, for the instructions that read it
    uint8_t* result;             // overlaps none of the others
};

// As on the chip, a NaN on either side wins.
template <typename T>
T Larger(T a, T b) {
    return a > b || std::isnan(a) ? a : b;
}

template <typename T>
T Smaller(T a, T b) {
    return a < b || std::isnan(a) ? a : b;
}

void Compute(const VectorCall& call, const PackedLanes& lanes, bool fuseMultiplyAdd);
// Copies half or float lanes to `to`, which may be `from`, with each subnormal a zero of its sign.
uint8_t* FlushSubnormals(Element element, const uint8_t* from, uint8_t* to, int64_t count);
void AddInPlace(Element element, uint8_t* sum, const uint8_t* addend, int64_t count);

}  // namespace ascsim
