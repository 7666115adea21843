// A few of CANN's built-in operators with nothing inside, so that torch_npu's way to them can be timed.
//
// They compute nothing. So their library lies off the toolkit's search path, and a launch fails unless
// ascsim_acl_drop_tasks is on.
#include <string>

#include "aclnn/acl_meta.h"
#include "errors.h"
#include "stream.h"

struct aclScalar {};

namespace {

using Tensor = const aclTensor*;
using Scalar = const aclScalar*;
using Ints = const aclIntArray*;
using Bools = const aclBoolArray*;

// torch_npu allocates a workspace for each call that asks. These ask as their open-source tiling does, and
// for nothing where that is not known.
constexpr uint64_t kSystemWorkspace = 16 << 20;

aclScalar anyScalar;
char anyExecutor;

aclnnStatus Prepare(uint64_t bytes, uint64_t* workspaceSize, aclOpExecutor** executor) {
    *workspaceSize = bytes;
    *executor = reinterpret_cast<aclOpExecutor*>(&anyExecutor);
    return 0;
}

aclnnStatus Launch(const char* name, aclrtStream stream) {
    using namespace ascsim::host;
    return StatusOf([&] {
        Submit(stream, [name] {
            throw Failure(kRuntimeError, std::string(name) + " computes nothing here: it can only be timed");
        });
    });
}

}  // namespace

#define ACLNN_API extern "C" ACL_FUNC_VISIBILITY
#define EMPTY(name, bytes, ...)                                                                           \
    ACLNN_API aclnnStatus name##GetWorkspaceSize(__VA_ARGS__, uint64_t* size, aclOpExecutor** executor) { \
        return Prepare(bytes, size, executor);                                                            \
    }                                                                                                     \
    ACLNN_API aclnnStatus name(void*, uint64_t, aclOpExecutor*, aclrtStream stream) {                     \
        return Launch(#name, stream);                                                                     \
    }

ACLNN_API aclScalar* aclCreateScalar(void* /*value*/, aclDataType /*dataType*/) {
    return &anyScalar;
}
ACLNN_API aclnnStatus aclDestroyScalar(const aclScalar* /*scalar*/) {
    return 0;
}

EMPTY(aclnnAdd, 0, Tensor, Tensor, Scalar, Tensor)
EMPTY(aclnnAdds, 0, Tensor, Scalar, Scalar, Tensor)
EMPTY(aclnnInplaceAdd, 0, Tensor, Tensor, Scalar)
EMPTY(aclnnInplaceAdds, 0, Tensor, Scalar, Scalar)
EMPTY(aclnnMul, 0, Tensor, Tensor, Tensor)
EMPTY(aclnnMuls, 0, Tensor, Scalar, Tensor)
EMPTY(aclnnReduceSum, 0, Tensor, Ints, bool, aclDataType, Tensor)
EMPTY(aclnnInplaceOne, 0, Tensor)
EMPTY(aclnnInplaceZero, 0, Tensor)
EMPTY(aclnnSilu, 0, Tensor, Tensor)
EMPTY(aclnnSiluBackward, 0, Tensor, Tensor, Tensor)
EMPTY(aclnnLayerNorm, 32, Tensor, Ints, Tensor, Tensor, double, Tensor, Tensor, Tensor)
EMPTY(aclnnLayerNormBackward, kSystemWorkspace, Tensor, Tensor, Ints, Tensor, Tensor, Tensor, Tensor, Bools,
      Tensor, Tensor, Tensor)
EMPTY(aclnnRmsNorm, kSystemWorkspace, Tensor, Tensor, double, Tensor, Tensor)
EMPTY(aclnnRmsNormGrad, kSystemWorkspace, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
EMPTY(aclnnRotaryPositionEmbedding, kSystemWorkspace, Tensor, Tensor, Tensor, int64_t, Tensor)
EMPTY(aclnnRotaryPositionEmbeddingGrad, kSystemWorkspace, Tensor, Tensor, Tensor, Tensor, int64_t, Tensor,
      Tensor, Tensor)
EMPTY(aclnnSoftmax, 0, Tensor, int64_t, Tensor)
EMPTY(aclnnSoftmaxBackward, 0, Tensor, Tensor, int64_t, Tensor)
EMPTY(aclnnLogSoftmax, 0, Tensor, int64_t, Tensor)
EMPTY(aclnnLogSoftmaxBackward, 0, Tensor, Tensor, int64_t, Tensor)
EMPTY(aclnnGather, 0, Tensor, int64_t, Tensor, Tensor)
EMPTY(aclnnScatterAdd, 0, Tensor, int64_t, Tensor, Tensor, Tensor)
EMPTY(aclnnInplaceCopy, 0, Tensor, Tensor)
