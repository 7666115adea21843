#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ascsim::host {
class AttrValue;
}

namespace gert {

class ContinuousVector {
public:
    size_t GetSize() const { return size_; }
    size_t GetCapacity() const { return size_; }
    const void* GetData() const { return bytes_.data(); }

private:
    friend class ascsim::host::AttrValue;
    ContinuousVector() = default;
    ContinuousVector(const void* data, size_t size, size_t elementBytes)
        : size_(size),
          bytes_(static_cast<const uint8_t*>(data), static_cast<const uint8_t*>(data) + size * elementBytes) {
    }

    size_t size_ = 0;
    std::vector<uint8_t> bytes_;
};

template <typename T>
class TypedContinuousVector : private ContinuousVector {
public:
    using ContinuousVector::GetCapacity;
    using ContinuousVector::GetSize;
    const T* GetData() const { return static_cast<const T*>(ContinuousVector::GetData()); }
};

}  // namespace gert
