// The calls that take sums out of L0C: Fixpipe, and the forms of DataCopy that do the same.
#pragma once

#include "npu_model/calls/copy.h"

// The vendor's compiler has these two built in, outside any namespace.
enum QuantMode_t {
    NoQuant,
    F322F16,
    F322BF16,
    // From here on, each mode with one scale is followed by the same with a scale for each column.
    DEQF16,
    VDEQF16,
    QF322B8_PRE,
    VQF322B8_PRE,
    REQ8,
    VREQ8,
    QS322BF16_PRE,
    VQS322BF16_PRE,
    QF322F16_PRE,
    VQF322F16_PRE,
    QF322BF16_PRE,
    VQF322BF16_PRE,
    QF322F32_PRE,
    VQF322F32_PRE,
    QF322FP8_PRE,
    VQF322FP8_PRE,
    QF322HIF8_PRE,
    VQF322HIF8_PRE,
    QF322HIF8_PRE_HYBRID,
    VQF322HIF8_PRE_HYBRID
};
enum pad_t { PAD_NONE, PAD_MODE1, PAD_MODE2, PAD_MODE3, PAD_MODE4, PAD_MODE5 };

namespace AscendC {

using ::pad_t;
using ::QuantMode_t;

enum class CO2Layout : uint8_t { NZ, ROW_MAJOR, COLUMN_MAJOR };
enum class BlockMode : uint8_t {
    BLOCK_MODE_NORMAL,
    BLOCK_MODE_MATRIX,
    BLOCK_MODE_VECTOR,
    BLOCK_MODE_SMALL_CHANNEL,
    BLOCK_MODE_DEPTHWISE
};
enum class DeqScale : uint8_t { DEQ_NONE, DEQ, VDEQ, DEQ8, VDEQ8, DEQ16, VDEQ16 };

struct FixpipeConfig {
    CO2Layout format;
    bool isToUB = false;
};
constexpr FixpipeConfig CFG_NZ = {CO2Layout::NZ};
constexpr FixpipeConfig CFG_ROW_MAJOR = {CO2Layout::ROW_MAJOR};
constexpr FixpipeConfig CFG_COLUMN_MAJOR = {CO2Layout::COLUMN_MAJOR};

}  // namespace AscendC

namespace npu_model::calls {

// The fields that every form of the call has.
struct FixpipeFields {
    using Number = Field<uint16_t>;

    Number nSize, mSize, srcStride;
    Field<uint32_t> dstStride;
    QuantMode_t quantPre = NoQuant;
    Field<uint8_t> unitFlag;
};

}  // namespace npu_model::calls

namespace AscendC {

struct FixpipeParamsV220 : npu_model::calls::FixpipeFields {
    bool reluEn = false;
    uint64_t deqScalar = 0;
    Number ndNum = 1, srcNdStride, dstNdStride;
    bool isChannelSplit = false;

    constexpr FixpipeParamsV220() = default;
    constexpr FixpipeParamsV220(Number n, Number m, Number src_stride,
                                npu_model::Field<uint32_t> dst_stride, bool relu,
                                QuantMode_t mode = NoQuant, uint64_t scale = 0, Number matrices = 1,
                                Number src_matrix = 0, Number dst_matrix = 0,
                                npu_model::Field<uint8_t> unit_flag = 0)
        : FixpipeFields{n, m, src_stride, dst_stride, mode, unit_flag},
          reluEn(relu),
          deqScalar(scale),
          ndNum(matrices),
          srcNdStride(src_matrix),
          dstNdStride(dst_matrix) {}
};
using FixpipeParamsM300 = FixpipeParamsV220;

struct Nz2NdParams {
    npu_model::Field<uint16_t> ndNum = 1, srcNdStride;
    npu_model::Field<uint32_t> dstNdStride;
    // These two belong to the older FixpipeParams.
    bool nz2ndEn = false;
    uint16_t originalNSize = 0;
};

struct Nz2DnParams {
    uint16_t dnNum = 1, srcNzMatrixStride = 0;
    uint32_t dstDnMatrixStride = 0;
    uint16_t srcNzC0Stride = 0;
};

template <CO2Layout kLayout = CO2Layout::ROW_MAJOR>
struct FixpipeParamsArch3510 : npu_model::calls::FixpipeFields {
    bool reluEn = false;
    uint64_t deqScalar = 0;
    std::conditional_t<kLayout == CO2Layout::COLUMN_MAJOR, Nz2DnParams, Nz2NdParams> params;
    uint8_t dualDstCtl = 0;
    bool subBlockId = false, isChannelSplit = false;

