// Mmad and its settings.
#pragma once

#include "npu_model/calls/load.h"

namespace AscendC {

enum class HF32Mode { DISABLE, ENABLE };
enum class HF32TransMode { NEAREST_EVEN, NEAREST_ZERO };

struct MmadParams {
    using Size = npu_model::Field<uint16_t>;

    Size m, n, k;
    bool isBias = false;
    int32_t fmOffset = 0;
    bool enSsparse = false, enWinogradA = false, enWinogradB = false;
    npu_model::Field<uint8_t> unitFlag;
    bool kDirectionAlign = false, cmatrixSource = false, cmatrixInitVal = true;
    bool disableGemv = false;

    constexpr MmadParams() = default;
    constexpr MmadParams(Size rows, Size columns, Size depth, npu_model::Field<uint8_t> unit_flag,
                         bool from_bias_table, bool from_zero)
        : m(rows),
          n(columns),
          k(depth),
          unitFlag(unit_flag),
          cmatrixSource(from_bias_table),
          cmatrixInitVal(from_zero) {}
    constexpr MmadParams(Size rows, Size columns, Size depth, bool adds, int32_t offset,
                         bool sparse, bool winograd_a, bool winograd_b)
        : m(rows),
          n(columns),
          k(depth),
          isBias(adds),
          fmOffset(offset),
          enSsparse(sparse),
          enWinogradA(winograd_a),
          enWinogradB(winograd_b) {}
};

}  // namespace AscendC

namespace npu_model::calls {

// The vendor's pages disagree on the other mode, so `Arithmetic.hf32_rounding` decides that.
struct Hf32Rounding {
    bool ties_even = false;
};

// Where a sum starts from: null for zeros, `c` itself, or a bias.
inline const Operand* start_of_sum(const Operand& c, const Operand* bias,
                                   const AscendC::MmadParams& given) {
    if (bias) {
        if (given.cmatrixInitVal) refuse("Mmad with a bias and cmatrixInitVal = true");
        if (bias->memory() != Hardware::L0C) return bias;
        if (bias->local.address != c.local.address) refuse("Mmad with a bias elsewhere in L0C");
        return &c;
    }
    if (given.cmatrixInitVal && !given.isBias) return nullptr;
    if (!given.cmatrixSource) return &c;
    const Operand& table = per_core<BiasTableStart>().tensor;
    if (table.local.buffer < 0) fail("Mmad has cmatrixSource, but nothing filled the bias table");
    return &table;
}

inline void mmad(const Operand& c, const Operand& a, const Operand& b, const Operand* bias,
                 bool is_int4, const AscendC::MmadParams& given) {
    if (!core().has_cube) return;
    if (on(Family::k310P) &&
        (given.fmOffset || given.enSsparse || given.enWinogradA || given.enWinogradB)) {
        refuse("Mmad with fmOffset, enSsparse or Winograd");
    }
    const Operand* start = start_of_sum(c, bias, given);
    Record record("mmad");
    record.tensor("c", c).tensor("a", a).tensor("b", b).flag("init", start != &c);
    if (start && start != &c) record.tensor("bias", start->as(c.type));
    record.number("m", given.m).number("n", given.n).number("k", given.k);
    record.number("unit_flag", given.unitFlag).flag("int4", is_int4);
    record.flag("disable_gemv", given.disableGemv && on(Family::k950));
    record.flag("k_direction_align", given.kDirectionAlign && a.type == ElementType::kFloat32);
    record.flag("hf32_ties_even", per_core<Hf32Rounding>().ties_even).emit();
}

}  // namespace npu_model::calls

namespace AscendC {

template <class T, class U, class S>
void Mmad(const LocalTensor<T>& c, const LocalTensor<U>& a, const LocalTensor<S>& b,
          const MmadParams& params) {
    using npu_model::calls::cube_operand;
    npu_model::calls::mmad(c, cube_operand(a), cube_operand(b), nullptr, std::is_same_v<U, int4b_t>,
                           params);
}

template <class T, class U, class S, class V>
void Mmad(const LocalTensor<T>& c, const LocalTensor<U>& a, const LocalTensor<S>& b,
          const LocalTensor<V>& bias, const MmadParams& params) {
    using npu_model::calls::cube_operand;
    npu_model::Operand start = bias;
    npu_model::calls::mmad(c, cube_operand(a), cube_operand(b), &start, std::is_same_v<U, int4b_t>,
                           params);
}

template <class T = int32_t, class U = int8_t>
void MmadWithSparse(const LocalTensor<T>&, const LocalTensor<U>&, const LocalTensor<U>&,
                    const MmadParams&) {
    npu_model::refuse("MmadWithSparse");
}

// Each block is one row of 16 values, which fills a fractal.
template <class T, class U>
void BroadCastVecToMM(const LocalTensor<T>& dst, const LocalTensor<U>& src, const int32_t bursts,
                      npu_model::Field<uint8_t> blocks, npu_model::Field<uint8_t> src_gap,
                      npu_model::Field<uint8_t> dst_gap) {
    for (int32_t n = 0; n < bursts; ++n) {
        npu_model::Record("broadcast_vec_to_mm")
            .tensor("c", dst[n * (blocks + dst_gap) * 256])
            .tensor("bias", src[n * (blocks * 16 + src_gap * 32 / sizeof(U))])
            .number("m", 16)
            .number("n", blocks * 16)
            .emit();
    }
}

inline void SetHF32Mode(bool enables) {
    npu_model::Record("set_hf32_mode").flag("enable", enables).emit();
}

inline void SetHF32Mode(HF32Mode mode) { SetHF32Mode(mode == HF32Mode::ENABLE); }

inline void SetHF32TransMode(bool to_zero) {
    npu_model::per_core<npu_model::calls::Hf32Rounding>().ties_even = !to_zero;
}

inline void SetHF32TransMode(HF32TransMode mode) {
    SetHF32TransMode(mode == HF32TransMode::NEAREST_ZERO);
}

inline void SetMMLayoutTransform(bool row_major) {
    npu_model::Record("set_mm_layout_transform").flag("row_major", row_major).emit();
}

inline void SetMMRowMajor() { SetMMLayoutTransform(true); }
inline void SetMMColumnMajor() { SetMMLayoutTransform(false); }

}  // namespace AscendC
