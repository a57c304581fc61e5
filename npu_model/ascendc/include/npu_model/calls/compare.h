// Compare and Select.
#pragma once

#include "npu_model/calls/arithmetic.h"

namespace AscendC {

enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

}  // namespace AscendC

namespace npu_model::calls {

inline Operand as_bits(const Operand& tensor) { return tensor.as(ElementType::kUint8); }

inline const char* name_of(AscendC::CMPMODE mode) {
    constexpr const char* kModes[] = {"lt", "gt", "eq", "le", "ge", "ne"};
    if (mode > AscendC::CMPMODE::NE) fail("%d is no CMPMODE", static_cast<int>(mode));
    return kModes[static_cast<int>(mode)];
}

inline const char* name_of(AscendC::SELMODE mode) {
    constexpr const char* kModes[] = {"cmpmask_spr", "tensor_scalar", "tensor_tensor"};
    if (static_cast<int>(mode) > 2) fail("%d is no SELMODE", static_cast<int>(mode));
    return kModes[static_cast<int>(mode)];
}

// With no `dst`, the bits go to the compare-mask register.
inline void compare(const Operand* dst, const Operand& a, const Operand& b, AscendC::CMPMODE mode,
                    const Lanes& lanes) {
    Record record("compare");
    dst ? record.tensor("dst", as_bits(*dst)) : record.none("dst");
    record.tensor("a", a).tensor("b", b).text("mode", name_of(mode));
    lanes.of_operands(1, 2).emit(record, element_bytes(a));
}

inline void compare_scalar(const char* method, const Operand& dst, const Operand& a,
                           const void* scalar, AscendC::CMPMODE mode, const Lanes& lanes) {
    Record record(method);
    record.tensor("dst", as_bits(dst)).tensor("a", a).text("mode", name_of(mode));
    record.scalar("s", a.type, scalar, element_bytes(a));
    lanes.of_operands(1, 1).emit(record, element_bytes(a));
}

// With no `bits`, they come from the compare-mask register.
inline void select(const Operand& dst, const Operand* bits, const Operand& a, const Operand& b,
                   AscendC::SELMODE mode, const Lanes& lanes) {
    Record record("select");
    bits ? record.tensor("sel_mask", as_bits(*bits)) : record.none("sel_mask");
    record.tensor("dst", dst).tensor("a", a).tensor("b", b).text("mode", name_of(mode));
    lanes.emit(record, element_bytes(a));
}

// With no `scalar`, it comes from the compare-mask register.
inline void select_scalar(const Operand& dst, const Operand& bits, const Operand& a,
                          const void* scalar, AscendC::SELMODE mode, const Lanes& lanes) {
    Record record("select");
    record.tensor("dst", dst).tensor("sel_mask", as_bits(bits)).tensor("a", a);
    scalar ? record.scalar("b", a.type, scalar, element_bytes(a)) : record.none("b");
    lanes.of_operands(0, 2).emit(record.text("mode", name_of(mode)), element_bytes(a));
}

// The low word of the compare-mask register, where Select may take it as its bits' address.
struct BitsAddress {
    uint32_t address = 0;
    bool is_set = false;
};

inline void set_cmp_mask(const Operand& src) {
    Record("set_cmp_mask").tensor("src", as_bits(src)).emit();
    if (has_reader<BitsAddress> && core().has_vector) {
        BitsAddress& held = per_core<BitsAddress>() = {0, true};
        read_element(src.as(ElementType::kUint32), &held.address, sizeof held.address);
    }
}

inline void select_by_address(const Operand& dst, const Operand& a, const Operand& b,
                              AscendC::SELMODE mode, const Lanes& lanes) {
    if (!core().has_vector) return;
    const BitsAddress& held = per_core<BitsAddress>();
    if (!held.is_set) fail("this Select needs the address of its bits from SetCmpMask first");
    Operand bits = operand_at(held.address, ElementType::kUint8);
    select(dst, &bits, a, b, mode, lanes);
}

}  // namespace npu_model::calls

namespace AscendC {

template <class T, class U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
             CMPMODE mode, uint32_t count) {
    npu_model::Operand bits = dst;
    npu_model::calls::compare(&bits, src0, src1, mode, npu_model::calls::Lanes(count));
}

