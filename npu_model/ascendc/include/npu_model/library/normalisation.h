// LayerNorm and its relatives.
#pragma once

#include "npu_model/library/overloads.h"

namespace AscendC {

struct LayerNormConfig {
    bool isNoBeta = false, isNoGamma = false, isOnlyOutput = false, isOutputRstd = true;
};
struct NormalizeConfig {
    ReducePattern reducePattern = ReducePattern::AR;
    int32_t aLength = -1;
    bool isNoBeta = false, isNoGamma = false, isOnlyOutput = false;
};
struct LayerNormPara {
    uint32_t aLength, rLength, rLengthWithPadding;
};
struct NormalizePara {
    uint32_t aLength, rLength, rLengthWithPadding;
};
struct LayerNormGradShapeInfo {
    DataFormat dataFormat = DataFormat::ND;
};
struct WelfordUpdateConfig {
    bool isInplace = false;
};
struct WelfordUpdateParam {
    uint32_t rnLength, abLength, abComputeLength;
    float nRec;
};
struct WelfordFinalizeConfig {
    bool isCorrection = false;
};
struct WelfordFinalizePara {
    uint32_t rnLength, abLength, headCount, headCountLength, tailCount, tailCountLength;
    float abRec, rRec, rRecWithCorrection;
};
inline constexpr LayerNormConfig LNCFG_NORM;
inline constexpr NormalizeConfig NLCFG_NORM;
inline constexpr WelfordUpdateConfig WFUPDATE_DEFAULT_CFG;
inline constexpr WelfordFinalizeConfig WFFINALIZE_DEFAULT_CFG;

}  // namespace AscendC

namespace npu_model::library {

struct NormShape {
    int64_t rows, pitch, columns;
};

template <class Tiling>
NormShape norm_shape(const Tiling& t) {
    return {int64_t{t.bLength} * t.sLength, t.hLength,
            t.originalHLength ? t.originalHLength : t.hLength};
}

// A step whose tensor is absent is left out. Without `mean` it is RmsNorm.
struct Norm {
    const char* name;
    Operand dst, x, gamma, beta;
    double epsilon;
    Operand mean = {}, variance = {}, inverse_deviation = {};
    bool has_statistics = false;  // whether the mean and the variance are inputs
    Operand residual = {};        // the rows are alpha * x + residual
    double alpha = 1;
};

struct Moments {
    Operand mean, squares;
};

void normalise(const Norm& call, const NormShape& shape, const Operand& scratch);
void layer_norm_gradient(const Norm& call, const Operand& gradient, const Operand& normalised,
                         const NormShape& shape, const Operand& scratch);
void layer_norm_parameter_gradients(const Operand& gamma, const Operand& beta,
                                    const Operand& normalised, const Operand& gradient,
                                    const NormShape& shape, const Operand& scratch);
void welford_update(const Moments& updated, const Moments& old, const Operand& x,
                    const AscendC::WelfordUpdateParam& parameters, bool keeps_rest,
                    const Operand& scratch);
void welford_finalize(const Moments& result, const Moments& parts, const Operand& counts,
                      const AscendC::WelfordFinalizePara& parameters, bool corrects,
                      const Operand& scratch);

}  // namespace npu_model::library

