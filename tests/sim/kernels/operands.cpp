// Operands that break a rule: bounds, alignment, field widths, types, overlap and unwritten memory.
#include "rig.h"

KERNEL(VectorPastBuffer) {
    Duplicate(t.a, 0.0F, kBufferFloats + t.Pick(1, 0));  // fault
}

KERNEL(VectorBeforeBuffer) {
    Duplicate(t.b[t.Pick(-8, 0)], 0.0F, 8);  // fault
}

KERNEL(StridePastUnifiedBuffer) {
    const LocalTensor<float> all(TPosition::VECCALC, 0, 49152);
    Duplicate(all, 0.0F, 64, t.Pick(26, 25), 1, 255);  // fault
}

KERNEL(BrcbPastBuffer) {
    t.FillA();
    Brcb(t.b[kBufferFloats - t.Pick(56, 64)], t.a, 1, {1, 8});  // fault
}

KERNEL(BuffersExceedUnifiedBuffer) {
    t.pipe.InitBuffer(t.scratch, 180 * 1024 + t.Pick(1, 0));  // fault
}

KERNEL(SlicePastScratch) {
    t.scratch.GetWithOffset<float>(kBufferFloats, t.Pick(32, 0));  // fault
}

KERNEL(LoadPastInput) {
    DataCopy(t.a, t.in[t.Pick(249, 248)], 8);  // fault
}

KERNEL(OffsetPast32Bits) {
    DataCopy(t.a, t.in[t.Pick<uint64_t>(uint64_t{1} << 32, 0)], 8);  // fault
}

KERNEL(StorePastOutput) {
    t.FillA();
    DataCopy(t.out, t.a, DataCopyParams(2, 1, 0, t.Pick(31, 30)));  // fault
}

KERNEL(StoreToInput) {
    t.FillA();
    DataCopy(t.Pick(t.in, t.out), t.a, 8);  // fault
}

KERNEL(StoreToSystemWorkspace) {
    t.FillA();
    GlobalTensor<float> system;
    system.SetGlobalBuffer(reinterpret_cast<float*>(t.wholeWorkspace));
    DataCopy(t.Pick(system, t.shared), t.a, 8);  // fault
}

KERNEL(LoadFromNull) {
    DataCopy(t.a, t.Pick(GlobalTensor<float>(), t.in), 8);  // fault
}

KERNEL(MisalignedVector) {
    Duplicate(t.a[t.Pick(4, 8)], 0.0F, 8);  // fault
}

KERNEL(MisalignedCopy) {
    DataCopyPad(t.a[t.Pick(1, 0)], t.in[1], DataCopyExtParams(1, 4, 0, 0, 0), {});  // fault
}

KERNEL(MisalignedBlockResult) {
    t.FillA();
    BlockReduceSum(t.b[t.Pick(4, 8)], t.a, 1, 64, 1, 1, 8);  // fault
}

KERNEL(RepeatOverflow) {
    Duplicate(t.a, 0.0F, 64, t.Pick(256, 255), 1, 0);  // fault
}

KERNEL(RepeatStrideOverflow) {
    const LocalTensor<float> all(TPosition::VECCALC, 0, 49152);
    Abs(t.c, all, 8, 2, UnaryRepeatParams(1, 1, 8, t.Pick(256, 255)));  // fault
}

KERNEL(MaskOverflow) {
    Duplicate(t.a, 0.0F, t.Pick(65, 64), 1, 1, 8);  // fault
}

KERNEL(ZeroDstBlockStride) {
    Duplicate(t.a, 0.0F, 64, 1, t.Pick(0, 1), 8);  // fault
}

KERNEL(BurstCountOverflow) {
    const LocalTensor<uint8_t> all(TPosition::VECCALC, 0, 196608);
    GlobalTensor<uint8_t> bytes;
    bytes.SetGlobalBuffer(GetUserWorkspace(t.wholeWorkspace));
    DataCopyPad(all, bytes, DataCopyExtParams(t.Pick(4096, 4095), 1, 0, 0, 0), {});  // fault
}

KERNEL(ShortGapOverflow) {
    DataCopyPad(t.a, t.shared, DataCopyParams(2, 4, t.Pick(65536, 65532), 0), {});  // fault
}

