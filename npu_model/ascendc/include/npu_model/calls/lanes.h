// The mask register, and the forms of a vector call: a count, or a mask with repeats and strides.
#pragma once

#include "npu_model/calls/operands.h"

namespace AscendC {

enum class MaskMode : uint8_t { NORMAL, COUNTER };

constexpr uint64_t MASK_PLACEHOLDER = 0;
constexpr uint64_t MASK_PLACEHOLDER_LIST[2] = {0, 0};

struct UnaryRepeatParams {
    npu_model::Field<uint16_t> dstBlkStride = 1, srcBlkStride = 1;
    npu_model::Field<uint8_t> dstRepStride = 8, srcRepStride = 8;
    bool halfBlock = false;
    uint32_t blockNumber = 8;
    bool repeatStrideMode = false, strideSizeMode = false;

    constexpr UnaryRepeatParams() = default;
    constexpr UnaryRepeatParams(npu_model::Field<uint16_t> dst_block,
                                npu_model::Field<uint16_t> src_block,
                                npu_model::Field<uint8_t> dst_repeat,
                                npu_model::Field<uint8_t> src_repeat, bool half_block = false)
        : dstBlkStride(dst_block),
          srcBlkStride(src_block),
          dstRepStride(dst_repeat),
          srcRepStride(src_repeat),
          halfBlock(half_block) {}
};

struct BinaryRepeatParams {
    using Stride = npu_model::Field<uint8_t>;

    Stride dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
    Stride dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
    uint32_t blockNumber = 8;
    bool repeatStrideMode = false, strideSizeMode = false;

    constexpr BinaryRepeatParams() = default;
    constexpr BinaryRepeatParams(Stride dst_block, Stride src0_block, Stride src1_block,
                                 Stride dst_repeat, Stride src0_repeat, Stride src1_repeat)
        : dstBlkStride(dst_block),
          src0BlkStride(src0_block),
          src1BlkStride(src1_block),
          dstRepStride(dst_repeat),
          src0RepStride(src0_repeat),
          src1RepStride(src1_repeat) {}
};

}  // namespace AscendC

namespace npu_model::calls {

using RepeatCount = Field<uint8_t>;

// A call's mask argument: a count of leading lanes, or two words with a bit for each lane.
struct Mask {
    template <class T, std::enable_if_t<std::is_convertible_v<T, uint64_t>, int> = 0>
    Mask(const T& lanes) : count(static_cast<uint64_t>(lanes)) {}
    Mask(const uint64_t* words) : bits(words) {}

    uint64_t count = 0;
    const uint64_t* bits = nullptr;
};

// A call's own mask stays in the register, where a later call with isSetMask = false finds it.
struct MaskRegister {
    uint64_t words[2] = {~0ULL, ~0ULL};
    bool in_counter_mode = false;
    bool holds_lanes = true;  // it was made from a number of lanes, so it is no count

    void set_words(uint64_t low, uint64_t high) {
        words[0] = low, words[1] = high, holds_lanes = false;
    }
    void set_lanes(uint64_t lanes) {
        set_words(leading(lanes), lanes > 64 ? leading(lanes - 64) : 0);
        holds_lanes = true;
    }
    static uint64_t leading(uint64_t lanes) { return lanes >= 64 ? ~0ULL : (1ULL << lanes) - 1; }
};

inline MaskRegister& mask_register() { return per_core<MaskRegister>(); }

// A call in the count form leaves the mask and its mode at their defaults.
inline Record& counted(Record& record, int64_t count) {
    mask_register() = {};
    return record.number("count", count);
}

// Gives `record` the mask in force. `lane_bytes` is the size of the call's widest type.
inline Record& masked(Record& record, const char* keyword, const Mask& mask, bool sets_mask,
                      int64_t lane_bytes) {
    MaskRegister& held = mask_register();
    uint64_t full = kRepeatBytes / lane_bytes;
    if (sets_mask && mask.bits) {
        // Kernels may pass one word where a repeat has no more than 64 lanes.
        held.set_words(mask.bits[0], full > 64 && !held.in_counter_mode ? mask.bits[1] : 0);
    } else if (sets_mask && held.in_counter_mode) {
        held.set_words(mask.count, 0);
    } else if (sets_mask) {
        if (mask.count > full) {
            report(Severity::kWarning, "truncated", "use more repeats, or the form with a count",
                   "a mask of %lld is more than the %d lanes of a repeat; the rest are left out",
                   static_cast<long long>(mask.count), static_cast<int>(full));
        }
        held.set_lanes(mask.count);
    }
    if (held.in_counter_mode) {
        if (held.holds_lanes) refuse("a call in counter mode with no MaskMode::COUNTER mask set");
        return record.word(keyword, held.words[0]);
    }
    const uint64_t used[] = {held.words[0] & MaskRegister::leading(full),
                             full > 64 ? held.words[1] : 0};
    return record.words(keyword, used, 2);
}

// Which lanes a lane-wise call covers.
class Lanes {
public:
    explicit Lanes(int64_t count) : mask_(count), is_count_(true) {}
    Lanes(Mask mask, bool sets_mask, RepeatCount repeats, const AscendC::UnaryRepeatParams& given)
        : Lanes(mask, sets_mask, repeats, given.repeatStrideMode || given.strideSizeMode) {
        add(given.dstBlkStride, given.dstRepStride);
        add(given.srcBlkStride, given.srcRepStride);
    }
    Lanes(Mask mask, bool sets_mask, RepeatCount repeats, const AscendC::BinaryRepeatParams& given)
        : Lanes(mask, sets_mask, repeats, given.repeatStrideMode || given.strideSizeMode) {
        add(given.dstBlkStride, given.dstRepStride);
        add(given.src0BlkStride, given.src0RepStride);
        add(given.src1BlkStride, given.src1RepStride);
    }

