// Kernels that do what the tiling data tells them, so that tests can draw programs at random.
#include "kernel_operator.h"

namespace {

using namespace AscendC;

constexpr uint32_t kImageBytes = 32768;

// As test_values.py packs it. Addresses are in bytes; a negative count asks for the mask form.
struct Instruction {
    int64_t op;
    int64_t type;
    int64_t address[3];  // dst, src0, src1
    int64_t blockStride[3];
    int64_t repeatStride[3];
    int64_t count;
    int64_t repeats;
    int64_t counterMode;
    int64_t mode;
    uint64_t mask[2];
    double scalar;
};

template <typename T>
LocalTensor<T> At(int64_t address) {
    return LocalTensor<T>(TPosition::VECCALC, address, (kImageBytes - address) / sizeof(T));
}

template <typename T>
GlobalTensor<T> Global(GM_ADDR address) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<T*>(address));
    return tensor;
}

template <typename To, typename From>
void RunCast(const Instruction& in) {
    Cast(At<To>(in.address[0]), At<From>(in.address[1]), static_cast<RoundMode>(in.mode), in.count);
}

// One call in whichever form the instruction asks for.
#define IN_ANY_FORM(Name, strides, ...)                                                     \
    if (in.counterMode != 0) {                                                              \
        SetMaskCount();                                                                     \
        SetVectorMask<T, MaskMode::COUNTER>(in.count);                                      \
        in.mask[0] = in.count;                                                              \
        in.mask[1] = 0;                                                                     \
    }                                                                                       \
    in.count >= 0 && in.counterMode == 0 ? Name(__VA_ARGS__, in.count)                      \
                                         : Name(__VA_ARGS__, in.mask, in.repeats, strides); \
    SetMaskNorm();                                                                          \
    return

template <typename T>
void Run(Instruction in) {
    const auto dst = At<T>(in.address[0]);
    const auto a = At<T>(in.address[1]);
    const auto b = At<T>(in.address[2]);
    const auto scalar = static_cast<T>(in.scalar);
    const int64_t* block = in.blockStride;
    const int64_t* repeat = in.repeatStride;
    const BinaryRepeatParams two(block[0], block[1], block[2], repeat[0], repeat[1], repeat[2]);
    const UnaryRepeatParams one(block[0], block[1], repeat[0], repeat[1]);
    const auto order = static_cast<ReduceOrder>(in.mode);
    // clang-format off
    switch (in.op) {
        case 0: IN_ANY_FORM(Add, two, dst, a, b);
        case 1: IN_ANY_FORM(Sub, two, dst, a, b);
        case 2: IN_ANY_FORM(Mul, two, dst, a, b);
        case 3: IN_ANY_FORM(Div, two, dst, a, b);
        case 4: IN_ANY_FORM(Max, two, dst, a, b);
        case 5: IN_ANY_FORM(Min, two, dst, a, b);
        case 6: IN_ANY_FORM(MulAddDst, two, dst, a, b);
        case 7: IN_ANY_FORM(FusedMulAdd, two, dst, a, b);
        case 8: IN_ANY_FORM(Adds, one, dst, a, scalar);
        case 9: IN_ANY_FORM(Muls, one, dst, a, scalar);
        case 10: IN_ANY_FORM(Maxs, one, dst, a, scalar);
        case 11: IN_ANY_FORM(Mins, one, dst, a, scalar);
        case 12: IN_ANY_FORM(Axpy, one, dst, a, scalar);
        case 13: IN_ANY_FORM(Abs, one, dst, a);
        case 14: IN_ANY_FORM(Relu, one, dst, a);
        case 15: IN_ANY_FORM(Sqrt, one, dst, a);
        case 16: IN_ANY_FORM(Exp, one, dst, a);
        case 17: IN_ANY_FORM(Ln, one, dst, a);
        case 18: IN_ANY_FORM(Rsqrt, one, dst, a);
        case 19: IN_ANY_FORM(Reciprocal, one, dst, a);
        case 20: return Copy(dst, a, in.mask, in.repeats, CopyRepeatParams(block[0], block[1], repeat[0], repeat[1]));
        case 21: return Duplicate(dst, scalar, in.mask, in.repeats, block[0], repeat[0]);
        case 22: return Brcb(dst, a, in.repeats, BrcbRepeatParams(block[0], repeat[0]));
        case 23: return BlockReduceSum(dst, a, in.repeats, in.mask, repeat[0], block[1], repeat[1]);
        case 24: return BlockReduceMax(dst, a, in.repeats, in.mask, repeat[0], block[1], repeat[1]);
        case 25: return BlockReduceMin(dst, a, in.repeats, in.mask, repeat[0], block[1], repeat[1]);
        case 26: return WholeReduceSum(dst, a, in.mask, in.repeats, repeat[0], block[1], repeat[1]);
        case 27: return WholeReduceMax(dst, a, in.mask, in.repeats, repeat[0], block[1], repeat[1], order);
        case 28: return WholeReduceMin(dst, a, in.mask, in.repeats, repeat[0], block[1], repeat[1], order);
        case 29: return in.count >= 0 ? ReduceSum(dst, a, b, in.count) : ReduceSum(dst, a, b, in.mask, in.repeats, repeat[1]);
        case 30: return RunCast<T, float>(in);
        case 31: return RunCast<float, T>(in);
        case 32: return RunCast<bfloat16_t, float>(in);
        case 33: return RunCast<float, bfloat16_t>(in);
        case 34: return RunCast<int32_t, float>(in);
        case 35: return RunCast<float, int32_t>(in);
        case 36: return DataCopy(dst, a, DataCopyParams(in.repeats, in.count, repeat[1], repeat[0]));
        default: return Trap();
    }
    // clang-format on
}

