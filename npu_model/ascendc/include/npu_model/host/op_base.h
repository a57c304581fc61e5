// Ops::Base, the helpers that the vendor's operator libraries share.
#pragma once

#include "npu_model/core/scalars.h"
#include "npu_model/host/context.h"
#include "npu_model/operators/integers.h"

namespace Ops::Base {

// Unlike a kernel's `half`, these are made from their bits when given a uint16_t.
template <class Float>
struct HostFloat16 {
    uint16_t val = 0;

    HostFloat16() = default;
    HostFloat16(uint16_t bits) : val(bits) {}
    template <class T, class = std::enable_if_t<std::is_floating_point_v<T>>>
    HostFloat16(T number) : val(Float(number).bits) {}
    operator float() const { return __builtin_bit_cast(Float, val); }
    float toFloat() const { return *this; }
};
using fp16_t = HostFloat16<npu_model::Float16<10>>;
using bfloat16 = HostFloat16<npu_model::Float16<7>>;

template <class T>
bool IsFloatEqual(T a, T b) {
    return std::fabs(a - b) <= std::numeric_limits<T>::epsilon();
}

inline uint32_t GetAivCoreNum(const void*) { return npu_model::chip().vector_cores; }
inline uint32_t GetAicCoreNum(const void*) { return npu_model::chip().cube_cores; }
inline uint32_t GetUbSize(const void*) {
    uint64_t size;
    platform_ascendc::PlatformAscendC().GetCoreMemSize(platform_ascendc::CoreMemType::UB, size);
    return size;
}
inline uint32_t GetWorkspaceSize(const void*) {
    return platform_ascendc::PlatformAscendC().GetLibApiWorkSpaceSize();
}
inline bool IsRegbaseSocVersion(const void*) { return npu_model::by_family(false, false, true); }

inline const gert::Shape& EnsureNotScalar(const gert::Shape& shape) {
    static const gert::Shape one = {1};
    return shape.IsScalar() ? one : shape;
}
inline bool IsUnknownRank(const gert::Shape& shape) {
    return shape == gert::Shape{ge::UNKNOWN_DIM_NUM};
}
inline bool IsUnknownShape(const gert::Shape& shape) {
    for (size_t axis = 0; axis < shape.GetDimNum(); ++axis) {
        if (shape[axis] == ge::UNKNOWN_DIM) return true;
    }
    return false;
}
inline void SetUnknownRank(gert::Shape& shape) { shape = {ge::UNKNOWN_DIM_NUM}; }
inline void SetUnknownShape(int64_t axes, gert::Shape& shape) {
    for (shape.SetScalar(); axes > 0; --axes) shape.AppendDim(ge::UNKNOWN_DIM);
}

inline std::string ToString(ge::DataType type) {
    return ge::TypeUtils::DataTypeToSerialString(type);
}
inline std::string ToString(ge::Format format) {
    return ge::TypeUtils::FormatToSerialString(format);
}
inline std::string ToString(const gert::Shape& shape) {
    std::string text;
    for (size_t axis = 0; axis < shape.GetDimNum(); ++axis) {
        text += (axis ? ", " : "") + std::to_string(shape[axis]);
    }
    return "[" + text + "]";
}

struct AiCoreParams {
    uint64_t blockDim = 0, numBlocks = 0, aicNum = 0;
    uint64_t ubSize = 0, l1Size = 0, l0aSize = 0, l0bSize = 0, l0cSize = 0;
};

struct CompileInfoCommon {
    uint32_t aivNum, aicNum;
    uint64_t ubSize, l1Size, l0aSize, l0bSize, l0cSize, l2CacheSize;
    int64_t coreNum;
    int32_t socVersion;
};

// A tiling written as steps. GRAPH_PARAM_INVALID tells a registry to try its next class.
class TilingBaseClass {
public:
    explicit TilingBaseClass(gert::TilingContext* context) : context_(context) {}
    virtual ~TilingBaseClass() = default;
    virtual void Reset(gert::TilingContext* context) { context_ = context; }

    ge::graphStatus DoTiling() {
        using Self = TilingBaseClass;
        for (auto step : {&Self::GetShapeAttrsInfo, &Self::GetPlatformInfo, &Self::capability,
                          &Self::DoOpTiling, &Self::DoLibApiTiling, &Self::GetWorkspaceSize,
                          &Self::PostTiling}) {
            if (ge::graphStatus status = (this->*step)()) return status;
        }
        return context_->SetTilingKey(GetTilingKey());
    }

protected:
    virtual bool IsCapable() = 0;
    virtual ge::graphStatus GetShapeAttrsInfo() = 0;
    virtual ge::graphStatus GetPlatformInfo() = 0;
    virtual ge::graphStatus DoOpTiling() = 0;
    virtual ge::graphStatus DoLibApiTiling() = 0;
    virtual ge::graphStatus GetWorkspaceSize() = 0;
    virtual ge::graphStatus PostTiling() = 0;
    virtual uint64_t GetTilingKey() const = 0;
    virtual void DumpTilingInfo() {}

    static uint32_t CalcTschBlockDim(uint32_t slices, uint32_t cube_cores, uint32_t vector_cores) {
        return platform_ascendc::PlatformAscendC().CalcTschBlockDim(slices, cube_cores,
                                                                    vector_cores);
    }

    gert::TilingContext* context_;
    std::unique_ptr<platform_ascendc::PlatformAscendC> ascendcPlatform_;
    uint32_t blockDim_ = 0;
    uint64_t workspaceSize_ = 0, tilingKey_ = 0;
    AiCoreParams aicoreParams_;

private:
    ge::graphStatus capability() {
        return IsCapable() ? ge::GRAPH_SUCCESS : ge::GRAPH_PARAM_INVALID;
    }
};

}  // namespace Ops::Base
