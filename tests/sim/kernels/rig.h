// What the faulty kernels share. Each is its own repaired twin when the tiling data says so.
//
// The tests read two markers: "fault" is the line that the report must blame, and "other" a second
// line that it must name.
#pragma once

#include <initializer_list>

#include "kernel_operator.h"

using namespace AscendC;

constexpr int32_t kTile = 64;
constexpr int32_t kBufferFloats = 1024;

template <HardEvent kEvent>
inline void Fence() {
    SetFlag<kEvent>(EVENT_ID0);
    WaitFlag<kEvent>(EVENT_ID0);
}

struct Rig {
    Rig(GM_ADDR input, GM_ADDR output, GM_ADDR workspace, GM_ADDR tiling)
        : repaired(*tiling != 0), core(GetBlockIdx()), wholeWorkspace(workspace) {
        in.SetGlobalBuffer(reinterpret_cast<float*>(input));
        out.SetGlobalBuffer(reinterpret_cast<float*>(output));
        shared.SetGlobalBuffer(reinterpret_cast<float*>(GetUserWorkspace(workspace)));
        for (LocalTensor<float>* tensor : {&a, &b, &c}) {
            pipe.InitBuffer(scratch, kBufferFloats * sizeof(float));
            *tensor = scratch.Get<float>();
        }
    }

    template <typename T>
    T Pick(T faulty, T sound) const {
        return repaired ? sound : faulty;
    }

    template <HardEvent kEvent>
    void RepairWithFlag() const {
        if (repaired) {
            Fence<kEvent>();
        }
    }

    template <pipe_t kPipe>
    void RepairWithBarrier() const {
        if (repaired) {
            PipeBarrier<kPipe>();
        }
    }

    void RepairWithSyncAll() const {
        if (repaired) {
            SyncAll();
        }
    }

    // Defined values in `a`, with every pipe idle.
    void FillA() const {
        Duplicate(a, 1.0F, kBufferFloats);
        PipeBarrier<PIPE_ALL>();
    }

    bool repaired;
    int64_t core;
    GM_ADDR wholeWorkspace;
    TPipe pipe;
    TBuf<> scratch;
    LocalTensor<float> a;
    LocalTensor<float> b;
    LocalTensor<float> c;
    GlobalTensor<float> in;
    GlobalTensor<float> out;
    GlobalTensor<float> shared;
};

#define KERNEL(Name)                                                                         \
    static void Run##Name(Rig& t);                                                           \
    extern "C" void Name(GM_ADDR input, GM_ADDR output, GM_ADDR workspace, GM_ADDR tiling) { \
        Rig rig(input, output, workspace, tiling);                                           \
        Run##Name(rig);                                                                      \
    }                                                                                        \
    static void Run##Name(Rig& t)
