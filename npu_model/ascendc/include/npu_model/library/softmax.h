// SoftMax and its relatives.
#pragma once

#include "npu_model/library/overloads.h"

namespace AscendC {

struct SoftMaxShapeInfo {
    uint32_t srcM = 0, srcK = 0, oriSrcM = 0, oriSrcK = 0;
};
struct SoftMaxParams {
    uint32_t srcM = 0, srcK = 0, oriSrcM = 0, oriSrcK = 0, loopCnt = 1, splitMeanCnt = 8;
    float alpha = 0.9375f;
};
enum class SoftmaxMode { SOFTMAX_NORMAL, SOFTMAX_OUTPUT_WITHOUT_BRC };
struct SoftmaxConfig {
    bool isCheckTiling = true;
    uint32_t oriSrcM = 0, oriSrcK = 0;
    SoftmaxMode mode = SoftmaxMode::SOFTMAX_NORMAL;
};
inline constexpr SoftmaxConfig SOFTMAX_DEFAULT_CFG;

}  // namespace AscendC

namespace npu_model::library {

using SoftmaxShape = AscendC::SoftMaxShapeInfo;

// Results whose tensors are absent are not stored.
struct Softmax {
    enum Form { kNormalised, kUnnormalised, kFromStatistics, kLogarithm };

    const char* name;
    Form form;
    Operand dst, src, sum = {}, max = {}, old_sum = {}, old_max = {};
    bool updates = false;  // whether the old statistics are those of earlier columns
    Operand decay = {};
    bool compact = false;  // one element for each row, in the place of a block
    Operand own_max = {};  // of these columns alone
};

SoftmaxShape softmax_shape(const char* call, const SoftmaxShape& given, const LocalBase& src,
                           bool is_nz, const AscendC::SoftmaxConfig& config = {});
void softmax(const Softmax& call, const SoftmaxShape& shape, const Operand& scratch);
void shifted_softmax(const Softmax& call, const Operand& mean, const Operand& old_mean,
                     const AscendC::SoftMaxParams& parameters, const Operand& scratch);
void softmax_gradient(const char* call, const Operand& dst, const Operand& gradient,
                      const Operand& src, bool sums_only, const SoftmaxShape& shape,
                      const Operand& scratch);
bool adjust_softmax(const Operand& result, const Operand& max, bool compact, uint32_t from,
                    double to, const SoftmaxShape& shape);

}  // namespace npu_model::library