    // The count form with isSetMask = false ignores its count, except on the 950.
    static Lanes of_count(int64_t count, bool sets_mask) {
        if (sets_mask || on(Family::k950)) return Lanes(count);
        return Lanes(0, false, 1, AscendC::UnaryRepeatParams());
    }

    // The same, with the strides of only some of the operands.
    Lanes of_operands(int first, int count) const {
        Lanes some = *this;
        some.first_ = first, some.operands_ = count;
        return some;
    }

    void emit(Record& record, int64_t lane_bytes) const {
        if (is_count_) return counted(record, mask_.count).emit();
        masked(record, "count", mask_, sets_mask_, lane_bytes)
            .number("repeats", repeats_)
            .numbers("block_strides", block_strides_ + first_, operands_)
            .numbers("repeat_strides", repeat_strides_ + first_, operands_)
            .emit();
    }

private:
    Lanes(Mask mask, bool sets_mask, RepeatCount repeats, bool has_stride_mode)
        : mask_(mask), sets_mask_(sets_mask) {
        if (has_stride_mode) refuse("repeatStrideMode or strideSizeMode");
        repeats_ = mask_register().in_counter_mode ? 1 : static_cast<uint8_t>(repeats);
    }

    void add(int64_t block_stride, const Field<uint8_t>& repeat_stride) {
        bool is_taken = repeats_ > 1 || mask_register().in_counter_mode;
        block_strides_[operands_] = block_stride;
        repeat_strides_[operands_++] =
            is_taken ? static_cast<uint8_t>(repeat_stride) : repeat_stride.unchecked();
    }

    Mask mask_;
    bool is_count_ = false, sets_mask_ = true;
    int64_t repeats_ = 0, block_strides_[3] = {}, repeat_strides_[3] = {};
    int first_ = 0, operands_ = 0;
};

inline int64_t widest(const Operand& a, const Operand& b) {
    return element_bytes(a) > element_bytes(b) ? element_bytes(a) : element_bytes(b);
}

inline void set_vector_mask(uint64_t low, uint64_t high) {
    const uint64_t words[] = {low, high};
    if ((low & high) == ~0ULL) return Record("reset_mask").emit();
    Record("set_vector_mask").words("mask", words, 2).emit();
}

}  // namespace npu_model::calls

namespace AscendC {

inline void SetMaskCount() {
    npu_model::calls::mask_register().in_counter_mode = true;
    npu_model::Record("set_mask_count").emit();
}

inline void SetMaskNorm() {
    npu_model::calls::mask_register().in_counter_mode = false;
    npu_model::Record("set_mask_norm").emit();
}

inline void ResetMask() {
    npu_model::calls::mask_register().set_lanes(128);
    npu_model::Record("reset_mask").emit();
}

template <class T, MaskMode kMode = MaskMode::NORMAL>
void SetVectorMask(const uint64_t high, const uint64_t low) {
    npu_model::calls::mask_register().set_words(low, high);
    npu_model::calls::set_vector_mask(low, high);
}

template <class T, MaskMode kMode = MaskMode::NORMAL>
void SetVectorMask(int32_t length) {
    if (kMode == MaskMode::COUNTER) return SetVectorMask<T, kMode>(0, length);
    npu_model::calls::MaskRegister& held = npu_model::calls::mask_register();
    held.set_lanes(length);
    npu_model::calls::set_vector_mask(held.words[0], held.words[1]);
}

}  // namespace AscendC
