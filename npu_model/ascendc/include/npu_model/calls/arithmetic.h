// Lane-wise arithmetic, logic and fills. Kernels pass these calls as function pointers, so the
// count forms have the manual's exact parameter types, and the others deduce those of mask and
// repeats.
#pragma once

#include "npu_model/calls/lanes.h"

namespace AscendC {

struct CopyRepeatParams {
    using Stride = npu_model::Field<uint16_t>;

    Stride dstStride = 1, srcStride = 1, dstRepeatSize = 8, srcRepeatSize = 8;

    constexpr CopyRepeatParams() = default;
    constexpr CopyRepeatParams(Stride dst_block, Stride src_block, Stride dst_repeat,
                               Stride src_repeat)
        : dstStride(dst_block),
          srcStride(src_block),
          dstRepeatSize(dst_repeat),
          srcRepeatSize(src_repeat) {}
};

}  // namespace AscendC

namespace npu_model::calls {

inline void unary(const char* method, const Operand& dst, const Operand& a, const Lanes& lanes) {
    lanes.emit(Record(method).tensor("dst", dst).tensor("a", a), widest(dst, a));
}

inline void binary(const char* method, const Operand& dst, const Operand& a, const Operand& b,
                   const Lanes& lanes) {
    lanes.emit(Record(method).tensor("dst", dst).tensor("a", a).tensor("b", b), widest(dst, a));
}

// `scalar` has the type of `a`.
inline void with_scalar(const char* method, const char* keyword, const Operand& dst,
                        const Operand& a, const void* scalar, const Lanes& lanes) {
    Record record(method);
    record.tensor("dst", dst).tensor("a", a).scalar(keyword, a.type, scalar, element_bytes(a));
    lanes.emit(record, widest(dst, a));
}

inline void shift(const char* method, const Operand& dst, const Operand& a, int64_t bits,
                  const Lanes& lanes, bool rounds = false) {
    Record record(method);
    record.tensor("dst", dst).tensor("a", a).number("shift", bits);
    lanes.emit(rounds ? record.flag("round_en", true) : record, element_bytes(a));
}

inline void fill(const char* method, const char* keyword, const Operand& dst, const void* scalar,
                 const Lanes& lanes) {
    Record record(method);
    record.tensor("dst", dst).scalar(keyword, dst.type, scalar, element_bytes(dst));
    lanes.of_operands(0, 1).emit(record, element_bytes(dst));
}

// Unlike the other calls, it keeps its repeats in counter mode, and its strides are wider.
inline void copy_repeats(const Operand& dst, const Operand& a, Mask mask, bool sets_mask,
                         uint8_t repeats, const AscendC::CopyRepeatParams& given) {
    Record record("copy");
    masked(record.tensor("dst", dst).tensor("a", a), "count", mask, sets_mask, element_bytes(a))
        .number("repeats", repeats)
        .numbers("block_strides", {given.dstStride, given.srcStride})
        .numbers("repeat_strides", {stride_if(repeats > 1, given.dstRepeatSize),
                                    stride_if(repeats > 1, given.srcRepeatSize)})
        .emit();
}

}  // namespace npu_model::calls

// The last parameters of a call in the repeated form, and the lanes that they describe.
#define NPU_MODEL_REPEATS(Strides) \
    npu_model::calls::Mask mask, npu_model::calls::RepeatCount repeats, const Strides &strides
#define NPU_MODEL_LANES npu_model::calls::Lanes(mask, kSetsMask, repeats, strides)

namespace AscendC {

#define NPU_MODEL_UNARY(Name, method)                                                       \
    template <class T>                                                                      \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) { \
        npu_model::calls::unary(method, dst, src, npu_model::calls::Lanes(count));          \
    }                                                                                       \
    template <class T, bool kSetsMask = true, class M, class R>                             \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, M mask, R repeats,      \
              const UnaryRepeatParams& strides) {                                           \
        npu_model::calls::unary(method, dst, src, NPU_MODEL_LANES);                         \
    }
NPU_MODEL_UNARY(Abs, "abs")
NPU_MODEL_UNARY(Relu, "relu")
NPU_MODEL_UNARY(Exp, "exp")
NPU_MODEL_UNARY(Ln, "ln")
NPU_MODEL_UNARY(Sqrt, "sqrt")
NPU_MODEL_UNARY(Rsqrt, "rsqrt")
NPU_MODEL_UNARY(Reciprocal, "reciprocal")
NPU_MODEL_UNARY(Not, "not_")
#undef NPU_MODEL_UNARY