namespace AscendC {

// The statistics' type is deduced apart from T, since they may be float where the rows are half.
#define NPU_MODEL_OPTIONS                                                               \
    bool isReuseSource = false, bool isBasicBlock = false, bool isDataFormatNZ = false, \
         const SoftmaxConfig &config = SOFTMAX_DEFAULT_CFG
#define NPU_MODEL_TILED const SoftMaxTiling&, const SoftMaxShapeInfo& shape = {}
#define NPU_MODEL_ROWS(name) npu_model::Local<R> name
#define NPU_MODEL_STATISTICS(sum, max) npu_model::Local<S> sum, npu_model::Local<S> max
#define NPU_MODEL_RUN(name, form, is_nz, config, ...)                 \
    npu_model::library::softmax(                                      \
        {#name, npu_model::library::Softmax::form, dst, __VA_ARGS__}, \
        npu_model::library::softmax_shape(#name, shape, src, is_nz, config), scratch)
#define NPU_MODEL_IS_COMPACT config.mode == SoftmaxMode::SOFTMAX_OUTPUT_WITHOUT_BRC

NPU_MODEL_WITH_SCRATCH(SoftMax, (class T = void, NPU_MODEL_OPTIONS, class R, class S),
                       (NPU_MODEL_ROWS(dst), NPU_MODEL_STATISTICS(sum, max), NPU_MODEL_ROWS(src)),
                       (NPU_MODEL_TILED),
                       NPU_MODEL_RUN(SoftMax, kNormalised, isDataFormatNZ, config, src, sum, max,
                                     {}, {}, false, {}, NPU_MODEL_IS_COMPACT))
NPU_MODEL_WITH_SCRATCH(SoftMax,
                       (class R, bool isReuseSource = false, bool isBasicBlock = false,
                        const SoftmaxConfig& config = SOFTMAX_DEFAULT_CFG),
                       (NPU_MODEL_ROWS(dst), NPU_MODEL_ROWS(src)), (NPU_MODEL_TILED),
                       NPU_MODEL_RUN(SoftMax, kNormalised, false, config, src))
NPU_MODEL_WITH_SCRATCH(SimpleSoftMax, (class T = void, NPU_MODEL_OPTIONS, class R, class S),
                       (NPU_MODEL_ROWS(dst), NPU_MODEL_STATISTICS(sum, max), NPU_MODEL_ROWS(src)),
                       (NPU_MODEL_TILED),
                       NPU_MODEL_RUN(SimpleSoftMax, kFromStatistics, isDataFormatNZ, config, src,
                                     {}, {}, sum, max, false, {}, NPU_MODEL_IS_COMPACT))
NPU_MODEL_WITH_SCRATCH(LogSoftMax,
                       (class R, bool isReuseSource = false, bool isDataFormatNZ = false, class S),
                       (NPU_MODEL_ROWS(dst), NPU_MODEL_STATISTICS(sum, max), NPU_MODEL_ROWS(src)),
                       (const LogSoftMaxTiling&, const SoftMaxShapeInfo& shape = {}),
                       NPU_MODEL_RUN(LogSoftMax, kLogarithm, isDataFormatNZ, {}, src, sum, max))
NPU_MODEL_WITH_SCRATCH(SoftmaxFlash,
                       (class T = void, bool isReuseSource = false, bool isBasicBlock = false,
                        class R, class S),
                       (NPU_MODEL_ROWS(dst), NPU_MODEL_STATISTICS(sum, max), NPU_MODEL_ROWS(src),
                        NPU_MODEL_ROWS(decay), NPU_MODEL_STATISTICS(old_sum, old_max)),
                       (const SoftMaxTiling&, bool isUpdate = false,
                        const SoftMaxShapeInfo& shape = {}),
                       NPU_MODEL_RUN(SoftmaxFlash, kNormalised, false, {}, src, sum, max, old_sum,
                                     old_max, isUpdate, decay))
NPU_MODEL_WITH_SCRATCH(SoftmaxFlashV2,
                       (class T = void, bool isUpdate = false, NPU_MODEL_OPTIONS, class R, class S),
                       (NPU_MODEL_ROWS(dst), NPU_MODEL_STATISTICS(sum, max), NPU_MODEL_ROWS(src),
                        NPU_MODEL_ROWS(decay), NPU_MODEL_STATISTICS(old_sum, old_max)),
                       (NPU_MODEL_TILED),
                       NPU_MODEL_RUN(SoftmaxFlashV2, kUnnormalised, isDataFormatNZ, config, src,
                                     sum, max, old_sum, old_max, isUpdate, decay,
                                     NPU_MODEL_IS_COMPACT))
NPU_MODEL_WITH_SCRATCH(
    SoftmaxFlashV2, (class S, bool isUpdate = false, NPU_MODEL_OPTIONS),
    (NPU_MODEL_STATISTICS(dst, own_max), NPU_MODEL_STATISTICS(sum, max),
     NPU_MODEL_STATISTICS(src, decay), NPU_MODEL_STATISTICS(old_sum, old_max)),
    (NPU_MODEL_TILED),
    if (!(NPU_MODEL_IS_COMPACT)) {
        npu_model::fail("SoftmaxFlashV2 with outReduceMax needs SOFTMAX_OUTPUT_WITHOUT_BRC");
    } NPU_MODEL_RUN(SoftmaxFlashV2, kUnnormalised, isDataFormatNZ, config, src, sum, max, old_sum,
                    old_max, isUpdate, decay, true, own_max))
NPU_MODEL_WITH_SCRATCH(SoftmaxFlashV3, (class R, class S, bool isUpdate = false, NPU_MODEL_OPTIONS),
                       (NPU_MODEL_ROWS(dst), npu_model::Local<S> mean,
                        NPU_MODEL_STATISTICS(sum, max), NPU_MODEL_ROWS(src), NPU_MODEL_ROWS(decay),
                        npu_model::Local<S> old_mean, NPU_MODEL_STATISTICS(old_sum, old_max)),
                       (const SoftMaxTiling&, const SoftMaxParams& parameters),
                       if (isDataFormatNZ) npu_model::refuse("SoftmaxFlashV3 with isDataFormatNZ");
                       npu_model::library::shifted_softmax(
                           {"SoftmaxFlashV3", npu_model::library::Softmax::kUnnormalised, dst, src,
                            sum, max, old_sum, old_max, isUpdate, decay},
                           mean, old_mean, parameters, scratch))

#define NPU_MODEL_GRADIENT(name, sums_only, ...)                                             \
    NPU_MODEL_WITH_SCRATCH(                                                                  \
        name, (class R, bool isReuseOrBasicBlock = false, bool isDataFormatNZ = false),      \
        (NPU_MODEL_ROWS(dst), NPU_MODEL_ROWS(gradient), NPU_MODEL_ROWS(src)), (__VA_ARGS__), \
        npu_model::library::softmax_gradient(                                                \
            #name, dst, gradient, src, sums_only,                                            \
            npu_model::library::softmax_shape(#name, shape, src, isDataFormatNZ), scratch))
NPU_MODEL_GRADIENT(SoftmaxGradFront, true, NPU_MODEL_TILED)
NPU_MODEL_GRADIENT(SoftmaxGrad, isFront, const SoftMaxTiling&, bool isFront = false,
                   const SoftMaxShapeInfo& shape = {})

template <class R, class S, bool isDataFormatNZ = false, uint8_t stepSizeMode = 0>
bool AdjustSoftMaxRes(NPU_MODEL_ROWS(result), npu_model::Local<S> max, uint32_t from,
                      npu_model::Same<R> to, const SoftMaxShapeInfo& shape) {
    if (isDataFormatNZ) npu_model::refuse("AdjustSoftMaxRes with isDataFormatNZ");
    return npu_model::library::adjust_softmax(result, max, stepSizeMode, from, to, shape);
}

#undef NPU_MODEL_GRADIENT
#undef NPU_MODEL_IS_COMPACT
#undef NPU_MODEL_RUN
#undef NPU_MODEL_STATISTICS
#undef NPU_MODEL_ROWS
#undef NPU_MODEL_TILED
#undef NPU_MODEL_OPTIONS

constexpr SoftMaxTiling SoftMaxFlashV2TilingFunc(const SoftMaxShapeInfo& shape, uint32_t,
                                                 uint32_t statistic_bytes, uint32_t, bool = false,
                                                 bool = false, bool = false, bool = false) {
    return npu_model::library::softmax_tiling(shape.srcM, shape.srcK, statistic_bytes);
}

}  // namespace AscendC
