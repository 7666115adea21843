// Adapts an operator's description and planner to CANN's OpDef, InferShape and tiling callbacks.
#pragma once

#include <cstdint>

#include "../op_graph/cann_context.h"
#include "element_type.h"
#include "planning.h"
#include "register/op_def_registry.h"

namespace nk {

void Declare(ops::OpDef& def, const Description& op);
ge::graphStatus InferShapesOf(const Description& op, gert::InferShapeContext* context);
void ReadOperands(const gert::TilingContext& context, Call& call);
Chip ChipOf(const gert::TilingContext& context);
void RequestLaunch(gert::TilingContext& context, uint32_t cores, uint64_t key, uint64_t workspaceBytes,
                   bool synchronisesCores);

// `Plan<Tiling> kMakePlan(const Call&, const Chip&)` gets a call that has passed all of the description's
// checks. Each operand has its sizes and strides: a view's, or else dense ones. An output with no elements is
// absent, and the kernel must not touch it.
template <const Operator& kOp, auto kMakePlan>
class OpDefOf : public ops::OpDef {
public:
    explicit OpDefOf(const char* name) : ops::OpDef(name) {
        Declare(*this, kOp);
        SetInferShape(InferShapes);
        SetInferShapeRange(LeaveRangesOpen);
        AICore().SetTiling(MakeTiling);
    }

private:
    static ge::graphStatus InferShapes(gert::InferShapeContext* context) {
        return InferShapesOf(kOp, context);
    }

    // Without this, GE would infer shapes again with each unknown size at its least. An x of [0, 0, 0] does
    // not match a weight of [64], and that refusal would fail the graph.
    static ge::graphStatus LeaveRangesOpen(gert::InferShapeRangeContext* /*context*/) {
        return ge::GRAPH_SUCCESS;
    }

    static ge::graphStatus MakeTiling(gert::TilingContext* context) {
        return WithCall(kOp, context->GetAttrs(), [context](Call& call) {
            ReadOperands(*context, call);
            const auto plan = kMakePlan(call, ChipOf(*context));
            auto* tiling = context->GetTilingData<decltype(plan.tiling)>();
            if (tiling == nullptr) {
                Refuse("the tiling buffer is smaller than ", sizeof(plan.tiling), " bytes");
            }
            *tiling = plan.tiling;
            RequestLaunch(*context, plan.cores, plan.key, plan.workspaceBytes, plan.synchronisesCores);
        });
    }
};

}  // namespace nk
