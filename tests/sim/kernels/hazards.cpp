// Accesses that nothing orders: across pipes, within one, across cores, and through the scalar cache.
#include "rig.h"

KERNEL(VectorReadsLoad) {
    DataCopy(t.a, t.in, kTile);  // other
    t.RepairWithFlag<HardEvent::MTE2_V>();
    Abs(t.b, t.a, kTile);  // fault
}

KERNEL(LoadOverwritesVectorInput) {
    t.FillA();
    Abs(t.b, t.a, kTile);  // other
    t.RepairWithFlag<HardEvent::V_MTE2>();
    DataCopy(t.a, t.in, kTile);  // fault
}

KERNEL(StoreReadsVector) {
    Duplicate(t.a, 1.0F, kTile);  // other
    t.RepairWithFlag<HardEvent::V_MTE3>();
    DataCopy(t.out, t.a, kTile);  // fault
}

KERNEL(VectorOverwritesStore) {
    t.FillA();
    DataCopy(t.out, t.a, kTile);  // other
    t.RepairWithFlag<HardEvent::MTE3_V>();
    Duplicate(t.a, 2.0F, kTile);  // fault
}

KERNEL(VectorReadsVector) {
    Duplicate(t.a, 1.0F, kTile);  // other
    t.RepairWithBarrier<PIPE_V>();
    Abs(t.b, t.a, kTile);  // fault
}

KERNEL(LoadOverwritesLoad) {
    DataCopy(t.a, t.in, kTile);  // other
    t.RepairWithBarrier<PIPE_MTE2>();
    DataCopy(t.a, t.in[kTile], kTile);  // fault
}

KERNEL(StoreOverwritesStore) {
    t.FillA();
    DataCopy(t.out, t.a, kTile);  // other
    t.RepairWithBarrier<PIPE_MTE3>();
    DataCopy(t.out[8], t.a, 8);  // fault
}

KERNEL(LoadReadsOwnStore) {
    t.FillA();
    DataCopy(t.shared, t.a, kTile);  // other
    t.RepairWithFlag<HardEvent::MTE3_MTE2>();
    DataCopy(t.b, t.shared, kTile);  // fault
}

KERNEL(ScalarReadsVector) {
    Duplicate(t.a, 1.0F, kTile);  // other
    t.RepairWithFlag<HardEvent::V_S>();
    t.a.GetValue(5);  // fault
}

KERNEL(VectorReadsScalar) {
    t.a.SetValue(0, 1.0F);  // other
    t.RepairWithFlag<HardEvent::S_V>();
    Abs(t.b, t.a, 1);  // fault
}

KERNEL(FlagSetTooEarly) {
    if (!t.repaired) {
        SetFlag<HardEvent::MTE2_V>(EVENT_ID0);
    }
    DataCopy(t.a, t.in, kTile);  // other
    if (t.repaired) {
        SetFlag<HardEvent::MTE2_V>(EVENT_ID0);
    }
    WaitFlag<HardEvent::MTE2_V>(EVENT_ID0);
    Abs(t.b, t.a, kTile);  // fault
}

KERNEL(InterleavedLanesCollide) {
    uint64_t even[] = {0x5555555555555555, 0};
    uint64_t odd[] = {t.Pick<uint64_t>(0xAAAAAAAAAAAAAABA, 0xAAAAAAAAAAAAAAAA), 0};
    Duplicate(t.a, 1.0F, even, 2, 1, 8);  // other
    Duplicate(t.a, 2.0F, odd, 2, 1, 8);   // fault
}

KERNEL(HazardBehindLongHistory) {
    t.FillA();
    Abs(t.b, t.a, kTile);  // other
    for (int32_t step = 0; step < 5000; ++step) {
        Duplicate(t.c[step % 100 * 8], 0.0F, 8);
        PipeBarrier<PIPE_V>();
    }
    t.RepairWithFlag<HardEvent::V_MTE2>();
    DataCopy(t.a, t.in, kTile);  // fault
}