template <class T, class U, bool kSetsMask = true>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
             CMPMODE mode, NPU_MODEL_REPEATS(BinaryRepeatParams)) {
    npu_model::Operand bits = dst;
    npu_model::calls::compare(&bits, src0, src1, mode, NPU_MODEL_LANES);
}

template <class T, bool kSetsMask = true>
void Compare(const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
             npu_model::calls::Mask mask, const BinaryRepeatParams& strides) {
    npu_model::calls::compare(nullptr, src0, src1, mode,
                              npu_model::calls::Lanes(mask, kSetsMask, 1, strides));
}

#define NPU_MODEL_COMPARE_SCALAR(Name, method)                                              \
    template <class T, class U>                                                             \
    void Name(const LocalTensor<U>& dst, const LocalTensor<T>& src,                         \
              const npu_model::calls::ScalarOf<T> scalar, CMPMODE mode, uint32_t count) {   \
        npu_model::calls::compare_scalar(method, dst, src, &scalar, mode,                   \
                                         npu_model::calls::Lanes(count));                   \
    }                                                                                       \
    template <class T, class U, bool kSetsMask = true>                                      \
    void Name(const LocalTensor<U>& dst, const LocalTensor<T>& src,                         \
              const npu_model::calls::ScalarOf<T> scalar, CMPMODE mode,                     \
              NPU_MODEL_REPEATS(UnaryRepeatParams)) {                                       \
        npu_model::calls::compare_scalar(method, dst, src, &scalar, mode, NPU_MODEL_LANES); \
    }
NPU_MODEL_COMPARE_SCALAR(Compares, "compares")
NPU_MODEL_COMPARE_SCALAR(CompareScalar, "compare_scalar")
#undef NPU_MODEL_COMPARE_SCALAR

template <class T>
void GetCmpMask(const LocalTensor<T>& dst) {
    npu_model::Record("get_cmp_mask").tensor("dst", npu_model::calls::as_bits(dst)).emit();
}

template <class T>
void SetCmpMask(const LocalTensor<T>& src) {
    npu_model::calls::set_cmp_mask(src);
}

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choices, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE mode, uint32_t count) {
    npu_model::Operand bits = choices;
    npu_model::calls::select(dst, &bits, src0, src1, mode, npu_model::calls::Lanes(count));
}

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choices, const LocalTensor<T>& src0,
            npu_model::calls::ScalarOf<T> src1, SELMODE mode, uint32_t count) {
    npu_model::calls::select_scalar(dst, choices, src0, &src1, mode,
                                    npu_model::calls::Lanes(count));
}

template <class T, class U, bool kSetsMask = true>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choices, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE mode, NPU_MODEL_REPEATS(BinaryRepeatParams)) {
    npu_model::Operand bits = choices;
    npu_model::calls::select(dst, &bits, src0, src1, mode, NPU_MODEL_LANES);
}

template <class T, class U, bool kSetsMask = true>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choices, const LocalTensor<T>& src0,
            npu_model::calls::ScalarOf<T> src1, SELMODE mode,
            NPU_MODEL_REPEATS(BinaryRepeatParams)) {
    npu_model::calls::select_scalar(dst, choices, src0, &src1, mode, NPU_MODEL_LANES);
}

template <class T, SELMODE kMode>
void Select(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
            npu_model::calls::RepeatCount repeats, const BinaryRepeatParams& strides) {
    npu_model::calls::Lanes lanes(0, false, repeats, strides);
    if constexpr (kMode == SELMODE::VSEL_CMPMASK_SPR) {
        npu_model::calls::select(dst, nullptr, src0, src1, kMode, lanes);
    } else {
        npu_model::calls::note_reader<npu_model::calls::BitsAddress, T>();
        npu_model::calls::select_by_address(dst, src0, src1, kMode, lanes);
    }
}

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choices, const LocalTensor<T>& src0,
            npu_model::calls::RepeatCount repeats, const BinaryRepeatParams& strides) {
    npu_model::calls::select_scalar(dst, choices, src0, nullptr, SELMODE::VSEL_TENSOR_SCALAR_MODE,
                                    npu_model::calls::Lanes(0, false, repeats, strides));
}

}  // namespace AscendC
