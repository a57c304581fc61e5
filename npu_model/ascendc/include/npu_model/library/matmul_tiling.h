// The host's tiling for the Matmul object. Its results keep the manual's rules and every size that
// the author fixes. The choice among valid tilings is this model's, since the vendor's is not
// documented.
#pragma once

#include <tuple>

#include "npu_model/library/host_tilings.h"

namespace matmul_tiling {

using TPosition = AscendC::TPosition;
using CubeFormat = npu_model::matmul_config::CubeFormat;
enum class MatrixTraverse { NOSET, FIRSTM, FIRSTN };
enum class MatrixMadType { NORMAL, HF32, MXMODE };
enum class DequantType { SCALAR, TENSOR };
enum class ScheduleType { INNER_PRODUCT, OUTER_PRODUCT, N_BUFFER_33 };

// Authors cast ge::DataType to this, so the numbers are the same.
#define NPU_MODEL_CODE(name, number, bits) DT_##name = number,
enum class DataType { NPU_MODEL_DATA_TYPES(NPU_MODEL_CODE) DT_BFLOAT16 = 33, DT_MAX = 255 };
#undef NPU_MODEL_CODE

struct PlatformInfo {
    platform_ascendc::SocVersion socVersion;
    uint64_t l1Size = 0, l0CSize = 0, ubSize = 0, l0ASize = 0, l0BSize = 0;
};

struct MatmulConfigParams {
    int32_t mmConfigType;
    bool enableL1CacheUB;
    ScheduleType scheduleType;
    MatrixTraverse traverse;
    bool enVecND2NZ;

    MatmulConfigParams(int32_t type = 1, bool caches_ub = false,
                       ScheduleType schedule = ScheduleType::INNER_PRODUCT,
                       MatrixTraverse order = MatrixTraverse::NOSET, bool rearranges = false)
        : mmConfigType(type),
          enableL1CacheUB(caches_ub),
          scheduleType(schedule),
          traverse(order),
          enVecND2NZ(rearranges) {}
};

struct SysTilingTempBufSize {
    int32_t ubSize = 0, l1Size = 0, l0cSize = 0;
};

class MatmulApiTilingBase {
public:
    MatmulApiTilingBase() = default;
    explicit MatmulApiTilingBase(const platform_ascendc::PlatformAscendC&) {}
    explicit MatmulApiTilingBase(const PlatformInfo& info) {
        SetBufferSpace(info.l1Size, info.l0CSize, info.ubSize);
    }

