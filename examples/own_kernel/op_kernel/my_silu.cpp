// y = x / (1 + exp(-x)), double-buffered. Cores take tiles in turn.
#include "kernel_operator.h"
#include "my_silu_tiling.h"

using namespace AscendC;

extern "C" __global__ __aicore__ void my_silu(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    REGISTER_TILING_DEFAULT(MySiluTiling);
    GET_TILING_DATA(plan, tiling);
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);

    GlobalTensor<float> xGm;
    GlobalTensor<float> yGm;
    xGm.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(x));
    yGm.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(y));
    TPipe pipe;
    TQue<TPosition::VECIN, 1> inQueue;
    TQue<TPosition::VECOUT, 1> outQueue;
    pipe.InitBuffer(inQueue, 2, plan.tile * sizeof(float));
    pipe.InitBuffer(outQueue, 2, plan.tile * sizeof(float));

    for (int64_t at = GetBlockIdx() * plan.tile; at < plan.count; at += GetBlockNum() * plan.tile) {
        const auto count = static_cast<int32_t>(plan.count - at < plan.tile ? plan.count - at : plan.tile);
        const DataCopyExtParams burst(1, count * sizeof(float), 0, 0, 0);

        LocalTensor<float> in = inQueue.AllocTensor<float>();
        DataCopyPad(in, xGm[at], burst, DataCopyPadExtParams<float>());
        inQueue.EnQue(in);

        in = inQueue.DeQue<float>();
        LocalTensor<float> out = outQueue.AllocTensor<float>();
        Muls(out, in, -1.0F, count);
        PipeBarrier<PIPE_V>();
        Exp(out, out, count);
        PipeBarrier<PIPE_V>();
        Adds(out, out, 1.0F, count);
        PipeBarrier<PIPE_V>();
        Div(out, in, out, count);
        outQueue.EnQue(out);
        inQueue.FreeTensor(in);

        out = outQueue.DeQue<float>();
        DataCopyPad(yGm[at], out, burst);
        outQueue.FreeTensor(out);
    }
}
