// Shorthand for the library calls' many overloads.
#pragma once

#include "npu_model/library/tilings.h"

namespace npu_model {

template <class T>
using Local = const AscendC::LocalTensor<T>&;
// A call's sharedTmpBuffer. An unset one stands for the UB that the kernel has left free.
using Scratch = Local<uint8_t>;
// Keeps a scalar argument out of the deduction of T.
template <class T>
using Same = typename std::enable_if<true, T>::type;

namespace library {

// `Operand()` stands for a tensor that a form of a call does not have.
inline Operand unless(bool is_absent, const Operand& tensor) {
    return is_absent ? Operand() : tensor;
}

}  // namespace library
}  // namespace npu_model

#define NPU_MODEL_SPLICE(...) __VA_ARGS__
// A call with a temporary buffer between `before` and `after`, and the same without one. Those and
// `generics` are lists in parentheses, and the body follows them.
#define NPU_MODEL_WITH_SCRATCH(name, generics, before, after, ...)                           \
    template <NPU_MODEL_SPLICE generics>                                                     \
    void name(NPU_MODEL_SPLICE before, npu_model::Scratch scratch, NPU_MODEL_SPLICE after) { \
        __VA_ARGS__;                                                                         \
    }                                                                                        \
    template <NPU_MODEL_SPLICE generics>                                                     \
    void name(NPU_MODEL_SPLICE before, NPU_MODEL_SPLICE after) {                             \
        npu_model::Operand scratch;                                                          \
        __VA_ARGS__;                                                                         \
    }
