#include "../op_kernel/my_silu_tiling.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

namespace ops {

static ge::graphStatus TileMySilu(gert::TilingContext* context) {
    const gert::Shape& shape = context->GetInputShape(0)->GetStorageShape();
    if (context->GetOutputShape(0)->GetStorageShape() != shape) {
        return ge::GRAPH_FAILED;
    }
    auto* plan = context->GetTilingData<MySiluTiling>();
    plan->count = shape.GetShapeSize();
    plan->tile = 8192;
    context->SetBlockDim(platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv());
    context->GetWorkspaceSizes(1)[0] = 0;
    return ge::GRAPH_SUCCESS;
}

class MySilu : public OpDef {
public:
    explicit MySilu(const char* name) : OpDef(name) {
        Input("x").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND}).AutoContiguous();
        Output("y").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        AICore().SetTiling(TileMySilu).AddConfig("ascend910b");
    }
};

OP_ADD(MySilu);

}  // namespace ops
