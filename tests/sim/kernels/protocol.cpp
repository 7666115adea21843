// Misuse of flags, queues, modes and barriers, and launches that cannot work.
#include "rig.h"

using InQueue = TQue<TPosition::VECIN, 1>;

KERNEL(WaitWithoutSet) {
    SetFlag<HardEvent::MTE2_V>(EVENT_ID0);
    WaitFlag<HardEvent::MTE2_V>(t.Pick(EVENT_ID1, EVENT_ID0));  // fault
}

KERNEL(SetWithoutWait) {
    SetFlag<HardEvent::V_MTE2>(EVENT_ID2);  // fault
    if (t.repaired) {
        WaitFlag<HardEvent::V_MTE2>(EVENT_ID2);
    }
}

KERNEL(FetchedIdUsedTwice) {
    const auto first =
        t.repaired ? t.pipe.AllocEventID<HardEvent::V_S>() : t.pipe.FetchEventID(HardEvent::V_S);
    const auto second = t.pipe.FetchEventID(HardEvent::V_S);
    SetFlag<HardEvent::V_S>(first);   // other
    SetFlag<HardEvent::V_S>(second);  // fault
    WaitFlag<HardEvent::V_S>(first);
    WaitFlag<HardEvent::V_S>(second);
}

KERNEL(ReservedEventId) {
    SetFlag<HardEvent::V_S>(t.Pick(EVENT_ID6, EVENT_ID5));  // fault
    WaitFlag<HardEvent::V_S>(t.Pick(EVENT_ID6, EVENT_ID5));
}

KERNEL(EventIdsExhausted) {
    for (int32_t taken = 0; taken < t.Pick(9, 8); ++taken) {
        t.pipe.AllocEventID<HardEvent::MTE2_V>();  // fault
    }
}

KERNEL(TooManyQueueBuffers) {
    InQueue queue;
    const int32_t buffers = t.Pick(9, 8);
    t.pipe.InitBuffer(queue, buffers, 32);
    for (int32_t used = 0; used < buffers; ++used) {
        auto tile = queue.AllocTensor<float>();
        queue.FreeTensor(tile);  // fault
    }
}

KERNEL(TooManyBuffers) {
    for (int32_t buffers = 3; buffers < t.Pick(65, 64); ++buffers) {
        t.pipe.InitBuffer(t.scratch, 32);  // fault
    }
}

KERNEL(QueueWithoutInitBuffer) {
    InQueue queue;
    if (t.repaired) {
        t.pipe.InitBuffer(queue, 1, 32);
    }
    auto tile = queue.AllocTensor<float>();  // fault
    queue.FreeTensor(tile);
}

KERNEL(AllocWithNoFreeBuffer) {
    InQueue queue;
    t.pipe.InitBuffer(queue, t.Pick(1, 2), 32);
    auto first = queue.AllocTensor<float>();
    auto second = queue.AllocTensor<float>();  // fault
    queue.FreeTensor(first);
    queue.FreeTensor(second);
}

KERNEL(EnQueBeyondDepth) {
    InQueue shallow;
    TQue<TPosition::VECIN, 2> deep;
    const auto pass = [&](auto& queue) {
        t.pipe.InitBuffer(queue, 2, 32);
        queue.EnQue(queue.template AllocTensor<float>());
        queue.EnQue(queue.template AllocTensor<float>());  // fault
        for (int32_t left = 2; left > 0; --left) {
            auto tile = queue.template DeQue<float>();
            queue.FreeTensor(tile);
        }
    };
    t.repaired ? pass(deep) : pass(shallow);
}

KERNEL(DeQueWhenEmpty) {
    InQueue queue;
    t.pipe.InitBuffer(queue, 1, 32);
    auto tile = queue.AllocTensor<float>();
    if (t.repaired) {
        queue.EnQue(tile);
    }
    tile = queue.DeQue<float>();  // fault
    queue.FreeTensor(tile);
}

