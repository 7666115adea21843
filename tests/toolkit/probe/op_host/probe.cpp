#include <algorithm>
#include <cstring>
#include <numeric>

#include "../op_kernel/probe_tiling.h"
#include "base/err_msg.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

namespace {

// The list read as the digits of a number, so that its order shows.
template <class T>
float Digits(const gert::TypedContinuousVector<T>* list) {
    return std::accumulate(list->GetData(), list->GetData() + list->GetSize(), 0.0F,
                           [](float number, T digit) { return number * 10 + digit; });
}

float FirstDim(const gert::StorageShape* shape) {
    return shape == nullptr ? -1.0F : static_cast<float>(shape->GetStorageShape().GetDim(0));
}

ge::graphStatus Tile(gert::TilingContext* context) {
    const gert::RuntimeAttrs* attrs = context->GetAttrs();
    const char* label = attrs->GetStr(3);
    if (std::strcmp(label, "refuse") == 0) {
        REPORT_USER_DEFINED_ERR_MSG("EU0007", "%s was told to refuse", context->GetNodeType());
        return ge::GRAPH_FAILED;
    }
    const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
    uint64_t unifiedBufferBytes = 0;
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, unifiedBufferBytes);
    *context->GetTilingData<ProbeTiling>() = {
        {0, 0, static_cast<float>(*attrs->GetBool(0)), static_cast<float>(*attrs->GetInt(1)),
         *attrs->GetFloat(2), static_cast<float>(std::strlen(label)),
         Digits(attrs->GetAttrPointer<gert::TypedContinuousVector<bool>>(4)), Digits(attrs->GetListInt(5)),
         Digits(attrs->GetListFloat(6)), *attrs->GetFloat(7), FirstDim(context->GetInputShape(1)),
         FirstDim(context->GetOptionalInputShape(1)), FirstDim(context->GetRequiredInputShape(2)),
         static_cast<float>(platform.GetCoreNumAiv()), static_cast<float>(unifiedBufferBytes)},
        std::strcmp(label, "overrun") == 0 ? kStateLength : 0};
    context->GetWorkspaceSizes(1)[0] = platform.GetLibApiWorkSpaceSize();
    return context->SetBlockDim(1);
}

ge::graphStatus RefuseEmptyX(gert::InferShapeContext* context) {
    return context->GetInputShape(0)->GetDim(0) == 0 ? ge::GRAPH_FAILED : ge::GRAPH_SUCCESS;
}

}  // namespace

namespace ops {

class ProbeV2 : public OpDef {
public:
    explicit ProbeV2(const char* name) : OpDef(name) {
        Input("x").DataTypeList({ge::DT_FLOAT, ge::DT_FLOAT16, ge::DT_BF16});
        Input("extra").ParamType(OPTIONAL).DataTypeList({ge::DT_FLOAT16, ge::DT_FLOAT});
        Input("state").DataTypeList({ge::DT_FLOAT});
        Output("report").DataTypeList({ge::DT_FLOAT, ge::DT_INT32});
        Output("state").DataTypeList({ge::DT_FLOAT});
        Attr("flag").Bool();
        Attr("count").AttrType(OPTIONAL).Int(-3);
        Attr("gain").AttrType(OPTIONAL).Float(0.5F);
        Attr("label").AttrType(OPTIONAL).String("none");
        Attr("bools").AttrType(OPTIONAL).ListBool({true, false});
        Attr("ints").AttrType(OPTIONAL).ListInt({4, 2});
        Attr("floats").AttrType(OPTIONAL).ListFloat({1.5F});
        Attr("last").AttrType(OPTIONAL).Float(2.0F);
        SetInferShape(RefuseEmptyX);
        AICore().SetTiling(Tile).AddConfig("ascend910b").AddConfig("ascend910_93");
    }
};
OP_ADD(ProbeV2);

}  // namespace ops