    int32_t SetAType(TPosition position, CubeFormat, DataType type, bool = false) {
        in_l1_.m = position == TPosition::TSCM;
        return bits_ = bits_of(type), 0;
    }
    int32_t SetBType(TPosition position, CubeFormat, DataType, bool = false) {
        return in_l1_.n = position == TPosition::TSCM, 0;
    }
    int32_t SetBiasType(TPosition, CubeFormat, DataType) { return 0; }
    int32_t SetCType(TPosition position, CubeFormat, DataType type) {
        return ub_bits_ = position == TPosition::GM ? 0 : bits_of(type), 0;
    }
    int32_t SetShape(int32_t m, int32_t n, int32_t k) { return shape_ = {m, n, k}, 0; }
    int32_t SetOrgShape(int32_t m, int32_t n, int32_t k) { return SetOrgShape(m, n, k, k); }
    int32_t SetOrgShape(int32_t m, int32_t n, int32_t ka, int32_t kb) {
        return t_.M = m, t_.N = n, t_.Ka = ka, t_.Kb = kb, 0;
    }
    int32_t SetFixSplit(int32_t m = -1, int32_t n = -1, int32_t k = -1) {
        if (!m || !n || !k || (m > 0 && m % 16) || (n > 0 && n % 16)) return -1;
        return base_ = {m, n, k}, 0;
    }
    int32_t SetBufferSpace(int32_t l1 = -1, int32_t l0c = -1, int32_t ub = -1, int32_t = -1) {
        return l1_ = l1 > 0 ? l1 : l1_, l0c_ = l0c > 0 ? l0c : l0c_, ub_ = ub > 0 ? ub : ub_, 0;
    }
    int32_t EnableBias(bool has_bias = false) { return t_.isBias = has_bias, 0; }
    int32_t SetBias(bool has_bias = false) { return EnableBias(has_bias); }
    int32_t SetTraverse(MatrixTraverse order) {
        return t_.iterateOrder = order == MatrixTraverse::FIRSTN, 0;
    }
    int32_t SetALayout(int32_t b, int32_t s, int32_t n, int32_t g, int32_t d) {
        t_.ALayoutInfoB = b, t_.ALayoutInfoS = s, t_.ALayoutInfoN = n;
        return t_.ALayoutInfoG = g, t_.ALayoutInfoD = d, 0;
    }
    int32_t SetBLayout(int32_t b, int32_t s, int32_t n, int32_t g, int32_t d) {
        t_.BLayoutInfoB = b, t_.BLayoutInfoS = s, t_.BLayoutInfoN = n;
        return t_.BLayoutInfoG = g, t_.BLayoutInfoD = d, 0;
    }
    int32_t SetCLayout(int32_t b, int32_t s, int32_t n, int32_t g, int32_t d) {
        t_.CLayoutInfoB = b, t_.CLayoutInfoS1 = s, t_.CLayoutInfoN = n;
        return t_.CLayoutInfoG = g, t_.CLayoutInfoS2 = d, 0;
    }
    int32_t SetBatchInfoForNormal(int32_t a, int32_t b, int32_t m, int32_t n, int32_t k) {
        SetALayout(a, m, 1, 1, k), SetBLayout(b, n, 1, 1, k);
        return SetCLayout(std::max(a, b), m, 1, 1, n), SetBatchNum(std::max(a, b));
    }
    int32_t SetBatchNum(int32_t batches) { return t_.BatchNum = batches, 0; }
    void SetMatmulConfigParams(const MatmulConfigParams& config) {
        if (config.traverse != MatrixTraverse::NOSET) SetTraverse(config.traverse);
    }
    void SetMatmulConfigParams(int32_t type = 1, bool caches_ub = false,
                               ScheduleType schedule = ScheduleType::INNER_PRODUCT,
                               MatrixTraverse order = MatrixTraverse::NOSET, bool vector = false) {
        SetMatmulConfigParams(MatmulConfigParams(type, caches_ub, schedule, order, vector));
    }
    int32_t SetSparse(bool is_sparse = false) {
        if (is_sparse) npu_model::refuse("a sparse Matmul");
        return 0;
    }
    // The modelled object leaves room for scales by itself.
    int32_t SetDequantType(DequantType) { return 0; }
    // The manual says that these three have no effect.
    int32_t SetMadType(MatrixMadType) { return 0; }
    int32_t SetDoubleBuffer(bool, bool, bool, bool, bool = true, bool = true) { return 0; }
    int32_t SetSplitRange(int32_t = -1, int32_t = -1, int32_t = -1, int32_t = -1, int32_t = -1,
                          int32_t = -1) {
        return 0;
    }
    bool EnableL1BankConflictOptimise() { return false; }

    int32_t GetBaseM() const { return t_.baseM; }
    int32_t GetBaseN() const { return t_.baseN; }
    int32_t GetBaseK() const { return t_.baseK; }

    // Returns -1 if no tiling fits.
    int64_t GetTiling(TCubeTiling& tiling) {
        shape_ = {or_else(shape_.m, t_.M), or_else(shape_.n, t_.N), or_else(shape_.k, t_.Ka)};
        if (shape_.m < 1 || shape_.n < 1 || shape_.k < 1) return -1;
        t_.M = or_else(t_.M, shape_.m), t_.N = or_else(t_.N, shape_.n);
        t_.Ka = or_else(t_.Ka, shape_.k), t_.Kb = or_else(t_.Kb, shape_.k);
        split_among_cores();
        if (!choose_base_block() || !choose_panels()) return -1;
        t_.batchM = t_.batchN = t_.singleBatchM = t_.singleBatchN = 1;
        tiling = t_;
        return 0;
    }

protected:
    struct Sizes {
        int64_t m = -1, n = -1, k = -1;
    };

    static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
    static int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
    static int64_t or_else(int64_t given, int64_t other) { return given > 0 ? given : other; }
    static int64_t capacity(npu_model::Hardware memory) {
        return npu_model::chip().capacity(memory);
    }
    static int64_t bits_of(DataType type) {
        if (type == DataType::DT_BFLOAT16) return 16;
        return std::max<int64_t>(ge::GetSizeInBytes(8, static_cast<ge::DataType>(type)), 1);
    }

    // Sizes are multiples of a fractal's longer side, so that transposed matrices fit too.
    int64_t unit() const { return std::max<int64_t>(16, 256 / bits_); }

