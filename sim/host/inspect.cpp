// The stand-in's own C API, for the code generator and for Python: packages, definitions, host functions
// alone. Each call returns an aclnnStatus. An answer is JSON, and lasts until the thread's next call.
#include <cstdio>
#include <string>
#include <type_traits>

#include "errors.h"
#include "host_functions.h"

namespace ascsim::host {
namespace {

std::string Json(const std::string& text) {
    std::string quoted = "\"";
    for (const char character : text) {
        char escaped[8];
        std::snprintf(escaped, sizeof escaped, "\\u%04x", character);
        const bool plain = static_cast<uint8_t>(character) >= ' ' && character != '"' && character != '\\';
        quoted += plain ? std::string(1, character) : escaped;
    }
    return quoted + "\"";
}

template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
std::string Json(Number number) {
    if constexpr (std::is_same_v<Number, bool>) {
        return number ? "true" : "false";
    } else if constexpr (std::is_floating_point_v<Number>) {
        char digits[32];
        std::snprintf(digits, sizeof digits, "%.17e", number);
        return digits;
    } else {
        return std::to_string(number);
    }
}

std::string Json(ge::DataType dtype) {
    return Json(DtypeName(dtype));
}
std::string Json(const OperandSchema& operand);
std::string Json(const AttrSchema& attr);
std::string Json(const OpSchema& schema);
std::string Json(const Operand& operand);
template <class Item>
std::string Json(const std::vector<Item>& items);

template <class Item>
std::string JsonList(const void* items, size_t count) {
    std::string text = "[";
    for (size_t index = 0; index < count; ++index) {
        text += (index == 0 ? "" : ",") + Json(static_cast<const Item*>(items)[index]);
    }
    return text + "]";
}

template <class Item>
std::string Json(const std::vector<Item>& items) {
    return JsonList<Item>(items.data(), items.size());
}

std::string JsonObject(std::initializer_list<std::pair<std::string, std::string>> members) {
    std::string text;
    for (const auto& [key, value] : members) {
        text += (text.empty() ? "{" : ",") + Json(key) + ":" + value;
    }
    return text + "}";
}

// The kind, as op info files spell it, and the value.
std::pair<std::string, std::string> Describe(const AttrValue& value) {
    const void* data = value.Elements().GetData();
    const size_t count = value.Elements().GetSize();
    switch (value.Kind()) {
        case AttrKind::kBool:
            return {"bool", Json(*static_cast<const bool*>(data))};
        case AttrKind::kInt:
            return {"int", Json(*static_cast<const int64_t*>(data))};
        case AttrKind::kFloat:
            return {"float", Json(*static_cast<const float*>(data))};
        case AttrKind::kString:
            return {"str", Json(std::string(static_cast<const char*>(data)))};
        case AttrKind::kListBool:
            return {"listBool", JsonList<bool>(data, count)};
        case AttrKind::kListInt:
            return {"listInt", JsonList<int64_t>(data, count)};
        case AttrKind::kListFloat:
            return {"listFloat", JsonList<float>(data, count)};
        default:
            return {"unset", "null"};
    }
}

std::string Json(const OperandSchema& operand) {
    return JsonObject(
        {{"name", Json(operand.name)},
         {"optional", Json(operand.optional)},
         {"dtypes", Json(operand.dtypes)},
         {"binary_dtypes", Json(operand.binaryDtypes)},
         {"format_counts", Json(std::vector{operand.formatCount, operand.unknownShapeFormatCount})},
         {"auto_contiguous", Json(operand.autoContiguous)}});
}

std::string Json(const AttrSchema& attr) {
    const auto [kind, value] = Describe(attr.value);
    return JsonObject({{"name", Json(attr.name)},
                       {"kind", Json(kind)},
                       {"optional", Json(attr.optional)},
                       {"default", attr.hasDefault ? value : "null"}});
}

std::string Json(const OpSchema& schema) {
    return JsonObject({{"type", Json(schema.type)},
                       {"inputs", Json(schema.inputs)},
                       {"attrs", Json(schema.attrs)},
                       {"outputs", Json(schema.outputs)},
                       {"compute_units", Json(schema.computeUnits)}});
}

std::string Json(const Operand& operand) {
    const gert::Shape& shape = operand.shape.GetOriginShape();
    return JsonObject(
        {{"shape", JsonList<int64_t>(&shape[0], shape.GetDimNum())}, {"dtype", Json(operand.dtype)}});
}

std::string RunHostFunction(const OpRecord& op, const std::string& function, Node& node) {
    if (function == "InferShape") {
        InferShape(op, node);
        return Json(node.outputs);
    }
    if (function == "InferDataType") {
        InferDataType(op, node);
        return Json(node.outputs);
    }
    const Tiling tiling = RunTiling(op, node, SelectedChip(), SelectedChip().vectorCores);
    return JsonObject({{"block_dim", Json(tiling.blockDim)},
                       {"key", Json(tiling.key)},
                       {"schedule_mode", Json(tiling.scheduleMode)},
                       {"workspace_bytes", Json(tiling.workspaceBytes)},
                       {"data", Json(tiling.data)}});
}

const char* Keep(std::string answer) {
    thread_local std::string kept;
    kept = std::move(answer);
    return kept.c_str();
}

}  // namespace

extern "C" {

ASCSIM_HOST_API const char* ascsim_host_take_errors() {
    return TakeErrors();
}

ASCSIM_HOST_API int32_t ascsim_host_load_package(const char* vendorDirectory) {
    return StatusOf([&] { LoadPackage(vendorDirectory); });
}

ASCSIM_HOST_API double ascsim_host_last_tiling_micros() {
    return LastTilingMicros();
}

ASCSIM_HOST_API const char* ascsim_host_soc() {
    return SelectedSoc();
}

ASCSIM_HOST_API int32_t ascsim_host_select_soc(const char* socName) {
    return StatusOf([&] { SelectSoc(FindChip(socName).socName); });
}

ASCSIM_HOST_API const char* ascsim_host_op_defs() {
    return Keep(Json(OpDefs()));
}
ASCSIM_HOST_API const char* ascsim_host_prototypes() {
    return Keep(Json(Prototypes()));
}
ASCSIM_HOST_API const char* ascsim_host_tiling_layouts() {
    const TilingLayouts layouts = RegisteredTilingLayouts();
    return Keep(JsonObject({{"members", Json(layouts.members)}, {"defaults", Json(layouts.defaults)}}));
}

// `function` is InferShape, InferDataType or Tiling. `arguments` holds the inputs, the attributes and the
// outputs, as many as the OpDef has. The tensors need no memory.
ASCSIM_HOST_API int32_t ascsim_host_run(const char* opType, const char* function, bool inGraph,
                                        const void* const* arguments, const char** answer) {
    return StatusOf([&] {
        const OpRecord& op = FindOp(opType);
        Arguments split;
        while (split.inputs.size() < op.schema.inputs.size()) {
            split.inputs.push_back(static_cast<const aclTensor*>(*arguments++));
        }
        while (split.attrs.size() < op.schema.attrs.size()) {
            split.attrs.push_back(*arguments++);
        }
        while (split.outputs.size() < op.schema.outputs.size()) {
            split.outputs.push_back(static_cast<const aclTensor*>(*arguments++));
        }
        Node node = MakeNode(op.schema, split, inGraph);
        *answer = Keep(RunHostFunction(op, function, node));
    });
}
}

}  // namespace ascsim::host
