// The simulator's controls, for Python and for C programs. Returned text stays valid until the same
// thread calls the same function again.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// Replaces the settings ("name=value,..."; null for ASCSIM_SETTINGS'). Returns null, or why it did not.
const char* ascsim_configure(const char* settings);

// The launches recorded since the last call, as a JSON array.
const char* ascsim_take_launches();

// The same for the launches whose setting "logs" has this word.
const char* ascsim_take_log(const char* name);

// The chip and the settings of this thread's launches, each null for the process's. Returns as
// ascsim_configure does.
const char* ascsim_configure_thread(const char* soc, const char* settings);

// While this is on, a SIGINT reaches the program's handler and also ends this thread's launch with a fault.
// For one thread only: the one that the handler is going to stop anyway.
void ascsim_stop_on_interrupt(bool stops);

// The cycle model's constants, as a JSON array of {name, value, source}.
const char* ascsim_constants();

// The least time of a launch on all cores that moves these bytes, under the present settings. Writes NaN for
// a chip that has no cycle model. Returns as ascsim_configure does.
const char* ascsim_floor_micros(const char* soc, double readBytes, double writtenBytes, double* micros);

struct AscsimArgument {
    const char* name;
    int32_t role;  // an ascsim::ArgumentRole
    uint8_t* data;
    uint64_t bytes;
};

// Runs a kernel's entry symbol with no host code around it. Returns null, or the fault.
const char* ascsim_launch(const char* name, void* entry, const char* soc, const AscsimArgument* arguments,
                          uint32_t count, uint32_t blockDim, uint64_t tilingKey, bool batchMode);
}
#pragma GCC visibility pop