    // The sizes that one core may get of an axis, from the largest.
    std::vector<int64_t> shares(int64_t Sizes::* axis, int64_t step) const {
        if (single_.*axis > 0) return {single_.*axis};
        int64_t size = shape_.*axis, most = or_else(most_.*axis, size);
        // A kernel copies such a factor to L1 whole, if it fits.
        if (in_l1_.*axis > 0 && size <= most && size * shape_.k * bits_ / 8 <= l1_ / 2)
            return {size};
        step = or_else(alignment_.*axis, step);
        std::vector<int64_t> found;
        for (int64_t parts = 1; parts <= cores_; ++parts) {
            int64_t share = std::min(size, round_up(ceil_div(size, parts), step));
            if (share <= most) found.push_back(std::min(size, std::max(share, least_.*axis)));
        }
        if (found.empty()) found.push_back(most);
        return found;
    }

    // Cycles for 16 values of k. Many kernels have no code for a smaller last share or for an odd
    // number of vector cores, so those count as slower.
    int64_t cost_of(int64_t m, int64_t n) const {
        int64_t passes = base_.n > 0 ? ceil_div(n, base_.n) : 1;
        int64_t cycles = round_up(m, 16) * round_up(n, 16) / 256 + m * passes + n;
        int64_t cores = ceil_div(shape_.m, m) * ceil_div(shape_.n, n);
        return cycles * (shape_.m % m || shape_.n % n ? 2 : 1) * (cores % 2 > cores_ % 2 ? 2 : 1);
    }

    void split_among_cores() {
        std::tuple<int64_t, int64_t, int64_t, int64_t> best = {INT64_MAX, 0, 0, 0};
        for (int64_t m : shares(&Sizes::m, or_else(base_.m, 16))) {
            for (int64_t n : shares(&Sizes::n, or_else(base_.n, unit()))) {
                int64_t cores = ceil_div(shape_.m, m) * ceil_div(shape_.n, n);
                best = std::min(best, {std::max(cores, cores_), cost_of(m, n), m, n});
            }
        }
        t_.singleCoreM = std::get<2>(best), t_.singleCoreN = std::get<3>(best);
        parts_ = {ceil_div(shape_.m, t_.singleCoreM), ceil_div(shape_.n, t_.singleCoreN)};
        int64_t spare = splits_k_ ? std::max<int64_t>(cores_ / (parts_.m * parts_.n), 1) : 1;
        int64_t depth = round_up(ceil_div(shape_.k, spare), or_else(alignment_.k, unit()));
        t_.singleCoreK = or_else(single_.k, std::min(shape_.k, depth));
        parts_.k = splits_k_ ? ceil_div(shape_.k, t_.singleCoreK) : 1;
        t_.usedCoreNum = std::min(cores_, parts_.m * parts_.n * parts_.k);
    }

    // The manual recommends 128 x 256 x 64 for 16-bit types.
    bool choose_base_block() {
        using npu_model::Hardware;
        int64_t area = std::min(l0c_, capacity(Hardware::L0C)) / 4;
        int64_t most_area = ub_bits_ ? std::min(area, ub_ * 8 / ub_bits_) : area;
        int64_t m = or_else(base_.m, std::min<int64_t>(round_up(t_.singleCoreM, 16), 128));
        int64_t n = or_else(base_.n, std::min<int64_t>(round_up(t_.singleCoreN, 16), 256));
        while (m * n > most_area) {
            bool may_cut_n = base_.n < 0 && n > 16, may_cut_m = base_.m < 0 && m > 16;
            if (!may_cut_m && !may_cut_n) break;
            int64_t& side = may_cut_n && (n >= m || !may_cut_m) ? n : m;
            side = round_up(side / 2, 16);
        }
        int64_t l0 = capacity(Hardware::L0A), side = round_up(std::max(m, n), unit());
        int64_t fitting = std::min(l0 * 4 / (side * bits_), l1_ * 4 / ((m + n) * bits_));
        int64_t k = std::min(round_up(t_.singleCoreK, unit()), fitting / unit() * unit());
        k = or_else(base_.k, std::max(k, unit()));
        t_.baseM = m, t_.baseN = n, t_.baseK = k;
        t_.dbL0A = m * k * bits_ / 4 <= l0 ? 2 : 1, t_.dbL0B = n * k * bits_ / 4 <= l0 ? 2 : 1;
        t_.dbL0C = 2 * m * n <= area ? 2 : 1;
        t_.shareL0CSize = t_.dbL0C * m * n * 4;
        if (npu_model::chip().family == npu_model::Family::k310P) t_.transLength = 16 * n * 8;
        return m * n <= area && std::max(m, n) * k * bits_ / 8 <= l0;
    }

