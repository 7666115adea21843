#include "register/op_def_registry.h"
#include "register/tilingdata_base.h"

namespace optiling {

constexpr int kSteps = 3;

BEGIN_TILING_DATA_DEF(Inner)
TILING_DATA_FIELD_DEF(float, gain);
END_TILING_DATA_DEF;
REGISTER_TILING_DATA_CLASS(InnerOp, Inner)

BEGIN_TILING_DATA_DEF(Outer)
TILING_DATA_FIELD_DEF(uint8_t, flag);
TILING_DATA_FIELD_DEF_ARR(int16_t, kSteps, steps);
TILING_DATA_FIELD_DEF_STRUCT(Inner, inner);
TILING_DATA_FIELD_DEF(int64_t, length);
END_TILING_DATA_DEF;
REGISTER_TILING_DATA_CLASS(EchoTiling, Outer)

static ge::graphStatus Tile(gert::TilingContext* context) {
    Outer tiling;
    int16_t steps[kSteps] = {4, 5, -6};
    tiling.set_flag(1);
    tiling.set_steps(steps);
    tiling.inner.set_gain(0.5F);
    tiling.set_length(context->GetInputShape(0)->GetStorageShape().GetShapeSize());
    tiling.SaveToBuffer(context->GetRawTilingData()->GetData(), context->GetRawTilingData()->GetCapacity());
    context->GetRawTilingData()->SetDataSize(tiling.GetDataSize());
    return context->SetBlockDim(1);
}

}  // namespace optiling

namespace ops {

class EchoTiling : public OpDef {
public:
    explicit EchoTiling(const char* name) : OpDef(name) {
        // float borrows int8's binary. int16 names a combination that does not exist, and so keeps its own.
        Input("x")
            .DataTypeList({ge::DT_FLOAT, ge::DT_INT8, ge::DT_INT16})
            .DataTypeForBinQuery({ge::DT_INT8, ge::DT_INT8, ge::DT_INT64});
        Output("y").DataTypeList({ge::DT_FLOAT});
        AICore().SetTiling(optiling::Tile).AddConfig("ascend910b");
    }
};
OP_ADD(EchoTiling);

}  // namespace ops
