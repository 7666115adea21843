#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace gert {

class TilingData {
public:
    TilingData(const TilingData&) = delete;
    TilingData& operator=(const TilingData&) = delete;

    size_t GetCapacity() const { return sizeof bytes_; }
    size_t GetDataSize() const { return size_; }
    void SetDataSize(const size_t size) { size_ = size; }
    void* GetData() { return bytes_; }
    const void* GetData() const { return bytes_; }

private:
    friend class TilingContext;

    // CANN reuses the buffer without clearing it, so a field that tiling forgets must not read as zero.
    TilingData() { std::memset(bytes_, 0xCD, sizeof bytes_); }

    size_t size_ = 0;
    alignas(8) uint8_t bytes_[2048];  // the default limit of a registered tiling function
};

}  // namespace gert
