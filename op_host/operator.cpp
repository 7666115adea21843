#include "operator.h"

#include "../op_graph/views.h"
#include "tiling/platform/platform_ascendc.h"

namespace nk {
namespace {

Dims DimsOf(const gert::Shape& shape) {
    Dims dims(shape.GetDimNum());
    for (size_t axis = 0; axis < dims.size(); ++axis) {
        dims[axis] = shape.GetDim(axis);
    }
    return dims;
}

void ReadInputs(const gert::TilingContext& context, Call& call) {
    for (size_t index = 0; index < call.inputs.size(); ++index) {
        // In a graph an absent optional input shifts the later ones; these getters count as the OpDef does.
        const gert::StorageShape* shape = context.GetOptionalInputShape(index);
        const gert::CompileTimeTensorDesc* desc = context.GetOptionalInputDesc(index);
        if (shape != nullptr && desc != nullptr) {
            const Dims sizes = DimsOf(shape->GetStorageShape());
            Operand& input = call.inputs[index];
            RequireCountable(input.name, sizes);
            input = Operand{static_cast<Dtype>(desc->GetDataType()), sizes, DenseStrides(sizes), input.name};
        }
    }
}

// The aclnn runtime never calls InferShape, so the caller's outputs are checked here or nowhere.
void CheckOutputs(const gert::TilingContext& context, const Call& call) {
    // Compiling for static shapes, GE leaves out each optional output that no node reads, and the later ones
    // move up. Optional outputs come last, and in a graph they have the shapes that were inferred.
    const bool someLeftOut = context.GetComputeNodeOutputNum() < call.outputs.size();
    for (size_t index = 0; index < call.outputs.size(); ++index) {
        const std::string_view name = call.op->outputs[index].name;
        const Operand& expected = call.outputs[index];
        const gert::StorageShape* shape = context.GetOutputShape(index);
        const gert::CompileTimeTensorDesc* desc = context.GetOutputDesc(index);
        if (call.op->outputs[index].optional && (someLeftOut || shape == nullptr)) {
            continue;  // the kernel finds a null address, and skips it
        }
        if (shape == nullptr || desc == nullptr) {
            Require(expected.sizes.Elements() == 0, name, " is missing: it must be ", expected.sizes);
            continue;
        }
        const Dims sizes = DimsOf(shape->GetStorageShape());
        const auto dtype = static_cast<Dtype>(desc->GetDataType());
        RequireCountable(name, sizes);
        Require(sizes == expected.sizes, name, " must be ", expected.sizes, ", got ", sizes);
        Require(dtype == expected.dtype, name, " must be ", expected.dtype, ", got ", dtype);
    }
}

}  // namespace

Chip ChipOf(const gert::TilingContext& context) {
    Require(context.GetPlatformInfo() != nullptr, "CANN gave tiling no platform information");
    const platform_ascendc::PlatformAscendC platform(context.GetPlatformInfo());
    Chip chip{platform.GetCoreNumAiv(), 0};
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, chip.unifiedBufferBytes);
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::L2, chip.cacheBytes);
    // The plans with a fixed layout take up to 168 KiB.
    constexpr uint64_t kLeastBytes = uint64_t{176} * 1024;
    Require(chip.cores > 0 && chip.unifiedBufferBytes >= kLeastBytes,
            "the chip must have vector cores and a Unified Buffer of at least 176 KiB, got ", chip.cores,
            " cores and ", chip.unifiedBufferBytes, " bytes");
    return chip;
}

ge::graphStatus InferShapesOf(const Description& op, gert::InferShapeContext* context) {
    return WithCall(op, context->GetAttrs(), [&](Call& call) {
        for (size_t index = 0; index < call.inputs.size(); ++index) {
            if (const gert::Shape* shape = context->GetOptionalInputShape(index)) {
                // A shape rule asks only whether an input is present, which any dtype says.
                call.inputs[index] = Operand{Dtype::kFloat32, DimsOf(*shape), {}, op.inputs[index].name};
            }
            Require(call.inputs[index].Present() || op.inputs[index].optional, op.inputs[index].name,
                    " is missing");
        }
        ResolveViews(call);
        InferShapes(call);
        for (size_t index = 0; index < call.outputs.size(); ++index) {
            const Dims& sizes = call.outputs[index].sizes;
            gert::Shape* shape = context->GetOutputShape(index);
            if (shape == nullptr) {
                Refuse(op.outputs[index].name, " is missing");
            }
            shape->SetDimNum(sizes.size());
            for (size_t axis = 0; axis < sizes.size(); ++axis) {
                shape->SetDim(axis, sizes[axis]);
            }
        }
    });
}

void ReadOperands(const gert::TilingContext& context, Call& call) {
    ReadInputs(context, call);
    ResolveViews(call);
    InferDtypes(call);
    InferShapes(call);
    CheckOutputs(context, call);
    for (Operand& output : call.outputs) {
        output.strides = DenseStrides(output.sizes);
        if (output.sizes.Elements() == 0) {
            output.dtype = Dtype::kAbsent;
        }
    }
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

}  // namespace nk
