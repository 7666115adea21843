// A kernel's view of its launch. CANN scrapes these macros from the source; here they act when run.
#pragma once

#include "types.h"

enum KernelMetaType : uint8_t {
    KERNEL_TYPE_AIV_ONLY,
    KERNEL_TYPE_AIC_ONLY,
    KERNEL_TYPE_MIX_AIV_1_0,
    KERNEL_TYPE_MIX_AIC_1_0,
    KERNEL_TYPE_MIX_AIC_1_1,
    KERNEL_TYPE_MIX_AIC_1_2,
};

#define KERNEL_TASK_TYPE_DEFAULT(type) ascsim::DeclareKernelType(ascsim::MayCrossSync<type>(), ascsim::Site())
#define KERNEL_TASK_TYPE(key, type) \
    ascsim::DeclareKernelTypeForKey(key, ascsim::MayCrossSync<type>(), ascsim::Site())

// CANN reads the key from the preprocessed text, so a named constant must fail here too.
#define TILING_KEY_IS(key) ascsim::MatchTilingKey(ascsim::NumericKey<ASCSIM_IS_NUMBER(key)>(key))
#define ASCSIM_IS_NUMBER(key) ascsim::IsNumber(#key)

#define REGISTER_TILING_DEFAULT(Struct) using AscsimDefaultTiling [[maybe_unused]] = Struct
#define GET_TILING_DATA(name, tiling) GET_TILING_DATA_WITH_STRUCT(AscsimDefaultTiling, name, tiling)
#define GET_TILING_DATA_WITH_STRUCT(Struct, name, tiling) \
    Struct name;                                          \
    ascsim::LoadTiling(&(name), sizeof(Struct), reinterpret_cast<uintptr_t>(tiling), ascsim::Site())

namespace ascsim {

template <KernelMetaType kType>
constexpr bool MayCrossSync() {
    static_assert(kType == KERNEL_TYPE_AIV_ONLY || kType == KERNEL_TYPE_MIX_AIV_1_0,
                  "the simulator has vector cores only: use KERNEL_TYPE_AIV_ONLY or _MIX_AIV_1_0");
    return kType == KERNEL_TYPE_MIX_AIV_1_0;
}

constexpr bool IsNumber(const char* text) {
    for (const char* at = text; *at != '\0'; ++at) {
        const bool isSuffix = at != text && (*at == 'U' || *at == 'L' || *at == 'u' || *at == 'l');
        if ((*at < '0' || *at > '9') && !isSuffix) {
            return false;
        }
    }
    return true;
}

template <bool kIsNumber>
constexpr uint64_t NumericKey(uint64_t key) {
    static_assert(kIsNumber, "TILING_KEY_IS takes a number or a macro for one: CANN reads it as text");
    return key;
}

struct BlockIndexVariable {
    operator int64_t() const { return BlockIndex(); }
};

}  // namespace ascsim

inline constexpr ascsim::BlockIndexVariable block_idx;  // built into the device compiler

namespace AscendC {

inline int64_t GetBlockIdx() {
    return ascsim::BlockIndex();
}

inline int64_t GetBlockNum() {
    return ascsim::BlockCount();
}

// As on the device, the argument is ignored: the result is the launch's workspace plus 16 MiB.
inline GM_ADDR GetUserWorkspace(GM_ADDR /*workspace*/, ascsim::Site site = ascsim::Site()) {
    return reinterpret_cast<GM_ADDR>(ascsim::UserWorkspace(site));
}

inline void Trap(ascsim::Site site = ascsim::Site()) {
    ascsim::Trap(site);
}

}  // namespace AscendC
