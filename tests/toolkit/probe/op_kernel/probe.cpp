#include "kernel_operator.h"
#include "probe_tiling.h"

using namespace AscendC;

extern "C" __global__ __aicore__ void probe_v2(GM_ADDR x, GM_ADDR extra, GM_ADDR state, GM_ADDR report,
                                               GM_ADDR stateOut, GM_ADDR workspace, GM_ADDR tiling) {
    REGISTER_TILING_DEFAULT(ProbeTiling);
    GET_TILING_DATA(plan, tiling);
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    GlobalTensor<float> stateInGm;
    GlobalTensor<float> stateOutGm;
    GlobalTensor<float> reportGm;
    stateInGm.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(state));
    stateOutGm.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(stateOut));
    reportGm.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(report));
    TPipe pipe;
    TBuf<TPosition::VECCALC> buffer;
    pipe.InitBuffer(buffer, (kReportLength + kStateLength) * sizeof(float));
    const LocalTensor<float> reportUb = buffer.Get<float>();
    const LocalTensor<float> stateUb = reportUb[kReportLength];

    reportUb.SetValue(0, static_cast<float>(static_cast<int32_t>(sizeof(DTYPE_X))));
    reportUb.SetValue(
        1, extra == nullptr ? 0.0F : static_cast<float>(static_cast<int32_t>(sizeof(DTYPE_EXTRA))));
    for (int32_t index = 2; index < kReportLength; ++index) {
        reportUb.SetValue(index, plan.report[index]);
    }
    DataCopy(stateUb, stateInGm, kStateLength);
    PipeBarrier<PIPE_ALL>();
    Adds(stateUb, stateUb, static_cast<float>(PROBE_STEP), kStateLength);
    PipeBarrier<PIPE_ALL>();
    DataCopy(stateOutGm, stateUb, kStateLength);
    DataCopy(reportGm[plan.overrun], reportUb, kReportLength);
}
