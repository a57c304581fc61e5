// How much temporary space the library calls need. The sizes are those of the modelled calls: the
// manual does not give the vendor's.
#pragma once

#include <algorithm>

#include "graph/tensor.h"
#include "npu_model/library/tilings.h"
#include "tiling/platform/platform_ascendc.h"

namespace npu_model::library {

using Shape = const ge::Shape&;
using Platform = const platform_ascendc::PlatformAscendC&;

struct Sizes {
    uint32_t most, least;

    void give(uint32_t& most_out, uint32_t& least_out) const { most_out = most, least_out = least; }
};

// For a call that keeps this many floats for each element. The least is for one repeat.
inline Sizes lanewise_sizes(Shape shape, int64_t values) {
    // Kernels allocate the most as it stands, and a pass of 1,024 elements is fast enough.
    int64_t repeats = std::clamp<int64_t>((shape.GetShapeSize() + 63) / 64, 1, 16);
    return {static_cast<uint32_t>(repeats * values * 256), static_cast<uint32_t>(values * 256)};
}

// For a call that keeps this many float copies of a row, and some statistics.
inline Sizes row_sizes(int64_t rows, int64_t columns, int64_t copies) {
    constexpr int64_t kFixedBytes = 3072, kStatisticsBytes = 512;
    int64_t row_bytes = (columns + 7) / 8 * 32 * copies + kStatisticsBytes;
    return {static_cast<uint32_t>(kFixedBytes + std::max<int64_t>(rows, 1) * row_bytes),
            static_cast<uint32_t>(kFixedBytes + row_bytes)};
}

inline int64_t last_size(Shape shape) { return shape.GetDim(shape.GetDimNum() - 1); }
inline int64_t leading_size(Shape shape) {
    return shape.GetShapeSize() / std::max<int64_t>(last_size(shape), 1);
}
inline Sizes row_sizes(Shape shape, int64_t copies) {
    return row_sizes(leading_size(shape), last_size(shape), copies);
}

}  // namespace npu_model::library

namespace AscendC {

// Only the parameters that a size depends on have names.
#define NPU_MODEL_OUT uint32_t &most, uint32_t &least
#define NPU_MODEL_SHAPE npu_model::library::Shape shape
#define NPU_MODEL_SIZES(name, sizes, ...)               \
    inline bool Get##name##MaxMinTmpSize(__VA_ARGS__) { \
        using namespace npu_model::library;             \
        sizes.give(most, least);                        \
        return true;                                    \
    }
#define NPU_MODEL_SEPARATE_SIZES(name, sizes, ...)       \
    inline uint32_t Get##name##MaxTmpSize(__VA_ARGS__) { \
        using namespace npu_model::library;              \
        return sizes.most;                               \
    }                                                    \
    inline uint32_t Get##name##MinTmpSize(__VA_ARGS__) { \
        using namespace npu_model::library;              \
        return sizes.least;                              \
    }
#define NPU_MODEL_FACTOR(name, values, ...)                                                      \
    inline void Get##name##TmpBufferFactorSize(__VA_ARGS__ uint32_t size, uint32_t& live_values, \
                                               uint32_t& extra_bytes) {                          \
        live_values = 4 * values / std::max(size, 1u), extra_bytes = 0;                          \
    }
// `values` is for float. Half takes one more, for its copy as float.
#define NPU_MODEL_VALUES(values) (values + (size < 4))
#define NPU_MODEL_LANEWISE(name, values)                                                    \
    NPU_MODEL_SIZES(name, lanewise_sizes(shape, NPU_MODEL_VALUES(values)), NPU_MODEL_SHAPE, \
                    uint32_t size, bool, NPU_MODEL_OUT)                                     \
    NPU_MODEL_FACTOR(name, NPU_MODEL_VALUES(values), )

