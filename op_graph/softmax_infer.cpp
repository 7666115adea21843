#include "softmax_dtypes.h"

namespace ops {

IMPL_OP(NkSoftmaxV2).InferDataType(nk::InferDataTypes<nk::softmax::kSoftmax>);
IMPL_OP(NkLogSoftmaxV2).InferDataType(nk::InferDataTypes<nk::softmax::kLogSoftmax>);
IMPL_OP(NkSoftmaxGrad).InferDataType(nk::InferDataTypes<nk::softmax::kSoftmaxGrad>);
IMPL_OP(NkLogSoftmaxGrad).InferDataType(nk::InferDataTypes<nk::softmax::kLogSoftmaxGrad>);
IMPL_OP(NkConfusionSoftmaxGrad).InferDataType(nk::InferDataTypes<nk::softmax::kConfusionSoftmaxGrad>);

}  // namespace ops