// `Source` is T, or U for a call whose sources have a type of their own.
#define NPU_MODEL_BINARY(Name, method, Source, Count, ...)                                 \
    template <__VA_ARGS__>                                                                 \
    void Name(const LocalTensor<T>& dst, const LocalTensor<Source>& src0,                  \
              const LocalTensor<Source>& src1, Count count) {                              \
        npu_model::calls::binary(method, dst, src0, src1, npu_model::calls::Lanes(count)); \
    }                                                                                      \
    template <__VA_ARGS__, bool kSetsMask = true, class M, class R>                        \
    void Name(const LocalTensor<T>& dst, const LocalTensor<Source>& src0,                  \
              const LocalTensor<Source>& src1, M mask, R repeats,                          \
              const BinaryRepeatParams& strides) {                                         \
        npu_model::calls::binary(method, dst, src0, src1, NPU_MODEL_LANES);                \
    }
#define NPU_MODEL_ONE_TYPE(Name, method) NPU_MODEL_BINARY(Name, method, T, const int32_t&, class T)
NPU_MODEL_ONE_TYPE(Add, "add")
NPU_MODEL_ONE_TYPE(Sub, "sub")
NPU_MODEL_ONE_TYPE(Mul, "mul")
NPU_MODEL_ONE_TYPE(Div, "div")
NPU_MODEL_ONE_TYPE(Max, "max")
NPU_MODEL_ONE_TYPE(Min, "min")
NPU_MODEL_ONE_TYPE(And, "and_")
NPU_MODEL_ONE_TYPE(Or, "or_")
NPU_MODEL_ONE_TYPE(FusedMulAdd, "fused_mul_add")
NPU_MODEL_ONE_TYPE(AddRelu, "add_relu")
NPU_MODEL_ONE_TYPE(SubRelu, "sub_relu")
NPU_MODEL_ONE_TYPE(MulAddRelu, "mul_add_relu")
NPU_MODEL_ONE_TYPE(FusedMulAddRelu, "mul_add_relu")
NPU_MODEL_BINARY(MulAddDst, "mul_add_dst", U, const int32_t&, class T, class U)
NPU_MODEL_BINARY(AddReluCast, "add_relu_cast", U, const uint32_t, class T, class U)
NPU_MODEL_BINARY(SubReluCast, "sub_relu_cast", U, const uint32_t, class T, class U)
NPU_MODEL_BINARY(MulCast, "mul_cast", U, const uint32_t, class T, class U)
NPU_MODEL_BINARY(AddDeqRelu, "add_deq_relu", U, const int32_t&, class T, class U)
#undef NPU_MODEL_ONE_TYPE
#undef NPU_MODEL_BINARY

template <bool kSetsMask>
void AddDeqRelu(const LocalTensor<half>& dst, const LocalTensor<int32_t>& src0,
                const LocalTensor<int32_t>& src1, NPU_MODEL_REPEATS(BinaryRepeatParams)) {
    npu_model::calls::binary("add_deq_relu", dst, src0, src1, NPU_MODEL_LANES);
}

// Each comes twice, as kernels name the scalar's type or not: `Adds<T>` and `Adds<T, T>`.
#define NPU_MODEL_SCALAR_FORMS(Name, method, keyword, ...)                                  \
    template <__VA_ARGS__, bool kSetsMask = true>                                           \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src,                         \
              const npu_model::calls::ScalarOf<T>& scalar, const int32_t& count) {          \
        npu_model::calls::with_scalar(method, keyword, dst, src, &scalar,                   \
                                      npu_model::calls::Lanes::of_count(count, kSetsMask)); \
    }                                                                                       \
    template <__VA_ARGS__, bool kSetsMask = true, class M, class R>                         \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src,                         \
              const npu_model::calls::ScalarOf<T>& scalar, M mask, R repeats,               \
              const UnaryRepeatParams& strides) {                                           \
        npu_model::calls::with_scalar(method, keyword, dst, src, &scalar, NPU_MODEL_LANES); \
    }
#define NPU_MODEL_WITH_SCALAR(Name, method, keyword)       \
    NPU_MODEL_SCALAR_FORMS(Name, method, keyword, class T) \
    NPU_MODEL_SCALAR_FORMS(Name, method, keyword, class T, class U)
NPU_MODEL_WITH_SCALAR(Adds, "adds", "s")
NPU_MODEL_WITH_SCALAR(Muls, "muls", "s")
NPU_MODEL_WITH_SCALAR(Maxs, "maxs", "s")
NPU_MODEL_WITH_SCALAR(Mins, "mins", "s")
NPU_MODEL_WITH_SCALAR(Divs, "divs", "b")
NPU_MODEL_WITH_SCALAR(LeakyRelu, "leaky_relu", "slope")
#undef NPU_MODEL_WITH_SCALAR
#undef NPU_MODEL_SCALAR_FORMS

template <class T>
void Divs(const LocalTensor<T>& dst, const npu_model::calls::ScalarOf<T>& scalar,
          const LocalTensor<T>& src, const int32_t& count) {
    npu_model::Record record("divs");
    record.tensor("dst", dst).scalar("a", scalar).tensor("b", src);
    npu_model::calls::counted(record, count).emit();
}

