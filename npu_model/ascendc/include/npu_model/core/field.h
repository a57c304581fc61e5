// `Field`: a narrow integer parameter that notices when a value does not fit it.
#pragma once

#include "npu_model/core/runtime.h"

namespace npu_model {

void report_cut(int64_t given, int64_t kept, int bits);

// It stands for a T in a parameter struct or a signature. Reading it gives what C++ would have
// kept, and reports a finding if that is not what was given.
template <class T>
class Field {
public:
    constexpr Field() = default;
    template <class U, class = decltype(static_cast<int64_t>(std::declval<const U&>())),
              std::enable_if_t<std::is_convertible_v<U, T>, int> = 0>
    constexpr Field(const U& given) : given_(static_cast<int64_t>(given)) {}

    constexpr operator T() const {
        if (unchecked() != given_) report_cut(given_, unchecked(), 8 * sizeof(T));
        return unchecked();
    }
    // For a field that has no effect in the call at hand.
    constexpr T unchecked() const { return static_cast<T>(given_); }

#define NPU_MODEL_OPERATOR(op)                         \
    template <class U>                                 \
    constexpr Field& operator op##=(const U & other) { \
        return *this = Field(given_ op other);         \
    }
    NPU_MODEL_OPERATOR(+)
    NPU_MODEL_OPERATOR(-)
    NPU_MODEL_OPERATOR(*)
    NPU_MODEL_OPERATOR(/)
    NPU_MODEL_OPERATOR(%)
    NPU_MODEL_OPERATOR(|)
    NPU_MODEL_OPERATOR(&)
    NPU_MODEL_OPERATOR(<<)
    NPU_MODEL_OPERATOR(>>)
#undef NPU_MODEL_OPERATOR
    constexpr Field& operator++() { return *this += 1; }
    constexpr Field& operator--() { return *this -= 1; }
    constexpr T operator++(int) { return static_cast<T>(given_++); }
    constexpr T operator--(int) { return static_cast<T>(given_--); }

private:
    int64_t given_ = 0;
};

}  // namespace npu_model