// The bit and gather instructions, as test_bits_and_gathers.py numbers them. GatherMask's count goes to the
// image's last word.
template <typename T>
void RunOnIntegers(Instruction in) {
    using Unsigned = std::make_unsigned_t<T>;
    const auto dst = At<T>(in.address[0]);
    const auto a = At<T>(in.address[1]);
    const auto offsets = At<uint32_t>(in.address[2]);
    const auto scalar = static_cast<T>(in.mode);
    const int64_t* repeat = in.repeatStride;
    const GatherMaskParams params(in.blockStride[1], in.repeats, repeat[1], repeat[2]);
    const auto halves = [&](int operand) { return At<uint16_t>(in.address[operand]); };
    const bool isCounter = in.counterMode != 0;
    uint64_t kept = 0;
    // clang-format off
    switch (in.op) {
        case 0: return And(halves(0), halves(1), halves(2), in.count);
        case 1: return Or(halves(0), halves(1), halves(2), in.count);
        case 2: return ShiftLeft(dst, a, scalar, in.count);
        case 3: return ShiftRight(dst, a, scalar, in.count);
        case 4: return ShiftRight(dst, a, scalar, in.mask, in.repeats, {}, true);
        case 5: return in.count >= 0 ? Gather(dst, a, offsets, in.mode, in.count) : Gather(dst, a, offsets, in.mode, in.mask, in.repeats, repeat[0]);
        case 6: GatherMask(dst, a, static_cast<uint8_t>(in.mode), isCounter, in.count, params, kept); break;
        default: GatherMask(dst, a, At<Unsigned>(in.address[2]), isCounter, in.count, params, kept);
    }
    // clang-format on
    At<T>(kImageBytes - sizeof(T)).SetValue(0, kept);
}

template <int kEvent = 1>
void Flag(int32_t event, int32_t id, bool isWait) {
    if constexpr (kEvent < 16) {
        constexpr auto kThis = static_cast<HardEvent>(kEvent);
        if (event != kEvent) {
            return Flag<kEvent + 1>(event, id, isWait);
        }
        isWait ? WaitFlag<kThis>(id) : SetFlag<kThis>(id);
    }
}

}  // namespace

// Loads an image of the Unified Buffer, runs one instruction and stores the image.
extern "C" void Execute(GM_ADDR before, GM_ADDR after, GM_ADDR /*workspace*/, GM_ADDR tiling) {
    GET_TILING_DATA_WITH_STRUCT(Instruction, instruction, tiling);
    const TPipe pipe;
    DataCopy(At<uint8_t>(0), Global<uint8_t>(before), kImageBytes);
    PipeBarrier<PIPE_ALL>();
    constexpr void (*kByType[])(Instruction) = {Run<float>,
                                                Run<half>,
                                                RunOnIntegers<int16_t>,
                                                RunOnIntegers<uint16_t>,
                                                RunOnIntegers<int32_t>,
                                                RunOnIntegers<uint32_t>};
    kByType[instruction.type](instruction);
    PipeBarrier<PIPE_ALL>();
    DataCopy(Global<uint8_t>(after), At<uint8_t>(0), kImageBytes);
}

