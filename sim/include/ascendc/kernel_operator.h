// Ascend C's basic vector API as on Atlas A2 and A3, backed by the simulated chip.
//
// Every call takes a trailing ascsim::Site that kernels never pass: its default value is the
// caller's file and line, which is how a fault names its place.
#pragma once

#include "ascsim/broadcast.h"
#include "ascsim/copy.h"
#include "ascsim/debug.h"
#include "ascsim/gather.h"
#include "ascsim/kernel.h"
#include "ascsim/pipe.h"
#include "ascsim/reduce.h"
#include "ascsim/sync.h"
#include "ascsim/tensor.h"
#include "ascsim/transpose.h"
#include "ascsim/types.h"
#include "ascsim/vector.h"