KERNEL(InputQueueCopiedOut) {
    TQue<TPosition::VECIN, 1> toVector;
    TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> toStore;
    const auto pass = [&](auto& queue) {
        t.pipe.InitBuffer(queue, 1, kTile * sizeof(float));
        auto tile = queue.template AllocTensor<float>();
        DataCopy(tile, t.in, kTile);  // other
        queue.EnQue(tile);
        tile = queue.template DeQue<float>();
        DataCopy(t.out, tile, kTile);  // fault
        queue.FreeTensor(tile);
    };
    t.repaired ? pass(toStore) : pass(toVector);
}

KERNEL(CoresWriteSameBytes) {
    t.FillA();
    const DataCopyExtParams threeFloats(1, 3 * sizeof(float), 0, 0, 0);
    DataCopyPad(t.out[t.core * t.Pick(2, 3)], t.a, threeFloats);  // fault
}

KERNEL(CoreReadsAnothersWrite) {
    t.FillA();
    if (t.core == 0) {
        DataCopy(t.shared, t.a, kTile);  // other
    }
    t.RepairWithSyncAll();
    if (t.core == 1) {
        DataCopy(t.b, t.shared, kTile);  // fault
    }
}

KERNEL(CoreOverwritesAnothersRead) {
    t.FillA();
    DataCopy(t.b, t.out, kTile);  // other
    PipeBarrier<PIPE_ALL>();
    t.RepairWithSyncAll();
    if (t.core == 1) {
        DataCopy(t.out, t.a, kTile);  // fault
    }
}

KERNEL(AtomicAddBeforeClear) {
    t.FillA();
    if (t.core == 0) {
        InitOutput(t.shared, kTile, 0.0F);  // other
        PipeBarrier<PIPE_MTE3>();
    }
    for (int delay = 0; delay < 20; ++delay) {  // so that the simulator meets the clearing first
        t.FillA();
    }
    t.RepairWithSyncAll();
    SetAtomicAdd<float>();
    DataCopy(t.shared, t.a, kTile);  // fault
    SetAtomicNone();
}

KERNEL(CrossCoreFlagOnWrongPipe) {
    t.FillA();
    DataCopy(t.shared[t.core * kTile], t.a, kTile);  // other
    t.repaired ? CrossCoreSetFlag<0, PIPE_MTE3>(1) : CrossCoreSetFlag<0, PIPE_V>(1);
    CrossCoreWaitFlag(1);
    DataCopy(t.b, t.shared[(1 - t.core) * kTile], kTile);  // fault
}

KERNEL(ScalarWritesShareLine) {
    t.out.SetValue(t.core * t.Pick(15, 16), 1.0F);  // fault
}

KERNEL(ScalarWriteNotFlushed) {
    if (t.core == 0) {
        t.shared.SetValue(0, 1.0F);  // other
        if (t.repaired) {
            DataCacheCleanAndInvalid<float, CacheLine::SINGLE_CACHE_LINE>(t.shared);
        }
    }
    SyncAll();
    DataCopy(t.a, t.shared, 8);  // fault
}

KERNEL(ScalarReadsStaleLine) {
    t.FillA();
    t.out.GetValue(15);
    SyncAll();
    if (t.core == 0) {
        DataCopy(t.out, t.a, 8);  // other
    }
    SyncAll();
    if (t.repaired) {
        DataCacheCleanAndInvalid<float, CacheLine::ENTIRE_DATA_CACHE>(t.out);
    }
    t.out.GetValue(0);  // fault
}

inline void Negate(const LocalTensor<float>& tensor) {
    Muls(tensor, tensor, -1.0F, kTile);
}

KERNEL(HazardInsideHelper) {
    t.FillA();
    Negate(t.a);  // other
    t.RepairWithBarrier<PIPE_V>();
    Negate(t.a);  // fault
}
