// Element-wise float32 steps. Each ends in a barrier, so its result is ready for the next one.
#ifndef NK_COMMON_VECTOR_OPS_H
#define NK_COMMON_VECTOR_OPS_H

#include "kernel_operator.h"
#include "pitch.h"

namespace nk {

using Floats = AscendC::LocalTensor<float>;
using Bytes = AscendC::LocalTensor<uint8_t>;
using AscendC::HardEvent;

constexpr float kLowestFloat = -3.40282347e+38F;

template <class T>
__aicore__ inline T Smaller(T a, T b) {
    return a < b ? a : b;
}

// `first ? a : b`, as arithmetic. A core has no cached code when it starts, and a branch breaks up the stream
// of instructions that it fetches.
template <class T>
__aicore__ inline T Choose(bool first, T a, T b) {
    return b + (a - b) * static_cast<T>(first);
}

// The device compiler has no conversion from an unsigned type to float.
__aicore__ inline float CountAsFloat(uint32_t count) {
    return static_cast<float>(static_cast<int32_t>(count));
}

// The Unified Buffer as one allocation. The host lays it out, so that it can keep operands off each
// other's banks and knows that the plan fits.
class UnifiedBuffer {
public:
    __aicore__ inline UnifiedBuffer(AscendC::TPipe& pipe, uint32_t bytes) {
        pipe.InitBuffer(buffer_, bytes);
        whole_ = buffer_.Get<uint8_t>();
    }
    __aicore__ inline Bytes BytesAt(uint32_t offset) const { return whole_[offset]; }
    __aicore__ inline Floats FloatsAt(uint32_t offset) const {
        return whole_[offset].ReinterpretCast<float>();
    }

private:
    AscendC::TBuf<AscendC::TPosition::VECCALC> buffer_;
    Bytes whole_;
};

// Later work on the event's target pipe waits for all earlier work on its source pipe.
template <HardEvent kEvent>
__aicore__ inline void Fence() {
    const AscendC::TEventID id = GetTPipePtr()->FetchEventID(kEvent);
    AscendC::SetFlag<kEvent>(id);
    AscendC::WaitFlag<kEvent>(id);
}

enum class Op { kAdd, kSub, kMul, kDiv, kMax, kMulAdd };

// One instruction, with no barrier. kMulAdd is dst += a * b. The extent is a count, or a mask, a number
// of repeats and their strides.
template <Op kOp, class... Extent>
__aicore__ inline void Issue(const Floats& dst, const Floats& a, const Floats& b, const Extent&... extent) {
    if constexpr (kOp == Op::kAdd) {
        AscendC::Add(dst, a, b, extent...);
    } else if constexpr (kOp == Op::kSub) {
        AscendC::Sub(dst, a, b, extent...);
    } else if constexpr (kOp == Op::kMul) {
        AscendC::Mul(dst, a, b, extent...);
    } else if constexpr (kOp == Op::kDiv) {
        AscendC::Div(dst, a, b, extent...);
    } else if constexpr (kOp == Op::kMax) {
        AscendC::Max(dst, a, b, extent...);
    } else {
        AscendC::MulAddDst(dst, a, b, extent...);
    }
}

template <Op kOp>
__aicore__ inline void Compute(const Floats& dst, const Floats& a, const Floats& b, uint32_t count) {
    if (count < kRepeatFloats) {
        // A count that ends inside a repeat costs about 16 cycles more than a mask does.
        Issue<kOp>(dst, a, b, static_cast<uint64_t>(count), static_cast<uint8_t>(1),
                   AscendC::BinaryRepeatParams());
    } else {
        Issue<kOp>(dst, a, b, static_cast<int32_t>(count));
    }
    AscendC::PipeBarrier<PIPE_V>();
}

// dst = dst op src
template <Op kOp>
__aicore__ inline void Update(const Floats& dst, const Floats& src, uint32_t count) {
    Compute<kOp>(dst, dst, src, count);
}

__aicore__ inline void Scale(const Floats& dst, const Floats& src, float factor, uint32_t count) {
    AscendC::Muls(dst, src, factor, static_cast<int32_t>(count));
    AscendC::PipeBarrier<PIPE_V>();
}

__aicore__ inline void Offset(const Floats& dst, const Floats& src, float addend, uint32_t count) {
    AscendC::Adds(dst, src, addend, static_cast<int32_t>(count));
    AscendC::PipeBarrier<PIPE_V>();
}

__aicore__ inline void Exponentiate(const Floats& dst, const Floats& src, uint32_t count) {
    AscendC::Exp(dst, src, static_cast<int32_t>(count));
    AscendC::PipeBarrier<PIPE_V>();
}

// An extent in whole repeats. It takes under half the code of a count, which switches the mask's mode there
// and back, but it runs on to the end of its last repeat: every buffer must have room for that.
struct Repeats {
    uint64_t mask;
    uint8_t count;
};

__aicore__ inline Repeats RepeatsOver(uint32_t lanes) {
    return Repeats{kRepeatFloats, static_cast<uint8_t>(CeilDiv(lanes, kRepeatFloats))};
}

template <Op kOp>
__aicore__ inline void Compute(const Floats& dst, const Floats& a, const Floats& b, const Repeats& repeats) {
    Issue<kOp>(dst, a, b, repeats.mask, repeats.count, AscendC::BinaryRepeatParams());
    AscendC::PipeBarrier<PIPE_V>();
}

template <Op kOp>
__aicore__ inline void Update(const Floats& dst, const Floats& src, const Repeats& repeats) {
    Compute<kOp>(dst, dst, src, repeats);
}

__aicore__ inline void Scale(const Floats& dst, const Floats& src, float factor, const Repeats& repeats) {
    AscendC::Muls(dst, src, factor, repeats.mask, repeats.count, AscendC::UnaryRepeatParams());
    AscendC::PipeBarrier<PIPE_V>();
}

__aicore__ inline void Offset(const Floats& dst, const Floats& src, float addend, const Repeats& repeats) {
    AscendC::Adds(dst, src, addend, repeats.mask, repeats.count, AscendC::UnaryRepeatParams());
    AscendC::PipeBarrier<PIPE_V>();
}

__aicore__ inline void Exponentiate(const Floats& dst, const Floats& src, const Repeats& repeats) {
    AscendC::Exp(dst, src, repeats.mask, repeats.count, AscendC::UnaryRepeatParams());
    AscendC::PipeBarrier<PIPE_V>();
}

// Multiplying by one keeps the sign of a zero, and takes any count.
__aicore__ inline void Assign(const Floats& dst, const Floats& src, uint32_t count) {
    Scale(dst, src, 1.0F, count);
}

__aicore__ inline void Fill(const Floats& dst, float value, uint32_t count) {
    AscendC::Duplicate(dst, value, static_cast<int32_t>(count));
    AscendC::PipeBarrier<PIPE_V>();
}

// Copies the first row until there are `rows` of it.
__aicore__ inline void RepeatRow(const Floats& data, uint32_t rows, uint32_t pitch) {
    for (uint32_t done = 1; done < rows; done *= 2) {
        Assign(data[done * pitch], data, Smaller(done, rows - done) * pitch);
    }
}

// The same, with `step` added from each row to the next.
__aicore__ inline void ContinueRows(const Floats& data, uint32_t rows, uint32_t pitch, uint32_t step) {
    for (uint32_t done = 1; done < rows; done *= 2) {
        Offset(data[done * pitch], data, CountAsFloat(done * step), Smaller(done, rows - done) * pitch);
    }
}

// 0, step, 2 * step and so on, for whole blocks.
__aicore__ inline void CountUp(const Floats& dst, uint32_t count, uint32_t step) {
    for (uint32_t lane = 0; lane < kBlockFloats; ++lane) {
        dst.SetValue(lane, CountAsFloat(lane * step));
    }
    Fence<HardEvent::S_V>();
    ContinueRows(dst, count / kBlockFloats, kBlockFloats, kBlockFloats * step);
}

// Reduces all rows into the first, as a tree whose shape depends on `rows` alone.
template <Op kOp>
__aicore__ inline void FoldRows(const Floats& data, uint32_t rows, uint32_t pitch) {
    while (rows > 1) {
        const uint32_t kept = CeilDiv(rows, 2U);
        Issue<kOp>(data, data, data[kept * pitch], static_cast<int32_t>((rows - kept) * pitch));
        AscendC::PipeBarrier<PIPE_V>();
        rows = kept;
    }
}

}  // namespace nk

#endif  // NK_COMMON_VECTOR_OPS_H
