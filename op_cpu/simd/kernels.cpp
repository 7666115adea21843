// One instruction set's kernel table. The build compiles this file once for each, naming the table.
#include "gating.h"
#include "loss.h"
#include "norm_grad.h"
#include "residual.h"
#include "rotation.h"
#include "softmax.h"

namespace normkit {
namespace NK_TARGET {
namespace {

// kOrder takes a step between T's order of columns and the buffer's.
constexpr Step Same(Step values) {
    return values;
}

template <class T, Step kOrder(Step) = Same>
void WidenRow(const Rows& rows, float offset, float* to, int64_t width) {
    const Row<T> from(rows, 0);
    ForEachStep<float>(0, width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        from.Fetch(column, part);
        Store(to + column, kOrder(Inside(from.Read(column, part) + offset, part)));
    });
}

template <class T, Step kOrder(Step) = Same>
void NarrowRow(const float* from, const Rows& rows, int64_t width) {
    const Row<T> to(rows, 0);
    ForEachStep<float>(0, width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        to.Write(column, kOrder(Load(from + column)), part);
    });
}

void MultiplyAdd(const float* a, const float* b, const float* c, float* to, int64_t width) {
    for (int64_t column = 0; column < width; column += kStep) {
        const Step factor = a == nullptr ? Step{} + 1 : Load(a + column);
        Store(to + column, factor * Load(b + column) + (c == nullptr ? Step{} : Load(c + column)));
    }
}

template <class... T>
constexpr KernelTable MakeTable(const KernelTable* evenOdd) {
    return {
        {{Residual<T, float>, Residual<T, Float16>, Residual<T, Bfloat16>}...},
        {{ResidualGrad<T, float>, ResidualGrad<T, Float16>, ResidualGrad<T, Bfloat16>}...},
        {Measure<T, true>...},
        {Measure<T, false>...},
        {{StoreNormalised<T, float>, StoreNormalised<T, Float16>, StoreNormalised<T, Bfloat16>}...},
        {{NormGrad<T, float, true>, NormGrad<T, Float16, true>, NormGrad<T, Bfloat16, true>}...},
        {{NormGrad<T, float, false>, NormGrad<T, T, false>}...},
        {Rotate<Row<T>, T, false>...},
        {Rotate<NormalisedRow<T>, T, false>...},
        {Rotate<Row<T>, T, true>...},
        {Rotate<Row<T>, Scratch, true>...},
        {Gate<Row<T>, T>...},
        {Gate<NormalisedRow<T>, T>...},
        {{GateGrad<T, false>, GateGrad<T, true>}...},
        {{SoftmaxAlongRows<T, false>, SoftmaxAlongRows<T, true>}...},
        {{SoftmaxDownColumns<T, false>, SoftmaxDownColumns<T, true>}...},
        {{SumLogits<T, false>, SumLogits<T, true>}...},
        {{LogitGrad<T, false>, LogitGrad<T, true>}...},
        {ReadOne<T>...},
        {WidenRow<T>...},
        {NarrowRow<T>...},
        MultiplyAdd,
        kCanStream,
        evenOdd,
    };
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// The only float32 rows that these passes meet are Scratch.
constexpr KernelTable kEvenOddKernels = [] {
    using T = EvenOdd;
    constexpr int kT = kNkBfloat16;
    KernelTable table{};
    table.residual[kT][kT] = Residual<T, T>;
    table.residualGrad[kT][kT] = ResidualGrad<T, T>;
    table.residualGrad[kNkFloat32][kT] = ResidualGrad<Scratch, T>;
    table.measureLayer[kT] = Measure<T, true>;
    table.measureRms[kT] = Measure<T, false>;
    table.store[kT][kT] = StoreNormalised<T, T>;
    table.normGrad[kT][kT] = NormGrad<T, T, true>;
    table.normGrad[kT][kNkFloat32] = NormGrad<T, Scratch, true>;
    table.rmsGrad[kT][0] = NormGrad<T, Scratch, false>;
    table.rmsGrad[kT][1] = NormGrad<T, T, false>;
    table.rotate[kT] = Rotate<Row<T>, T, false>;
    table.rotateNormalised[kT] = Rotate<NormalisedRow<T>, T, false>;
    table.rotateGrad[kT] = Rotate<Row<T>, T, true>;
    table.rotateGradToFloat[kT] = Rotate<Row<T>, Scratch, true>;
    table.gate[kT] = Gate<Row<T>, T>;
    table.gateNormalised[kT] = Gate<NormalisedRow<T>, T>;
    table.gateGrad[kT][0] = GateGrad<T, false>;
    table.gateGrad[kT][1] = GateGrad<T, true>;
    table.softmaxAlongRows[kT][0] = SoftmaxAlongRows<T, false>;
    table.softmaxAlongRows[kT][1] = SoftmaxAlongRows<T, true>;
    table.widen[kNkFloat32] = WidenRow<float, ToEvenOdd>;
    table.widen[kNkFloat16] = WidenRow<Float16, ToEvenOdd>;
    table.widen[kT] = WidenRow<T>;
    table.narrow[kNkFloat32] = NarrowRow<float, FromEvenOdd>;
    table.narrow[kNkFloat16] = NarrowRow<Float16, FromEvenOdd>;
    table.narrow[kT] = NarrowRow<T>;
    table.multiplyAdd = MultiplyAdd;
    return table;
}();
constexpr const KernelTable* kEvenOdd = &kEvenOddKernels;
#else
constexpr const KernelTable* kEvenOdd = nullptr;
#endif

}  // namespace
}  // namespace NK_TARGET

// A constant, so that loading the library runs no instruction that the processor may lack.
constexpr KernelTable NK_KERNEL_TABLE =
    NK_TARGET::MakeTable<float, NK_TARGET::Float16, NK_TARGET::Bfloat16>(NK_TARGET::kEvenOdd);

}  // namespace normkit
