"""The vendor's include names, the scalar helpers, and what is declared only to be refused."""

import numpy as np
import pytest

from npu_model import ascendc
from npu_model.ascendc.operators import tiling_data
from npu_model.ascendc.operators.survey import Survey
from npu_model.ascendc.operators.text import integer
from npu_model.chips import get_chip

HELPERS = """
#include "kernel_operator_intf.h"
#include "lib/math/kernel_operator_erf_intf.h"
#include "tiling/platform/platform_ascendc.h"
using namespace AscendC;
template <class T> T max(T a, T b) { return -1; }
__global__ __aicore__ void div(GM_ADDR out, int refused) {
    if (refused) SetCtrlSpr<60, 60>(1);
    uint64_t ub, l1, l0c;
    using platform_ascendc::CoreMemType;
    auto* platform = platform_ascendc::PlatformAscendCManager::GetInstance();
    platform->GetCoreMemSize(CoreMemType::UB, ub);
    platform->GetCoreMemSize(CoreMemType::L1, l1);
    platform->GetCoreMemSize(CoreMemType::L0_C, l0c);
    const double values[] = {
        abs(-1.5f), min(2, 0.5f), max(1, 2), DivCeil(33, 32), AlignUp(33, 32),
        ScalarCast<float, int32_t, RoundMode::CAST_ROUND>(2.5f),
        ScalarCast<float, int32_t, RoundMode::CAST_RINT>(2.5f),
        ScalarCast<float, int32_t, RoundMode::CAST_FLOOR>(-2.5f),
        ScalarCast<float, half, RoundMode::CAST_ODD>(2048.5f),
        ScalarCast<float, half, RoundMode::CAST_ODD>(2051.5f),
        ToFloat(ToBfloat16(3.14159f)),
        CountLeadingZero(0x0100000000000020), CountBitsCntSameAsSignBit(0x0100000000000020),
        GetSFFValue<1>(0x1000000000000100), GetSFFValue<0>(~0ULL), GetBitCount<0>(7),
        ub, ub == TOTAL_UB_SIZE && l1 == TOTAL_L1_SIZE && l0c == TOTAL_L0C_SIZE,
        MakeLayout(MakeShape(3, 4, 5), MakeStride(20, 5, 1))(MakeCoord(1, 2, 3)),
        Crd2Idx(MakeCoord(11, 12), MakeShape(MakeShape(2, 4), MakeShape(3, 5)),
                MakeStride(MakeStride(3, 6), MakeStride(1, 24)))};
    GlobalTensor<float> gm;
    gm.SetGlobalBuffer((__gm__ float*)out);
    for (int i = 0; i < 20; ++i) gm.SetValue(i, values[i]);
}
"""


def loaded(tmp_path, text, **options):
    (tmp_path / "k.cpp").write_text(text)
    return ascendc.load(tmp_path / "k.cpp", **options)


@pytest.mark.parametrize("chip", ["910B3", pytest.param("310P", marks=pytest.mark.slow)])
def test_scalar_helpers_and_a_call_that_is_refused_only_when_reached(tmp_path, chip):
    source, out = loaded(tmp_path, HELPERS, chip=chip), ascendc.empty(20, "float32")
    ub = 196352 if chip == "910B3" else get_chip(chip).ub_bytes
    # The counts of bits, the bfloat16 and the layouts are the examples of the vendor's manual.
    wanted = [1.5, 0.5, -1, 2, 64, 3, 2, -3, 2050, 2050, 3.140625, 7, 6, 8, -1, 61, ub, 1, 33, 129]
    np.testing.assert_array_equal(source.launch({"out": out, "refused": 0}).outputs["out"], wanted)
    with pytest.raises(ascendc.NotModelledError, match=r"k.cpp:8: SetCtrlSpr is not modelled"):
        source.launch({"out": out, "refused": 1})


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ('#include "catlass/gemm/block/block_mmad.hpp"', "CATLASS"),
        ('#include "atvoss/elewise/elewise_sch.h"', "ATVOSS"),
        ('#include "lib/hccl/hccl.h"', "HCCL"),
        ("AscendC::Reg::RegTensor<float> r;", "the register API"),
        ("__simt_vf__ void f();", "SIMT"),
    ],
)
def test_other_ways_of_programming_are_refused_by_name(tmp_path, line, name):
    with pytest.raises(ascendc.NotModelledError, match=rf"^k.cpp:2: {name}.* is not modelled"):
        loaded(tmp_path, f"\n{line}\n").check_syntax()


@pytest.mark.parametrize(
    ("configs", "after", "chips"),
    [
        ('AddConfig("a", c).AddConfig("b")', "", ["a", "b"]),
        ('AddConfig("a")', "REGISTER_OP_AICORE_CONFIG(Op, b, f)", ["a", "b"]),
        ('AddConfig("a").AddConfig(soc)', "", []),
    ],
)
def test_an_operators_chips_are_read_from_text_only_if_all_are_there(configs, after, chips):
    host = f"class Op {{ Op() {{ AICore().{configs}; }} }}; OP_ADD(Op); {after}"
    assert Survey("op", "", host, None).chips() == chips


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_overloads_the_template_is_built_if_its_arguments_are_declared(order):
    both = "".join(["template <int n> __global__ void k() {}", "__global__ void k() {}"][::order])
    keys = "ASCENDC_TPL_ARGS_DECL(K, ASCENDC_TPL_BOOL_DECL(n, 0, 1));"
    assert Survey("k", keys + both, "", None).type_parameters() == [False]
    assert Survey("k", both, "", None).type_parameters() == []


def test_the_kernel_gets_the_hosts_structs_with_their_sizes_worked_out():
    host = """
        namespace a { constexpr int32_t ROWS = 4, UNUSED = 1; const size_t CELLS = ROWS * 2U; }
        BEGIN_TILING_DATA_DEF(Inner) TILING_DATA_FIELD_DEF(uint8_t, flag); END_TILING_DATA_DEF;
        BEGIN_TILING_DATA_DEF(Outer)
            TILING_DATA_FIELD_DEF_ARR(int16_t, a::CELLS, cells)
            TILING_DATA_FIELD_DEF_STRUCT(optiling::Inner, inner);
        END_TILING_DATA_DEF
        constexpr int ROWS = 99;"""
    assert tiling_data.definitions(host, ["Outer"]).splitlines() == [
        "struct alignas(8) Inner { uint8_t flag; };",
        "struct alignas(8) Outer { int16_t cells[((4) * 2U)]; alignas(8) Inner inner; };",
    ]


@pytest.mark.parametrize(
    ("text", "value"),
    [("0x10UL", 16), ("(1000 + (2))", 1002), ("C_DT_BF16", 27), ("N", 3), ("f(1)", None)],
)
def test_only_plain_constants_are_read_from_text(text, value):
    assert integer(text, "constexpr uint64_t N{3};") == value
