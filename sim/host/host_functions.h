// Runs an operator's host functions on one set of shapes, dtypes and attributes.
#pragma once

#include <cstdint>
#include <vector>

#include "registry.h"
#include "tensor.h"

namespace ascsim::host {

// In OpDef order, as ascsim/aclnn_call.h describes them.
struct Arguments {
    std::vector<const aclTensor*> inputs;
    std::vector<const void*> attrs;
    std::vector<const aclTensor*> outputs;
};

struct Tiling {
    uint32_t blockDim = 0;
    uint64_t key = 0;
    uint32_t scheduleMode = 0;
    uint64_t workspaceBytes = 0;
    std::vector<uint8_t> data;
};

// Both throw if a required input or attribute is null. Outputs that `arguments` lacks are left absent.
AttrValue MakeAttr(const AttrSchema& attr, const void* value, const std::string& opType);
Node MakeNode(const OpSchema& schema, const Arguments& arguments, bool inGraph);

// Each throws when the function is missing or refuses. The first two fill in the node's outputs.
void InferShape(const OpRecord& op, Node& node);
void InferDataType(const OpRecord& op, Node& node);
Tiling RunTiling(const OpRecord& op, Node& node, const ChipInfo& chip, uint32_t cores);
// How long the operator's own function took in this thread's last RunTiling.
double LastTilingMicros();

}  // namespace ascsim::host