    constexpr FixpipeParamsArch3510() = default;
    constexpr FixpipeParamsArch3510(Number n, Number m, Number src_stride,
                                    npu_model::Field<uint32_t> dst_stride)
        : FixpipeFields{n, m, src_stride, dst_stride, NoQuant, 0} {}
};
template <CO2Layout kLayout = CO2Layout::ROW_MAJOR>
using FixpipeParamsC310 = FixpipeParamsArch3510<kLayout>;

// An older form, which the manual no longer describes. Fixpipe refuses it.
template <class T>
struct FixpipeParams {
    uint16_t cburstNum = 0, burstLen = 0, srcStride = 0;
    uint32_t dstStride = 0;
    struct {
        QuantMode_t preQuantMode = NoQuant;
        uint64_t preScalarValue = 0;
    } quantParams;
    struct {
        bool nz2ndEn = false;
        uint16_t ndNum = 1, srcNdStride = 0, dstNdStride = 0, originalNSize = 0;
    } nz2ndParams;
    bool reluEn = false;
    uint8_t unitFlag = 0;

    FixpipeParams() = default;
    FixpipeParams(uint16_t bursts, uint16_t length, uint16_t src_stride, uint32_t dst_stride)
        : cburstNum(bursts), burstLen(length), srcStride(src_stride), dstStride(dst_stride) {}
};

struct DataCopyCO12DstParams : npu_model::calls::FixpipeFields {
    uint8_t reluPre = 0;
    bool channelSplit = false, nz2ndEn = false;
    uint8_t sid = 0, clipReluPre = 0, eltWiseOp = 0;

    constexpr DataCopyCO12DstParams() = default;
    constexpr DataCopyCO12DstParams(Number n, Number m, npu_model::Field<uint32_t> dst_stride,
                                    Number src_stride, QuantMode_t mode, uint8_t relu, bool splits,
                                    bool in_rows)
        : FixpipeFields{n, m, src_stride, dst_stride, mode, 0},
          reluPre(relu),
          channelSplit(splits),
          nz2ndEn(in_rows) {}
};

struct DataCopyEnhancedParams {
    BlockMode blockMode = BlockMode::BLOCK_MODE_NORMAL;
    DeqScale deqScale = DeqScale::DEQ_NONE;
    uint64_t deqValue = 0;
    uint8_t sidStoreMode = 0;
    bool isRelu = false;
    pad_t padMode = PAD_NONE;
    uint64_t padValue = 0, deqTensorAddr = 0;
};

}  // namespace AscendC

