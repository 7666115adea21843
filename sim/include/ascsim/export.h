// Headers under ascsim/ are the stand-in's own and are no part of CANN: operator code must not include them.
//
// The real CANN may be loaded in the same process. So whatever an op package needs from the stand-in is
// either inline or has a name under `ascsim`, and the dynamic linker can never bind it to CANN's.
#pragma once

#define ASCSIM_HOST_API __attribute__((visibility("default")))
