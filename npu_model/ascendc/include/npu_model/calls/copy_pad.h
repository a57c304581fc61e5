// DataCopyPad, whose rows have any length, and the settings that bear on it.
#pragma once

#include "npu_model/calls/copy.h"

namespace AscendC {

enum class PaddingMode : uint8_t { Normal, Compact };
enum class DataCopyMVType : uint8_t { UB_TO_OUT, OUT_TO_UB };

struct DataCopyExtParams {
    using Gap = npu_model::calls::FieldByChip<uint32_t, int64_t>;

    npu_model::Field<uint16_t> blockCount = 1;
    npu_model::Field<uint32_t> blockLen;
    Gap srcStride, dstStride;
    uint32_t rsv = 0;

    constexpr DataCopyExtParams() = default;
    constexpr DataCopyExtParams(npu_model::Field<uint16_t> rows, npu_model::Field<uint32_t> bytes,
                                Gap src_gap, Gap dst_gap, uint32_t reserved)
        : blockCount(rows),
          blockLen(bytes),
          srcStride(src_gap),
          dstStride(dst_gap),
          rsv(reserved) {}
};

template <class T>
struct DataCopyPadExtParams {
    bool isPad = false;
    npu_model::Field<uint8_t> leftPadding, rightPadding;
    T paddingValue = T();

    constexpr DataCopyPadExtParams() = default;
    constexpr DataCopyPadExtParams(bool has_value, npu_model::Field<uint8_t> left,
                                   npu_model::Field<uint8_t> right, T value)
        : isPad(has_value), leftPadding(left), rightPadding(right), paddingValue(value) {}
};

// Its paddingValue holds the bits of an element.
struct DataCopyPadParams : DataCopyPadExtParams<uint64_t> {
    using DataCopyPadExtParams::DataCopyPadExtParams;
};

struct LoopModeParams {
    uint32_t loop1Size = 0, loop2Size = 0;
    uint64_t loop1SrcStride = 0, loop1DstStride = 0, loop2SrcStride = 0, loop2DstStride = 0;
};

}  // namespace AscendC

namespace npu_model::calls {

// The gap in GM counts bytes, and the gap on chip counts blocks.
struct Rows {
    template <class Params>
    Rows(const Params& given)
        : count(given.blockCount),
          bytes(given.blockLen),
          src_gap(stride_if(count > 1, given.srcStride)),
          dst_gap(stride_if(count > 1, given.dstStride)) {}

    int64_t count, bytes, src_gap, dst_gap;
};

struct PadValue {
    uint64_t bits = 0;
    bool is_set = false;

    template <class T>
    static PadValue of(const T& value, bool is_set = true) {
        PadValue found{0, is_set};
        std::memcpy(&found.bits, &value, sizeof(T) < 8 ? sizeof(T) : 8);
        return found;
    }
};

struct Padding {
    Padding() = default;
    template <class T>
    Padding(const AscendC::DataCopyPadExtParams<T>& given)
        : left(given.leftPadding),
          right(given.rightPadding),
          value(PadValue::of(given.paddingValue, given.isPad)) {}

    int64_t left = 0, right = 0;
    PadValue value;
};

inline void copy_padded(const Operand& dst, const Operand& src, const Rows& rows, Padding padding,
                        AscendC::PaddingMode mode = AscendC::PaddingMode::Normal) {
    if (!rows.count || !rows.bytes) return;
    bool loads = src.in_gm, is_compact = mode == AscendC::PaddingMode::Compact;
    if (is_compact) padding.left = padding.right = 0;
    int64_t size = element_bytes(src), padded = rows.bytes + (padding.left + padding.right) * size;
    int64_t in_gm = rows.bytes + (loads ? rows.src_gap : rows.dst_gap);
    int64_t blocks = (padded + kBlockBytes - 1) / kBlockBytes;
    int64_t on_chip =
        is_compact ? rows.bytes : (blocks + (loads ? rows.dst_gap : rows.src_gap)) * kBlockBytes;
    if (rows.bytes % size || in_gm % size) {
        refuse("DataCopyPad with a blockLen or a gap in GM that splits an element");
    }
    Record record("data_copy_pad");
    record.tensor("dst", dst).tensor("src", src).number("count", rows.bytes / size);
    record.numbers("pitches", {(loads ? on_chip : in_gm) / size, (loads ? in_gm : on_chip) / size});
    record.number("rows", rows.count).flag("compact", is_compact);
    record.number("left", padding.left).number("right", padding.right);

    // A call's own value takes the place of SetPadValue's in the one register.
    PadValue& held = per_core<PadValue>();
    if (padding.value.is_set && held.is_set) held = padding.value;
    const PadValue& value = padding.value.is_set ? padding.value : held;
    if (loads && value.is_set && (is_compact || padded > rows.bytes)) {
        size == 8 ? record.word("value", value.bits)
                  : record.scalar("value", dst.type, &value.bits, size);
    }
    record.emit();
}

inline const char* name_of(AscendC::DataCopyMVType direction) {
    return direction == AscendC::DataCopyMVType::OUT_TO_UB ? "OUT_TO_UB" : "UB_TO_OUT";
}

}  // namespace npu_model::calls

namespace AscendC {

#define NPU_MODEL_COPY_PAD(Params, PadParams)                                                     \
    template <class T, PaddingMode kMode = PaddingMode::Normal>                                   \
    void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Params& rows,   \
                     const PadParams& padding) {                                                  \
        using npu_model::calls::movable;                                                          \
        npu_model::calls::copy_padded(movable(dst), movable(src), rows, padding, kMode);          \
    }                                                                                             \
    template <class T, PaddingMode kMode = PaddingMode::Normal>                                   \
    void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const Params& rows) { \
        using npu_model::calls::movable;                                                          \
        npu_model::calls::copy_padded(movable(dst), movable(src), rows, {}, kMode);               \
    }                                                                                             \
    template <class T>                                                                            \
    void DataCopyPad(const LocalTensor<T>&, const LocalTensor<T>&, const Params&,                 \
                     const Nd2NzParams&) {                                                        \
        npu_model::refuse("DataCopyPad from UB to L1");                                           \
    }
NPU_MODEL_COPY_PAD(DataCopyExtParams, DataCopyPadExtParams<T>)
NPU_MODEL_COPY_PAD(DataCopyParams, DataCopyPadParams)
#undef NPU_MODEL_COPY_PAD

template <class T, TPosition kPosition = TPosition::MAX>
void SetPadValue(T value) {
    npu_model::per_core<npu_model::calls::PadValue>() = npu_model::calls::PadValue::of(value);
    npu_model::Record("set_pad_value").real("value", static_cast<double>(value)).emit();
}

inline void SetLoopModePara(const LoopModeParams& loops, DataCopyMVType direction) {
    const uint64_t src[] = {loops.loop1SrcStride, loops.loop2SrcStride};
    const uint64_t dst[] = {loops.loop1DstStride, loops.loop2DstStride};
    npu_model::Record("set_loop_mode_para")
        .text("direction", npu_model::calls::name_of(direction))
        .numbers("sizes", {loops.loop1Size, loops.loop2Size})
        .words("src_strides", src, 2)
        .words("dst_strides", dst, 2)
        .emit();
}

inline void ResetLoopModePara(DataCopyMVType direction) {
    npu_model::Record record("reset_loop_mode_para");
    record.text("direction", npu_model::calls::name_of(direction)).emit();
}

inline void NdDmaDci() { npu_model::Record("nd_dma_dci").emit(); }

}  // namespace AscendC
