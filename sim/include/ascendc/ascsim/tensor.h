// Typed places in the Unified Buffer and in global memory.
#pragma once

#include "types.h"

namespace AscendC {

template <typename T>
class LocalTensor {
public:
    using PrimType = T;

    LocalTensor() = default;
    LocalTensor(TPosition /*position*/, ascsim::Field<uint32_t> address, ascsim::Field<uint32_t> size)
        : ref_{address, address, address + size * kBytes, ascsim::LocalRef::kNoBuffer, 0} {}
    explicit LocalTensor(const ascsim::LocalRef& ref) : ref_(ref) {}

    LocalTensor operator[](ascsim::Field<uint32_t> offset) const {
        LocalTensor rest = *this;
        rest.ref_.address += offset * kBytes;
        return rest;
    }

    template <typename U>
    LocalTensor<U> ReinterpretCast() const {
        return LocalTensor<U>(ref_);
    }

    T GetValue(ascsim::Field<uint32_t> index, ascsim::Site site = ascsim::Site()) const {
        return ascsim::BitCast<T>(ascsim::ReadLocal((*this)[index].ref_, sizeof(T), site));
    }

    template <typename S>
    void SetValue(ascsim::Field<uint32_t> index, S value, ascsim::Site site = ascsim::Site()) const {
        const auto bits = ascsim::BitCast<uint64_t>(static_cast<T>(value));
        ascsim::WriteLocal((*this)[index].ref_, sizeof(T), bits, site);
    }

    uint32_t GetSize() const { return static_cast<uint32_t>((ref_.end - ref_.address) / kBytes); }
    uint64_t GetPhyAddr() const { return static_cast<uint64_t>(ref_.address); }

    friend const ascsim::LocalRef& AscsimRef(const LocalTensor& tensor) { return tensor.ref_; }

private:
    static constexpr int64_t kBytes = sizeof(T);

    ascsim::LocalRef ref_;
};

// Hands out the Unified Buffer from its start, for kernels that have no TPipe.
template <Hardware hard = Hardware::UB>
class LocalMemAllocator {
public:
    uint32_t GetCurAddr() const { return head_; }

    template <class T>
    LocalTensor<T> Alloc(uint32_t tileSize) {
        const uint32_t address = head_;
        head_ += tileSize * sizeof(T);
        return {TPosition::VECCALC, address, tileSize};
    }

    template <class T, uint32_t tileSize>
    LocalTensor<T> Alloc() {
        return Alloc<T>(tileSize);
    }

    template <TPosition pos, class T>
    LocalTensor<T> Alloc(uint32_t tileSize) {
        return Alloc<T>(tileSize);
    }

    template <TPosition pos, class T, uint32_t tileSize>
    LocalTensor<T> Alloc() {
        return Alloc<T>(tileSize);
    }

private:
    uint32_t head_ = 0;
};

template <typename T>
class GlobalTensor {
public:
    using PrimType = T;

    void SetGlobalBuffer(__gm__ T* buffer, uint64_t size = 0) {
        ref_.origin = ref_.address = reinterpret_cast<uintptr_t>(buffer);
        size_ = size;
    }

    GlobalTensor operator[](uint64_t offset) const {
        GlobalTensor rest = *this;
        rest.ref_.address += offset * sizeof(T);
        rest.size_ = size_ > offset ? size_ - offset : 0;
        return rest;
    }

    T GetValue(uint64_t offset, ascsim::Site site = ascsim::Site()) const {
        return ascsim::BitCast<T>(ascsim::ReadGlobal((*this)[offset].ref_, sizeof(T), site));
    }

    void SetValue(uint64_t offset, T value, ascsim::Site site = ascsim::Site()) {
        ascsim::WriteGlobal((*this)[offset].ref_, sizeof(T), ascsim::BitCast<uint64_t>(value), site);
    }

    uint64_t GetSize() const { return size_; }
    const __gm__ T* GetPhyAddr() const { return reinterpret_cast<const __gm__ T*>(ref_.address); }
    __gm__ T* GetPhyAddr(uint64_t offset) const {
        return reinterpret_cast<__gm__ T*>((*this)[offset].ref_.address);
    }
    void SetL2CacheHint(CacheMode mode) { ref_.bypassL2 = mode == CacheMode::CACHE_MODE_DISABLE; }

    friend const ascsim::GlobalRef& AscsimRef(const GlobalTensor& tensor) { return tensor.ref_; }

private:
    ascsim::GlobalRef ref_;
    uint64_t size_ = 0;
};

template <typename T, CacheLine entireType, DcciDst dcciDst = DcciDst::CACHELINE_OUT>
inline void DataCacheCleanAndInvalid(const GlobalTensor<T>& dst, ascsim::Site site = ascsim::Site()) {
    ascsim::FlushScalarCache(AscsimRef(dst), entireType == CacheLine::ENTIRE_DATA_CACHE, site);
}

}  // namespace AscendC