namespace npu_model::calls {

// What the DataCopy form reads. Fixpipe leaves its own values here too.
struct FixpipeSettings {
    struct Matrices {
        int64_t count = -1;                      // until it is set
        int64_t src_stride = 0, dst_stride = 0;  // in 16 elements, and in elements
    } matrices;
    uint64_t scale = 0;
    bool has_scale = false;
    Operand scales;
};

inline bool has_one_scale(QuantMode_t mode) { return mode >= DEQF16 && (mode - DEQF16) % 2 == 0; }
inline bool has_scales(QuantMode_t mode) { return mode >= DEQF16 && !has_one_scale(mode); }

// The Builder tells the mode from the types, where the chip obeys quantPre whatever they are.
inline void require_fitting(QuantMode_t mode, ElementType dst, ElementType src) {
    using E = ElementType;
    constexpr E kPairs[][2] = {
        {E::kFloat16, E::kFloat32}, {E::kBfloat16, E::kFloat32}, {E::kFloat16, E::kInt32},
        {E::kInt8, E::kFloat32},    {E::kInt8, E::kInt32},       {E::kBfloat16, E::kInt32},
        {E::kFloat16, E::kFloat32}, {E::kBfloat16, E::kFloat32}, {E::kFloat32, E::kFloat32}};
    if (mode >= QF322FP8_PRE) refuse("a quantPre for 8-bit floats");
    bool fits = dst == src;
    if (mode != NoQuant) {
        const E* pair = kPairs[mode < DEQF16 ? mode - F322F16 : 2 + (mode - DEQF16) / 2];
        fits = pair[0] == (dst == E::kUint8 ? E::kInt8 : dst) && pair[1] == src;
    }
    if (!fits) fail("quantPre does not name the conversion from the type of src to that of dst");
}

struct FixpipeMode {
    bool in_rows, relu, splits;
    bool counts_blocks;  // whether an NZ result's dstStride counts blocks, or else elements
};

inline void write_sums(const Operand& dst, const Operand& src, const FixpipeFields& given,
                       FixpipeMode mode) {
    if (!core().has_cube) return;
    const FixpipeSettings& settings = per_core<FixpipeSettings>();
    require_fitting(given.quantPre, dst.type, src.type);
    if (dst.memory() == Hardware::UB) refuse("Fixpipe into UB");
    int64_t m = given.mSize, n = given.nSize, pitch = given.dstStride;
    int64_t src_rows = n > kFractal ? given.srcStride + 0 : m;
    if (n > kFractal && src_rows % kFractal) refuse("a srcStride that is no multiple of 16");
    if (!mode.in_rows && mode.counts_blocks) pitch *= kBlockBytes / element_bytes(dst);

    Record record("fixpipe");
    record.tensor("dst", dst).tensor("src", src).number("m", m).number("n", n);
    record.number("dst_pitch", pitch).number("src_rows", src_rows).flag("relu", mode.relu);
    record.text("layout", mode.in_rows ? "ND" : "NZ").flag("channel_split", mode.splits);
    record.number("unit_flag", given.unitFlag);
    if (mode.in_rows) {
        if (settings.matrices.count < 0) fail("nz2ndEn needs SetFixpipeNz2ndFlag first");
        record.number("matrices", settings.matrices.count);
        record.number("src_matrix_stride", settings.matrices.src_stride);
        record.number("dst_matrix_stride", settings.matrices.dst_stride);
    }
    if (has_one_scale(given.quantPre)) {
        if (!settings.has_scale) fail("this quantPre needs SetFixpipePreQuantFlag first");
        record.word("deq_scalar", settings.scale);
    } else if (has_scales(given.quantPre)) {
        if (settings.scales.local.buffer < 0) fail("this quantPre needs a tensor of scales");
        record.tensor("scale", settings.scales);
    }
    record.emit();
}

// The chip reads scales from FB, so the result may overwrite their first place in L1.
inline Operand moved_to_table(const Operand& scales, int64_t columns) {
    Operand table = scales;
    int64_t bytes = columns * sizeof(uint64_t);
    table.local = new_buffer(TPosition::C2PIPE2GM, 0, bytes, "Fixpipe's scales");
    npu_model::pipe_barrier(PIPE_FIX);
    data_copy(table, scales).number("count", columns).emit();
    npu_model::pipe_barrier(PIPE_FIX);
    return table;
}

template <class Params>
void fixpipe(const Operand& dst, const Operand& src, const Operand* scales, const Params& given,
             AscendC::CO2Layout layout) {
    constexpr bool kIsV220 = std::is_same_v<Params, AscendC::FixpipeParamsV220>;
    if (layout == AscendC::CO2Layout::COLUMN_MAJOR) refuse("Fixpipe with CFG_COLUMN_MAJOR");
    FixpipeSettings& settings = per_core<FixpipeSettings>();
    bool in_rows = layout == AscendC::CO2Layout::ROW_MAJOR;
    auto set_matrices = [&](const auto& fields, int64_t unit) {
        int64_t count = fields.ndNum;
        settings.matrices = {count, unit * stride_if(count > 1, fields.srcNdStride),
                             stride_if(count > 1, fields.dstNdStride)};
    };
    if constexpr (kIsV220) {
        if (in_rows) set_matrices(given, kFractal);
    } else if constexpr (std::is_same_v<decltype(given.params), AscendC::Nz2NdParams>) {
        if (in_rows) set_matrices(given.params, 1);
    }
    if (has_one_scale(given.quantPre)) settings.scale = given.deqScalar, settings.has_scale = true;
    if (scales) {
        bool may_overlap = has_scales(given.quantPre) && dst.memory() == Hardware::L1 &&
                           8 * given.nSize <= chip().capacity(Hardware::FIXBUF);
        settings.scales = may_overlap ? moved_to_table(*scales, given.nSize) : *scales;
    }
    write_sums(dst, src, given, {in_rows, given.reluEn, given.isChannelSplit, kIsV220});
    // It took those scales through FB, in a place that no buffer names.
    if (scales) settings.scales = {};
}

inline void copy_sums(const Operand& dst, const Operand& src,
                      const AscendC::DataCopyCO12DstParams& given) {
    if (given.reluPre > 1) refuse("DataCopy with a reluPre of %d", given.reluPre);
    if (given.clipReluPre || given.eltWiseOp) refuse("DataCopy with clipReluPre or eltWiseOp");
    write_sums(dst, src, given, {given.nz2ndEn, given.reluPre == 1, given.channelSplit, true});
}

inline void copy_enhanced(const Operand& dst, const Operand& src,
                          const AscendC::DataCopyParams& bursts,
                          const AscendC::DataCopyEnhancedParams& given) {
    using AscendC::BlockMode, AscendC::DeqScale;
    constexpr const char* kScales[] = {"", "DEQ", "VDEQ", "DEQ8", "VDEQ8", "DEQ16", "VDEQ16"};
    if (given.padMode != PAD_NONE) refuse("DataCopy with a padMode");
    if (dst.memory() == Hardware::L0C) refuse("DataCopy into L0C");
    // The other paths take these parameters and ignore them.
    if (src.memory() != Hardware::L0C) return copy_bursts(dst, src, bursts);
    bool is_matrix = given.blockMode == BlockMode::BLOCK_MODE_MATRIX;
    if (!is_matrix && given.blockMode != BlockMode::BLOCK_MODE_VECTOR) {
        refuse("DataCopy from L0C with BlockMode %d", static_cast<int>(given.blockMode));
    }
    int64_t count = bursts.blockCount;
    Record record("data_copy_enhanced");
    record.tensor("dst", dst).tensor("src", src).number("block_count", count);
    record.number("block_len", bursts.blockLen).flag("relu", given.isRelu);
    record.number("src_stride", stride_if(count > 1, bursts.srcStride));
    record.number("dst_stride", stride_if(count > 1, bursts.dstStride));
    record.text("block_mode", is_matrix ? "matrix" : "vector");
    DeqScale mode = given.deqScale;
    if (mode != DeqScale::DEQ_NONE) record.text("deq_scale", kScales[static_cast<int>(mode)]);
    if (mode == DeqScale::DEQ)
        record.scalar("deq_value", ElementType::kFloat16, &given.deqValue, 2);
    if (mode == DeqScale::DEQ16) record.word("deq_value", given.deqValue);
    if (mode == DeqScale::VDEQ || mode == DeqScale::VDEQ16) {
        ElementType type = mode == DeqScale::VDEQ ? ElementType::kFloat16 : ElementType::kUint64;
        record.tensor("deq_value", operand_at(given.deqTensorAddr, type));
    }
    record.emit();
}

}  // namespace npu_model::calls

