// Spreads, gathers and transposes.
#pragma once

#include "npu_model/calls/lanes.h"

namespace AscendC {

constexpr int32_t NCHW_CONV_ADDR_LIST_SIZE = 16;

enum class GatherMaskMode : uint8_t { VERSION_V1, VERSION_V2 };
constexpr GatherMaskMode defaultGatherMaskMode = GatherMaskMode::VERSION_V2;

enum class TransposeType : uint8_t {
    TRANSPOSE_TYPE_NONE,
    TRANSPOSE_NZ2ND_0213,
    TRANSPOSE_NZ2NZ_0213,
    TRANSPOSE_NZ2NZ_012_WITH_N,
    TRANSPOSE_NZ2ND_012_WITH_N,
    TRANSPOSE_NZ2ND_012_WITHOUT_N,
    TRANSPOSE_NZ2NZ_012_WITHOUT_N,
    TRANSPOSE_ND2ND_ONLY,
    TRANSPOSE_ND_UB_GM,
    TRANSPOSE_GRAD_ND_UB_GM,
    TRANSPOSE_ND2ND_B16,
    TRANSPOSE_NCHW2NHWC,
    TRANSPOSE_NHWC2NCHW,
    TRANSPOSE_ND2ND_021,
    TRANSPOSE_ND2ND_102,
    TRANSPOSE_ND2ND_210,
    TRANSPOSE_ND2NZ_WITH_INTLV
};

struct BrcbRepeatParams {
    npu_model::Field<uint16_t> dstBlkStride = 1, dstRepStride = 8;

    constexpr BrcbRepeatParams() = default;
    constexpr BrcbRepeatParams(npu_model::Field<uint16_t> block, npu_model::Field<uint16_t> repeat)
        : dstBlkStride(block), dstRepStride(repeat) {}
};

struct GatherRepeatParams {
    npu_model::Field<uint8_t> dstBlkStride = 1, dstRepStride = 8;

    constexpr GatherRepeatParams() = default;
    constexpr GatherRepeatParams(npu_model::Field<uint8_t> block, npu_model::Field<uint8_t> repeat)
        : dstBlkStride(block), dstRepStride(repeat) {}
};

struct GatherMaskParams {
    npu_model::Field<uint8_t> src0BlockStride = 1;
    npu_model::Field<uint16_t> repeatTimes = 0, src0RepeatStride = 8;
    npu_model::Field<uint8_t> src1RepeatStride = 8;

    constexpr GatherMaskParams() = default;
    constexpr GatherMaskParams(npu_model::Field<uint8_t> src0_block,
                               npu_model::Field<uint16_t> repeats,
                               npu_model::Field<uint16_t> src0_repeat,
                               npu_model::Field<uint8_t> src1_repeat)
        : src0BlockStride(src0_block),
          repeatTimes(repeats),
          src0RepeatStride(src0_repeat),
          src1RepeatStride(src1_repeat) {}
};

struct TransposeParamsExt {
    using Size = npu_model::Field<uint16_t>;

    Size nSize, cSize, hSize, wSize;
    TransposeType transposeType = TransposeType::TRANSPOSE_ND2ND_B16;

    constexpr TransposeParamsExt() = default;
    constexpr TransposeParamsExt(Size n, Size c, Size h, Size w, TransposeType type)
        : nSize(n), cSize(c), hSize(h), wSize(w), transposeType(type) {}
};

struct TransDataTo5HDParams {
    bool dstHighHalf = false, srcHighHalf = false;
    npu_model::Field<uint8_t> repeatTimes = 1;
    npu_model::Field<uint16_t> dstRepStride, srcRepStride;

    constexpr TransDataTo5HDParams() = default;
    constexpr TransDataTo5HDParams(bool dst_high, bool src_high, npu_model::Field<uint8_t> repeats,
                                   npu_model::Field<uint16_t> dst_repeat,
                                   npu_model::Field<uint16_t> src_repeat)
        : dstHighHalf(dst_high),
          srcHighHalf(src_high),
          repeatTimes(repeats),
          dstRepStride(dst_repeat),
          srcRepStride(src_repeat) {}
};

}  // namespace AscendC

