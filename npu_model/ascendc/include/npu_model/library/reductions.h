// Reductions along one axis of a matrix, CumSum and TopK.
#pragma once

#include "npu_model/library/overloads.h"

namespace AscendC {

struct SumParams {
    uint32_t outter = 1, inner, n;
};
struct MeanParams {
    uint32_t outter = 1, inner, n;
};
struct TopKInfo {
    int32_t outter = 1, inner, n;
};
struct CumSumInfo {
    uint32_t outter = 0, inner = 0;
};
enum class CumSumAlgorithm { CUMSUM_ALGORITHM_LINEBYLINE, CUMSUM_ALGORITHM_SKLANSKY };
struct CumSumConfig {
    bool isLastAxis = true, isReuseSource = false, outputLastRow = false;
    CumSumAlgorithm algorithm = CumSumAlgorithm::CUMSUM_ALGORITHM_LINEBYLINE;
};
inline constexpr CumSumConfig defaultCumSumConfig = {true, false, true};

namespace Pattern::Reduce {
struct AR {
    static constexpr bool kAlongRows = true;
};
struct RA {
    static constexpr bool kAlongRows = false;
};
}  // namespace Pattern::Reduce

}  // namespace AscendC

namespace npu_model::library {

struct Reduction {
    const char* name;
    const char* method;  // the basic call that joins two values
    bool averages;
    Operand dst, src;
    int64_t rows, pitch, columns;
    bool along_rows = true, in_float = false;
};

struct TopK {
    Operand values, indices, src, src_indices, finished;
    int32_t k;
    bool largest;
    bool packed;  // whether rows of results follow each other without padding
};

void reduce(const Reduction& call, const Operand& scratch);
void cumulative_sum(const Operand& dst, const Operand& last_row, const Operand& src, int64_t rows,
                    int64_t columns, bool along_rows, const Operand& scratch);
void top_k(const TopK& call, const AscendC::TopKInfo& info, const Operand& scratch);

}  // namespace npu_model::library

namespace AscendC {

NPU_MODEL_WITH_SCRATCH(
    Sum, (class T, int32_t reduceDim = -1, bool isReuseSource = false, bool isBasicBlock = false),
    (npu_model::Local<T> dst, npu_model::Local<T> src), (const SumParams& p),
    if (reduceDim != -1) npu_model::refuse("Sum with a reduceDim");
    npu_model::library::reduce({"Sum", "add", false, dst, src, p.outter, p.inner, p.n}, scratch))

NPU_MODEL_WITH_SCRATCH(Mean,
                       (class T, class accType = T, bool isReuseSource = false,
                        bool isBasicBlock = false, int32_t reduceDim = -1),
                       (npu_model::Local<T> dst, npu_model::Local<T> src), (const MeanParams& p),
                       if (reduceDim != -1) npu_model::refuse("Mean with a reduceDim");
                       npu_model::library::reduce({"Mean", "add", true, dst, src, p.outter, p.inner,
                                                   p.n, true, std::is_same_v<accType, float>},
                                                  scratch))

#define NPU_MODEL_REDUCTION(name, method, averages)                                               \
    NPU_MODEL_WITH_SCRATCH(                                                                       \
        name, (class T, class pattern, bool isReuseSource = false, bool = pattern::kAlongRows),   \
        (npu_model::Local<T> dst, npu_model::Local<T> src),                                       \
        (const uint32_t shape[], bool srcInnerPad),                                               \
        int64_t lanes = srcInnerPad ? 32 / sizeof(T) : 1;                                         \
        npu_model::library::reduce(                                                               \
            {#name, method, averages, dst, src, shape[0], (shape[1] + lanes - 1) / lanes * lanes, \
             shape[1], pattern::kAlongRows},                                                      \
            scratch))
NPU_MODEL_REDUCTION(ReduceSum, "add", false)
NPU_MODEL_REDUCTION(ReduceMean, "add", true)
NPU_MODEL_REDUCTION(ReduceMax, "max", false)
NPU_MODEL_REDUCTION(ReduceMin, "min", false)
NPU_MODEL_REDUCTION(ReduceProd, "mul", false)
// The manual allows these two only values of 0 and 1.
NPU_MODEL_REDUCTION(ReduceAny, "max", false)
NPU_MODEL_REDUCTION(ReduceAll, "min", false)
#undef NPU_MODEL_REDUCTION

NPU_MODEL_WITH_SCRATCH(
    CumSum, (class T, const CumSumConfig& config = defaultCumSumConfig),
    (npu_model::Local<T> dst, npu_model::Local<T> last_row, npu_model::Local<T> src),
    (const CumSumInfo& info),
    if (config.algorithm != CumSumAlgorithm::CUMSUM_ALGORITHM_LINEBYLINE) {
        npu_model::refuse("CumSum with CUMSUM_ALGORITHM_SKLANSKY");
    } npu_model::library::cumulative_sum(dst,
                                         npu_model::library::unless(!config.outputLastRow,
                                                                    last_row),
                                         src, info.outter, info.inner, config.isLastAxis, scratch))

NPU_MODEL_WITH_SCRATCH(
    TopK,
    (class T, bool isInitIndex = false, bool isHasfinish = false, bool isReuseSrc = false,
     TopKMode mode = TopKMode::TOPK_NORMAL, const TopKConfig& config = defaultTopKConfig),
    (npu_model::Local<T> values, npu_model::Local<int32_t> indices, npu_model::Local<T> src,
     npu_model::Local<int32_t> src_indices, npu_model::Local<bool> finished),
    (int32_t k, const TopkTiling&, const TopKInfo& info, bool isLargest = true),
    if (config.algo != TopKAlgo::MERGE_SORT) npu_model::refuse("TopK with RADIX_SELECT");
    if (config.order != TopKOrder::UNSET) isLargest = config.order == TopKOrder::LARGEST;
    npu_model::library::top_k({values, indices, src,
                               npu_model::library::unless(!isInitIndex, src_indices),
                               npu_model::library::unless(!isHasfinish, finished), k, isLargest,
                               mode == TopKMode::TOPK_NSMALL},
                              info, scratch))

}  // namespace AscendC
