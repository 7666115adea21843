#include "host_functions.h"

#include <algorithm>
#include <chrono>

#include "errors.h"
#include "register/op_impl_registry.h"
#include "tiling/platform/platform_ascendc.h"

namespace ascsim::host {
namespace {

thread_local double lastTilingMicros = 0;

// Operator code cannot make a context, in CANN or here.
template <class Context>
struct Constructible : Context {
    template <class... Extra>
    explicit Constructible(Node& node, Extra... extra) : Context(node, extra...) {}
};

Operand MakeOperand(const aclTensor* tensor, const std::string& name) {
    Operand operand;
    if (tensor == nullptr) {
        return operand;
    }
    if (tensor->dims.size() > gert::Shape::kMaxDimNum) {
        throw Failure(kInvalidParameter, name + " has more axes than a CANN shape holds");
    }
    operand.present = true;
    operand.dtype = tensor->dtype;
    for (const int64_t dim : tensor->dims) {
        operand.shape.MutableOriginShape().AppendDim(dim);
        operand.shape.MutableStorageShape().AppendDim(dim);
    }
    return operand;
}

template <class Context>
void Call(uint32_t (*function)(Context*), Context& context, const char* what, int32_t refusalCode) {
    const std::string opType = context.GetNodeType();
    if (function == nullptr) {
        throw Failure(kInnerError, opType + " has registered no " + what + " function");
    }
    if (function(&context) != ge::GRAPH_SUCCESS) {
        throw Failure(refusalCode, opType + ": " + what + " refused the call");
    }
}

// How GE finds the ranges of unknown sizes where an operator has no function for them. The ranges that its
// own operators hand on start at 0.
void InferShapeAtLeastSizes(const OpRecord& op, Node node) {
    bool anyUnknown = false;
    for (Operand& input : node.inputs) {
        gert::Shape& shape = input.shape.MutableOriginShape();
        for (size_t axis = 0; axis < shape.GetDimNum(); ++axis) {
            if (shape.GetDim(axis) == -2) {
                return;  // an unknown rank has no ranges
            }
            if (shape.GetDim(axis) == -1) {
                shape.SetDim(axis, 0);
                anyUnknown = true;
            }
        }
    }
    if (anyUnknown) {
        Constructible<gert::InferShapeContext> context(node);
        Call<gert::InferShapeContext>(op.functions.inferShape, context, "InferShape at the least sizes",
                                      kInferenceError);
    }
}

}  // namespace

AttrValue MakeAttr(const AttrSchema& attr, const void* value, const std::string& opType) {
    if (value == nullptr) {
        if (!attr.optional) {
            throw Failure(kNullParameter, opType + ": the required attribute " + attr.name + " is null");
        }
        return attr.value;
    }
    switch (attr.value.Kind()) {
        case AttrKind::kBool:
            return AttrValue::Bool(*static_cast<const bool*>(value));
        case AttrKind::kInt:
            return AttrValue::Int(*static_cast<const int64_t*>(value));
        case AttrKind::kFloat:
            return AttrValue::Float(static_cast<float>(*static_cast<const double*>(value)));
        case AttrKind::kString:
            return AttrValue::String(static_cast<const char*>(value));
        case AttrKind::kListBool:
            return AttrValue::ListBool(static_cast<const aclBoolArray*>(value)->values);
        case AttrKind::kListInt:
            return AttrValue::ListInt(static_cast<const aclIntArray*>(value)->values);
        case AttrKind::kListFloat:
            return AttrValue::ListFloat(static_cast<const aclFloatArray*>(value)->values);
        default:
            throw Failure(kInnerError, opType + ": the attribute " + attr.name + " has no type");
    }
}

Node MakeNode(const OpSchema& schema, const Arguments& arguments, bool inGraph) {
    if (arguments.inputs.size() != schema.inputs.size() || arguments.attrs.size() != schema.attrs.size() ||
        arguments.outputs.size() != schema.outputs.size()) {
        throw Failure(kInnerError, schema.type + " was called with arguments that are not its OpDef's");
    }
    Node node;
    node.type = schema.type.c_str();
    node.inGraph = inGraph;
    node.inputs.reserve(schema.inputs.size());
    node.outputs.reserve(schema.outputs.size());
    node.attrs.reserve(schema.attrs.size());
    for (size_t index = 0; index < schema.inputs.size(); ++index) {
        const OperandSchema& input = schema.inputs[index];
        if (arguments.inputs[index] == nullptr && !input.optional) {
            throw Failure(kNullParameter, schema.type + ": the required input " + input.name + " is null");
        }
        node.inputs.push_back(MakeOperand(arguments.inputs[index], input.name));
    }
    for (size_t index = 0; index < schema.outputs.size(); ++index) {
        node.outputs.push_back(MakeOperand(arguments.outputs[index], schema.outputs[index].name));
    }
    for (size_t index = 0; index < schema.attrs.size(); ++index) {
        node.attrs.push_back(MakeAttr(schema.attrs[index], arguments.attrs[index], schema.type));
    }
    return node;
}

void InferShape(const OpRecord& op, Node& node) {
    if (op.functions.inferShapeRange == nullptr) {
        InferShapeAtLeastSizes(op, node);
    }
    Constructible<gert::InferShapeContext> context(node);
    Call<gert::InferShapeContext>(op.functions.inferShape, context, "InferShape", kInferenceError);
}

void InferDataType(const OpRecord& op, Node& node) {
    Constructible<gert::InferDataTypeContext> context(node);
    Call<gert::InferDataTypeContext>(op.functions.inferDataType, context, "InferDataType", kInferenceError);
}

double LastTilingMicros() {
    return lastTilingMicros;
}

Tiling RunTiling(const OpRecord& op, Node& node, const ChipInfo& chip, uint32_t cores) {
    if (node.inGraph) {
        // Compiling for static shapes, GE leaves out an optional output that no node reads.
        const auto absent = [](const Operand& output) { return !output.present; };
        node.outputs.erase(std::remove_if(node.outputs.begin(), node.outputs.end(), absent),
                           node.outputs.end());
    }
    PlatformFacts facts{cores, static_cast<uint32_t>(chip.systemWorkspaceBytes),
                        chip.unifiedBufferBytes - chip.reservedBufferBytes, chip.l2Bytes,
                        chip.architecture == Architecture::k950};
    Constructible<gert::TilingContext> context(node, reinterpret_cast<fe::PlatFormInfos*>(&facts));
    const auto start = std::chrono::steady_clock::now();
    Call<gert::TilingContext>(op.functions.tiling, context, "tiling", kTilingError);
    lastTilingMicros =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();

    const gert::TilingData& raw = *context.GetRawTilingData();
    if (context.GetBlockDim() == 0) {
        throw Failure(kInnerError, op.schema.type + ": tiling set no block dim");
    }
    if (raw.GetDataSize() > raw.GetCapacity()) {
        throw Failure(kInnerError, op.schema.type + ": the tiling data is larger than its buffer");
    }
    const auto* bytes = static_cast<const uint8_t*>(raw.GetData());
    return {context.GetBlockDim(),
            context.GetTilingKey(),
            context.GetScheduleMode(),
            context.GetWorkspaceNum() == 0 ? 0 : *context.GetWorkspaceSizes(1),
            {bytes, bytes + raw.GetDataSize()}};
}

}  // namespace ascsim::host
