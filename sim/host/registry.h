// Everything that the loaded op packages have registered, and the chip that is being simulated.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "../device/launch.h"
#include "ascsim/op_schema.h"

namespace ascsim::host {

struct OpRecord {
    OpSchema schema;
    OpFunctions functions;
    std::vector<std::string> builtComputeUnits;
    // Dtypes of the required operands, comma-separated, to the path of the binary that serves them.
    std::map<std::string, std::string> binaries;
};

// Pairs, in the order of their registration.
struct TilingLayouts {
    std::vector<std::vector<std::string>> members;   // struct, declaration
    std::vector<std::vector<std::string>> defaults;  // operator, struct
};

// Loads a vendors/<name> directory. Loading one twice is harmless.
void LoadPackage(const std::string& vendorDirectory);

// Loads what ASCEND_CUSTOM_OPP_PATH names. Like CANN, it looks at the variable only the first time.
ASCSIM_HOST_API void LoadPackagesFromEnvironment();

// Throws unless a loaded package defines the operator.
const OpRecord& FindOp(const std::string& opType);
KernelEntry LoadKernel(const std::string& path);

std::vector<OpSchema> OpDefs();
std::vector<OpSchema> Prototypes();
TilingLayouts RegisteredTilingLayouts();

// Any name is accepted, so that a chip for which nothing was built can be tried.
void SelectSoc(const std::string& socName);
ASCSIM_HOST_API const char* SelectedSoc();
ASCSIM_HOST_API const ChipInfo& SelectedChip();

}  // namespace ascsim::host
