#pragma once

#include "exe_graph/runtime/extended_kernel_context.h"
#include "exe_graph/runtime/storage_shape.h"
#include "exe_graph/runtime/tiling_data.h"

namespace fe {
class PlatFormInfos;
}

namespace gert {

class TilingContext : public ExtendedKernelContext {
public:
    const StorageShape* GetInputShape(const size_t index) const {
        return ShapeOf(node_.InputInstance(index));
    }
    const StorageShape* GetRequiredInputShape(const size_t irIndex) const {
        return ShapeOf(node_.IrInput(irIndex));
    }
    const StorageShape* GetOptionalInputShape(const size_t irIndex) const {
        return ShapeOf(node_.IrInput(irIndex));
    }
    const StorageShape* GetOutputShape(const size_t index) const { return ShapeOf(Output(index)); }
    fe::PlatFormInfos* GetPlatformInfo() const { return platform_; }

    ge::graphStatus SetTilingKey(const uint64_t tilingKey) { return Set(tilingKey_, tilingKey); }
    ge::graphStatus SetBlockDim(const uint32_t blockDim) { return Set(blockDim_, blockDim); }
    ge::graphStatus SetScheduleMode(const uint32_t scheduleMode) { return Set(scheduleMode_, scheduleMode); }
    uint64_t GetTilingKey() const { return tilingKey_; }
    uint32_t GetBlockDim() const { return blockDim_; }
    uint32_t GetScheduleMode() const { return scheduleMode_; }

    TilingData* GetRawTilingData() { return &data_; }
    template <typename T>
    T* GetTilingData() {
        if (sizeof(T) > data_.GetCapacity()) {
            return nullptr;
        }
        data_.SetDataSize(sizeof(T));
        return static_cast<T*>(data_.GetData());
    }

    // An Ascend C kernel has one workspace argument.
    size_t* GetWorkspaceSizes(const size_t count) {
        if (count > 1) {
            return nullptr;
        }
        workspaceCount_ = count;
        return &workspaceBytes_;
    }
    size_t GetWorkspaceNum() const { return workspaceCount_; }

protected:
    TilingContext(ascsim::host::Node& node, fe::PlatFormInfos* platform)
        : ExtendedKernelContext(node), platform_(platform) {}

private:
    static const StorageShape* ShapeOf(const Operand* operand) {
        return operand != nullptr && operand->present ? &operand->shape : nullptr;
    }
    template <typename T>
    static ge::graphStatus Set(T& field, T value) {
        field = value;
        return ge::GRAPH_SUCCESS;
    }

    fe::PlatFormInfos* platform_;
    TilingData data_;
    uint64_t tilingKey_ = 0;
    uint32_t blockDim_ = 0;
    uint32_t scheduleMode_ = 0;
    size_t workspaceCount_ = 0;
    size_t workspaceBytes_ = 0;
};

}  // namespace gert