namespace AscendC {

#define NPU_MODEL_FIXPIPE(To, Params)                                                              \
    template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>                      \
    void Fixpipe(const To<T>& dst, const LocalTensor<U>& src, const Params& params) {              \
        npu_model::calls::fixpipe(dst, src, nullptr, params, kConfig.format);                      \
    }                                                                                              \
    template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>                      \
    void Fixpipe(const To<T>& dst, const LocalTensor<U>& src, const LocalTensor<uint64_t>& scales, \
                 const Params& params) {                                                           \
        npu_model::Operand table = scales;                                                         \
        npu_model::calls::fixpipe(dst, src, &table, params, kConfig.format);                       \
    }
#define NPU_MODEL_SUMS_TO(To)                                                                \
    NPU_MODEL_FIXPIPE(To, FixpipeParamsV220)                                                 \
    NPU_MODEL_FIXPIPE(To, FixpipeParamsArch3510<kConfig.format>)                             \
    template <class T, class U, class V>                                                     \
    void Fixpipe(const To<T>&, const LocalTensor<U>&, const LocalTensor<uint64_t>&,          \
                 const FixpipeParams<V>&) {                                                  \
        npu_model::refuse("Fixpipe with FixpipeParams<T>");                                  \
    }                                                                                        \
    template <class T, class U, class V>                                                     \
    void Fixpipe(const To<T>&, const LocalTensor<U>&, const FixpipeParams<V>&) {             \
        npu_model::refuse("Fixpipe with FixpipeParams<T>");                                  \
    }                                                                                        \
    template <class T, class U>                                                              \
    void DataCopy(const To<T>& dst, const LocalTensor<U>& src,                               \
                  const DataCopyCO12DstParams& params) {                                     \
        npu_model::calls::copy_sums(dst, src, params);                                       \
    }                                                                                        \
    template <class T, class U>                                                              \
    void DataCopy(const To<T>& dst, const LocalTensor<U>& src, const DataCopyParams& bursts, \
                  const DataCopyEnhancedParams& params) {                                    \
        npu_model::calls::copy_enhanced(dst, src, bursts, params);                           \
    }
NPU_MODEL_SUMS_TO(GlobalTensor)
NPU_MODEL_SUMS_TO(LocalTensor)
#undef NPU_MODEL_SUMS_TO
#undef NPU_MODEL_FIXPIPE

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& bursts,
              const DataCopyEnhancedParams& params) {
    npu_model::calls::copy_enhanced(dst, src, bursts, params);
}

