// The calls that other people's kernels use and normkit's do not.
#include "rig.h"

// The tiling data is Rig's byte, then the source's shape, the result's, and the scratch size (0 for TPipe's
// rest).
template <typename T>
static void Spread(Rig& t, const uint32_t* field) {
    const auto src = t.a.ReinterpretCast<T>();
    const uint32_t* srcShape = field + 1;
    const uint32_t* dstShape = field + 3;
    t.pipe.InitBuffer(t.scratch, 65536);
    const auto dst = t.scratch.Get<T>();
    t.pipe.InitBuffer(t.scratch, 16384);
    DataCopy(t.a, t.in, kBufferFloats);
    PipeBarrier<PIPE_ALL>();
    if (field[5] == 0) {
        BroadCast<T, 2, 1>(dst, src, dstShape, srcShape);
    } else if (srcShape[1] == 1) {
        Broadcast<T, 2, 1>(dst, src, dstShape, srcShape, t.scratch.Get<uint8_t>(field[5]));
    } else {
        Broadcast<T, 2, 0>(dst, src, dstShape, srcShape, t.scratch.Get<uint8_t>(field[5]));
    }
    PipeBarrier<PIPE_ALL>();
    const int64_t bytes = int64_t{dstShape[0]} * dstShape[1] * int64_t{sizeof(T)};
    DataCopyPad(t.out, dst.template ReinterpretCast<float>(), DataCopyExtParams(1, bytes, 0, 0, 0));
}

extern "C" void SpreadShape(GM_ADDR input, GM_ADDR output, GM_ADDR workspace, GM_ADDR tiling) {
    Rig t(input, output, workspace, tiling);
    const auto* field = reinterpret_cast<const uint32_t*>(tiling);
    field[0] == 2 ? Spread<half>(t, field) : Spread<float>(t, field);
}

// The example on the manual's page of Copy.
KERNEL(CopyInCounterMode) {
    t.pipe.InitBuffer(t.scratch, 1152 * sizeof(float));
    const auto src = t.scratch.Get<float>();
    DataCopy(src, t.in, 1152);
    PipeBarrier<PIPE_ALL>();
    SetMaskCount();
    SetVectorMask<float, MaskMode::COUNTER>(144);
    Copy<float, false>(t.a, src, MASK_PLACEHOLDER, 1, {1, 8, 8, 8});
    Brcb(t.a[144], src, 2, {1, 8});
    SetMaskNorm();
    PipeBarrier<PIPE_ALL>();
    DataCopy(t.out, t.a, 144 + 128);
}

KERNEL(WidenFromUpperHalf) {
    const auto upper = t.a[kBufferFloats / 2];
    DataCopy(upper, t.in, kBufferFloats / 2);
    PipeBarrier<PIPE_ALL>();
    Cast(t.a, t.Pick(t.a[8], upper).ReinterpretCast<half>(), RoundMode::CAST_NONE, kBufferFloats);
    PipeBarrier<PIPE_ALL>();
    DataCopy(t.out, t.a, kBufferFloats);
}

KERNEL(UseAfterFree) {
    TQue<TPosition::VECIN, 1> queue;
    t.pipe.InitBuffer(queue, 1, 32);
    auto tensor = queue.AllocTensor<float>();
    DataCopy(tensor, t.in, 8);
    queue.EnQue(tensor);
    queue.DeQue();
    queue.FreeTensor(tensor);
    Abs(t.a, tensor, 8);
    if (!t.repaired) {
        auto next = queue.AllocTensor<float>();
        DataCopy(next, t.in, 8);
    }
}

// Each core adds its input up, and then stores the next core's sum.
KERNEL(PassSumsOn) {
    GlobalTensor<int32_t> counters;
    counters.SetGlobalBuffer(reinterpret_cast<int32_t*>(t.in.GetPhyAddr(t.Pick(0, 1024))));
    DataCopy(t.a, t.in[block_idx * 128], 128);
    Fence<HardEvent::MTE2_V>();
    ReduceSum(t.b, t.a, t.c, 100);
    t.b.SetValue(1, GetAccVal<float>());
    Fence<HardEvent::S_MTE3>();
    DataCopy(t.shared[t.core * 8], t.b, 8);
    SyncAll(counters, t.c.ReinterpretCast<int32_t>());
    DataCopy(t.a, t.shared[(t.core + 1) % GetBlockNum() * 8], 8);
    PipeBarrier<PIPE_ALL>();
    DataCopyPad(t.out[t.core * 2], t.a, DataCopyExtParams(1, 8, 0, 0, 0));
}

extern "C" __vector__ __global__ void Debug(GM_ADDR input, GM_ADDR /*output*/, GM_ADDR /*workspace*/,
                                            GM_ADDR tiling) {
    InitSocState();
    GlobalTensor<float> in;
    in.SetGlobalBuffer(reinterpret_cast<float*>(input));
    LocalMemAllocator<Hardware::UB> allocator;
    const auto floats = allocator.Alloc<float, 8>();
    const auto integers = allocator.Alloc<TPosition::VECOUT, int16_t>(AlignUp(3, 16));
    DataCopy(floats, in[2], 8);
    Duplicate<int16_t>(integers, -7, 2);
    AscendC::printf("%s %d %u %x %f %f 100%%\n", "core", -(int64_t{1} << 40), allocator.GetCurAddr(), 255,
                    half(1.5), ToBfloat16(-2));
    DumpTensor(floats, 1, 3);
    DumpTensor(integers, 2, 2);
    DumpTensor(in, 3, 2);
    ascendc_assert(*tiling != 0, "%d blocks are too few", DivCeil(33, 32));
}
