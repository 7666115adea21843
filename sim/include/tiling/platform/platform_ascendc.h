// What tiling may ask about the chip. Only the vector cores and their memories are modelled.
#pragma once

#include <cstdint>

namespace fe {
class PlatFormInfos;
}

namespace ascsim::host {
struct PlatformFacts {
    uint32_t vectorCores;
    uint32_t systemWorkspaceBytes;
    uint64_t unifiedBufferBytes;
    uint64_t l2Bytes;
    bool is950;
};
}  // namespace ascsim::host

namespace platform_ascendc {

enum class CoreMemType { L2 = 4, UB = 5 };
enum class SocVersion {
    ASCEND910 = 0,
    ASCEND910B = 1,
    ASCEND310P = 2,
    ASCEND310B = 3,
    ASCEND950 = 4,
    ASCEND910_93
};

class PlatformAscendC {
public:
    explicit PlatformAscendC(fe::PlatFormInfos* platformInfo)
        : facts_(reinterpret_cast<const ascsim::host::PlatformFacts*>(platformInfo)) {}

    uint32_t GetCoreNum() const { return facts_->vectorCores; }
    uint32_t GetCoreNumAiv() const { return facts_->vectorCores; }
    uint32_t GetCoreNumAic() const { return facts_->vectorCores / 2; }
    uint32_t GetLibApiWorkSpaceSize() const { return facts_->systemWorkspaceBytes; }
    void GetCoreMemSize(const CoreMemType& memType, uint64_t& size) const {
        size = memType == CoreMemType::UB ? facts_->unifiedBufferBytes : facts_->l2Bytes;
    }
    // CANN answers ASCEND910B on Atlas A3 too.
    SocVersion GetSocVersion() const {
        return facts_->is950 ? SocVersion::ASCEND950 : SocVersion::ASCEND910B;
    }

private:
    const ascsim::host::PlatformFacts* facts_;
};

}  // namespace platform_ascendc
