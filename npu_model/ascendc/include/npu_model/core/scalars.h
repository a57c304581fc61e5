// The 16-bit floats, and the element type of each C++ type.
#pragma once

#include "npu_model/core/language.h"

namespace npu_model {

// A float of 16 bits. Arithmetic between two of them rounds to 16 bits again, as on the chip.
template <int kFractionBits>
struct Float16 {
    uint16_t bits;

    Float16() = default;
    template <class T, std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>, int> = 0>
    constexpr Float16(T value) : bits(rounded(static_cast<double>(value))) {}
    template <int kOtherBits>
    constexpr Float16(Float16<kOtherBits> other) : bits(rounded(static_cast<float>(other))) {}

    constexpr operator float() const {
        int exponent = (bits & 0x7fff) >> kFractionBits, fraction = bits & (kOne - 1);
        double size = exponent == 2 * kBias + 1
                          ? (fraction ? __builtin_nan("") : __builtin_inf())
                          : (exponent ? kOne + fraction : 2 * fraction) *
                                power_of_two(exponent - kBias - kFractionBits);
        return static_cast<float>(bits >> 15 ? -size : size);
    }

    constexpr Float16 operator-() const {
        Float16 negated = *this;
        negated.bits ^= 0x8000;
        return negated;
    }

#define NPU_MODEL_OPERATOR(op)                                                \
    template <class T, std::enable_if_t<std::is_same_v<T, Float16>, int> = 0> \
    friend constexpr Float16 operator op(const T& a, const T& b) {            \
        return static_cast<float>(a) op static_cast<float>(b);                \
    }                                                                         \
    template <class T>                                                        \
    constexpr Float16& operator op##=(T other) {                              \
        return *this = static_cast<float>(*this) op other;                    \
    }
    NPU_MODEL_OPERATOR(+)
    NPU_MODEL_OPERATOR(-)
    NPU_MODEL_OPERATOR(*)
    NPU_MODEL_OPERATOR(/)
#undef NPU_MODEL_OPERATOR

private:
    static constexpr int kOne = 1 << kFractionBits, kBias = (1 << (14 - kFractionBits)) - 1;

    static constexpr double power_of_two(int exponent) {
        return __builtin_bit_cast(double, static_cast<uint64_t>(exponent + 1023) << 52);
    }

    // To nearest, ties to even.
    static constexpr uint16_t rounded(double value) {
        uint64_t wide = __builtin_bit_cast(uint64_t, value);
        int sign = wide >> 63 << 15, exponent = static_cast<int>(wide >> 52 & 0x7ff) - 1023;
        int infinity = (2 * kBias + 1) << kFractionBits;
        if (value != value) return sign | infinity | kOne / 2;
        if (exponent > kBias) return sign | infinity;
        int below_normal = exponent < 1 - kBias ? 1 - kBias - exponent : 0;
        int dropped = 52 - kFractionBits + below_normal;
        if (dropped > 53) return sign;
        uint64_t digits = (wide & ((1ULL << 52) - 1)) | 1ULL << 52;
        digits = (digits + (1ULL << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
        return sign | (((exponent + below_normal + kBias - 1) << kFractionBits) + digits);
    }
};

}  // namespace npu_model

using half = npu_model::Float16<10>;
using bfloat16_t = npu_model::Float16<7>;

namespace AscendC {

// Two share a byte. A call that takes them records its tensors as bytes.
struct int4b_t {
    int8_t value;
    int4b_t() = default;
    constexpr int4b_t(int number) : value(static_cast<int8_t>(number)) {}
    constexpr operator int() const { return value; }
};

}  // namespace AscendC

using AscendC::int4b_t;

namespace npu_model {

// In the order of ELEMENT_TYPES in records.py. A tensor of kOther is refused when it is used.
enum class ElementType : uint8_t {
    kFloat16,
    kBfloat16,
    kFloat32,
    kInt8,
    kUint8,
    kInt16,
    kUint16,
    kInt32,
    kUint32,
    kInt64,
    kUint64,
    kFloat64,
    kOther
};

template <class Given>
constexpr ElementType element_type() {
    using T = std::remove_cv_t<Given>;
    if constexpr (std::is_same_v<T, half>) return ElementType::kFloat16;
    if constexpr (std::is_same_v<T, bfloat16_t>) return ElementType::kBfloat16;
    if constexpr (std::is_same_v<T, float>) return ElementType::kFloat32;
    if constexpr (std::is_same_v<T, double>) return ElementType::kFloat64;
    if constexpr (std::is_integral_v<T>) {
        int place = 2 * __builtin_ctz(sizeof(T)) + std::is_unsigned_v<T>;
        return static_cast<ElementType>(static_cast<int>(ElementType::kInt8) + place);
    }
    return ElementType::kOther;
}

template <class T>
constexpr bool is_float16 = std::is_same_v<T, half> || std::is_same_v<T, bfloat16_t>;

template <class T>
constexpr int64_t kElementBits = std::is_same_v<T, int4b_t> ? 4 : 8 * sizeof(T);

}  // namespace npu_model