// As Execute, for one TransDataTo5HD. The tiling data is the element size, the repeats, the two strides, and
// the two lists in blocks.
template <typename T>
static void TransposeLists(const int32_t* field) {
    LocalTensor<T> lists[2][NCHW_CONV_ADDR_LIST_SIZE];
    for (int index = 0; index < 2 * NCHW_CONV_ADDR_LIST_SIZE; ++index) {
        lists[index / NCHW_CONV_ADDR_LIST_SIZE][index % NCHW_CONV_ADDR_LIST_SIZE] =
            At<T>(field[4 + index] * int64_t{32});
    }
    TransDataTo5HD(lists[0], lists[1], TransDataTo5HDParams(false, false, field[1], field[2], field[3]));
}

extern "C" void Transpose(GM_ADDR before, GM_ADDR after, GM_ADDR /*workspace*/, GM_ADDR tiling) {
    const auto* field = reinterpret_cast<const int32_t*>(tiling);
    DataCopy(At<uint8_t>(0), Global<uint8_t>(before), kImageBytes);
    PipeBarrier<PIPE_ALL>();
    field[0] == 2 ? TransposeLists<half>(field) : TransposeLists<float>(field);
    PipeBarrier<PIPE_ALL>();
    DataCopy(Global<uint8_t>(after), At<uint8_t>(0), kImageBytes);
}

// Pads bursts of `source` into 64 floats of -1, and stores those. The tiling data is bursts, floats in
// each, the two gaps, isPad, and the left and right padding.
extern "C" void Pad(GM_ADDR source, GM_ADDR padded, GM_ADDR /*workspace*/, GM_ADDR tiling) {
    const auto* field = reinterpret_cast<const int32_t*>(tiling);
    Duplicate(At<float>(0), -1.0F, 64);
    PipeBarrier<PIPE_ALL>();
    DataCopyPad(At<float>(0), Global<float>(source),
                DataCopyExtParams(field[0], field[1] * int64_t{4}, field[2], field[3], 0),
                DataCopyPadExtParams<float>(field[4] != 0, field[5], field[6], 9.0F));
    PipeBarrier<PIPE_ALL>();
    DataCopy(Global<float>(padded), At<float>(0), 64);
}

extern "C" void AddOnEveryCore(GM_ADDR addend, GM_ADDR sum, GM_ADDR /*workspace*/, GM_ADDR /*tiling*/) {
    DataCopy(At<bfloat16_t>(0), Global<bfloat16_t>(addend), 16);
    PipeBarrier<PIPE_ALL>();
    SetAtomicAdd<bfloat16_t>();
    DataCopy(Global<bfloat16_t>(sum), At<bfloat16_t>(0), 16);
    SetAtomicNone();
}

// Runs steps of four numbers, as test_ordering.py draws them, `rounds` times over.
extern "C" void RunProgram(GM_ADDR program, GM_ADDR global, GM_ADDR /*workspace*/, GM_ADDR tiling) {
    const auto* sizes = reinterpret_cast<const int32_t*>(tiling);
    const auto memory = Global<float>(global)[GetBlockIdx() * 64];
    const auto ub = At<float>(0);
    Duplicate(ub, 0.0F, kImageBytes / 4);
    PipeBarrier<PIPE_ALL>();
    for (int64_t done = 0; done < int64_t{sizes[0]} * sizes[1]; ++done) {
        const int32_t* step = reinterpret_cast<const int32_t*>(program) + done % sizes[0] * 4;
        const DataCopyExtParams floats(1, step[3] * int64_t{4}, 0, 0, 0);
        // clang-format off
        switch (step[0]) {
            case 0: DataCopyPad(ub[step[1]], memory[step[2]], floats, {}); break;
            case 1: DataCopyPad(memory[step[1]], ub[step[2]], floats); break;
            case 2: Abs(ub[step[1]], ub[step[2]], step[3]); break;
            case 3: ub.GetValue(step[1]); break;
            case 4: ub.SetValue(step[1], 0.0F); break;
            case 5: Flag(step[1], step[2], false); break;
            case 6: Flag(step[1], step[2], true); break;
            case 7: PipeBarrier<PIPE_V>(); break;
            case 8: PipeBarrier<PIPE_MTE2>(); break;
            case 9: PipeBarrier<PIPE_MTE3>(); break;
            case 10: PipeBarrier<PIPE_ALL>(); break;
            default: SyncAll();
        }
        // clang-format on
    }
}