KERNEL(PaddingOverflow) {
    const DataCopyPadExtParams<float> padding(true, 0, t.Pick(9, 8), 0);
    DataCopyPad(t.a, t.in, DataCopyExtParams(1, 4, 0, 0, 0), padding);  // fault
}

KERNEL(Bfloat16CastWithoutRounding) {
    t.FillA();
    const RoundMode mode = t.Pick(RoundMode::CAST_NONE, RoundMode::CAST_RINT);
    Cast(t.b.ReinterpretCast<bfloat16_t>(), t.a, mode, 8);  // fault
}

KERNEL(AtomicOfOtherType) {
    t.FillA();
    t.repaired ? SetAtomicAdd<float>() : SetAtomicAdd<half>();
    DataCopy(t.out, t.a, 8);  // fault
    SetAtomicNone();
}

KERNEL(OverlapWithinRepeat) {
    Abs(t.a, t.a[t.Pick(8, 0)], kTile);  // fault
}

KERNEL(OverlapAcrossRepeats) {
    t.repaired ? Abs(t.a, t.a[kTile], 2 * kTile) : Abs(t.a[kTile], t.a, 2 * kTile);  // fault
}

KERNEL(AccumulateThroughSrc0) {
    const BinaryRepeatParams strides = t.Pick<BinaryRepeatParams>({1, 1, 1, 0, 0, 8}, {1, 1, 1, 0, 8, 0});
    Add(t.b, t.Pick(t.b, t.a), t.Pick(t.a, t.b), 64, 4, strides);  // fault
}

KERNEL(AccumulateWithAxpy) {
    Axpy(t.b, t.a, 1.0F, 64, 4, UnaryRepeatParams(1, 1, t.Pick(0, 8), 8));  // fault
}

KERNEL(WidenInPlace) {
    Cast(t.a, t.Pick(t.a, t.b).ReinterpretCast<half>(), RoundMode::CAST_NONE, kTile);  // fault
}

KERNEL(BrcbInPlace) {
    Brcb(t.Pick(t.a, t.b), t.a, 1, {1, 8});  // fault
}

KERNEL(UnwrittenReachesOutput) {
    Duplicate(t.a, 1.0F, t.Pick(63, 64));
    PipeBarrier<PIPE_V>();
    Muls(t.b, t.a, 0.0F, 2 * kTile);  // other
    Fence<HardEvent::V_MTE3>();
    DataCopy(t.out, t.b, kTile);  // fault
}

KERNEL(UnwrittenReachesScalar) {
    Duplicate(t.a, 1.0F, 60);
    PipeBarrier<PIPE_V>();
    WholeReduceMax(t.b, t.a, t.Pick(61, 60), 1, 1, 1, 8);  // other
    Fence<HardEvent::V_S>();
    t.b.GetValue(0);  // fault
}

KERNEL(GarbagePaddingIsSummed) {
    DataCopyPad(t.a, t.in, DataCopyExtParams(1, 20, 0, 0, 0), {t.repaired, 0, 3, 0.0F});  // other
    Fence<HardEvent::MTE2_V>();
    ReduceSum(t.b, t.a, t.c, 8);
    t.b.GetValue(0);  // fault
}

KERNEL(UnwrittenThroughWorkspace) {
    Duplicate(t.a, 1.0F, 5);
    Fence<HardEvent::V_MTE3>();
    DataCopy(t.shared, t.a, 8);
    Fence<HardEvent::MTE3_MTE2>();
    DataCopy(t.b, t.shared, 8);
    Fence<HardEvent::MTE2_MTE3>();
    DataCopyPad(t.out, t.b, DataCopyExtParams(1, t.Pick(24, 20), 0, 0, 0));  // fault
}

KERNEL(AtomicAddToUnwritten) {
    t.FillA();
    if (t.repaired) {
        InitOutput(t.shared, 8, 0.0F);
    }
    PipeBarrier<PIPE_MTE3>();
    SetAtomicAdd<float>();
    DataCopy(t.shared, t.a, 8);  // other
    SetAtomicNone();
    Fence<HardEvent::MTE3_S>();
    t.shared.GetValue(0);  // fault
}

KERNEL(CopyDropsItsTail) {
    t.FillA();
    DataCopy(t.out, t.a, t.Pick(255, 256));
}
