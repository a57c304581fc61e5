// Broadcast, padding, transposes, and the calls that fill a tensor.
#pragma once

#include "npu_model/calls.h"
#include "npu_model/library/layout.h"
#include "npu_model/library/overloads.h"

namespace AscendC {

struct PadParams {
    uint16_t leftPad = 0, rightPad = 0;
    int32_t padValue = 0;

    PadParams() = default;
    PadParams(uint16_t left, uint16_t right, int32_t value)
        : leftPad(left), rightPad(right), padValue(value) {}
};
struct UnPadParams {
    uint16_t leftPad = 0, rightPad = 0;

    UnPadParams() = default;
    UnPadParams(uint16_t left, uint16_t right) : leftPad(left), rightPad(right) {}
};
template <class T, class U>
struct TransDataParams {
    T srcLayout;
    U dstLayout;
};

}  // namespace AscendC

namespace npu_model::library {

void broadcast(const Operand& dst, const Operand& src, const uint32_t* dst_shape,
               const uint32_t* src_shape, int axes, int axis, const Operand& scratch);
void pad(const Operand& dst, const Operand& src, const AscendC::PadParams& parameters,
         const PadTiling& tiling, const Operand& scratch);
void unpad(const Operand& dst, const Operand& src, const AscendC::UnPadParams& parameters,
           const UnPadTiling& tiling, const Operand& scratch);
void transpose(const Operand& dst, const Operand& src, AscendC::TransposeType kind,
               const ConfusionTransposeTiling& tiling, const Operand& scratch);
void change_format(const Operand& dst, const Operand& src, const AscendC::TransDataConfig& config,
                   const int64_t (&ncdhw)[5], const Operand& scratch);
void arange(const Operand& dst, double first, double step, int64_t count);
void fill_global(const char* call, const Operand& dst, int64_t count, const void* value);

template <class Layout>
void change_format(const Operand& dst, const Operand& src, const AscendC::TransDataConfig& config,
                   const Layout& ncdhw, const Operand& scratch) {
    const auto& [n, c, d, h, w] = ncdhw.GetShape();
    const int64_t sizes[] = {int64_t(n), int64_t(c), int64_t(d), int64_t(h), int64_t(w)};
    change_format(dst, src, config, sizes, scratch);
}

}  // namespace npu_model::library

namespace AscendC {

#define NPU_MODEL_TENSORS npu_model::Local<T> dst, npu_model::Local<T> src

#define NPU_MODEL_BROADCAST(name)                                                          \
    template <class T, int32_t dim, int32_t axis, bool isReuseSource = false>              \
    void name(NPU_MODEL_TENSORS, const uint32_t* dst_shape, const uint32_t* src_shape,     \
              npu_model::Scratch scratch = {}) {                                           \
        npu_model::library::broadcast(dst, src, dst_shape, src_shape, dim, axis, scratch); \
    }
NPU_MODEL_BROADCAST(Broadcast)
NPU_MODEL_BROADCAST(BroadCast)

NPU_MODEL_WITH_SCRATCH(Pad, (class T), (NPU_MODEL_TENSORS, const PadParams& parameters),
                       (const PadTiling& tiling),
                       npu_model::library::pad(dst, src, parameters, tiling, scratch))
NPU_MODEL_WITH_SCRATCH(UnPad, (class T), (NPU_MODEL_TENSORS, const UnPadParams& parameters),
                       (const UnPadTiling& tiling),
                       npu_model::library::unpad(dst, src, parameters, tiling, scratch))

#define NPU_MODEL_TRANSPOSE(name)                                                        \
    NPU_MODEL_WITH_SCRATCH(name, (class T), (NPU_MODEL_TENSORS),                         \
                           (TransposeType kind, const ConfusionTransposeTiling& tiling), \
                           npu_model::library::transpose(dst, src, kind, tiling, scratch))
NPU_MODEL_TRANSPOSE(Transpose)
NPU_MODEL_TRANSPOSE(ConfusionTranspose)

NPU_MODEL_WITH_SCRATCH(
    TransData, (const TransDataConfig& config, class T, class U, class S), (NPU_MODEL_TENSORS),
    (const TransDataParams<U, S>& layouts),
    if constexpr (config.srcFormat == DataFormat::NCDHW) {
        npu_model::library::change_format(dst, src, config, layouts.srcLayout, scratch);
    } else { npu_model::library::change_format(dst, src, config, layouts.dstLayout, scratch); })

#define NPU_MODEL_ARANGE(name)                                                            \
    template <class T>                                                                    \
    void name(npu_model::Local<T> dst, npu_model::Same<T> first, npu_model::Same<T> step, \
              int32_t count) {                                                            \
        npu_model::library::arange(dst, first, step, count);                              \
    }
NPU_MODEL_ARANGE(Arange)
NPU_MODEL_ARANGE(ArithProgression)

#define NPU_MODEL_FILL(name, ...)                                                                 \
    template <class T>                                                                            \
    void name(const GlobalTensor<T>& dst, uint64_t count, npu_model::Same<T> value __VA_ARGS__) { \
        npu_model::library::fill_global(#name, dst, count, &value);                               \
    }
NPU_MODEL_FILL(Fill, )
NPU_MODEL_FILL(InitGlobalMemory, )
NPU_MODEL_FILL(InitOutput, = 0)

#undef NPU_MODEL_FILL
#undef NPU_MODEL_ARANGE
#undef NPU_MODEL_TRANSPOSE
#undef NPU_MODEL_BROADCAST
#undef NPU_MODEL_TENSORS

}  // namespace AscendC
