// The rest of what torch_npu links or looks up. None of these reads its arguments, so none declares them.
#include <string>

#include "errors.h"

namespace {

constexpr int kNotSupported = 200001;  // ACL_ERROR_API_NOT_SUPPORT

int Refuse(const std::string& what) {
    ascsim::host::ReportError("the virtual NPU does not support " + what);
    return kNotSupported;
}

char anyHandle;

}  // namespace

#define STUB(name, result)                   \
    extern "C" ASCSIM_HOST_API auto name() { \
        return result;                       \
    }
// Set-up, tuning, and waits for work that is always done.
#define HARMLESS(name) STUB(name, 0)
#define HANDLE(name) STUB(name, &anyHandle)
#define UNSUPPORTED(name) STUB(name, Refuse(#name))

HARMLESS(aclInit)
HARMLESS(aclFinalize)
HARMLESS(aclAppLog)
HARMLESS(aclSetCompileopt)
HARMLESS(aclrtResetDevice)
HARMLESS(aclrtSetDeviceSatMode)
HARMLESS(aclrtSetOpExecuteTimeOut)
HARMLESS(aclrtSetOpWaitTimeout)
HARMLESS(aclrtSetSysParamOpt)
HARMLESS(aclrtCtxSetSysParamOpt)
HARMLESS(aclrtSetStreamAttribute)
HARMLESS(aclrtSetStreamFailureMode)
HARMLESS(aclrtSetStreamOverflowSwitch)
HARMLESS(aclrtDestroyStream)
HARMLESS(aclrtDestroyStreamForce)
HARMLESS(aclrtSynchronizeDevice)
HARMLESS(aclrtSynchronizeDeviceWithTimeout)
HARMLESS(aclrtSynchronizeEvent)
HARMLESS(aclrtResetEvent)
HARMLESS(aclmdlRICaptureThreadExchangeMode)
HARMLESS(MsprofRegisterCallback)

// torch_npu describes a built-in operator with these, and is refused when it comes to run it.
HANDLE(aclCreateDataBuffer)
HANDLE(aclCreateTensorDesc)
HANDLE(aclopCreateAttr)

HARMLESS(aclDestroyDataBuffer)
HARMLESS(aclDestroyTensorDesc)
HARMLESS(aclopDestroyAttr)
HARMLESS(aclGetTensorDescDimV2)
HARMLESS(aclGetTensorDescFormat)
HARMLESS(aclGetTensorDescNumDims)
HARMLESS(aclGetTensorDescType)
HARMLESS(aclSetTensorDescName)
HARMLESS(aclSetTensorFormat)
HARMLESS(aclSetTensorPlaceMent)
HARMLESS(aclSetTensorShape)
HARMLESS(aclopSetAttrBool)
HARMLESS(aclopSetAttrDataType)
HARMLESS(aclopSetAttrFloat)
HARMLESS(aclopSetAttrInt)
HARMLESS(aclopSetAttrListBool)
HARMLESS(aclopSetAttrListFloat)
HARMLESS(aclopSetAttrListInt)
HARMLESS(aclopSetAttrListListInt)
HARMLESS(aclopSetAttrString)

extern "C" ASCSIM_HOST_API int aclopCompileAndExecute(const char* opType) {
    return Refuse(std::string("CANN's built-in operator ") + opType);
}
extern "C" ASCSIM_HOST_API int aclopCompileAndExecuteV2(const char* opType) {
    return aclopCompileAndExecute(opType);
}

UNSUPPORTED(MsprofGetHashId)
UNSUPPORTED(MsprofReportAdditionalInfo)
UNSUPPORTED(MsprofReportApi)
UNSUPPORTED(MsprofReportCompactInfo)
UNSUPPORTED(MsprofSysCycleTime)
UNSUPPORTED(aclGetDeviceCapability)
UNSUPPORTED(aclmdlFinalizeDump)
UNSUPPORTED(aclmdlInitDump)
UNSUPPORTED(aclmdlSetDump)
UNSUPPORTED(aclrtBinaryGetFunction)
UNSUPPORTED(aclrtBinaryLoadFromData)
UNSUPPORTED(aclrtDeviceCanAccessPeer)
UNSUPPORTED(aclrtDeviceEnablePeerAccess)
UNSUPPORTED(aclrtDeviceGetBareTgid)
UNSUPPORTED(aclrtFreePhysical)
UNSUPPORTED(aclrtGetFunctionAddr)
UNSUPPORTED(aclrtMallocPhysical)
UNSUPPORTED(aclrtMapMem)
UNSUPPORTED(aclrtMemExportToShareableHandle)
UNSUPPORTED(aclrtMemImportFromShareableHandle)
UNSUPPORTED(aclrtMemSetPidToShareableHandle)
UNSUPPORTED(aclrtProcessReport)
UNSUPPORTED(aclrtReleaseMemAddress)
UNSUPPORTED(aclrtReserveMemAddress)
UNSUPPORTED(aclrtUnmapMem)
UNSUPPORTED(rtDevBinaryRegister)
UNSUPPORTED(rtFunctionRegister)
UNSUPPORTED(rtGetC2cCtrlAddr)
UNSUPPORTED(rtKernelLaunch)
