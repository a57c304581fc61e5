// Reductions of each repeat, block or pair, and of a whole operand.
#pragma once

#include "npu_model/calls/lanes.h"

namespace AscendC {

enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };
enum class ReduceType { SUM, MAX, MIN };

}  // namespace AscendC

namespace npu_model::calls {

struct ReduceLanes {
    Mask mask;
    bool sets_mask;
    int32_t repeats, dst_repeat_stride, src_block_stride, src_repeat_stride;
};

inline void reduce(const char* method, const Operand& dst, const Operand& a,
                   const ReduceLanes& lanes, const char* order = nullptr) {
    Record record(method);
    record.tensor("dst", dst).tensor("a", a);
    if (order) record.text("order", order);
    masked(record, "mask", lanes.mask, lanes.sets_mask, element_bytes(a))
        .number("repeats", mask_register().in_counter_mode ? 1 : lanes.repeats)
        .number("dst_repeat_stride", lanes.dst_repeat_stride)
        .number("src_block_stride", lanes.src_block_stride)
        .number("src_repeat_stride", lanes.src_repeat_stride)
        .emit();
}

inline void reduce_repeats(AscendC::ReduceType type, const Operand& dst, const Operand& a,
                           const ReduceLanes& lanes, AscendC::ReduceOrder order) {
    constexpr const char* kOrders[] = {"value_index", "index_value", "value", "index"};
    if (type == AscendC::ReduceType::SUM) return reduce("whole_reduce_sum", dst, a, lanes);
    reduce(type == AscendC::ReduceType::MAX ? "whole_reduce_max" : "whole_reduce_min", dst, a,
           lanes, kOrders[static_cast<int>(order) & 3]);
}

inline void reduce_blocks(AscendC::ReduceType type, const Operand& dst, const Operand& a,
                          const ReduceLanes& lanes) {
    constexpr const char* kMethods[] = {"block_reduce_sum", "block_reduce_max", "block_reduce_min"};
    reduce(kMethods[static_cast<int>(type)], dst, a, lanes);
}

inline Record overall(const char* method, const Operand& dst, const Operand& a,
                      const Operand& work) {
    return Record(method).tensor("dst", dst).tensor("a", a).tensor("work", work);
}

inline void emit_repeated(Record& record, const Operand& a, Mask mask, int32_t repeats,
                          int32_t stride) {
    masked(record, "count", mask, true, element_bytes(a))
        .number("repeats", repeats)
        .number("src_repeat_stride", stride)
        .emit();
}

// A2 keeps the last sum with a count in a register.
struct Accumulator {
    uint64_t bits = 0;
    bool is_set = false;
};

inline void reduce_sum(const Operand& dst, const Operand& a, const Operand& work, int32_t count,
                       bool sets_mask) {
    Record record = overall("reduce_sum", dst, a, work);
    (sets_mask || !on(Family::kA2) ? counted(record, count) : record.none("count")).emit();
    if (has_reader<Accumulator> && core().has_vector && on(Family::kA2) && (count || !sets_mask)) {
        Accumulator& sum = per_core<Accumulator>() = {0, true};
        read_element(dst, &sum.bits, element_bytes(dst));
    }
}

}  // namespace npu_model::calls

namespace AscendC {

#define NPU_MODEL_REDUCE_STRIDES int32_t dst_repeat, int32_t src_block, int32_t src_repeat
#define NPU_MODEL_REDUCE_LANES {mask, kSetsMask, repeats, dst_repeat, src_block, src_repeat}

template <ReduceType kType, class T, class U, bool kSetsMask = true>
void ReduceRepeat(const LocalTensor<T>& dst, const LocalTensor<U>& src, npu_model::calls::Mask mask,
                  int32_t repeats, NPU_MODEL_REDUCE_STRIDES,
                  ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
    npu_model::calls::reduce_repeats(kType, dst, src, NPU_MODEL_REDUCE_LANES, order);
}

template <ReduceType kType, class T, class U, bool kSetsMask = true>
void ReduceDataBlock(const LocalTensor<T>& dst, const LocalTensor<U>& src,
                     npu_model::calls::Mask mask, int32_t repeats, NPU_MODEL_REDUCE_STRIDES) {
    npu_model::calls::reduce_blocks(kType, dst, src, NPU_MODEL_REDUCE_LANES);
}

template <ReduceType kType, class T, class U, bool kSetsMask = true>
void ReducePairElem(const LocalTensor<T>& dst, const LocalTensor<U>& src,
                    npu_model::calls::Mask mask, int32_t repeats, NPU_MODEL_REDUCE_STRIDES) {
    if (kType != ReduceType::SUM) npu_model::refuse("ReducePairElem of MAX or MIN");
    npu_model::calls::reduce("pair_reduce_sum", dst, src, NPU_MODEL_REDUCE_LANES);
}

// The older names. Those for blocks and pairs take the repeats before the mask.
#define NPU_MODEL_WHOLE(Name, type)                                                              \
    template <class T, bool kSetsMask = true>                                                    \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, npu_model::calls::Mask mask, \
              int32_t repeats, NPU_MODEL_REDUCE_STRIDES,                                         \
              ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {                              \
        npu_model::calls::reduce_repeats(type, dst, src, NPU_MODEL_REDUCE_LANES, order);         \
    }
NPU_MODEL_WHOLE(WholeReduceSum, ReduceType::SUM)
NPU_MODEL_WHOLE(WholeReduceMax, ReduceType::MAX)
NPU_MODEL_WHOLE(WholeReduceMin, ReduceType::MIN)
#undef NPU_MODEL_WHOLE

#define NPU_MODEL_GROUPS(Name, method)                                               \
    template <class T, bool kSetsMask = true>                                        \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t repeats, \
              npu_model::calls::Mask mask, NPU_MODEL_REDUCE_STRIDES) {               \
        npu_model::calls::reduce(method, dst, src, NPU_MODEL_REDUCE_LANES);          \
    }
