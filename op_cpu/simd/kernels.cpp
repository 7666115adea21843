// One instruction set's kernel table. The build compiles this file once for each, naming the table.
#include "gating.h"
#include "loss.h"
#include "norm_grad.h"
#include "residual.h"
#include "rotation.h"

namespace normkit {
namespace NK_TARGET {
namespace {

template <class T>
void WidenRow(const Rows& rows, float offset, float* to, int64_t width) {
    const Row<T> from(rows, 0);
    ForEachStep(0, width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        from.Fetch(column, part);
        Store(to + column, Inside(from.Read(column, part) + offset, part));
    });
}

template <class T>
void NarrowRow(const float* from, const Rows& rows, int64_t width) {
    const Row<T> to(rows, 0);
    ForEachStep(0, width, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        to.Write(column, Load(from + column), part);
    });
}

void MultiplyAdd(const float* a, const float* b, const float* c, float* to, int64_t width) {
    for (int64_t column = 0; column < width; column += kStep) {
        const Step factor = a == nullptr ? Step{} + 1 : Load(a + column);
        Store(to + column, factor * Load(b + column) + (c == nullptr ? Step{} : Load(c + column)));
    }
}

template <class... T>
constexpr KernelTable MakeTable() {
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
        {Rotate<Row<T>, float, true>...},
        {Gate<Row<T>, T>...},
        {Gate<NormalisedRow<T>, T>...},
        {{GateGrad<T, false>, GateGrad<T, true>}...},
        {{SumLogits<T, false>, SumLogits<T, true>}...},
        {{LogitGrad<T, false>, LogitGrad<T, true>}...},
        {ReadOne<T>...},
        {WidenRow<T>...},
        {NarrowRow<T>...},
        MultiplyAdd,
        kCanStream,
    };
}

}  // namespace
}  // namespace NK_TARGET

// A constant, so that loading the library runs no instruction that the processor may lack.
constexpr KernelTable NK_KERNEL_TABLE =
    NK_TARGET::MakeTable<float, NK_TARGET::Float16, NK_TARGET::Bfloat16>();

}  // namespace normkit