namespace npu_model::calls {

inline Record gather(const Operand& dst, const Operand& a, const Operand& offsets, uint32_t base) {
    Record record("gather");
    record.tensor("dst", dst).tensor("a", a).tensor("offsets", offsets);
    return record.number("base_bytes", static_cast<int32_t>(base));
}

// Returns how many lanes it kept. `bits` is null for one of the built-in patterns.
inline uint64_t gather_mask(const Operand& dst, const Operand& a, const Operand* bits, int pattern,
                            bool is_counted, uint32_t count,
                            const AscendC::GatherMaskParams& given) {
    int64_t repeats = is_counted && on(Family::k310P) ? 1 : given.repeatTimes + 0, kept = 0;
    Record record("gather_mask");
    record.tensor("dst", dst).tensor("a", a).number("repeats", repeats);
    record.number("src_block_stride", given.src0BlockStride);
    record.number("src_repeat_stride", given.src0RepeatStride);
    if (is_counted) record.number("count", count);
    mask_register() = {};
    if (bits) {
        record.tensor("pattern", bits->as(unsigned_type(element_bytes(a))));
        record.number("pattern_repeat_stride", given.src1RepeatStride).emit(&kept, 1);
        return kept;
    }
    record.number("pattern", pattern).emit();
    // This depends on no data, so the kernel need not wait for the executor.
    int64_t step = pattern < 3 ? 2 : pattern < 7 ? 4 : 1;
    int64_t first = pattern < 3 ? pattern - 1 : pattern < 7 ? pattern - 3 : 0;
    return ((is_counted ? count : kRepeatBytes / element_bytes(a)) - first + step - 1) / step *
           repeats;
}

inline void transpose(const Operand& dst, const Operand& a, const Operand& work,
                      const AscendC::TransposeParamsExt& given) {
    using AscendC::TransposeType;
    Record record("transpose");
    record.tensor("dst", dst).tensor("a", a);
    if (given.transposeType == TransposeType::TRANSPOSE_ND2ND_B16) return record.emit();
    bool channels_last = given.transposeType == TransposeType::TRANSPOSE_NCHW2NHWC;
    if (!channels_last && given.transposeType != TransposeType::TRANSPOSE_NHWC2NCHW) {
        refuse("Transpose with TransposeType %d", static_cast<int>(given.transposeType));
    }
    if (!on(Family::k310P)) record.tensor("work", work);
    record.text("kind", channels_last ? "nchw2nhwc" : "nhwc2nchw")
        .numbers("shape", {given.nSize, given.cSize, given.hSize, given.wSize})
        .emit();
}

inline void trans_data(const Operand* dst, const Operand* a,
                       const AscendC::TransDataTo5HDParams& given) {
    Record("trans_data_to_5hd")
        .tensors("dst", dst, kFractal)
        .tensors("a", a, kFractal)
        .number("repeats", given.repeatTimes)
        .numbers("repeat_strides", {given.dstRepStride, given.srcRepStride})
        .numbers("high_halves", {given.dstHighHalf, given.srcHighHalf})
        .emit();
}

}  // namespace npu_model::calls

namespace AscendC {

template <class T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src,
          npu_model::calls::RepeatCount repeats, const BrcbRepeatParams& strides) {
    npu_model::calls::mask_register().set_lanes(128);
    npu_model::Record("brcb")
        .tensor("dst", dst)
        .tensor("a", src)
        .number("repeats", repeats)
        .number("dst_block_stride", strides.dstBlkStride)
        .number("dst_repeat_stride", strides.dstRepStride)
        .emit();
}

template <class T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& offsets, const uint32_t base, const uint32_t count) {
    npu_model::Record record = npu_model::calls::gather(dst, src, offsets, base);
    npu_model::calls::counted(record, count).emit();
}