NPU_MODEL_LANEWISE(Acos, 5)
NPU_MODEL_LANEWISE(Acosh, 4)
NPU_MODEL_LANEWISE(Asin, 5)
NPU_MODEL_LANEWISE(Asinh, 5)
NPU_MODEL_LANEWISE(Atan, 4)
NPU_MODEL_LANEWISE(Atanh, 3)
NPU_MODEL_LANEWISE(Axpy, 1)
NPU_MODEL_LANEWISE(Ceil, 2)
NPU_MODEL_LANEWISE(Clamp, 1)
NPU_MODEL_LANEWISE(Cos, 4)
NPU_MODEL_LANEWISE(Cosh, 2)
NPU_MODEL_LANEWISE(Digamma, 1)
NPU_MODEL_LANEWISE(Erf, 4)
NPU_MODEL_LANEWISE(Erfc, 4)
NPU_MODEL_LANEWISE(Exp, 4)
NPU_MODEL_LANEWISE(Floor, 2)
NPU_MODEL_LANEWISE(Fmod, 4)
NPU_MODEL_LANEWISE(Frac, 2)
NPU_MODEL_LANEWISE(GeGLU, 2)
NPU_MODEL_LANEWISE(Lgamma, 1)
NPU_MODEL_LANEWISE(Log, 1)
NPU_MODEL_LANEWISE(Log10, 1)
NPU_MODEL_LANEWISE(Log2, 1)
NPU_MODEL_LANEWISE(ReduceXorSum, 1)
NPU_MODEL_LANEWISE(ReGlu, 1)
NPU_MODEL_LANEWISE(Sigmoid, 1)
NPU_MODEL_LANEWISE(Sign, 3)
NPU_MODEL_LANEWISE(Sin, 4)
NPU_MODEL_LANEWISE(Sinh, 4)
NPU_MODEL_LANEWISE(Tan, 5)
NPU_MODEL_LANEWISE(Tanh, 2)
NPU_MODEL_LANEWISE(Trunc, 2)
NPU_MODEL_LANEWISE(Xor, 1)

NPU_MODEL_SIZES(Round, lanewise_sizes(shape, NPU_MODEL_VALUES(2)), npu_model::library::Platform,
                NPU_MODEL_SHAPE, uint32_t size, bool, NPU_MODEL_OUT)
NPU_MODEL_FACTOR(Round, NPU_MODEL_VALUES(2), npu_model::library::Platform, )
NPU_MODEL_SIZES(Power,
                lanewise_sizes(shape.GetShapeSize() > other.GetShapeSize() ? shape : other, 9),
                NPU_MODEL_SHAPE, npu_model::library::Shape other, bool, uint32_t, bool,
                NPU_MODEL_OUT)
NPU_MODEL_FACTOR(Power, 9, bool, bool, bool, )
NPU_MODEL_SIZES(SwiGLU, lanewise_sizes(shape, NPU_MODEL_VALUES(2)), NPU_MODEL_SHAPE, uint32_t size,
                NPU_MODEL_OUT, bool)
NPU_MODEL_FACTOR(SwiGLU, NPU_MODEL_VALUES(2), )
NPU_MODEL_SIZES(Gelu, lanewise_sizes(shape, NPU_MODEL_VALUES(2)), NPU_MODEL_SHAPE, uint32_t size,
                NPU_MODEL_OUT)
NPU_MODEL_SEPARATE_SIZES(Gelu, lanewise_sizes(shape, NPU_MODEL_VALUES(2)), NPU_MODEL_SHAPE,
                         uint32_t size)
NPU_MODEL_SIZES(DropOut, lanewise_sizes(shape, 2), NPU_MODEL_SHAPE, uint32_t, bool, NPU_MODEL_OUT)
NPU_MODEL_SEPARATE_SIZES(DropOut, lanewise_sizes(shape, 2), NPU_MODEL_SHAPE, uint32_t, bool)

#define NPU_MODEL_SELECT(name)                                                            \
    NPU_MODEL_SIZES(name, lanewise_sizes(shape, 3), npu_model::library::Shape,            \
                    npu_model::library::Shape, uint32_t, NPU_MODEL_SHAPE, uint32_t, bool, \
                    NPU_MODEL_OUT)                                                        \
    NPU_MODEL_SEPARATE_SIZES(name, lanewise_sizes(shape, 3), npu_model::library::Shape,   \
                             npu_model::library::Shape, uint32_t, NPU_MODEL_SHAPE, uint32_t, bool)
NPU_MODEL_SELECT(Select)
NPU_MODEL_SELECT(SelectWithBytesMask)

#define NPU_MODEL_NO_SPACE(name, ...) \
    inline void name(__VA_ARGS__) { most = least = 0; }
NPU_MODEL_NO_SPACE(GetArangeMaxMinTmpSize, NPU_MODEL_OUT)
NPU_MODEL_NO_SPACE(GetArithProgressionMaxMinTmpSize, NPU_MODEL_OUT)
NPU_MODEL_NO_SPACE(GetSiluTmpSize, npu_model::library::Shape, uint32_t, bool, NPU_MODEL_OUT)
NPU_MODEL_NO_SPACE(GetSwishTmpSize, npu_model::library::Shape, uint32_t, bool, NPU_MODEL_OUT)

NPU_MODEL_SEPARATE_SIZES(SoftMax, row_sizes(shape, size < 4), NPU_MODEL_SHAPE, uint32_t size, bool)
NPU_MODEL_SEPARATE_SIZES(LogSoftMax, row_sizes(shape, size < 4), NPU_MODEL_SHAPE, uint32_t size,
                         bool)
NPU_MODEL_SEPARATE_SIZES(SoftMaxFlash, row_sizes(shape, size < 4), NPU_MODEL_SHAPE, uint32_t size,
                         bool, bool)
