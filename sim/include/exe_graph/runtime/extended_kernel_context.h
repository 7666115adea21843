// A getter with "Required" or "Optional" in its name takes an IR index. The others take an instance index,
// which differs in a graph once an optional input is absent.
#pragma once

#include "ascsim/node.h"
#include "exe_graph/runtime/runtime_attrs.h"
#include "graph/ge_error_codes.h"
#include "graph/types.h"

namespace gert {

class CompileTimeTensorDesc : private ascsim::host::Operand {
public:
    ge::DataType GetDataType() const { return dtype; }
    ge::Format GetStorageFormat() const { return ge::FORMAT_ND; }
    ge::Format GetOriginFormat() const { return ge::FORMAT_ND; }
};

class ExtendedKernelContext {
public:
    // In an aclnn call a null operand still has a descriptor here, of no meaning. Only its shape is null.
    const CompileTimeTensorDesc* GetInputDesc(const size_t index) const {
        return Desc(node_.InputInstance(index));
    }
    const CompileTimeTensorDesc* GetOutputDesc(const size_t index) const { return Desc(Output(index)); }
    const CompileTimeTensorDesc* GetRequiredInputDesc(const size_t irIndex) const {
        return Desc(node_.IrInput(irIndex));
    }
    const CompileTimeTensorDesc* GetOptionalInputDesc(const size_t irIndex) const {
        return Desc(node_.IrInput(irIndex));
    }

    size_t GetComputeNodeInputNum() const {
        size_t count = 0;
        while (node_.InputInstance(count) != nullptr) {
            ++count;
        }
        return count;
    }
    size_t GetComputeNodeOutputNum() const { return node_.outputs.size(); }
    const RuntimeAttrs* GetAttrs() const { return &attrs_; }
    const ge::char_t* GetNodeType() const { return node_.type; }
    const ge::char_t* GetNodeName() const { return node_.type; }

protected:
    using Operand = ascsim::host::Operand;

    explicit ExtendedKernelContext(ascsim::host::Node& node) : node_(node), attrs_(node.attrs) {}

    Operand* Output(size_t index) const {
        return index < node_.outputs.size() ? &node_.outputs[index] : nullptr;
    }

    ascsim::host::Node& node_;

private:
    static const CompileTimeTensorDesc* Desc(const Operand* operand) {
        return reinterpret_cast<const CompileTimeTensorDesc*>(operand);
    }

    RuntimeAttrs attrs_;
};

}  // namespace gert
