// What every family of calls needs to know about its tensors and fields.
#pragma once

#include "npu_model/core.h"

namespace npu_model::calls {

template <class T>
struct Identity {
    using type = T;
};
// A scalar of a tensor's type. It takes no part in deduction, so `Adds(x, x, 1, n)` compiles.
template <class T>
using ScalarOf = typename Identity<T>::type;

constexpr int64_t kBlockBytes = 32, kRepeatBytes = 256, kFractal = 16, kFractalBytes = 512;

inline bool on(Family family) { return chip().family == family; }

inline int64_t element_bytes(const Operand& tensor) {
    constexpr int64_t kSizes[] = {2, 2, 4, 1, 1, 2, 2, 4, 4, 8, 8, 8, 1};
    return kSizes[static_cast<int>(tensor.type)];
}

constexpr ElementType unsigned_type(int64_t bytes) {
    return bytes == 1   ? ElementType::kUint8
           : bytes == 2 ? ElementType::kUint16
           : bytes == 4 ? ElementType::kUint32
           : bytes == 8 ? ElementType::kUint64
                        : ElementType::kOther;
}

// For a call that only moves bits, any type that the executor lacks is an integer of its width.
template <class Tensor>
Operand movable(const Tensor& tensor) {
    Operand operand = tensor;
    bool is_known = operand.type < ElementType::kFloat64;
    return is_known ? operand : operand.as(unsigned_type(sizeof(typename Tensor::PrimType)));
}

// Fetching a register's value makes the kernel wait for the executor, so a call does that only if
// the program has another call that reads the register. That one instantiates `note_reader`.
template <class Register>
inline bool has_reader = false;
template <class Register, class Caller>
[[gnu::constructor(101)]] void note_reader() {
    has_reader<Register> = true;
}

inline Operand operand_at(uint64_t physical_address, ElementType type) {
    Operand operand;
    operand.type = type;
    operand.local = region_at(physical_address);
    return operand;
}

// A stride that is never taken may hold anything, and is recorded as 0.
template <class T>
int64_t stride_if(bool is_taken, const Field<T>& stride) {
    return is_taken ? static_cast<T>(stride) : 0;
}

}  // namespace npu_model::calls
