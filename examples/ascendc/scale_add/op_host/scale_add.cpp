// y = alpha * x + bias, where bias is optional and has the shape of x.
#include <algorithm>

#include "log/log.h"
#include "register/op_def_registry.h"
#include "scale_add_tiling.h"
#include "tiling/platform/platform_ascendc.h"

namespace optiling {

static ge::graphStatus Tile(gert::TilingContext* context) {
    const gert::Shape& shape = context->GetInputShape(0)->GetStorageShape();
    const gert::StorageShape* bias = context->GetOptionalInputShape(1);
    OP_CHECK_IF(bias && bias->GetStorageShape() != shape,
                OP_LOGE(context, "bias must have the shape of x"), return ge::GRAPH_FAILED);

    platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
    uint64_t ubBytes;
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, ubBytes);
    uint32_t elementBytes = ge::GetSizeByDataType(context->GetInputDesc(0)->GetDataType());

    // Each core takes whole pieces of 512 bytes. UB holds two tiles each of x, bias and y.
    uint32_t length = shape.GetShapeSize(), piece = 512 / elementBytes;
    uint32_t perRound = piece * platform.GetCoreNumAiv();
    uint32_t perCore = std::max(1U, (length + perRound - 1) / perRound) * piece;

    ScaleAddTiling tiling;
    tiling.set_length(length);
    tiling.set_perCore(perCore);
    tiling.set_perTile(std::min<uint32_t>(perCore, ubBytes / 6 / 512 * piece));
    tiling.set_alpha(*context->GetAttrs()->GetFloat(0));
    gert::TilingData* data = context->GetRawTilingData();
    tiling.SaveToBuffer(data->GetData(), data->GetCapacity());
    data->SetDataSize(tiling.GetDataSize());

    context->SetBlockDim(std::max(1U, (length + perCore - 1) / perCore));
    context->SetTilingKey(bias ? 2 : 1);
    context->GetWorkspaceSizes(1)[0] = 0;
    return ge::GRAPH_SUCCESS;
}

}  // namespace optiling

namespace ops {

class ScaleAdd : public OpDef {
public:
    explicit ScaleAdd(const char* name) : OpDef(name) {
        const std::vector<ge::DataType> types = {ge::DT_FLOAT16, ge::DT_FLOAT};
        Input("x").ParamType(REQUIRED).DataType(types).FormatList({ge::FORMAT_ND});
        Input("bias").ParamType(OPTIONAL).DataType(types).FormatList({ge::FORMAT_ND});
        Output("y").ParamType(REQUIRED).DataType(types).FormatList({ge::FORMAT_ND});
        Attr("alpha").AttrType(OPTIONAL).Float(1.0);
        AICore().SetTiling(optiling::Tile).AddConfig("ascend910b");
    }
};

OP_ADD(ScaleAdd);

}  // namespace ops
