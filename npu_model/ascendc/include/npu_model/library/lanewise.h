// Mathematical functions and activations.
#pragma once

#include "npu_model/library/overloads.h"

namespace npu_model::library {

// Where `x` or `y` is absent, `scalar` stands in for it.
struct Lanewise {
    const char* name;
    Operand dst, x, y = {};
    double scalar = 0;
    bool high_precision = false;
};

void lanewise(const Lanewise& call, int64_t count, const Operand& scratch);

template <class Config>
const char* with_usual_algorithm(const char* call, const Config& config) {
    if (config.algo != Config().algo) refuse("%s with another algo than the default", call);
    return call;
}

}  // namespace npu_model::library

// The overloads with and without a temporary buffer. Each argument is a list in parentheses.
#define NPU_MODEL_WITH_COUNT(name, generics, parameters, call)                           \
    template <NPU_MODEL_SPLICE generics>                                                 \
    void name(NPU_MODEL_SPLICE parameters, npu_model::Scratch scratch, uint32_t count) { \
        npu_model::library::lanewise({NPU_MODEL_SPLICE call}, count, scratch);           \
    }                                                                                    \
    template <NPU_MODEL_SPLICE generics>                                                 \
    void name(NPU_MODEL_SPLICE parameters, uint32_t count) {                             \
        npu_model::library::lanewise({NPU_MODEL_SPLICE call}, count, {});                \
    }
// Those, and the two that take all of `x`.
#define NPU_MODEL_LANEWISE(name, generics, parameters, call)                         \
    NPU_MODEL_WITH_COUNT(name, generics, parameters, call)                           \
    template <NPU_MODEL_SPLICE generics>                                             \
    void name(NPU_MODEL_SPLICE parameters, npu_model::Scratch scratch) {             \
        npu_model::library::lanewise({NPU_MODEL_SPLICE call}, x.GetSize(), scratch); \
    }                                                                                \
    template <NPU_MODEL_SPLICE generics>                                             \
    void name(NPU_MODEL_SPLICE parameters) {                                         \
        npu_model::library::lanewise({NPU_MODEL_SPLICE call}, x.GetSize(), {});      \
    }
