// The host functions that fill the vector calls' tilings. They record the shape; the modelled calls
// cut their passes when they run.
#pragma once

#include "npu_model/library/host_sizes.h"

namespace optiling {
#define NPU_MODEL_USING(name, fields) using AscendC::tiling::name;
NPU_MODEL_TILINGS(NPU_MODEL_USING)
#undef NPU_MODEL_USING
}  // namespace optiling

namespace npu_model::library {

inline SoftMaxTiling softmax_tiling(Shape shape, uint32_t statistic_bytes) {
    return softmax_tiling(leading_size(shape), last_size(shape), statistic_bytes);
}

template <class Tiling>
bool set_norm_shape(Tiling& tiling, Shape shape, int64_t unpadded) {
    tiling.bLength = shape.GetDim(0), tiling.sLength = shape.GetDim(1);
    tiling.hLength = shape.GetDim(2), tiling.originalHLength = unpadded;
    return shape.GetDimNum() >= 3;
}

}  // namespace npu_model::library

namespace AscendC {

#define NPU_MODEL_SHAPE npu_model::library::Shape shape
#define NPU_MODEL_SOFTMAX(name, ...)                         \
    inline void name(NPU_MODEL_SHAPE, __VA_ARGS__) {         \
        t = npu_model::library::softmax_tiling(shape, size); \
    }
NPU_MODEL_SOFTMAX(SoftMaxTilingFunc, uint32_t size, uint32_t, SoftMaxTiling& t)
NPU_MODEL_SOFTMAX(SoftMaxFlashTilingFunc, uint32_t size, uint32_t, SoftMaxTiling& t, bool = false)
NPU_MODEL_SOFTMAX(SoftMaxGradTilingFunc, uint32_t size, uint32_t, SoftMaxTiling& t, bool = false)
NPU_MODEL_SOFTMAX(SoftMaxFlashV2TilingFunc, uint32_t, uint32_t size, uint32_t, SoftMaxTiling& t,
                  bool, bool = false, bool = false)
NPU_MODEL_SOFTMAX(SoftMaxFlashV3TilingFunc, uint32_t, uint32_t size, uint32_t, SoftMaxTiling& t,
                  bool, bool = false)

inline void LogSoftMaxTilingFunc(NPU_MODEL_SHAPE, uint32_t size, uint32_t, LogSoftMaxTiling& t) {
    npu_model::library::softmax_tiling(shape, size).SaveToBuffer(&t, sizeof t);
}

inline bool IsBasicBlockInSoftMax(const SoftMaxTiling& t, uint32_t size = 2) {
    return t.srcM % 8 == 0 && t.srcK % 64 == 0 && t.srcK * size >= 256 && t.srcK < 2048;
}

#define NPU_MODEL_NORM(name, unpadded, ...)                            \
    inline bool name(NPU_MODEL_SHAPE, __VA_ARGS__) {                   \
        return npu_model::library::set_norm_shape(t, shape, unpadded); \
    }
#define NPU_MODEL_LAYER_NORM(name, Tiling) \
    NPU_MODEL_NORM(name, npu_model::library::last_size(shape), uint32_t, uint32_t, bool, Tiling& t)
NPU_MODEL_LAYER_NORM(GetLayerNormNDTilingInfo, LayerNormTiling)
NPU_MODEL_LAYER_NORM(GetLayerNormNDTillingInfo, LayerNormTiling)
NPU_MODEL_LAYER_NORM(GetLayerNormGradNDTilingInfo, LayerNormGradTiling)
NPU_MODEL_LAYER_NORM(GetLayerNormGradBetaNDTilingInfo, LayerNormGradBetaTiling)
NPU_MODEL_NORM(GetGroupNormNDTilingInfo, 0, uint32_t, uint32_t, bool, uint32_t, GroupNormTiling& t)
NPU_MODEL_NORM(GetRmsNormTilingInfo, original.GetDim(2), npu_model::library::Shape original,
               uint32_t, uint32_t, RmsNormTiling& t, bool = false)
NPU_MODEL_NORM(GetDeepNormTilingInfo, original.GetDim(2), npu_model::library::Shape original,
               uint32_t, uint32_t, bool, bool, DeepNormTiling& t)
NPU_MODEL_NORM(GetBatchNormNDTilingInfo, original.GetDim(2), npu_model::library::Shape original,
               uint32_t, uint32_t, bool, BatchNormTiling& t, bool = false)

inline void GetLayerNormNDTilingInfo(NPU_MODEL_SHAPE, uint32_t, uint32_t, bool, bool,
                                     LayerNormSeparateTiling& t) {
    t.aLength = shape.GetDim(0), t.rLength = shape.GetDim(1);
}

inline bool TopKTilingFunc(npu_model::library::Platform, int32_t inner, int32_t outter, int32_t k,
                           uint32_t, bool, TopKMode, bool, TopkTiling& t) {
    t.aLength = outter, t.rLength = inner;
    return k >= 1 && k <= inner && inner % 32 == 0;
}

inline void PadTilingFunc(NPU_MODEL_SHAPE, npu_model::library::Shape, uint32_t, uint32_t,
                          PadTiling& t) {
    t.srcHeight = shape.GetDim(0), t.srcWidth = shape.GetDim(1);
}

inline void UnPadTilingFunc(NPU_MODEL_SHAPE, uint32_t, uint32_t, UnPadTiling& t) {
    t.srcHeight = shape.GetDim(0), t.srcWidth = shape.GetDim(1);
}

// The shape is [B, N, S, H / N], or [H, W] for a plain transpose.
inline void GetTransposeTilingInfo(NPU_MODEL_SHAPE, uint32_t, uint32_t, uint32_t,
                                   ConfusionTransposeTiling& t) {
    bool has_heads = shape.GetDimNum() == 4;
    t.batches = has_heads ? shape.GetDim(0) : 1, t.heads = has_heads ? shape.GetDim(1) : 1;
    t.rows = shape.GetDim(2 * has_heads), t.columns = shape.GetDim(2 * has_heads + 1);
}

inline void GetConfusionTransposeTilingInfo(NPU_MODEL_SHAPE, uint32_t, uint32_t, uint32_t,
                                            ConfusionTransposeTiling& t) {
    GetTransposeTilingInfo(shape, 0, 0, 0, t);
}

inline void GetConfusionTransposeOnlyTilingInfo(NPU_MODEL_SHAPE, uint32_t, uint32_t,
                                                ConfusionTransposeTiling& t) {
    GetTransposeTilingInfo(shape, 0, 0, 0, t);
}

#undef NPU_MODEL_LAYER_NORM
#undef NPU_MODEL_NORM
#undef NPU_MODEL_SOFTMAX
#undef NPU_MODEL_SHAPE

}  // namespace AscendC
