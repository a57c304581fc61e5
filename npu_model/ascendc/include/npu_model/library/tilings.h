// The tilings and options that host code and kernels share.
//
// The vendor has two types for each tiling: one with setters for the host, and one with fields for
// the kernel. Here one struct is both. TCubeTiling and SoftMaxTiling have the vendor's layout. The
// others keep the shape, which is all that the modelled calls read.
#pragma once

#include "npu_model/core/tensors.h"

namespace npu_model::matmul_config {

// Both the kernel and its host tiling name this.
enum class CubeFormat {
    ND,
    NZ,
    ZN,
    ZZ,
    NN,
    ND_ALIGN,
    SCALAR,
    VECTOR,
    ROW_MAJOR = ND,
    COLUMN_MAJOR = 8
};

// All the steps along K if they fit, or else a power of two, so that panels start on lines of GM.
constexpr int64_t panel_steps(int64_t steps, int64_t fitting) {
    if (steps <= fitting) return steps;
    while (fitting > 0 && fitting & (fitting - 1)) fitting &= fitting - 1;
    return fitting;
}

}  // namespace npu_model::matmul_config

#define NPU_MODEL_TILING_FIELD(type, name)        \
    type name = 0;                                \
    void set_##name(type given) { name = given; } \
    type get_##name() const { return name; }

#define NPU_MODEL_TILING(name, FIELDS)                                                 \
    namespace AscendC::tiling {                                                        \
    struct name {                                                                      \
        FIELDS(NPU_MODEL_TILING_FIELD)                                                 \
        size_t GetDataSize() const { return sizeof(name); }                            \
        void SaveToBuffer(void* buffer, size_t size) const {                           \
            if (size < sizeof(name)) {                                                 \
                npu_model::fail("a " #name " takes %zu bytes, and its buffer has %zu", \
                                sizeof(name), size);                                   \
            }                                                                          \
            std::memcpy(buffer, this, sizeof(name));                                   \
        }                                                                              \
    };                                                                                 \
    }                                                                                  \
    using AscendC::tiling::name;

// clang-format off
#define NPU_MODEL_CUBE_FIELDS(F)                                                                   \
    F(int32_t, usedCoreNum) F(int32_t, M) F(int32_t, N) F(int32_t, Ka) F(int32_t, Kb)              \
    F(int32_t, singleCoreM) F(int32_t, singleCoreN) F(int32_t, singleCoreK)                        \
    F(int32_t, baseM) F(int32_t, baseN) F(int32_t, baseK) F(int32_t, depthA1) F(int32_t, depthB1)  \
    F(int32_t, stepM) F(int32_t, stepN) F(int32_t, isBias) F(int32_t, transLength)                 \
    F(int32_t, iterateOrder) F(int32_t, shareMode) F(int32_t, shareL1Size)                         \
    F(int32_t, shareL0CSize) F(int32_t, shareUbSize) F(int32_t, batchM) F(int32_t, batchN)         \
    F(int32_t, singleBatchM) F(int32_t, singleBatchN) F(int32_t, stepKa) F(int32_t, stepKb)        \
    F(int32_t, depthAL1CacheUB) F(int32_t, depthBL1CacheUB)                                        \
    F(int32_t, dbL0A) F(int32_t, dbL0B) F(int32_t, dbL0C)                                          \
    F(int32_t, ALayoutInfoB) F(int32_t, ALayoutInfoS) F(int32_t, ALayoutInfoN)                     \
    F(int32_t, ALayoutInfoG) F(int32_t, ALayoutInfoD)                                              \
    F(int32_t, BLayoutInfoB) F(int32_t, BLayoutInfoS) F(int32_t, BLayoutInfoN)                     \
    F(int32_t, BLayoutInfoG) F(int32_t, BLayoutInfoD)                                              \
    F(int32_t, CLayoutInfoB) F(int32_t, CLayoutInfoS1) F(int32_t, CLayoutInfoN)                    \
    F(int32_t, CLayoutInfoG) F(int32_t, CLayoutInfoS2) F(int32_t, BatchNum) F(int32_t, mxTypePara)
#define NPU_MODEL_SOFTMAX_FIELDS(F)                                                                \
    F(uint32_t, srcM) F(uint32_t, srcK) F(uint32_t, srcSize)                                       \
    F(uint32_t, outMaxM) F(uint32_t, outMaxK) F(uint32_t, outMaxSize)                              \
    F(uint32_t, splitM) F(uint32_t, splitK) F(uint32_t, splitSize)                                 \
    F(uint32_t, reduceM) F(uint32_t, reduceK) F(uint32_t, reduceSize)                              \
    F(uint32_t, rangeM) F(uint32_t, tailM) F(uint32_t, tailSplitSize) F(uint32_t, tailReduceSize)
#define NPU_MODEL_NORM_FIELDS(F)                                                                   \
    F(uint32_t, bLength) F(uint32_t, sLength) F(uint32_t, hLength) F(uint32_t, originalHLength)
#define NPU_MODEL_RMS_NORM_FIELDS(F)                                                               \
    NPU_MODEL_NORM_FIELDS(F) F(float, reciprocalOfHLength) F(uint32_t, mainBshLength)              \
    F(uint32_t, mainBsLength) F(uint32_t, mainBsLengthAlign) F(uint32_t, loopRound)                \
    F(uint32_t, inputTailPos) F(uint32_t, tailBshLength) F(uint32_t, tailBsLength)