#define NPU_MODEL_SHIFTS(...)                                                            \
    template <__VA_ARGS__, bool kSetsMask = true>                                        \
    void ShiftLeft(const LocalTensor<T>& dst, const LocalTensor<T>& src,                 \
                   const npu_model::calls::ScalarOf<T>& bits, const int32_t& count) {    \
        npu_model::calls::shift("shift_left", dst, src, bits,                            \
                                npu_model::calls::Lanes::of_count(count, kSetsMask));    \
    }                                                                                    \
    template <__VA_ARGS__, bool kSetsMask = true>                                        \
    void ShiftRight(const LocalTensor<T>& dst, const LocalTensor<T>& src,                \
                    const npu_model::calls::ScalarOf<T>& bits, const int32_t& count) {   \
        npu_model::calls::shift("shift_right", dst, src, bits,                           \
                                npu_model::calls::Lanes::of_count(count, kSetsMask));    \
    }                                                                                    \
    template <__VA_ARGS__, bool kSetsMask = true>                                        \
    void ShiftLeft(const LocalTensor<T>& dst, const LocalTensor<T>& src,                 \
                   const npu_model::calls::ScalarOf<T>& bits,                            \
                   NPU_MODEL_REPEATS(UnaryRepeatParams)) {                               \
        npu_model::calls::shift("shift_left", dst, src, bits, NPU_MODEL_LANES);          \
    }                                                                                    \
    template <__VA_ARGS__, bool kSetsMask = true>                                        \
    void ShiftRight(const LocalTensor<T>& dst, const LocalTensor<T>& src,                \
                    const npu_model::calls::ScalarOf<T>& bits,                           \
                    NPU_MODEL_REPEATS(UnaryRepeatParams), bool rounds = false) {         \
        npu_model::calls::shift("shift_right", dst, src, bits, NPU_MODEL_LANES, rounds); \
    }
NPU_MODEL_SHIFTS(class T)
NPU_MODEL_SHIFTS(class T, class U)
#undef NPU_MODEL_SHIFTS

template <class T, class U>
void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src,
          const npu_model::calls::ScalarOf<U>& scalar, const int32_t& count) {
    npu_model::calls::with_scalar("axpy", "s", dst, src, &scalar, npu_model::calls::Lanes(count));
}

template <class T, class U, bool kSetsMask = true>
void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src,
          const npu_model::calls::ScalarOf<U>& scalar, NPU_MODEL_REPEATS(UnaryRepeatParams)) {
    npu_model::calls::with_scalar("axpy", "s", dst, src, &scalar, NPU_MODEL_LANES);
}

template <class T>
void Duplicate(const LocalTensor<T>& dst, const npu_model::calls::ScalarOf<T>& scalar,
               const int32_t& count) {
    npu_model::calls::fill("duplicate", "s", dst, &scalar, npu_model::calls::Lanes(count));
}

template <class T>
void Duplicate(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) {
    npu_model::Record record("duplicate");
    npu_model::calls::counted(record.tensor("dst", dst).tensor("s", src), count).emit();
}

template <class T, bool kSetsMask = true>
void Duplicate(const LocalTensor<T>& dst, const npu_model::calls::ScalarOf<T>& scalar,
               npu_model::calls::Mask mask, npu_model::calls::RepeatCount repeats,
               npu_model::Field<uint16_t> block_stride, npu_model::Field<uint8_t> repeat_stride) {
    UnaryRepeatParams strides(block_stride, 0, repeat_stride, 0);
    npu_model::calls::fill("duplicate", "s", dst, &scalar, NPU_MODEL_LANES);
}

template <class T>
void CreateVecIndex(LocalTensor<T> dst, const npu_model::calls::ScalarOf<T>& first,
                    uint32_t count) {
    npu_model::calls::fill("create_vec_index", "first", dst, &first,
                           npu_model::calls::Lanes(count));
}

template <class T>
void CreateVecIndex(LocalTensor<T> dst, const npu_model::calls::ScalarOf<T>& first,
                    npu_model::calls::Mask mask, npu_model::calls::RepeatCount repeats,
                    npu_model::Field<uint16_t> block_stride,
                    npu_model::Field<uint8_t> repeat_stride) {
    UnaryRepeatParams strides(block_stride, 0, repeat_stride, 0);
    npu_model::calls::fill("create_vec_index", "first", dst, &first,
                           npu_model::calls::Lanes(mask, true, repeats, strides));
}

template <class T, bool kSetsMask = true>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const uint32_t count) {
    npu_model::calls::unary("copy", dst, src, npu_model::calls::Lanes(count));
}

template <class T, bool kSetsMask = true>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src,
          NPU_MODEL_REPEATS(CopyRepeatParams)) {
    npu_model::calls::copy_repeats(dst, src, mask, kSetsMask, repeats, strides);
}

template <class... Types, class... Arguments>
void VectorPadding(const Arguments&...) {
    npu_model::refuse("VectorPadding");
}

template <class... Types, class... Arguments>
void BilinearInterpolation(const Arguments&...) {
    npu_model::refuse("BilinearInterpolation");
}

}  // namespace AscendC