NPU_MODEL_GROUPS(BlockReduceSum, "block_reduce_sum")
NPU_MODEL_GROUPS(BlockReduceMax, "block_reduce_max")
NPU_MODEL_GROUPS(BlockReduceMin, "block_reduce_min")
NPU_MODEL_GROUPS(PairReduceSum, "pair_reduce_sum")
#undef NPU_MODEL_GROUPS

template <class T, bool kSetsMask = true>
void RepeatReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t repeats,
                     int32_t mask, int32_t /* dst_block */, int32_t src_block, int32_t dst_repeat,
                     int32_t src_repeat) {
    npu_model::calls::reduce("whole_reduce_sum", dst, src, NPU_MODEL_REDUCE_LANES);
}
#undef NPU_MODEL_REDUCE_LANES
#undef NPU_MODEL_REDUCE_STRIDES

template <class T, bool kSetsMask = true>
void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work,
               const int32_t count) {
    npu_model::calls::reduce_sum(dst, src, work, count, kSetsMask);
}

template <class T>
void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work,
               npu_model::calls::Mask mask, int32_t repeats, int32_t src_repeat) {
    npu_model::Record record = npu_model::calls::overall("reduce_sum", dst, src, work);
    npu_model::calls::emit_repeated(record, src, mask, repeats, src_repeat);
}

#define NPU_MODEL_EXTREME(Name, method)                                                         \
    template <class T>                                                                          \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work, \
              const int32_t count, bool with_index = false) {                                   \
        npu_model::Record record = npu_model::calls::overall(method, dst, src, work);           \
        npu_model::calls::counted(record.flag("index", with_index), count).emit();              \
    }                                                                                           \
    template <class T>                                                                          \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work, \
              npu_model::calls::Mask mask, int32_t repeats, int32_t src_repeat,                 \
              bool with_index = false) {                                                        \
        npu_model::Record record = npu_model::calls::overall(method, dst, src, work);           \
        npu_model::calls::emit_repeated(record.flag("index", with_index), src, mask, repeats,   \
                                        src_repeat);                                            \
    }
NPU_MODEL_EXTREME(ReduceMax, "reduce_max")
NPU_MODEL_EXTREME(ReduceMin, "reduce_min")
#undef NPU_MODEL_EXTREME

template <class T>
T GetReduceRepeatSumSpr() {
    const auto& sum = npu_model::per_core<npu_model::calls::Accumulator>();
    npu_model::calls::note_reader<npu_model::calls::Accumulator, T>();
    if (!sum.is_set && npu_model::core().has_vector) {
        npu_model::refuse("reading the sum register, except after A2's ReduceSum with a count,");
    }
    T value;
    std::memcpy(static_cast<void*>(&value), &sum.bits, sizeof value);
    return value;
}

// With no type, it gives the register's bits.
template <class T = int64_t>
T GetAccVal() {
    return GetReduceRepeatSumSpr<T>();
}

template <class T, class... Index>
void GetReduceRepeatMaxMinSpr(T&, Index&...) {
    npu_model::refuse("GetReduceRepeatMaxMinSpr");
}

template <class T, class... Index>
void GetReduceMaxMinCount(T&, Index&...) {
    npu_model::refuse("GetReduceMaxMinCount");
}

}  // namespace AscendC