KERNEL(UseWhileQueued) {
    InQueue queue;
    t.pipe.InitBuffer(queue, 1, 32);
    auto tile = queue.AllocTensor<float>();
    queue.EnQue(tile);               // other
    Abs(t.b, t.Pick(tile, t.a), 8);  // fault
    tile = queue.DeQue<float>();
    queue.FreeTensor(tile);
}

KERNEL(FreeTwice) {
    InQueue queue;
    t.pipe.InitBuffer(queue, 1, 32);
    auto tile = queue.AllocTensor<float>();
    queue.FreeTensor(tile);  // other
    if (t.repaired) {
        tile = queue.AllocTensor<float>();
    }
    queue.FreeTensor(tile);  // fault
}

KERNEL(FreeToOtherQueue) {
    InQueue queue;
    InQueue stranger;
    t.pipe.InitBuffer(queue, 1, 32);
    t.pipe.InitBuffer(stranger, 1, 32);
    auto tile = queue.AllocTensor<float>();
    (t.repaired ? queue : stranger).FreeTensor(tile);  // fault
}

KERNEL(LeakedBuffer) {
    InQueue queue;
    t.pipe.InitBuffer(queue, 1, 32);
    auto tile = queue.AllocTensor<float>();  // other
    if (t.repaired) {
        queue.FreeTensor(tile);
    }
}

KERNEL(UseAfterReset) {
    t.pipe.Reset();
    t.pipe.InitBuffer(t.scratch, 32);
    Duplicate(t.Pick(t.a, t.scratch.Get<float>()), 0.0F, 8);  // fault
}

KERNEL(SecondPipe) {
    if (t.repaired) {
        t.pipe.Destroy();
    }
    const TPipe second;  // fault
}

KERNEL(CounterModeLeftOn) {
    SetMaskCount();  // fault
    if (t.repaired) {
        SetMaskNorm();
    }
}

KERNEL(LaneMaskInCounterMode) {
    t.repaired ? SetMaskNorm() : SetMaskCount();
    Duplicate(t.a, 0.0F, 64, 1, 1, 8);  // fault
}

KERNEL(ReduceSumOfRepeatsInCounterMode) {
    t.FillA();
    t.repaired ? SetMaskNorm() : SetMaskCount();
    const uint64_t mask[] = {UINT8_MAX, 0};
    ReduceSum(t.b, t.a, t.c, mask, 2, 8);  // fault
}

KERNEL(AtomicLeftOn) {
    SetAtomicAdd<float>();  // fault
    if (t.repaired) {
        SetAtomicNone();
    }
}

KERNEL(CoreSkipsSyncAll) {
    if (t.core == 0 || t.repaired) {
        SyncAll();  // fault
    }
}

KERNEL(CoresWaitForDifferentFlags) {
    const uint16_t flag = t.repaired ? 0 : t.core;
    CrossCoreSetFlag<0, PIPE_MTE3>(flag);
    CrossCoreWaitFlag(flag);  // fault
}

KERNEL(CrossCoreFlagLeftSet) {
    CrossCoreSetFlag<0, PIPE_MTE3>(0);  // other
    if (t.repaired) {
        CrossCoreWaitFlag(0);
    }
}

KERNEL(SyncAllInWrongKernelType) {
    if (t.repaired) {
        KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    } else {
        KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    }
    SyncAll();  // fault
}

KERNEL(SpinOnGlobalMemory) {
    while (t.in.GetValue(0) != t.Pick(-1.0F, 0.0F)) {  // fault
    }
}

KERNEL(UnknownTilingKey) {
    if (TILING_KEY_IS(1) || (t.repaired && TILING_KEY_IS(0))) {
        t.FillA();
    }
}

KERNEL(FaultInDestructor) {
    struct WaitsWhenDestroyed {
        WaitsWhenDestroyed() { SetFlag<HardEvent::V_S>(EVENT_ID0); }
        ~WaitsWhenDestroyed() { WaitFlag<HardEvent::V_S>(EVENT_ID0); }  // fault
    };

    const WaitsWhenDestroyed guard;
    if (!t.repaired) {
        WaitFlag<HardEvent::V_S>(EVENT_ID0);
    }
}

KERNEL(OnlySyncAll) {
    t.RepairWithSyncAll();
}