#define NPU_MODEL_PLAIN class T, bool isReuseSource = false
#define NPU_MODEL_ONE npu_model::Local<T> dst, npu_model::Local<T> x
#define NPU_MODEL_TWO NPU_MODEL_ONE, npu_model::Local<T> y
#define NPU_MODEL_UNARY(name) \
    NPU_MODEL_LANEWISE(name, (NPU_MODEL_PLAIN), (NPU_MODEL_ONE), (#name, dst, x))
#define NPU_MODEL_BINARY(name) \
    NPU_MODEL_LANEWISE(name, (NPU_MODEL_PLAIN), (NPU_MODEL_TWO), (#name, dst, x, y))
#define NPU_MODEL_CONFIGURED(name, preset, parameters, ...)                       \
    NPU_MODEL_LANEWISE(                                                           \
        name, (NPU_MODEL_PLAIN, const name##Config& config = preset), parameters, \
        (npu_model::library::with_usual_algorithm(#name, config), dst, __VA_ARGS__))
#define NPU_MODEL_GELU(name)                                                                  \
    NPU_MODEL_WITH_COUNT(name,                                                                \
                         (class T, bool highPrecision = false, bool highPerformance = false), \
                         (NPU_MODEL_ONE), (#name, dst, x, {}, 0, highPrecision))

namespace AscendC {

NPU_MODEL_UNARY(Acos)
NPU_MODEL_UNARY(Acosh)
NPU_MODEL_UNARY(Asin)
NPU_MODEL_UNARY(Asinh)
NPU_MODEL_UNARY(Atanh)
NPU_MODEL_UNARY(Ceil)
NPU_MODEL_UNARY(Cosh)
NPU_MODEL_UNARY(Erfc)
NPU_MODEL_UNARY(Floor)
NPU_MODEL_UNARY(Frac)
NPU_MODEL_UNARY(Log)
NPU_MODEL_UNARY(Log10)
NPU_MODEL_UNARY(Log2)
NPU_MODEL_UNARY(Round)
NPU_MODEL_UNARY(Sigmoid)
NPU_MODEL_UNARY(Sign)
NPU_MODEL_UNARY(Silu)
NPU_MODEL_UNARY(Sinh)
NPU_MODEL_UNARY(Tan)
NPU_MODEL_UNARY(Trunc)
NPU_MODEL_BINARY(GeGLU)
NPU_MODEL_BINARY(ReGlu)
NPU_MODEL_BINARY(Xor)
NPU_MODEL_GELU(FasterGelu)
NPU_MODEL_GELU(FasterGeluV2)
NPU_MODEL_GELU(Gelu)
NPU_MODEL_CONFIGURED(Atan, defaultAtanConfig, (NPU_MODEL_ONE), x)
NPU_MODEL_CONFIGURED(Cos, defaultCosConfig, (NPU_MODEL_ONE), x)
NPU_MODEL_CONFIGURED(Erf, defaultErfConfig, (NPU_MODEL_ONE), x)
NPU_MODEL_CONFIGURED(Sin, defaultSinConfig, (NPU_MODEL_ONE), x)
NPU_MODEL_CONFIGURED(Tanh, DEFAULT_TANH_CONFIG, (NPU_MODEL_ONE), x)
NPU_MODEL_CONFIGURED(Fmod, DEFAULT_FMOD_CONFIG, (NPU_MODEL_TWO), x, y)
NPU_MODEL_CONFIGURED(Power, defaultPowerConfig, (NPU_MODEL_TWO), x, y)
NPU_MODEL_CONFIGURED(Power, defaultPowerConfig, (NPU_MODEL_ONE, const npu_model::Same<T>& exponent),
                     x, {}, static_cast<double>(exponent))
NPU_MODEL_CONFIGURED(Power, defaultPowerConfig,
                     (npu_model::Local<T> dst, const npu_model::Same<T>& base,
                      npu_model::Local<T> x),
                     {}, x, static_cast<double>(base))
NPU_MODEL_LANEWISE(SwiGLU, (NPU_MODEL_PLAIN), (NPU_MODEL_TWO, const float& beta),
                   ("SwiGLU", dst, x, y, beta))
NPU_MODEL_WITH_COUNT(Exp, (class T, uint8_t taylorExpandLevel, bool isReuseSource = false),
                     (NPU_MODEL_ONE), ("Exp", dst, x, {}, taylorExpandLevel))

template <NPU_MODEL_PLAIN>
void Swish(NPU_MODEL_ONE, uint32_t count, npu_model::Same<T> beta) {
    npu_model::library::lanewise({"Swish", dst, x, {}, static_cast<double>(beta)}, count, {});
}

template <class T, class U, bool isReuseSource = false>
void Axpy(npu_model::Local<T> dst, npu_model::Local<U> x, npu_model::Same<U> factor,
          npu_model::Scratch scratch, uint32_t count) {
    npu_model::library::lanewise({"Axpy", dst, x, dst, static_cast<double>(factor)}, count,
                                 scratch);
}

#define NPU_MODEL_CLAMP(name)                                                                \
    template <NPU_MODEL_PLAIN>                                                               \
    void name(NPU_MODEL_ONE, npu_model::Scratch scratch, npu_model::Same<T> bound,           \
              uint32_t count) {                                                              \
        npu_model::library::lanewise({#name, dst, x, {}, static_cast<double>(bound)}, count, \
                                     scratch);                                               \
    }                                                                                        \
    template <NPU_MODEL_PLAIN>                                                               \
    void name(NPU_MODEL_ONE, npu_model::Same<T> bound, uint32_t count) {                     \
        name(dst, x, LocalTensor<uint8_t>(), bound, count);                                  \
    }
NPU_MODEL_CLAMP(ClampMax)
NPU_MODEL_CLAMP(ClampMin)

}  // namespace AscendC

#undef NPU_MODEL_CLAMP
#undef NPU_MODEL_GELU
#undef NPU_MODEL_CONFIGURED
#undef NPU_MODEL_BINARY
#undef NPU_MODEL_UNARY
#undef NPU_MODEL_TWO
#undef NPU_MODEL_ONE
#undef NPU_MODEL_PLAIN
#undef NPU_MODEL_LANEWISE
#undef NPU_MODEL_WITH_COUNT
