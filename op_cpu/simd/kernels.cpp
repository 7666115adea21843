// One instruction set's kernel table. The build compiles this file once for each, naming the table.
#include <type_traits>

#include "backward_rows.h"
#include "forward_rows.h"

namespace normkit {
namespace NK_TARGET {
namespace {

// Per-token modulation moves as many bytes through the two conversions as through the row kernels.
template <class T>
struct NextRowPrefetcher {
    Lookahead<T> next;

    NK_INLINE void operator()() {
        next.Advance();
        next.Advance();
    }
};

template <class T>
void WidenRow(Rows from, float offset, float* to, int64_t width) {
    const auto widen = [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
        Store(to + column, Inside(Load(RowAt<T>(from, 0) + column, extent) + offset, extent));
    };
    ForEachStep(0, width, widen, NextRowPrefetcher<T>{{from, 0, width}});
}

template <class T>
void NarrowRow(const float* from, Rows to, int64_t width) {
    const auto narrow = [&](int64_t column, auto extent) NK_INLINE_LAMBDA {
        Store(RowAt<T>(to, 0) + column, Load(from + column), extent);
    };
    ForEachStep(0, width, narrow, NextRowPrefetcher<T>{{to, 0, width}});
}

void MultiplyAdd(const float* a, const float* b, const float* c, float* to, int64_t width) {
    for (int64_t column = 0; column < width; column += kStep) {
        Store(to + column, Load(a + column) * Load(b + column) + (c == nullptr ? Step{} : Load(c + column)));
    }
}

template <class X, class Other>
constexpr bool kBothBfloat16 = std::is_same_v<X, Bfloat16> && std::is_same_v<Other, Bfloat16>;

template <class X, class Out>
void Forward(const ForwardRun& run) {
    if (kBothBfloat16<X, Out> && run.count >= kFewestPairedRows) {
        const PairedOrder multiplier(run.multiplier, run.width);
        const PairedOrder addend(run.addend, run.width);
        ForwardRows<PairedBfloat16, PairedBfloat16>(run);
    } else {
        ForwardRows<X, Out>(run);
    }
}

template <class X, class Dy>
void Backward(const BackwardRun& run) {
    if (kBothBfloat16<X, Dy> && run.count >= kFewestPairedRows) {
        const PairedOrder multiplier(run.multiplier, run.width);
        const PairedOrder sumDy(run.sumDy, run.width);
        const PairedOrder sumDyXHat(run.sumDyXHat, run.width);
        BackwardRows<PairedBfloat16, PairedBfloat16, true>(run);
    } else {
        BackwardRows<X, Dy, std::is_same_v<X, Float16> && std::is_same_v<Dy, Float16>>(run);
    }
}

template <class... Stored>
constexpr KernelTable MakeTable() {
    return {
        {{Forward<Stored, float>, Forward<Stored, Float16>, Forward<Stored, Bfloat16>}...},
        {{Backward<Stored, float>, Backward<Stored, Float16>, Backward<Stored, Bfloat16>}...},
        {WidenRow<Stored>...},
        {NarrowRow<Stored>...},
        MultiplyAdd,
    };
}

}  // namespace
}  // namespace NK_TARGET

// A constant, so that loading the library runs no instruction that the processor may lack.
constexpr KernelTable NK_KERNEL_TABLE =
    NK_TARGET::MakeTable<float, NK_TARGET::Float16, NK_TARGET::Bfloat16>();

}  // namespace normkit
