// AscendQuant, AscendDequant and AscendAntiQuant, in the forms that A2 and the 310P have.
#pragma once

#include "npu_model/library/overloads.h"

namespace AscendC {

struct AscendQuantConfig {
    uint32_t calcCount = 0, offsetCount = 0, scaleCount = 0, workLocalSize = 0;
};
inline constexpr AscendQuantConfig ASCEND_QUANT_DEFAULT_CFG;
enum class DeQuantMode { DEQUANT_WITH_SINGLE_ROW, DEQUANT_WITH_MULTI_ROW };
struct DequantParams {
    uint32_t m, n, calCount;
};
struct AntiQuantShapeInfo {
    uint32_t offsetHeight = 0, offsetWidth = 0, scaleHeight = 0, scaleWidth = 0;
};

}  // namespace AscendC

namespace npu_model::library {

// A scale or an offset: a tensor, or if that is absent a scalar.
struct Parameter {
    Operand tensor;
    double scalar = 0;
};

struct AntiQuant {
    Operand dst, src;
    Parameter scale, offset;
    bool has_offset, transposed;
    int64_t count, k, groups;
};

void quantise(const Operand& dst, const Operand& src, const Parameter& scale,
              const Parameter& offset, int64_t channels, int64_t count, const Operand& scratch);
void dequantise(const Operand& dst, const Operand& src, const Parameter& scale,
                AscendC::DequantParams shape, bool folds_one_row, const Operand& scratch);
void antiquantise(const AntiQuant& call, const Operand& scratch);

// How many scales there are along k.
inline int64_t groups_of(const AscendC::AntiQuantShapeInfo& info, const LocalBase& offset,
                         const LocalBase& scale, bool transposed) {
    for (uint32_t groups :
         {transposed ? info.scaleWidth : info.scaleHeight,
          transposed ? info.offsetWidth : info.offsetHeight, offset.shape_info.shape[transposed],
          scale.shape_info.shape[transposed]}) {
        if (groups) return groups;
    }
    return 0;
}

}  // namespace npu_model::library

namespace AscendC {

#define NPU_MODEL_QUANT(parameters, scale, offset, channels, count)                             \
    NPU_MODEL_WITH_SCRATCH(AscendQuant,                                                         \
                           (class T, bool isReuseSource = false,                                \
                            const AscendQuantConfig& config = ASCEND_QUANT_DEFAULT_CFG),        \
                           (npu_model::Local<int8_t> dst, npu_model::Local<T> src), parameters, \
                           bool is_fixed = config.calcCount && config.workLocalSize &&          \
                                           (!channels || config.scaleCount);                    \
                           npu_model::library::quantise(                                        \
                               dst, src, {NPU_MODEL_SPLICE scale}, {NPU_MODEL_SPLICE offset},   \
                               is_fixed ? config.scaleCount : channels,                         \
                               is_fixed ? config.calcCount : count, scratch))
NPU_MODEL_QUANT((float scale, float offset, uint32_t count), ({}, scale), ({}, offset), 0, count)
NPU_MODEL_QUANT((float scale, float offset), ({}, scale), ({}, offset), 0, src.GetSize())
NPU_MODEL_QUANT((npu_model::Local<T> scale, npu_model::Same<T> offset, uint32_t channels,
                 uint32_t count),
                (scale), ({}, offset), channels, count)
NPU_MODEL_QUANT((npu_model::Local<T> scale, npu_model::Same<T> offset), (scale), ({}, offset),
                scale.GetSize(), src.GetSize())
NPU_MODEL_QUANT((npu_model::Local<T> scale, npu_model::Local<T> offset, uint32_t channels, uint32_t,
                 uint32_t count),
                (scale), (offset), channels, count)
NPU_MODEL_QUANT((npu_model::Local<T> scale, npu_model::Local<T> offset), (scale), (offset),
                scale.GetSize(), src.GetSize())
#undef NPU_MODEL_QUANT

#define NPU_MODEL_DEQUANT(given, scale, last, ...)                                      \
    NPU_MODEL_WITH_SCRATCH(                                                             \
        AscendDequant,                                                                  \
        (class T, class S, DeQuantMode mode = DeQuantMode::DEQUANT_WITH_SINGLE_ROW),    \
        (npu_model::Local<T> dst, npu_model::Local<int32_t> src, given), (last),        \
        npu_model::library::dequantise(dst, src, {NPU_MODEL_SPLICE scale}, __VA_ARGS__, \
                                       mode == DeQuantMode::DEQUANT_WITH_SINGLE_ROW, scratch))
NPU_MODEL_DEQUANT(npu_model::Local<S> scale, (scale), DequantParams shape, shape)
NPU_MODEL_DEQUANT(const S scale, ({}, scale), DequantParams shape, shape)
NPU_MODEL_DEQUANT(npu_model::Local<S> scale, (scale), uint32_t count, {1, src.GetSize(), count})
#undef NPU_MODEL_DEQUANT

template <class T, class S, DeQuantMode mode = DeQuantMode::DEQUANT_WITH_SINGLE_ROW>
void AscendDequant(npu_model::Local<T> dst, npu_model::Local<int32_t> src,
                   npu_model::Local<S> scale, npu_model::Scratch scratch = {}) {
    AscendDequant<T, S, mode>(dst, src, scale, scratch, scale.GetSize());
}

#define NPU_MODEL_ANTIQUANT(parameters, groups, ...)                                              \
    NPU_MODEL_WITH_SCRATCH(                                                                       \
        AscendAntiQuant, (class S, class T, bool isTranspose),                                    \
        (npu_model::Local<T> dst, npu_model::Local<S> src, NPU_MODEL_SPLICE parameters),          \
        (uint32_t k, [[maybe_unused]] const AntiQuantShapeInfo& info = {}),                       \
        if (!std::is_same_v<S, int8_t> && !std::is_same_v<S, int4b_t>) {                          \
            npu_model::refuse("AscendAntiQuant from another type than int8_t or int4b_t");        \
        } npu_model::library::antiquantise({dst, src, __VA_ARGS__, isTranspose, src.GetSize(), k, \
                                            groups},                                              \
                                           scratch))
NPU_MODEL_ANTIQUANT((npu_model::Local<T> offset, npu_model::Local<T> scale),
                    (npu_model::library::groups_of(info, offset, scale, isTranspose)), {scale},
                    {offset}, true)
NPU_MODEL_ANTIQUANT((npu_model::Local<T> scale),
                    (npu_model::library::groups_of(info, scale, scale, isTranspose)), {scale}, {},
                    false)
NPU_MODEL_ANTIQUANT((npu_model::Same<T> offset, npu_model::Same<T> scale), 1, {{}, scale},
                    {{}, offset}, true)
NPU_MODEL_ANTIQUANT((npu_model::Same<T> scale), 1, {{}, scale}, {}, false)
#undef NPU_MODEL_ANTIQUANT

}  // namespace AscendC
