#include "ada_layer_norm_dtypes.h"

namespace ops {

IMPL_OP(NkAdaLayerNorm).InferDataType(nk::InferDataTypes<nk::ada_layer_norm::kDtypes>);
IMPL_OP(NkAdaLayerNormGrad).InferDataType(nk::InferDataTypes<nk::ada_layer_norm_grad::kDtypes>);

}  // namespace ops
