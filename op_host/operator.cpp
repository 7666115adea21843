#include "operator.h"

#include <algorithm>
#include <cmath>

#include "tiling/platform/platform_ascendc.h"

namespace nk {
namespace {

ElementType ElementTypeOf(ge::DataType dtype) {
    switch (dtype) {
        case ge::DT_FLOAT:
            return ElementType::kFloat32;
        case ge::DT_FLOAT16:
            return ElementType::kFloat16;
        case ge::DT_BF16:
            return ElementType::kBfloat16;
        default:
            return ElementType::kAbsent;
    }
}

Dims DimsOf(const gert::Shape& shape) {
    Dims dims(shape.GetDimNum());
    for (size_t axis = 0; axis < dims.size(); ++axis) {
        dims[axis] = shape.GetDim(axis);
    }
    return dims;
}

Dims KnownDims(const char* name, const gert::StorageShape& shape) {
    Dims dims = DimsOf(shape.GetStorageShape());
    for (const int64_t size : dims) {
        Require(size >= 0, name, " must have no negative size, got ", dims);
    }
    // Counted without its empty axes, so that no product of some of the sizes can overflow in a planner.
    Dims occupied = dims;
    std::replace(occupied.begin(), occupied.end(), int64_t{0}, int64_t{1});
    static_cast<void>(occupied.Elements());
    return dims;
}

ops::OpParamDef& Declare(ops::OpParamDef& operand, ops::Option kind, const std::vector<Dtypes>& combinations,
                         size_t position) {
    Dtypes dtypes;
    for (const Dtypes& combination : combinations) {
        dtypes.push_back(combination.at(position));
    }
    const std::vector<ge::Format> formats(dtypes.size(), ge::FORMAT_ND);
    return operand.ParamType(kind).DataType(dtypes).Format(formats).UnknownShapeFormat(formats);
}

void ReadInputs(const Contract& contract, const gert::TilingContext& context, Call& call) {
    for (size_t index = 0; index < contract.inputs.size(); ++index) {
        const OperandDef& input = contract.inputs[index];
        // In a graph an absent optional input shifts the later ones; these getters count as the OpDef does.
        const gert::StorageShape* shape = context.GetOptionalInputShape(index);
        const gert::CompileTimeTensorDesc* desc = context.GetOptionalInputDesc(index);
        if (shape != nullptr && desc != nullptr) {
            call.dims.emplace_back(KnownDims(input.name, *shape));
            call.dtypes.push_back(desc->GetDataType());
        } else {
            Require(input.kind == ops::OPTIONAL, input.name, " is missing");
            call.dims.emplace_back();
            call.dtypes.push_back(ge::DT_UNDEFINED);
        }
    }
}

// The aclnn runtime never calls InferShape, so the caller's outputs are checked here or nowhere.
void CheckOutputs(const Contract& contract, const gert::TilingContext& context, const Call& call) {
    // Compiling for static shapes, GE leaves out each optional output that no node reads, and the later ones
    // move up. Optional outputs come last, and in a graph they have the shapes that were inferred.
    const bool someLeftOut = context.GetComputeNodeOutputNum() < contract.outputs.size();
    for (size_t index = 0; index < contract.outputs.size(); ++index) {
        const char* name = contract.outputs[index].name;
        const Dims& expected = call.outputDims[index];
        const gert::StorageShape* shape = context.GetOutputShape(index);
        const gert::CompileTimeTensorDesc* desc = context.GetOutputDesc(index);
        if (contract.outputs[index].kind == ops::OPTIONAL && (someLeftOut || shape == nullptr)) {
            continue;  // the kernel finds a null address, and skips it
        }
        if (shape == nullptr || desc == nullptr) {
            Require(expected.Elements() == 0, name, " is missing: it must be ", expected);
            continue;
        }
        const Dims dims = KnownDims(name, *shape);
        Require(dims == expected, name, " must be ", expected, ", got ", dims);
        RequireDtype(name, desc->GetDataType(), call.outputDtypes[index]);
    }
}

Chip ChipOf(const gert::TilingContext& context) {
    Require(context.GetPlatformInfo() != nullptr, "CANN gave tiling no platform information");
    const platform_ascendc::PlatformAscendC platform(context.GetPlatformInfo());
    Chip chip{platform.GetCoreNumAiv(), 0};
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, chip.unifiedBufferBytes);
    constexpr uint64_t kLeastBytes = uint64_t{128} * 1024;
    Require(chip.cores > 0 && chip.unifiedBufferBytes >= kLeastBytes,
            "the chip must have vector cores and a Unified Buffer of at least 128 KiB, got ", chip.cores,
            " cores and ", chip.unifiedBufferBytes, " bytes");
    return chip;
}

}  // namespace

ElementType Call::Type(size_t input) const {
    return ElementTypeOf(dtypes[input]);
}

ElementType Call::OutputType(size_t output) const {
    return outputDims[output].Elements() == 0 ? ElementType::kAbsent : ElementTypeOf(outputDtypes[output]);
}

