// printf, DumpTensor and assertions.
#pragma once

#include "npu_model/core/tensors.h"

namespace npu_model {

// An argument of printf. The chip prints by its type, whatever length the format gives.
struct Printed {
    template <class T>
    Printed(const T& value) : size(sizeof(T)) {
        if constexpr (std::is_pointer_v<std::decay_t<T>> || std::is_null_pointer_v<T>) {
            whole = (uintptr_t)(value);
            size = sizeof(void*);
        } else if constexpr (std::is_floating_point_v<T> || is_float16<T>) {
            real = value;
            size = 0;
        } else {
            real = whole = static_cast<int64_t>(value);
        }
    }

    int64_t whole = 0;
    double real = 0;
    size_t size;  // 0 for a float
};

int print(const char* format, std::initializer_list<Printed> arguments);
void dump(const Operand& tensor, uint32_t label, uint32_t count, const AscendC::ShapeInfo& shape);

// Whether C's printf would misread it.
template <class T>
constexpr bool kNeedsOwnPrintf = std::is_class_v<T> || (std::is_integral_v<T> && sizeof(T) == 8);

template <class... Arguments>
[[noreturn]] void failed_assertion(const char* condition, const char* format = "",
                                   const Arguments&... arguments) {
    print(format, {arguments...});
    fail("the assertion %s failed", condition);
}

}  // namespace npu_model

template <class... Arguments,
          std::enable_if_t<(npu_model::kNeedsOwnPrintf<Arguments> || ...), int> = 0>
int printf(const char* format, Arguments... arguments) {
    return npu_model::print(format, {arguments...});
}

#define ascendc_assert(condition, ...) \
    ((condition) ? (void)0 : ::npu_model::failed_assertion(#condition, ##__VA_ARGS__))
#include <assert.h>
// These three work only in the vendor's CPU mode, and are empty in a build for the chip.
#define ASSERT(...)
#define ASCENDC_ASSERT(...)
#define KERNEL_LOG(...)

namespace AscendC {

using ::printf;

template <class... Arguments>
void PRINTF(const char* format, const Arguments&... arguments) {
    npu_model::print(format, {arguments...});
}

inline void DumpTensor(const npu_model::Operand& tensor, uint32_t label, uint32_t count,
                       const ShapeInfo& shape = {}) {
    npu_model::dump(tensor, label, count, shape);
}
template <class Tensor>
void DumpAccChkPoint(const Tensor& tensor, uint32_t label, uint32_t offset, uint32_t count) {
    npu_model::dump(tensor[offset], label, count, {});
}
// The chip prints a time stamp only when it is built with ASCENDC_TIME_STAMP_ON.
inline void PrintTimeStamp(uint32_t) {}
inline void Trap() { npu_model::fail("the kernel called Trap"); }

}  // namespace AscendC
