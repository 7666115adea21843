// printf, DumpTensor and the assertions. Unlike on the chip, assertions are always on.
#pragma once

#include "tensor.h"

namespace ascsim {

template <typename T>
inline Printed ToPrinted(T value) {
    if constexpr (std::is_convertible_v<T, const char*>) {
        return {reinterpret_cast<int64_t>(value), 0, value};
    } else if constexpr (std::is_pointer_v<T>) {
        return {reinterpret_cast<int64_t>(value), 0, nullptr};
    } else if constexpr (std::is_same_v<T, bfloat16_t>) {
        return {0, AscendC::ToFloat(value), nullptr};
    } else if constexpr (kIsOneOf<T, half, float, double>) {
        return {0, value, nullptr};
    } else {
        return {static_cast<int64_t>(value), 0, nullptr};
    }
}

template <typename... Values>
[[gnu::noinline]] void Fail(Site site, const char* condition, const char* format = "", Values... values) {
    const Printed printed[] = {ToPrinted(values)..., {}};
    FailAssertion(condition, format, printed, sizeof...(values), site);
}

}  // namespace ascsim

#define ascendc_assert(condition, ...) \
    ((condition) ? void() : ascsim::Fail(ascsim::Site(), #condition, ##__VA_ARGS__))
#undef assert
#define assert ascendc_assert
#define ASSERT(condition) ascendc_assert(condition)
#define ASCENDC_ASSERT(condition, ...) ascendc_assert(condition)

namespace AscendC {

template <typename... Values>
inline void printf(const char* format, Values... values) {
    const ascsim::Printed printed[] = {ascsim::ToPrinted(values)..., {}};
    ascsim::Print(format, printed, sizeof...(values));
}

template <typename... Values>
inline void PRINTF(const char* format, Values... values) {
    AscendC::printf(format, values...);
}

template <typename T>
inline void DumpTensor(const LocalTensor<T>& tensor, uint32_t desc, uint32_t dumpSize,
                       ascsim::Site site = ascsim::Site()) {
    ascsim::DumpLocal(AscsimRef(tensor), ascsim::kElement<T>, desc, dumpSize, site);
}

template <typename T>
inline void DumpTensor(const GlobalTensor<T>& tensor, uint32_t desc, uint32_t dumpSize,
                       ascsim::Site site = ascsim::Site()) {
    ascsim::DumpGlobal(AscsimRef(tensor), ascsim::kElement<T>, desc, dumpSize, site);
}

}  // namespace AscendC
