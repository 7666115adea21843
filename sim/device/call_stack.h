// Kernels wrap Ascend C's calls in helpers, so a call's own line often says little without its callers.
#pragma once

#include <string>
#include <vector>

#include "ascsim/engine.h"

namespace ascsim {

// The kernel's lines that led to the call at `site`, innermost first. Empty unless the kernel was
// compiled with line tables (-g1) and binutils' addr2line is on the PATH.
std::vector<std::string> CallersOf(const Site& site);

}  // namespace ascsim