NPU_MODEL_SEPARATE_SIZES(SoftMaxFlashV2, row_sizes(shape, size < 4), NPU_MODEL_SHAPE, uint32_t size,
                         uint32_t, bool, bool = false, bool = false)
NPU_MODEL_SIZES(SoftMaxFlashV3, row_sizes(shape, 2), NPU_MODEL_SHAPE, uint32_t, uint32_t,
                NPU_MODEL_OUT, bool, bool = false)
NPU_MODEL_SEPARATE_SIZES(SoftMaxGrad, row_sizes(shape, size < 4 ? 3 : 1), NPU_MODEL_SHAPE,
                         uint32_t size, bool, bool)

// A norm's shape is [B, S, H], perhaps followed by H before it was padded.
#define NPU_MODEL_NORM(copies) row_sizes(shape.GetDim(0) * shape.GetDim(1), shape.GetDim(2), copies)
NPU_MODEL_SIZES(LayerNorm, NPU_MODEL_NORM(size < 4 ? 4 : 1), NPU_MODEL_SHAPE, uint32_t size, bool,
                NPU_MODEL_OUT)
NPU_MODEL_SIZES(LayerNorm, row_sizes(shape, size < 4 ? 4 : 1), NPU_MODEL_SHAPE, uint32_t size, bool,
                bool, bool, NPU_MODEL_OUT)
NPU_MODEL_SIZES(Normalize, row_sizes(shape, size < 4 ? 3 : 0), NPU_MODEL_SHAPE, uint32_t,
                uint32_t size, bool, bool, bool, NPU_MODEL_OUT)
NPU_MODEL_SIZES(RmsNorm, NPU_MODEL_NORM(size < 4 ? 3 : 1), NPU_MODEL_SHAPE, uint32_t size,
                NPU_MODEL_OUT, bool = false)
NPU_MODEL_SIZES(DeepNorm, NPU_MODEL_NORM(size < 4 ? 5 : 1), NPU_MODEL_SHAPE, uint32_t size, bool,
                bool, NPU_MODEL_OUT)
NPU_MODEL_SIZES(LayerNormGrad, NPU_MODEL_NORM(size < 4 ? 6 : 3), NPU_MODEL_SHAPE, uint32_t size,
                bool, NPU_MODEL_OUT)
NPU_MODEL_SIZES(LayerNormGradBeta,
                row_sizes((shape.GetDim(2) + 15) / 16, shape.GetDim(0) * shape.GetDim(1) * 16, 3),
                NPU_MODEL_SHAPE, uint32_t, bool, NPU_MODEL_OUT)
NPU_MODEL_SIZES(GroupNorm, row_sizes(shape, 1), NPU_MODEL_SHAPE, uint32_t, bool, uint32_t,
                NPU_MODEL_OUT)
NPU_MODEL_SIZES(BatchNorm, row_sizes(shape, 1), NPU_MODEL_SHAPE, npu_model::library::Shape,
                uint32_t, bool, NPU_MODEL_OUT, bool = false)
NPU_MODEL_SIZES(WelfordUpdate, lanewise_sizes(shape, 3), NPU_MODEL_SHAPE, uint32_t, uint32_t, bool,
                bool, NPU_MODEL_OUT)
NPU_MODEL_SIZES(WelfordFinalize, row_sizes(1, shape.GetShapeSize(), 2), NPU_MODEL_SHAPE, uint32_t,
                bool, NPU_MODEL_OUT)

NPU_MODEL_SIZES(Sum, row_sizes(8, 0, 0), uint32_t, uint32_t, bool, NPU_MODEL_OUT)
NPU_MODEL_SIZES(Mean, row_sizes(1, 64 + (size < wide) * columns, 16), uint32_t columns,
                uint32_t size, uint32_t wide, bool, NPU_MODEL_OUT)
NPU_MODEL_FACTOR(Mean, 1, )
#define NPU_MODEL_REDUCTION(name)                                                              \
    NPU_MODEL_SIZES(name, row_sizes(pattern == ReducePattern::AR ? shape.GetDim(0) : 1, 0, 0), \
                    NPU_MODEL_SHAPE, ge::DataType, ReducePattern pattern, bool, bool,          \
                    NPU_MODEL_OUT)
NPU_MODEL_REDUCTION(ReduceAll)
NPU_MODEL_REDUCTION(ReduceAny)
NPU_MODEL_REDUCTION(ReduceMax)
NPU_MODEL_REDUCTION(ReduceMean)
NPU_MODEL_REDUCTION(ReduceMin)
NPU_MODEL_REDUCTION(ReduceProd)
NPU_MODEL_REDUCTION(ReduceSum)
NPU_MODEL_SIZES(CumSum,
                (along_rows ? row_sizes((leading_size(shape) + 7) / 8, last_size(shape), 8)
                            : row_sizes((last_size(shape) + 15) / 16, leading_size(shape),
                                        size < 4 ? 16 : 0)),
                NPU_MODEL_SHAPE, uint32_t size, bool along_rows, bool, NPU_MODEL_OUT)
