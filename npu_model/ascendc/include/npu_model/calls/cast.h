// Conversions between types, and their scale.
#pragma once

#include "npu_model/calls/arithmetic.h"

namespace AscendC {

enum class RoundMode : uint8_t {
    CAST_NONE,
    CAST_RINT,
    CAST_FLOOR,
    CAST_CEIL,
    CAST_ROUND,
    CAST_TRUNC,
    CAST_ODD,
    CAST_HYBRID
};

struct VdeqInfo {
    float vdeqScale[16] = {};
    int16_t vdeqOffset[16] = {};
    bool vdeqSignMode[16] = {};

    VdeqInfo() = default;
    VdeqInfo(const float scales[16], const int16_t offsets[16], const bool signs[16]) {
        std::memcpy(vdeqScale, scales, sizeof vdeqScale);
        std::memcpy(vdeqOffset, offsets, sizeof vdeqOffset);
        std::memcpy(vdeqSignMode, signs, sizeof vdeqSignMode);
    }
};

}  // namespace AscendC

namespace npu_model::calls {

template <class T>
Operand in_bytes_if_int4(const AscendC::LocalTensor<T>& tensor) {
    return std::is_same_v<T, int4b_t> ? Operand(tensor).as(ElementType::kInt8) : Operand(tensor);
}

inline void cast(const Operand& dst, const Operand& a, AscendC::RoundMode mode, bool is_int4,
                 const Lanes& lanes) {
    constexpr const char* kModes[] = {"none", "rint", "floor", "ceil", "round", "trunc", "odd"};
    if (mode >= AscendC::RoundMode::CAST_HYBRID) refuse("Cast with CAST_HYBRID");
    Record record("cast");
    record.tensor("dst", dst).tensor("a", a).text("round_mode", kModes[static_cast<int>(mode)]);
    lanes.emit(record.flag("int4", is_int4), widest(dst, a));
}

inline void cast_dequant(const Operand& dst, const Operand& a, const Lanes& lanes) {
    if (a.type != ElementType::kInt32) refuse("CastDequant from int16_t");
    cast(dst, a, AscendC::RoundMode::CAST_NONE, false, lanes);
}

}  // namespace npu_model::calls

namespace AscendC {

template <class T, class U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& mode,
          const uint32_t count) {
    using npu_model::calls::in_bytes_if_int4;
    npu_model::calls::cast(in_bytes_if_int4(dst), in_bytes_if_int4(src), mode,
                           std::is_same_v<T, int4b_t> || std::is_same_v<U, int4b_t>,
                           npu_model::calls::Lanes(count));
}

template <class T, class U, bool kSetsMask = true>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& mode,
          NPU_MODEL_REPEATS(UnaryRepeatParams)) {
    using npu_model::calls::in_bytes_if_int4;
    npu_model::calls::cast(in_bytes_if_int4(dst), in_bytes_if_int4(src), mode,
                           std::is_same_v<T, int4b_t> || std::is_same_v<U, int4b_t>,
                           NPU_MODEL_LANES);
}

#define NPU_MODEL_DEQUANT(Name)                                                             \
    template <class T, class U, bool kByLane = true, bool kHalfBlock = true>                \
    void Name(const LocalTensor<T>& dst, const LocalTensor<U>& src, const uint32_t count) { \
        npu_model::calls::cast_dequant(dst, src, npu_model::calls::Lanes(count));           \
    }                                                                                       \
    template <class T, class U, bool kSetsMask = true, bool kByLane = true,                 \
              bool kHalfBlock = true>                                                       \
    void Name(const LocalTensor<T>& dst, const LocalTensor<U>& src,                         \
              NPU_MODEL_REPEATS(UnaryRepeatParams)) {                                       \
        npu_model::calls::cast_dequant(dst, src, NPU_MODEL_LANES);                          \
    }
NPU_MODEL_DEQUANT(CastDequant)
NPU_MODEL_DEQUANT(CastDeq)
#undef NPU_MODEL_DEQUANT

inline void SetDeqScale(half scale) {
    npu_model::Record("set_deq_scale").scalar("scale", scale).emit();
}

inline void SetDeqScale(float, int16_t, bool) { npu_model::refuse("SetDeqScale with an offset"); }

template <class T>
void SetDeqScale(const LocalTensor<T>&, const VdeqInfo&) {
    npu_model::refuse("SetDeqScale with a VdeqInfo");
}

}  // namespace AscendC
