// Scalar helpers. They run natively, like the rest of a kernel's scalar code.
#pragma once

#include "npu_model/calls.h"
#include "npu_model/operators/constants.h"

// The vendor's compiler has these built in, for floats too.
using std::abs, std::sqrt;

namespace npu_model::built_in {

// The empty packs make any min or max of the author's the better match.
template <class A, class B, class... None>
constexpr auto min(A a, B b, None...) -> decltype(a + b) {
    decltype(a + b) first = a, second = b;
    return second < first ? second : first;
}
template <class A, class B, class... None>
constexpr auto max(A a, B b, None...) -> decltype(a + b) {
    decltype(a + b) first = a, second = b;
    return first < second ? second : first;
}

}  // namespace npu_model::built_in

using namespace npu_model::built_in;

#define PRELOAD(length) ::AscendC::ICachePreLoad(length)

namespace AscendC {

constexpr uint32_t DivCeil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
constexpr uint32_t AlignUp(uint32_t a, uint32_t b) { return DivCeil(a, b) * b; }
constexpr uint32_t ConstCeil(uint32_t a, uint32_t b) { return DivCeil(a, b); }
constexpr uint32_t Ceil(uint32_t a, uint32_t b) { return DivCeil(a, b); }
constexpr int32_t CeilDivision(int32_t a, int32_t b) { return b ? (a + b - 1) / b : 0; }
template <class A, class B, class... None>
constexpr A CeilDiv(A a, B b, None...) {
    return b ? (a + b - 1) / b : 0;
}
template <class A, class B, class... None>
constexpr A CeilAlign(A a, B b, None...) {
    return AscendC::CeilDiv(a, b) * b;
}

template <class T>
constexpr float ToFloat(const T& value) {
    return static_cast<float>(value);
}
inline bfloat16_t ToBfloat16(const float& value) { return value; }
inline bfloat16_t Cast(const float& value) { return value; }
inline float Cast(const bfloat16_t& value) { return value; }

template <class From, class To, RoundMode kMode>
To ScalarCast(From given) {
    float value = given;
    if constexpr (std::is_same_v<To, half> && kMode == RoundMode::CAST_ODD) {
        half nearest = value;
        float back = nearest;
        if (back == value || value != value) return nearest;
        if (std::fabs(back) > std::fabs(value)) --nearest.bits;
        nearest.bits |= 1;
        return nearest;
    } else if constexpr (std::is_same_v<To, int32_t>) {
        double whole = kMode == RoundMode::CAST_FLOOR   ? std::floor(value)
                       : kMode == RoundMode::CAST_CEIL  ? std::ceil(value)
                       : kMode == RoundMode::CAST_ROUND ? std::round(value)
                       : kMode == RoundMode::CAST_RINT
                           ? std::nearbyint(value)
                           : (npu_model::refuse("a scalar Cast to int32_t in this mode"), 0);
        // It saturates, and NaN gives 0, as is documented for the vector Cast.
        return value != value ? 0 : std::fmax(INT32_MIN, std::fmin(whole, INT32_MAX));
    } else {
        npu_model::refuse("a scalar Cast between these types in this mode");
    }
}
template <class From, class To, RoundMode kMode>
To Cast(From value) {
    return ScalarCast<From, To, kMode>(value);
}

inline int64_t CountLeadingZero(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int64_t ScalarCountLeadingZero(uint64_t bits) { return CountLeadingZero(bits); }
inline int64_t CountBitsCntSameAsSignBit(int64_t bits) {
    return bits == 0 || bits == -1 ? -1 : __builtin_clrsbll(bits);
}
template <int kBit>
int64_t GetBitCount(uint64_t bits) {
    return __builtin_popcountll(kBit ? bits : ~bits);
}
template <int kBit>
int64_t ScalarGetCountOfValue(uint64_t bits) {
    return GetBitCount<kBit>(bits);
}
template <int kBit>
int64_t GetSFFValue(uint64_t bits) {
    return __builtin_ffsll(kBit ? bits : ~bits) - 1;
}
template <int kBit>
int64_t ScalarGetSFFValue(uint64_t bits) {
    return GetSFFValue<kBit>(bits);
}

template <class T>
uint64_t GetScalarBitcodeValue(T value) {
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof(T));
    return bits;
}

template <class T>
T ReadGmByPassDCache(T* address) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(address);
    T value;
    npu_model::read_element(tensor, &value, sizeof(T), false);
    return value;
}

template <class T>
void WriteGmByPassDCache(T* address, T value) {
    if (npu_model::chip().family == npu_model::Family::k310P) {
        npu_model::refuse("WriteGmByPassDCache on the 310P");
    }
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(address);
    npu_model::write_element(tensor, &value, sizeof(T), false);
}

enum class EngineType { AIC, AIV };

template <EngineType kEngine, auto kFunction, class... Arguments>
void Async(Arguments... arguments) {
    if (kEngine == EngineType::AIC ? ASCEND_IS_AIC : ASCEND_IS_AIV) kFunction(arguments...);
}

// Undocumented, but the vendor's own operators use it.
struct AscendCUtils {
    static constexpr int32_t GetC0Size() { return DEFAULT_C0_SIZE; }
    static constexpr int32_t GetC0Count(int32_t element_bytes) {
        return DEFAULT_C0_SIZE / element_bytes;
    }
    template <class T, bool kSets = true>
    static void SetMask(uint64_t high, uint64_t low) {
        if (kSets) SetVectorMask<T, MaskMode::NORMAL>(high, low);
    }
    template <class T, bool kSets = true>
    static void SetMask(int32_t count) {
        if (kSets) SetVectorMask<T, MaskMode::NORMAL>(count);
    }
    static void ResetMask() { AscendC::ResetMask(); }
    // 0 saturates, as the 310P does by default, and 1 overflows to infinity, as the others do.
    static void SetOverflow(uint64_t overflows) {
        bool is_310p = npu_model::chip().family == npu_model::Family::k310P;
        npu_model::core().has_other_overflow = (overflows != 0) == is_310p;
    }
};

}  // namespace AscendC
