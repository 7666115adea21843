#include "layer_norm_dtypes.h"

namespace ops {

IMPL_OP(NkLayerNorm).InferDataType(nk::InferDataTypes<nk::layer_norm::kDtypes>);
IMPL_OP(NkLayerNormV3).InferDataType(nk::InferDataTypes<nk::layer_norm::kDtypesV3>);
IMPL_OP(NkLayerNormGrad).InferDataType(nk::InferDataTypes<nk::layer_norm_grad::kDtypes>);
IMPL_OP(NkLayerNormGradV3).InferDataType(nk::InferDataTypes<nk::layer_norm_grad::kDtypesV3>);

}  // namespace ops
