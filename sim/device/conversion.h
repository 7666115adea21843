// Cast: which conversions the chip has, and their rounding.
#pragma once

#include <cstdint>

#include "ascsim/engine.h"

namespace ascsim {

void RequireCast(Type to, Type from, Rounding rounding);
void Convert(Type to, Type from, Rounding rounding, uint8_t* result, const uint8_t* source, int64_t count);

// Between float and any floating type, to nearest even.
void Widen(Type from, const uint8_t* source, float* result, int64_t count);
void Narrow(Type to, const float* source, uint8_t* result, int64_t count);

}  // namespace ascsim
