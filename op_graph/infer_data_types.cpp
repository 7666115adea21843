// InferDataType of every operator. Each output's dtype rule stands beside its name in the operator's
// *_rules.h. Tiling applies the same rules, so a C caller is held to them as a graph is.
#include "ada_layer_norm_rules.h"
#include "batch_norm_rules.h"
#include "cann_context.h"
#include "layer_norm_rules.h"
#include "norm_rope_rules.h"
#include "register/op_impl_registry.h"
#include "row_norm_rules.h"
#include "softmax_rules.h"

namespace {

ge::graphStatus InferDataTypesOf(const nk::Description& op, gert::InferDataTypeContext* context) {
    return nk::WithCall(op, context->GetAttrs(), [context](nk::Call& call) {
        for (size_t index = 0; index < call.inputs.size(); ++index) {
            // In a graph an absent optional input shifts the later ones; this getter counts as the OpDef
            // does.
            call.inputs[index].dtype = static_cast<nk::Dtype>(context->GetOptionalInputDataType(index));
        }
        nk::InferDtypes(call);
        for (size_t index = 0; index < call.outputs.size(); ++index) {
            const auto dtype = static_cast<ge::DataType>(call.outputs[index].dtype);
            nk::Require(context->SetOutputDataType(index, dtype) == ge::GRAPH_SUCCESS,
                        call.op->outputs[index].name, " is missing");
        }
    });
}

template <const nk::Operator& kOp>
ge::graphStatus InferDataTypes(gert::InferDataTypeContext* context) {
    return InferDataTypesOf(kOp, context);
}

}  // namespace

namespace ops {

IMPL_OP(NkRowNorm).InferDataType(InferDataTypes<nk::kRowNorm>);
IMPL_OP(NkRowNormGrad).InferDataType(InferDataTypes<nk::kRowNormGrad>);
IMPL_OP(NkNormRope).InferDataType(InferDataTypes<nk::kNormRope>);
IMPL_OP(NkNormRopeGrad).InferDataType(InferDataTypes<nk::kNormRopeGrad>);
IMPL_OP(NkAdaLayerNorm).InferDataType(InferDataTypes<nk::kAdaLayerNorm>);
IMPL_OP(NkAdaLayerNormGrad).InferDataType(InferDataTypes<nk::kAdaLayerNormGrad>);
IMPL_OP(NkLayerNorm).InferDataType(InferDataTypes<nk::kLayerNorm>);
IMPL_OP(NkLayerNormV3).InferDataType(InferDataTypes<nk::kLayerNormV3>);
IMPL_OP(NkLayerNormGrad).InferDataType(InferDataTypes<nk::kLayerNormGrad>);
IMPL_OP(NkLayerNormGradV3).InferDataType(InferDataTypes<nk::kLayerNormGradV3>);
IMPL_OP(NkSoftmaxV2).InferDataType(InferDataTypes<nk::kSoftmaxV2>);
IMPL_OP(NkLogSoftmaxV2).InferDataType(InferDataTypes<nk::kLogSoftmaxV2>);
IMPL_OP(NkSoftmaxGrad).InferDataType(InferDataTypes<nk::kSoftmaxGrad>);
IMPL_OP(NkLogSoftmaxGrad).InferDataType(InferDataTypes<nk::kLogSoftmaxGrad>);
IMPL_OP(NkConfusionSoftmaxGrad).InferDataType(InferDataTypes<nk::kConfusionSoftmaxGrad>);
IMPL_OP(NkSyncBatchNormGatherStats).InferDataType(InferDataTypes<nk::kSyncBatchNormGatherStats>);
IMPL_OP(NkSyncBatchNormBackwardReduce).InferDataType(InferDataTypes<nk::kSyncBatchNormBackwardReduce>);
IMPL_OP(NkSyncBatchNormBackwardElemt).InferDataType(InferDataTypes<nk::kSyncBatchNormBackwardElemt>);

}  // namespace ops
