// How long a vector instruction takes, bank conflicts included.
#pragma once

#include <cstddef>

#include "ascsim/engine.h"
#include "footprint.h"
#include "model.h"

namespace ascsim {

struct VectorCost {
    double cycles;
    double fixedCycles;     // the part of them that does not grow with the repeats
    double conflictCycles;  // the part that a better placement would save
};

VectorCost CostOf(const Settings& settings, Op op, const Footprint& dst, const Footprint* sources,
                  size_t count);
double LocalCopyCycles(const Settings& settings, int64_t bursts, int64_t bytes);

}  // namespace ascsim
