// The collectives that torch_npu 2.6 links; later releases look them up. None reads its arguments.
#include "errors.h"

#define UNSUPPORTED(name)                                                     \
    extern "C" ASCSIM_HOST_API int name() {                                   \
        ascsim::host::ReportError("the virtual NPU does not support " #name); \
        return 5; /* HCCL_E_NOT_SUPPORT */                                    \
    }

UNSUPPORTED(HcclAllGather)
UNSUPPORTED(HcclAllReduce)
UNSUPPORTED(HcclBroadcast)
UNSUPPORTED(HcclCommDestroy)
UNSUPPORTED(HcclCommInitAll)
UNSUPPORTED(HcclCommInitRootInfo)
UNSUPPORTED(HcclGetRootInfo)
UNSUPPORTED(HcclRecv)
UNSUPPORTED(HcclReduceScatter)
UNSUPPORTED(HcclSend)
