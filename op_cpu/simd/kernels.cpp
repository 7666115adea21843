// One instruction set's kernel table. The build compiles this file once for each, naming the table.
#include <type_traits>

#include "norm_grad.h"
#include "residual.h"
#include "rotation.h"

namespace normkit {
namespace NK_TARGET {
namespace {

template <class T>
void WidenRow(const char* from, float offset, float* to, const Extent& extent) {
    ForEachStep(0, extent.width, *extent.lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        Store(to + column, Inside(Load(reinterpret_cast<const T*>(from) + column, part) + offset, part));
    });
}

template <class T>
void NarrowRow(const float* from, const Rows& rows, const Extent& extent) {
    T* to = RowAt<T>(rows, 0);
    const bool streamed = rows.streamed;
    ForEachStep(0, extent.width, *extent.lookahead, [&](int64_t column, auto part) NK_INLINE_LAMBDA {
        Store(to + column, Load(from + column), part, streamed);
    });
}

void MultiplyAdd(const float* a, const float* b, const float* c, float* to, const Extent& extent) {
    ForEachStep(0, extent.width, *extent.lookahead, [&](int64_t column, auto /*part*/) NK_INLINE_LAMBDA {
        const Step factor = a == nullptr ? Step{} + 1 : Load(a + column);
        Store(to + column, factor * Load(b + column) + (c == nullptr ? Step{} : Load(c + column)));
    });
}

// The rotation changes the dtype only where it meets a norm, which works in float32.
template <class From, class To, bool kGradient>
constexpr Pass<RotatePass> RotateIfUsed() {
    if constexpr (std::is_same_v<From, To> ||
                  std::is_same_v<std::conditional_t<kGradient, To, From>, float>) {
        return Rotate<From, To, kGradient>;
    } else {
        return nullptr;
    }
}

template <class... T>
constexpr KernelTable MakeTable() {
    return {
        {{Residual<T, float>, Residual<T, Float16>, Residual<T, Bfloat16>}...},
        {{ResidualGrad<T, float>, ResidualGrad<T, Float16>, ResidualGrad<T, Bfloat16>}...},
        {Measure<T, true>...},
        {Measure<T, false>...},
        {{Normalise<T, float>, Normalise<T, Float16>, Normalise<T, Bfloat16>}...},
        {{NormGrad<T, float>, NormGrad<T, Float16>, NormGrad<T, Bfloat16>}...},
        {{RotateIfUsed<T, float, false>(), RotateIfUsed<T, Float16, false>(),
          RotateIfUsed<T, Bfloat16, false>()}...},
        {{RotateIfUsed<T, float, true>(), RotateIfUsed<T, Float16, true>(),
          RotateIfUsed<T, Bfloat16, true>()}...},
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
