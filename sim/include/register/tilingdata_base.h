// Tiling structs declared with macros. Each member reports itself to the code generator, which declares a
// plain struct of the same layout for the kernel.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

#include "ascsim/op_schema.h"

#define BEGIN_TILING_DATA_DEF(Name)                                    \
    class alignas(8) Name {                                            \
        static constexpr const char* kAscsimName = #Name;              \
                                                                       \
    public:                                                            \
        size_t GetDataSize() const { return sizeof *this; }            \
        void SaveToBuffer(void* data, size_t capacity) const {         \
            std::memcpy(data, this, std::min(capacity, sizeof *this)); \
        }

#define END_TILING_DATA_DEF }

#define ASCSIM_TILING_MEMBER(type, name, extent) \
    static inline const bool kAscsimHas_##name = \
        ascsim::host::RegisterTilingMember(kAscsimName, #type " " #name + std::string(extent))

#define TILING_DATA_FIELD_DEF(type, name) \
    type name##_ = {};                    \
    void set_##name(type value) {         \
        name##_ = value;                  \
    }                                     \
    type get_##name() const {             \
        return name##_;                   \
    }                                     \
    ASCSIM_TILING_MEMBER(type, name, "");

#define TILING_DATA_FIELD_DEF_ARR(type, count, name) \
    type name##_[count] = {};                        \
    void set_##name(const type* values) {            \
        std::copy_n(values, count, name##_);         \
    }                                                \
    type* get_##name() {                             \
        return name##_;                              \
    }                                                \
    ASCSIM_TILING_MEMBER(type, name, "[" + std::to_string(count) + "]");

#define TILING_DATA_FIELD_DEF_STRUCT(type, name) \
    type name;                                   \
    ASCSIM_TILING_MEMBER(type, name, "");

// One kernel binary serves every tiling key here, so a struct that is registered for one key is ignored.
#define REGISTER_TILING_DATA_CLASS(opType, Name) \
    inline const bool kAscsimTilingOf##opType = ascsim::host::RegisterTilingStruct(#opType, #Name);