template <class T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& offsets, const uint32_t base, npu_model::calls::Mask mask,
            npu_model::calls::RepeatCount repeats, npu_model::Field<uint16_t> dst_repeat_stride) {
    npu_model::Record record = npu_model::calls::gather(dst, src, offsets, base);
    npu_model::calls::masked(record, "count", mask, true, sizeof(T))
        .number("repeats", repeats)
        .number("dst_repeat_stride", dst_repeat_stride)
        .emit();
}

template <class T>
void Gatherb(const LocalTensor<T>& dst, const LocalTensor<T>& src,
             const LocalTensor<uint32_t>& offsets, npu_model::calls::RepeatCount repeats,
             const GatherRepeatParams& strides) {
    int64_t block_stride = strides.dstBlkStride;
    npu_model::Record("gatherb")
        .tensor("dst", dst)
        .tensor("a", src)
        .tensor("offsets", offsets)
        .number("repeats", repeats)
        .number("dst_block_stride", block_stride ? block_stride : 1)
        .number("dst_repeat_stride", strides.dstRepStride)
        .emit();
}

template <class... Types, class... Arguments>
void Scatter(const Arguments&...) {
    npu_model::refuse("Scatter");
}

template <class T, class U, GatherMaskMode kMode = defaultGatherMaskMode>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<U>& pattern,
                const bool is_counted, const uint32_t count, const GatherMaskParams& params,
                uint64_t& kept) {
    npu_model::Operand bits = pattern;
    kept = npu_model::calls::gather_mask(dst, src, &bits, 0, is_counted, count, params);
}

template <class T, GatherMaskMode kMode = defaultGatherMaskMode>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint8_t pattern,
                const bool is_counted, const uint32_t count, const GatherMaskParams& params,
                uint64_t& kept) {
    kept = npu_model::calls::gather_mask(dst, src, nullptr, pattern, is_counted, count, params);
}

template <class T>
void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src) {
    npu_model::Record("transpose").tensor("dst", dst).tensor("a", src).emit();
}

template <class T>
void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
               const LocalTensor<uint8_t>& work, const TransposeParamsExt& params) {
    npu_model::calls::transpose(dst, src, work, params);
}

template <class T>
void TransDataTo5HD(const LocalTensor<T> (&dst)[NCHW_CONV_ADDR_LIST_SIZE],
                    const LocalTensor<T> (&src)[NCHW_CONV_ADDR_LIST_SIZE],
                    const TransDataTo5HDParams& params) {
    npu_model::Operand to[NCHW_CONV_ADDR_LIST_SIZE], from[NCHW_CONV_ADDR_LIST_SIZE];
    for (int n = 0; n < NCHW_CONV_ADDR_LIST_SIZE; ++n) to[n] = dst[n], from[n] = src[n];
    npu_model::calls::trans_data(to, from, params);
}

template <class T>
void TransDataTo5HD(const uint64_t* dst, const uint64_t* src, const TransDataTo5HDParams& params) {
    npu_model::Operand to[NCHW_CONV_ADDR_LIST_SIZE], from[NCHW_CONV_ADDR_LIST_SIZE];
    for (int n = 0; n < NCHW_CONV_ADDR_LIST_SIZE; ++n) {
        to[n] = npu_model::calls::operand_at(dst[n], npu_model::element_type<T>());
        from[n] = npu_model::calls::operand_at(src[n], npu_model::element_type<T>());
    }
    npu_model::calls::trans_data(to, from, params);
}

template <class T>
void TransDataTo5HD(const LocalTensor<uint64_t>& dst, const LocalTensor<uint64_t>& src,
                    const TransDataTo5HDParams& params) {
    uint64_t to[NCHW_CONV_ADDR_LIST_SIZE], from[NCHW_CONV_ADDR_LIST_SIZE];
    for (int n = 0; n < NCHW_CONV_ADDR_LIST_SIZE; ++n) {
        to[n] = dst.GetValue(n), from[n] = src.GetValue(n);
    }
    TransDataTo5HD<T>(to, from, params);
}

}  // namespace AscendC
