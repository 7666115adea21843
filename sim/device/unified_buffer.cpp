#include "unified_buffer.h"

#include <cstring>

#include "fault.h"

namespace ascsim {
namespace {

constexpr size_t kFirstOrigin = kNeverWritten + 1;

inline void Move(uint8_t* to, const uint8_t* from, int64_t bytes) {
    if (bytes == kBlockBytes) {  // the usual run of a broadcast; a constant size is copied in line
        std::memcpy(to, from, kBlockBytes);
    } else {
        std::memmove(to, from, bytes);
    }
}

}  // namespace

Taint TaintOrigins::Add(const char* what, const Site& site) {
    size_t index = 0;
    while (index < origins_.size() &&
           (origins_[index].site.line != site.line || origins_[index].site.file != site.file ||
            origins_[index].what != what)) {
        ++index;
    }
    if (kFirstOrigin + index > UINT8_MAX) {
        return kNeverWritten;
    }
    if (index == origins_.size()) {
        origins_.push_back({what, site});
    }
    return static_cast<Taint>(kFirstOrigin + index);
}

std::string TaintOrigins::Describe(Taint taint) const {
    if (taint == kNeverWritten) {
        return "Unified Buffer bytes that nothing wrote";
    }
    const Origin& origin = origins_[taint - kFirstOrigin];
    return Text(origin.what, " at ", origin.site);
}

void UnifiedBuffer::Prepare(int64_t begin, int64_t end) {
    for (int64_t page = begin / kPageBytes; page * kPageBytes < end; ++page) {
        if (!prepared_[page]) {
            prepared_[page] = true;
            std::memset(&data[page * kPageBytes], kPoison, kPageBytes);
            std::memset(&taint[page * kPageBytes], kNeverWritten, kPageBytes);
        }
    }
}

bool UnifiedBuffer::AnyTaint(int64_t begin, int64_t end) const {
    static const std::array<Taint, kMostUnifiedBufferBytes> kAllClean = {};
    return std::memcmp(taint.data() + begin, kAllClean.data(), end - begin) != 0;
}

void UnifiedBuffer::ClearTaint(const Footprint& footprint) {
    footprint.ForEachRun(
        [&](int64_t address, int64_t bytes) { std::memset(&taint[address], kClean, bytes); });
}

const uint8_t* Gather(const uint8_t* memory, const Footprint& footprint, std::vector<uint8_t>& spare) {
    if (footprint.IsContiguous()) {
        return memory + footprint.base;
    }
    uint8_t* next = AtLeast(spare, footprint.ActiveBytes());
    footprint.ForEachRun([&](int64_t address, int64_t bytes) {
        Move(next, memory + address, bytes);
        next += bytes;
    });
    return spare.data();
}

void Scatter(uint8_t* memory, const Footprint& footprint, const uint8_t* packed) {
    footprint.ForEachRun([&](int64_t address, int64_t bytes) {
        Move(memory + address, packed, bytes);
        packed += bytes;
    });
}

}  // namespace ascsim