#define NPU_MODEL_ROWS_FIELDS(F) F(uint32_t, aLength) F(uint32_t, rLength)
#define NPU_MODEL_PAD_FIELDS(F) F(uint32_t, srcHeight) F(uint32_t, srcWidth)
#define NPU_MODEL_TRANSPOSE_FIELDS(F)                                                              \
    F(uint32_t, batches) F(uint32_t, heads) F(uint32_t, rows) F(uint32_t, columns)

#define NPU_MODEL_TILINGS(T)                                                                       \
    T(TCubeTiling, NPU_MODEL_CUBE_FIELDS)                                                          \
    T(SoftMaxTiling, NPU_MODEL_SOFTMAX_FIELDS)                                                     \
    T(LogSoftMaxTiling, NPU_MODEL_SOFTMAX_FIELDS)                                                  \
    T(LayerNormTiling, NPU_MODEL_NORM_FIELDS)                                                      \
    T(LayerNormGradTiling, NPU_MODEL_NORM_FIELDS)                                                  \
    T(LayerNormGradBetaTiling, NPU_MODEL_NORM_FIELDS)                                              \
    T(DeepNormTiling, NPU_MODEL_NORM_FIELDS)                                                       \
    T(BatchNormTiling, NPU_MODEL_NORM_FIELDS)                                                      \
    T(GroupNormTiling, NPU_MODEL_NORM_FIELDS)                                                      \
    T(RmsNormTiling, NPU_MODEL_RMS_NORM_FIELDS)                                                    \
    T(LayerNormSeparateTiling, NPU_MODEL_ROWS_FIELDS)                                              \
    T(TopkTiling, NPU_MODEL_ROWS_FIELDS)                                                           \
    T(PadTiling, NPU_MODEL_PAD_FIELDS)                                                             \
    T(UnPadTiling, NPU_MODEL_PAD_FIELDS)                                                           \
    T(ConfusionTransposeTiling, NPU_MODEL_TRANSPOSE_FIELDS)
// clang-format on

NPU_MODEL_TILINGS(NPU_MODEL_TILING)

// The vendor's compiler has this built in, to make a constant of a tiling's bytes.
template <class T>
constexpr T convert_from_bytes(const uint8_t* bytes) {
    struct {
        uint8_t bytes[sizeof(T)];
    } copy = {};
    for (size_t i = 0; i < sizeof(T); ++i) copy.bytes[i] = bytes[i];
    return __builtin_bit_cast(T, copy);
}

namespace AscendC {

enum class ReducePattern : uint32_t { AR, RA, R, ARA, ARAR, ARARA, RAR, RARA };

enum class TopKMode { TOPK_NORMAL, TOPK_NSMALL };
enum class TopKAlgo { RADIX_SELECT, MERGE_SORT };
enum class TopKOrder { UNSET, LARGEST, SMALLEST };
struct TopKConfig {
    TopKAlgo algo = TopKAlgo::MERGE_SORT;
    TopKOrder order = TopKOrder::UNSET;
    bool sorted = true;
};
inline constexpr TopKConfig defaultTopKConfig;

enum class SortType { RADIX_SORT, MERGE_SORT };
struct SortConfig {
    SortType type = SortType::RADIX_SORT;
    bool isDescend = false, hasSrcIndex = false, hasDstIndex = false;
};

struct TransDataConfig {
    DataFormat srcFormat, dstFormat;
};

#define NPU_MODEL_ALGORITHMS(call, preset, usual, other) \
    enum class call##Algo{usual, other};                 \
    struct call##Config {                                \
        call##Algo algo = call##Algo::usual;             \
    };                                                   \
    inline constexpr call##Config preset;
NPU_MODEL_ALGORITHMS(Atan, defaultAtanConfig, TAYLOR_EXPANSION, POLYNOMIAL_APPROXIMATION)
NPU_MODEL_ALGORITHMS(Cos, defaultCosConfig, POLYNOMIAL_APPROXIMATION, RADIAN_REDUCTION)
NPU_MODEL_ALGORITHMS(Erf, defaultErfConfig, PADE_APPROXIMATION, SUBSECTION_POLYNOMIAL_APPROXIMATION)
NPU_MODEL_ALGORITHMS(Fmod, DEFAULT_FMOD_CONFIG, NORMAL, ITERATION_COMPENSATION)
NPU_MODEL_ALGORITHMS(Power, defaultPowerConfig, INTRINSIC, DOUBLE_FLOAT_TECH)
NPU_MODEL_ALGORITHMS(Sin, defaultSinConfig, POLYNOMIAL_APPROXIMATION, RADIAN_REDUCTION)
NPU_MODEL_ALGORITHMS(Tanh, DEFAULT_TANH_CONFIG, INTRINSIC, SUBSECTION_COMPENSATION)
#undef NPU_MODEL_ALGORITHMS

}  // namespace AscendC

namespace npu_model::library {

// The modelled calls cut their own passes, so this is the tiling for a single one.
constexpr SoftMaxTiling softmax_tiling(uint32_t rows, uint32_t columns, uint32_t statistic_bytes) {
    uint32_t lanes = statistic_bytes ? 32 / statistic_bytes : 0, size = rows * columns;
    return {rows, columns, size, rows, lanes, rows * lanes,
            rows, columns, size, rows, lanes, rows * lanes,
            1,    0,       0,    0};
}

}  // namespace npu_model::library