    bool choose_panels() {
        int64_t step_bytes =
            (round_up(t_.baseM, unit()) + round_up(t_.baseN, unit())) * t_.baseK * bits_ / 8;
        int64_t room = l1_ - t_.isBias * t_.baseN * 4, steps = ceil_div(t_.singleCoreK, t_.baseK);
        int64_t buffers = room >= 2 * step_bytes ? 2 : 1;
        t_.stepKa = t_.stepKb =
            npu_model::matmul_config::panel_steps(steps, room / (buffers * step_bytes));
        t_.depthA1 = t_.depthB1 = buffers * t_.stepKa;
        t_.stepM = t_.stepN = 1;
        t_.shareL1Size = t_.depthA1 * step_bytes + (l1_ - room);
        return t_.stepKa > 0;
    }

    TCubeTiling t_;
    Sizes shape_, base_, single_, most_, least_, alignment_, parts_, in_l1_;
    int64_t cores_ = 1, bits_ = 16, ub_bits_ = 0;  // the last is of C, if it goes to UB
    int64_t l1_ = capacity(npu_model::Hardware::L1), l0c_ = capacity(npu_model::Hardware::L0C);
    int64_t ub_ = capacity(npu_model::Hardware::UB);
    bool splits_k_ = false;
};

class MatmulApiTiling : public MatmulApiTilingBase {
public:
    using MatmulApiTilingBase::MatmulApiTilingBase;
};

class MultiCoreMatmulTiling : public MatmulApiTilingBase {
public:
    using MatmulApiTilingBase::MatmulApiTilingBase;

    int32_t SetDim(int32_t cores) { return cores < 1 ? -1 : (cores_ = cores, 0); }
    int32_t SetSingleShape(int32_t m = -1, int32_t n = -1, int32_t k = -1) {
        return single_ = {m, n, k}, 0;
    }
    int32_t SetSingleRange(int32_t most_m = -1, int32_t most_n = -1, int32_t most_k = -1,
                           int32_t least_m = -1, int32_t least_n = -1, int32_t least_k = -1) {
        if (most_k > 0 || least_k > 0) npu_model::refuse("SetSingleRange with a range for k");
        return most_ = {most_m, most_n}, least_ = {least_m, least_n}, 0;
    }
    int32_t SetAlignSplit(int32_t m, int32_t n, int32_t k) { return alignment_ = {m, n, k}, 0; }
    void EnableMultiCoreSplitK(bool splits) { splits_k_ = splits; }
    void SetSplitK(bool splits) { splits_k_ = splits; }

    int32_t GetSingleShape(int32_t& m, int32_t& n, int32_t& k) const {
        return m = t_.singleCoreM, n = t_.singleCoreN, k = t_.singleCoreK, t_.usedCoreNum ? 0 : -1;
    }
    int32_t GetCoreNum(int32_t& cores, int32_t& m, int32_t& n) const {
        return cores = t_.usedCoreNum, m = parts_.m, n = parts_.n, cores ? 0 : -1;
    }
};

class BatchMatmulTiling : public MatmulApiTilingBase {
public:
    using MatmulApiTilingBase::MatmulApiTilingBase;

    int32_t GetCoreNum(int32_t& cores, int32_t& m, int32_t& n, int32_t& batch_m,
                       int32_t& batch_n) const {
        return cores = t_.usedCoreNum, m = n = batch_m = batch_n = 1, cores ? 0 : -1;
    }
};

}  // namespace matmul_tiling

#define NPU_MODEL_SPACE(name)                                                               \
    inline int32_t name(const TCubeTiling& t, matmul_tiling::SysTilingTempBufSize& sizes) { \
        sizes = {t.transLength, t.shareL1Size, t.shareL0CSize};                             \
        return 0;                                                                           \
    }
NPU_MODEL_SPACE(MatmulGetTmpBufSize)
NPU_MODEL_SPACE(MatmulGetTmpBufSizeV2)
NPU_MODEL_SPACE(MultiCoreMatmulGetTmpBufSize)
NPU_MODEL_SPACE(MultiCoreMatmulGetTmpBufSizeV2)
NPU_MODEL_SPACE(BatchMatmulGetTmpBufSize)
NPU_MODEL_SPACE(BatchMatmulGetTmpBufSizeV2)
#undef NPU_MODEL_SPACE
