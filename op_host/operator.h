// Adapts an operator's pure rules and planner to CANN's OpDef, InferShape and tiling callbacks.
#pragma once

#include <cstdint>
#include <vector>

#include "../op_graph/dtype_rule.h"
#include "dims.h"
#include "planning.h"
#include "register/op_def_registry.h"

namespace nk {

struct OperandDef {
    const char* name;
    ops::Option kind;
};

struct Contract {
    const DtypeRule& dtypes;
    OutputDims (*shapes)(const InputDims& inputs, const Attributes& attrs);
    std::vector<OperandDef> inputs;
    std::vector<OperandDef> outputs;
};

// One call as tiling sees it, after every dtype and shape has been checked against the contract.
struct Call {
    InputDims dims;
    Dtypes dtypes;
    OutputDims outputDims;
    Dtypes outputDtypes;
    Attributes attrs;
    Chip chip;

    const Dims& Shape(size_t input) const { return Required("an input", dims[input]); }
    ElementType Type(size_t input) const;
    // kAbsent for an output with no elements, which the kernel must not touch.
    ElementType OutputType(size_t output) const;
};

constexpr ge::DataType kFloatDtypes[] = {ge::DT_FLOAT, ge::DT_FLOAT16, ge::DT_BF16};

// Every way to give each of `count` operands a float dtype of its own.
std::vector<Dtypes> FloatCombinations(size_t count);

// Declares inputs and outputs. Each combination lists the dtypes of the inputs, then of the outputs.
void DeclareOperands(ops::OpDef& op, const Contract& contract, const std::vector<Dtypes>& combinations);
void DeclareChips(ops::OpDef& op);

void InferShapesBy(const Contract& contract, gert::InferShapeContext& context);
Call ReadCall(const Contract& contract, gert::TilingContext& context);
void RequestLaunch(gert::TilingContext& context, uint32_t cores, uint64_t key, uint64_t workspaceBytes,
                   bool synchronisesCores);

template <const Contract& (*kContract)()>
ge::graphStatus InferShapes(gert::InferShapeContext* context) {
    return Guarded(kContract().dtypes.opType, [context] { InferShapesBy(kContract(), *context); });
}

template <const Contract& (*kContract)(), auto kMakePlan>
ge::graphStatus MakeTiling(gert::TilingContext* context) {
    return Guarded(kContract().dtypes.opType, [context] {
        const auto plan = kMakePlan(ReadCall(kContract(), *context));
        auto* tiling = context->GetTilingData<decltype(plan.tiling)>();
        if (tiling == nullptr) {
            Refuse("the tiling buffer is smaller than ", sizeof(plan.tiling), " bytes");
        }
        *tiling = plan.tiling;
        RequestLaunch(*context, plan.cores, plan.key, plan.workspaceBytes, plan.synchronisesCores);
    });
}

// All of an OpDef but its attributes. `kMakePlan` turns a Call into a Plan.
template <const Contract& (*kContract)(), auto kMakePlan>
void Define(ops::OpDef& op, const std::vector<Dtypes>& combinations) {
    DeclareOperands(op, kContract(), combinations);
    op.SetInferShape(InferShapes<kContract>);
    op.AICore().SetTiling(MakeTiling<kContract, kMakePlan>);
    DeclareChips(op);
}

// Attribute checks that several operators share.
float ReadEpsilon(const Attributes& attrs, size_t index);
// The outputs, with [0] for each one that the output_mask at `index` turns off.
OutputDims Masked(OutputDims outputs, const Attributes& attrs, size_t index);

}  // namespace nk