std::vector<Dtypes> FloatCombinations(size_t count) {
    std::vector<Dtypes> combinations(1);
    for (size_t operand = 0; operand < count; ++operand) {
        std::vector<Dtypes> longer;
        for (const Dtypes& start : combinations) {
            for (const ge::DataType dtype : kFloatDtypes) {
                longer.push_back(start);
                longer.back().push_back(dtype);
            }
        }
        combinations = longer;
    }
    return combinations;
}

void DeclareOperands(ops::OpDef& op, const Contract& contract, const std::vector<Dtypes>& combinations) {
    size_t position = 0;
    for (const OperandDef& input : contract.inputs) {
        Declare(op.Input(input.name), input.kind, combinations, position++).AutoContiguous();
    }
    for (const OperandDef& output : contract.outputs) {
        Declare(op.Output(output.name), output.kind, combinations, position++);
    }
}

void DeclareChips(ops::OpDef& op) {
    // CANN's defaults, but for the last: it would let GE's mixed precision cast float32 operands to float16.
    ops::OpAICoreConfig config;
    config.DynamicCompileStaticFlag(true)
        .DynamicFormatFlag(true)
        .DynamicRankSupportFlag(true)
        .DynamicShapeSupportFlag(true)
        .NeedCheckSupportFlag(false)
        .PrecisionReduceFlag(false);
    op.AICore().AddConfig("ascend910b", config).AddConfig("ascend910_93", config);
}

void InferShapesBy(const Contract& contract, gert::InferShapeContext& context) {
    InputDims inputs(contract.inputs.size());
    for (size_t index = 0; index < inputs.size(); ++index) {
        if (const gert::Shape* shape = context.GetOptionalInputShape(index)) {
            inputs[index] = DimsOf(*shape);
        }
        Require(inputs[index].has_value() || contract.inputs[index].kind == ops::OPTIONAL,
                contract.inputs[index].name, " is missing");
    }
    const OutputDims outputs = contract.shapes(inputs, Attributes(context.GetAttrs()));
    for (size_t index = 0; index < outputs.size(); ++index) {
        gert::Shape* shape = context.GetOutputShape(index);
        if (shape == nullptr) {
            Refuse(contract.outputs[index].name, " is missing");
        }
        shape->SetDimNum(outputs[index].size());
        for (size_t axis = 0; axis < outputs[index].size(); ++axis) {
            shape->SetDim(axis, outputs[index][axis]);
        }
    }
}

Call ReadCall(const Contract& contract, gert::TilingContext& context) {
    Call call{{}, {}, {}, {}, Attributes(context.GetAttrs()), ChipOf(context)};
    ReadInputs(contract, context, call);
    call.outputDtypes = contract.dtypes.outputs(call.dtypes, call.attrs);
    call.outputDims = contract.shapes(call.dims, call.attrs);
    CheckOutputs(contract, context, call);
    return call;
}

void RequestLaunch(gert::TilingContext& context, uint32_t cores, uint64_t key, uint64_t workspaceBytes,
                   bool synchronisesCores) {
    size_t* workspace = context.GetWorkspaceSizes(1);
    if (workspace == nullptr) {
        Refuse("CANN gave tiling no place for a workspace size");
    }
    // The kernel's part starts after the system's, whatever address it is given. CANN puts its contiguous
    // copies of strided inputs straight after both, so an odd size would misalign every read of them.
    constexpr uint64_t kAlignment = 512;
    *workspace = platform_ascendc::PlatformAscendC(context.GetPlatformInfo()).GetLibApiWorkSpaceSize() +
                 RoundUp(workspaceBytes, kAlignment);
    Require(context.SetBlockDim(cores) == ge::GRAPH_SUCCESS && context.SetTilingKey(key) == ge::GRAPH_SUCCESS,
            "CANN did not take the core count or the tiling key");
    // Batch mode starts all cores together. Without it two streams can each hold cores that the other's
    // SyncAll waits for.
    constexpr uint32_t kBatchMode = 1;
    Require(!synchronisesCores || context.SetScheduleMode(kBatchMode) == ge::GRAPH_SUCCESS,
            "CANN did not take batch mode");
}

float ReadEpsilon(const Attributes& attrs, size_t index) {
    const float epsilon = attrs.Float(index);
    Require(std::isfinite(epsilon) && epsilon >= 0, "epsilon must be finite and not negative, got ", epsilon);
    return epsilon;
}

OutputDims Masked(OutputDims outputs, const Attributes& attrs, size_t index) {
    const std::vector<bool> mask = attrs.List<bool>(index);
    Require(mask.size() == outputs.size(), "output_mask must have ", outputs.size(), " entries, got ",
            mask.size());
    for (size_t output = 0; output < outputs.size(); ++output) {
        if (!mask[output]) {
            outputs[output] = NoOutput();
        }
    }
    return outputs;
}

}  // namespace nk
