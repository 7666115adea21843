#include "batch_norm_dtypes.h"

namespace ops {

IMPL_OP(NkSyncBatchNormGatherStats).InferDataType(nk::InferDataTypes<nk::gather_stats::kDtypes>);
IMPL_OP(NkSyncBatchNormBackwardReduce).InferDataType(nk::InferDataTypes<nk::backward_reduce::kDtypes>);
IMPL_OP(NkSyncBatchNormBackwardElemt).InferDataType(nk::InferDataTypes<nk::backward_elemt::kDtypes>);

}  // namespace ops
