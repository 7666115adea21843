#include <array>
#include <utility>

#include "c_api.h"
#include "fault.h"
#include "launch.h"

namespace ascsim {
namespace {

constexpr size_t kMostArguments = 32;

thread_local void* launchedSymbol = nullptr;

template <size_t>
using Address = uint8_t*;

template <size_t... kIndex>
void CallWith([[maybe_unused]] uint8_t* const* addresses, std::index_sequence<kIndex...> /*indices*/) {
    reinterpret_cast<void (*)(Address<kIndex>...)>(launchedSymbol)(addresses[kIndex]...);
}

template <size_t kCount>
void Enter(uint8_t* const* addresses) {
    CallWith(addresses, std::make_index_sequence<kCount>());
}

template <size_t... kCount>
KernelEntry EntryFor(size_t count, std::index_sequence<kCount...> /*counts*/) {
    if (count > kMostArguments) {
        throw std::invalid_argument(Text("a kernel may have ", kMostArguments, " arguments, got ", count));
    }
    return std::array<KernelEntry, sizeof...(kCount)>{Enter<kCount>...}[count];
}

}  // namespace
}  // namespace ascsim

const char* ascsim_launch(const char* name, void* entry, const char* soc, const AscsimArgument* arguments,
                          uint32_t count, uint32_t blockDim, uint64_t tilingKey, bool batchMode) {
    using namespace ascsim;
    thread_local std::string fault;
    try {
        const KernelEntry enter = EntryFor(count, std::make_index_sequence<kMostArguments + 1>());
        KernelLaunch launch{name, &FindChip(soc), enter, {}, blockDim, tilingKey, batchMode};
        for (const AscsimArgument* argument = arguments; argument != arguments + count; ++argument) {
            launch.arguments.push_back(
                {argument->name, static_cast<ArgumentRole>(argument->role), argument->data, argument->bytes});
        }
        launchedSymbol = entry;
        RunKernel(launch);
        return nullptr;
    } catch (const std::exception& error) {
        fault = error.what();
        return fault.c_str();
    }
}
