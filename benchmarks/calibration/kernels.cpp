// Kernels with the tiles, addresses and flags of those whose timings CANN publishes. run.py drives them.
#include "kernel_operator.h"

namespace {

using namespace AscendC;

struct AddTiling {
    uint32_t rows;
    uint32_t columns;
    uint32_t tile;
    uint32_t slots;
    uint32_t bypassL2;
    uint32_t addresses[2][3];  // of x, y and z, for each slot
};

struct LoadTiling {
    uint32_t rows;
    uint32_t columns;
    uint32_t tileRows;
    uint32_t tileColumns;
    uint32_t panels;  // the columns are cut into these, and each is read `passes` times running
    uint32_t passes;
};

struct StreamTiling {
    uint32_t tiles;
    uint32_t tile;
};

struct BankTiling {
    uint32_t addresses[3];  // of src0, src1 and dst
    uint32_t src0BlockStride;
    uint32_t src0RepeatStride;
};

template <typename T>
__aicore__ inline GlobalTensor<T> Global(GM_ADDR address, uint64_t offset) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address) + offset);
    return tensor;
}

__aicore__ inline uint32_t Least(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

template <HardEvent kEvent>
__aicore__ inline void Fence(int32_t id) {
    SetFlag<kEvent>(id);
    WaitFlag<kEvent>(id);
}

}  // namespace

extern "C" __global__ __aicore__ void add(GM_ADDR x, GM_ADDR y, GM_ADDR z, GM_ADDR /*workspace*/,
                                          GM_ADDR tiling) {
    GET_TILING_DATA_WITH_STRUCT(AddTiling, plan, tiling);
    const auto core = static_cast<uint32_t>(GetBlockIdx());
    const auto cores = static_cast<uint32_t>(GetBlockNum());
    const uint64_t first =
        uint64_t{core * (plan.rows / cores) + Least(core, plan.rows % cores)} * plan.columns;
    const uint32_t count = (plan.rows / cores + (core < plan.rows % cores ? 1 : 0)) * plan.columns;
    GlobalTensor<half> global[] = {Global<half>(x, first), Global<half>(y, first), Global<half>(z, first)};
    if (plan.bypassL2 != 0) {
        global[0].SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
        global[1].SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
    }
    const auto slots = static_cast<int32_t>(plan.slots);
    for (int32_t slot = 0; slot < slots; ++slot) {
        SetFlag<HardEvent::V_MTE2>(slot);
        SetFlag<HardEvent::MTE3_V>(slot);
    }
    int32_t slot = 0;
    for (uint32_t done = 0; done < count; done += plan.tile, slot = (slot + 1) % slots) {
        const uint32_t length = Least(plan.tile, count - done);
        const LocalTensor<half> xUb(TPosition::VECCALC, plan.addresses[slot][0], plan.tile);
        const LocalTensor<half> yUb(TPosition::VECCALC, plan.addresses[slot][1], plan.tile);
        const LocalTensor<half> zUb(TPosition::VECCALC, plan.addresses[slot][2], plan.tile);
        WaitFlag<HardEvent::V_MTE2>(slot);
        DataCopy(xUb, global[0][done], length);
        DataCopy(yUb, global[1][done], length);
        Fence<HardEvent::MTE2_V>(slot);
        WaitFlag<HardEvent::MTE3_V>(slot);
        Add(zUb, xUb, yUb, static_cast<int32_t>(length));
        SetFlag<HardEvent::V_MTE2>(slot);
        Fence<HardEvent::V_MTE3>(slot);
        DataCopy(global[2][done], zUb, length);
        SetFlag<HardEvent::MTE3_V>(slot);
    }
    for (slot = 0; slot < slots; ++slot) {
        WaitFlag<HardEvent::V_MTE2>(slot);
        WaitFlag<HardEvent::MTE3_V>(slot);
    }
}

// Like the published kernel, this loads every tile to one place with no barrier: a hazard, on purpose.
extern "C" __global__ __aicore__ void load(GM_ADDR x, GM_ADDR /*workspace*/, GM_ADDR tiling) {
    GET_TILING_DATA_WITH_STRUCT(LoadTiling, plan, tiling);
    const uint32_t rows = plan.rows / static_cast<uint32_t>(GetBlockNum());
    const auto source = Global<half>(x, static_cast<uint64_t>(GetBlockIdx()) * rows * plan.columns);
    const uint32_t tileElements = plan.tileRows * plan.tileColumns;
    const LocalTensor<half> landing(TPosition::VECIN, 0, tileElements);
    const uint32_t width = plan.columns / plan.panels;
    for (uint32_t sweep = 0; sweep < plan.panels * plan.passes; ++sweep) {
        const uint32_t left = sweep / plan.passes * width;
        for (uint32_t row = 0; row < rows; row += plan.tileRows) {
            for (uint32_t column = 0; column < width; column += plan.tileColumns) {
                const uint32_t bytes = Least(plan.tileColumns, width - column) * 2;
                const DataCopyParams bursts(plan.tileRows, bytes, plan.columns * 2 - bytes, 0);
                DataCopyPad(landing, source[row * plan.columns + left + column], bursts, DataCopyPadParams());
            }
        }
    }
}

// Stands for any element-wise operator whose arithmetic hides behind its copies. CANN's Sigmoid is one.
extern "C" __global__ __aicore__ void stream(GM_ADDR x, GM_ADDR z, GM_ADDR /*workspace*/, GM_ADDR tiling) {
    GET_TILING_DATA_WITH_STRUCT(StreamTiling, plan, tiling);
    TPipe pipe;
    TQue<TPosition::VECIN, 1> loaded;
    TQue<TPosition::VECOUT, 1> computed;
    pipe.InitBuffer(loaded, 2, plan.tile * sizeof(float));
    pipe.InitBuffer(computed, 2, plan.tile * sizeof(float));
    for (int64_t tile = GetBlockIdx(); tile < plan.tiles; tile += GetBlockNum()) {
        LocalTensor<float> in = loaded.AllocTensor<float>();
        DataCopy(in, Global<float>(x, tile * plan.tile), plan.tile);
        loaded.EnQue(in);
        in = loaded.DeQue<float>();
        LocalTensor<float> out = computed.AllocTensor<float>();
        Abs(out, in, static_cast<int32_t>(plan.tile));
        loaded.FreeTensor(in);
        computed.EnQue(out);
        out = computed.DeQue<float>();
        DataCopy(Global<float>(z, tile * plan.tile), out, plan.tile);
        computed.FreeTensor(out);
    }
}

extern "C" __global__ __aicore__ void banks(GM_ADDR /*workspace*/, GM_ADDR tiling) {
    GET_TILING_DATA_WITH_STRUCT(BankTiling, plan, tiling);
    constexpr uint32_t kCount = 4096;
    const LocalTensor<float> src0(TPosition::VECCALC, plan.addresses[0], kCount);
    const LocalTensor<float> src1(TPosition::VECCALC, plan.addresses[1], kCount);
    const LocalTensor<float> dst(TPosition::VECCALC, plan.addresses[2], kCount);
    Add(dst, src0, src1, 64, kCount / 64,
        BinaryRepeatParams(1, plan.src0BlockStride, 1, 8, plan.src0RepeatStride, 8));
}