inline void SetFixpipeNz2ndFlag(npu_model::Field<uint16_t> count,
                                npu_model::Field<uint16_t> src_stride,
                                npu_model::calls::FieldByChip<uint16_t, uint32_t> dst_stride) {
    using namespace npu_model::calls;
    int64_t src = stride_if(count > 1, src_stride), dst = stride_if(count > 1, dst_stride);
    npu_model::per_core<FixpipeSettings>().matrices = {
        count, on(npu_model::Family::k950) ? src : kFractal * src, dst};
    npu_model::Record record("set_fixpipe_nz2nd_flag");
    record.number("matrices", count).number("src_stride", src).number("dst_stride", dst).emit();
}

inline void SetFixpipePreQuantFlag(uint64_t scale) {
    auto& settings = npu_model::per_core<npu_model::calls::FixpipeSettings>();
    settings.scale = scale, settings.has_scale = true;
    npu_model::Record("set_fixpipe_pre_quant_flag").word("deq_scalar", scale).emit();
}

// The slopes of the ReLU are never read, since a reluPre that would use them is refused.
template <class T, bool kIsRelu = false>
void SetFixPipeConfig(const LocalTensor<T>& table, bool clears_unit_flags = false) {
    if (!kIsRelu) {
        npu_model::per_core<npu_model::calls::FixpipeSettings>().scales =
            table.template ReinterpretCast<uint64_t>();
    }
    npu_model::Record("set_fix_pipe_config").flag("clear_unit_flags", clears_unit_flags).emit();
}

template <class T>
void SetFixPipeConfig(const LocalTensor<T>& /* slopes */, const LocalTensor<T>& scales,
                      bool clears_unit_flags = false) {
    SetFixPipeConfig(scales, clears_unit_flags);
}

inline void SetFixPipeClipRelu(uint64_t) { npu_model::refuse("SetFixPipeClipRelu"); }

template <class T>
void SetFixPipeAddr(const LocalTensor<T>&, uint16_t) {
    npu_model::refuse("SetFixPipeAddr");
}

}  // namespace AscendC