namespace AscendC {

#define NPU_MODEL_T npu_model::Local<T>
#define NPU_MODEL_U npu_model::Local<U>
#define NPU_MODEL_FLOAT npu_model::Local<float>

NPU_MODEL_WITH_SCRATCH(RmsNorm, (class T, bool isBasicBlock = false),
                       (NPU_MODEL_T dst, NPU_MODEL_T x, NPU_MODEL_T gamma),
                       (npu_model::Same<T> epsilon, const RmsNormTiling& tiling),
                       using namespace npu_model::library;
                       normalise({"RmsNorm", dst, x, gamma, {}, epsilon}, norm_shape(tiling),
                                 scratch))

NPU_MODEL_WITH_SCRATCH(LayerNorm, (class T, bool isReuseSource = false),
                       (NPU_MODEL_T dst, NPU_MODEL_T mean, NPU_MODEL_T variance, NPU_MODEL_T x,
                        NPU_MODEL_T gamma, NPU_MODEL_T beta),
                       (npu_model::Same<T> epsilon, const LayerNormTiling& tiling),
                       using namespace npu_model::library;
                       normalise({"LayerNorm", dst, x, gamma, beta, epsilon, mean, variance},
                                 norm_shape(tiling), scratch))

NPU_MODEL_WITH_SCRATCH(
    LayerNorm,
    (class U, class T, bool isReuseSource = false, const LayerNormConfig& config = LNCFG_NORM),
    (NPU_MODEL_T dst, NPU_MODEL_FLOAT mean, NPU_MODEL_FLOAT spread, NPU_MODEL_T x,
     NPU_MODEL_U gamma, NPU_MODEL_U beta, float epsilon),
    (const LayerNormPara& p, const LayerNormSeparateTiling&),
    namespace library = npu_model::library;
    if (config.isOnlyOutput) npu_model::refuse("LayerNorm with isOnlyOutput");
    library::normalise({"LayerNorm", dst, x, library::unless(config.isNoGamma, gamma),
                        library::unless(config.isNoBeta, beta), epsilon, mean,
                        library::unless(config.isOutputRstd, spread),
                        library::unless(!config.isOutputRstd, spread)},
                       {p.aLength, p.rLengthWithPadding, p.rLength}, scratch))

NPU_MODEL_WITH_SCRATCH(
    Normalize,
    (class U, class T, bool isReuseSource = false, const NormalizeConfig& config = NLCFG_NORM),
    (NPU_MODEL_T dst, NPU_MODEL_FLOAT rstd, NPU_MODEL_FLOAT mean, NPU_MODEL_FLOAT variance,
     NPU_MODEL_T x, NPU_MODEL_U gamma, NPU_MODEL_U beta),
    (float epsilon, const NormalizePara& p), using namespace npu_model::library;
    if (config.isOnlyOutput || config.reducePattern != ReducePattern::AR) {
        npu_model::refuse("Normalize with isOnlyOutput or another pattern than AR");
    } normalise({"Normalize", dst, x, unless(config.isNoGamma, gamma),
                 unless(config.isNoBeta, beta), epsilon, mean, variance, rstd, true},
                {p.aLength, p.rLengthWithPadding, p.rLength}, scratch))

// The manual calls the third tensor rstd, but the values in its example are the variance.
NPU_MODEL_WITH_SCRATCH(
    DeepNorm, (class T, bool isReuseSrc = false, bool isBasicBlock = false),
    (NPU_MODEL_T dst, NPU_MODEL_T mean, NPU_MODEL_T variance, NPU_MODEL_T x, NPU_MODEL_T residual,
     NPU_MODEL_T beta, NPU_MODEL_T gamma),
    (npu_model::Same<T> alpha, npu_model::Same<T> epsilon, const DeepNormTiling& tiling),
    using namespace npu_model::library;
    normalise(
        {"DeepNorm", dst, x, gamma, beta, epsilon, mean, variance, {}, false, residual, alpha},
        norm_shape(tiling), scratch))

NPU_MODEL_WITH_SCRATCH(
    LayerNormGrad, (class T, bool isReuseSource = false),
    (NPU_MODEL_T dst, NPU_MODEL_T normalised, NPU_MODEL_T gradient, NPU_MODEL_T x,
     NPU_MODEL_T variance, NPU_MODEL_T mean, NPU_MODEL_T gamma),
    (npu_model::Same<T> epsilon, const LayerNormGradTiling& tiling,
     const LayerNormGradShapeInfo& info = {}),
    using namespace npu_model::library;
    if (info.dataFormat != DataFormat::ND)
        npu_model::refuse("LayerNormGrad of another format than ND");
    layer_norm_gradient({"LayerNormGrad", dst, x, gamma, {}, epsilon, mean, variance}, gradient,
                        normalised, norm_shape(tiling), scratch))

NPU_MODEL_WITH_SCRATCH(LayerNormGradBeta, (class T, bool isReuseSource = false),
                       (NPU_MODEL_T gamma, NPU_MODEL_T beta, NPU_MODEL_T normalised,
                        NPU_MODEL_T gradient),
                       (const LayerNormGradBetaTiling& tiling), using namespace npu_model::library;
                       layer_norm_parameter_gradients(gamma, beta, normalised, gradient,
                                                      norm_shape(tiling), scratch))

NPU_MODEL_WITH_SCRATCH(WelfordUpdate,
                       (class T, class U, bool isReuseSource = false,
                        const WelfordUpdateConfig& config = WFUPDATE_DEFAULT_CFG),
                       (NPU_MODEL_U mean, NPU_MODEL_U squares, NPU_MODEL_U old_mean,
                        NPU_MODEL_U old_squares, NPU_MODEL_T x),
                       (const WelfordUpdateParam& p),
                       npu_model::library::welford_update({mean, squares}, {old_mean, old_squares},
                                                          x, p, config.isInplace, scratch))

#define NPU_MODEL_FINALIZE(counts, ...)                                                       \
    NPU_MODEL_WITH_SCRATCH(                                                                   \
        WelfordFinalize,                                                                      \
        (bool isReuseSource = false,                                                          \
         const WelfordFinalizeConfig& config = WFFINALIZE_DEFAULT_CFG),                       \
        (NPU_MODEL_FLOAT mean, NPU_MODEL_FLOAT variance, NPU_MODEL_FLOAT means, __VA_ARGS__), \
        (const WelfordFinalizePara& p),                                                       \
        npu_model::library::welford_finalize({mean, variance}, {means, squares}, counts, p,   \
                                             config.isCorrection, scratch))
NPU_MODEL_FINALIZE({}, NPU_MODEL_FLOAT squares)
NPU_MODEL_FINALIZE(counts, NPU_MODEL_FLOAT squares, npu_model::Local<int32_t> counts)

#undef NPU_MODEL_FINALIZE
#undef NPU_MODEL_FLOAT
#undef NPU_MODEL_U
#undef NPU_MODEL_T

}  // namespace AscendC
