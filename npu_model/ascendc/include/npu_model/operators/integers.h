// The integer helpers of Ops::Base, which kernels and host code share.
#pragma once

#include <cstdint>

namespace Ops::Base {

template <class T>
constexpr T FloorDiv(T x, T y) {
    return y == 0 ? x : x / y;
}
template <class T>
constexpr T CeilDiv(T x, T y) {
    return y == 0 ? x : x / y + (x % y != 0 && (x > 0) == (y > 0));
}
template <class T>
constexpr T FloorAlign(T x, T unit) {
    return unit == 0 ? 0 : x / unit * unit;
}
template <class T>
constexpr T CeilAlign(T x, T unit) {
    return CeilDiv(x, unit) * unit;
}

// Host code passes its context, and kernels nothing.
constexpr uint32_t GetUbBlockSize(const void* = nullptr) { return 32; }
constexpr uint32_t GetVRegSize(const void* = nullptr) { return 256; }
constexpr uint32_t GetCacheLineSize(const void* = nullptr) { return 256; }

}  // namespace Ops::Base