NPU_MODEL_SIZES(TopK, row_sizes(1, inner, mode == TopKMode::TOPK_NSMALL ? 38 : 6),
                npu_model::library::Platform, int32_t inner, int32_t, bool, bool, TopKMode mode,
                bool, uint32_t, NPU_MODEL_OUT)
NPU_MODEL_SIZES(Sort, row_sizes(1, shape.GetShapeSize(), 2), NPU_MODEL_SHAPE, ge::DataType,
                ge::DataType, bool, const SortConfig&, NPU_MODEL_OUT)

// The 310P sorts region proposals of 8 values, and the other chips records of 8 bytes.
inline uint32_t GetConcatTmpSize(npu_model::library::Platform, uint32_t count, uint32_t size) {
    return npu_model::by_family<uint32_t>(8 * size * count, 0, 0);
}
inline uint32_t GetSortTmpSize(npu_model::library::Platform, uint32_t count, uint32_t size) {
    return npu_model::by_family<uint32_t>(8 * size, 8, 8) * count;
}

NPU_MODEL_SIZES(AscendQuant, row_sizes(shape, 1), NPU_MODEL_SHAPE, uint32_t, NPU_MODEL_OUT)
NPU_MODEL_SIZES(AscendDequant, row_sizes(shape, 2), NPU_MODEL_SHAPE, uint32_t, NPU_MODEL_OUT)
#define NPU_MODEL_ANTIQUANT \
    NPU_MODEL_SHAPE, npu_model::library::Shape, bool, ge::DataType, ge::DataType type
NPU_MODEL_SIZES(AscendAntiQuant, row_sizes(shape, type == ge::DT_BF16 ? 3 : 1), NPU_MODEL_ANTIQUANT,
                NPU_MODEL_OUT)
NPU_MODEL_SEPARATE_SIZES(AscendAntiQuant, row_sizes(shape, type == ge::DT_BF16 ? 3 : 1),
                         NPU_MODEL_ANTIQUANT)
inline void GetAscendQuantTmpBufferFactorSize(uint32_t& live_values, uint32_t& extra_bytes) {
    live_values = 2, extra_bytes = 0;
}
inline void GetAscendDequantTmpBufferFactorSize(npu_model::library::Shape, uint32_t& live_values,
                                                uint32_t& extra_bytes) {
    live_values = 2, extra_bytes = 0;
}

NPU_MODEL_SIZES(BroadCast, row_sizes(shape.GetDim(0) / 16, 0, 0), npu_model::library::Platform,
                NPU_MODEL_SHAPE, npu_model::library::Shape, uint32_t, bool, NPU_MODEL_OUT)
// These work out offsets for a gather.
#define NPU_MODEL_OFFSETS lanewise_sizes(shape, 10)
NPU_MODEL_SIZES(Pad, NPU_MODEL_OFFSETS, NPU_MODEL_SHAPE, uint32_t, NPU_MODEL_OUT)
NPU_MODEL_SIZES(UnPad, NPU_MODEL_OFFSETS, npu_model::library::Platform, NPU_MODEL_SHAPE, uint32_t,
                NPU_MODEL_OUT)
NPU_MODEL_SIZES(Transpose, NPU_MODEL_OFFSETS, NPU_MODEL_SHAPE, uint32_t, uint32_t, NPU_MODEL_OUT)
NPU_MODEL_SIZES(ConfusionTranspose, NPU_MODEL_OFFSETS, NPU_MODEL_SHAPE, uint32_t, uint32_t,
                NPU_MODEL_OUT)
NPU_MODEL_SIZES(TransData, NPU_MODEL_OFFSETS, npu_model::library::Platform, NPU_MODEL_SHAPE,
                npu_model::library::Shape, ge::DataType, const TransDataConfig&, NPU_MODEL_OUT)

}  // namespace AscendC

#undef NPU_MODEL_OUT
#undef NPU_MODEL_SHAPE
#undef NPU_MODEL_SIZES
#undef NPU_MODEL_SEPARATE_SIZES
#undef NPU_MODEL_FACTOR
#undef NPU_MODEL_VALUES
#undef NPU_MODEL_LANEWISE
#undef NPU_MODEL_SELECT
#undef NPU_MODEL_NO_SPACE
#undef NPU_MODEL_NORM
#undef NPU_MODEL_REDUCTION
#undef NPU_MODEL_ANTIQUANT
#undef NPU_MODEL_OFFSETS
