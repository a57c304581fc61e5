import functools

import numpy as np
import pytest

from npu_model import ascendc, check
from tests.npu_model.ascendc.library import harness, lanewise, moves, rows
from tests.npu_model.ascendc.library.harness import BF16, F16, F32

_SHORT, _UNEVEN, _LONG = (19, 48, 41), (11, 208, 203), (3, 2200, 2200)
_BY_ROWS = (rows.softmax_cases, rows.norm_cases, rows.reduction_cases)


def _labelled(**groups):
    return {f"{name} ({label})": c for label, group in groups.items() for name, c in group.items()}


def _by_rows(dtype, shape):
    return {name: case for make in _BY_ROWS for name, case in make(dtype, *shape).items()}


# A suite is one kernel. The first has the calls that most kernels use.
_COMMON = ("Sigmoid", "Tanh", "Power", "Floor", "Log", "Sin", "Gelu", "Sigmoid in place")
_FLOAT = lanewise.lanewise_cases(F32)
SUITES = {
    "common": _labelled(
        float={name: _FLOAT[name] for name in _COMMON}
        | rows.softmax_cases(F32, *_UNEVEN)
        | moves.broadcast_cases(F32)
    ),
    "functions": _labelled(
        float=_FLOAT, half=lanewise.lanewise_cases(F16), int=lanewise.integer_cases()
    ),
    "rows": _labelled(
        float=_by_rows(F32, _UNEVEN), half=_by_rows(F16, _SHORT), long=_by_rows(F32, _LONG)
    ),
    "moves": _labelled(
        float=moves.broadcast_cases(F32) | moves.selection_cases(F32),
        half=moves.broadcast_cases(F16)
        | moves.selection_cases(F16)
        | moves.layout_cases()
        | moves.quantisation_cases(F16),
        int8=moves.broadcast_cases(np.int8),
    ),
    "A2": _labelled(
        A2=rows.top_k_cases()
        | rows.masked_row_cases()
        | rows.shifted_softmax_cases()
        | moves.format_cases()
        | moves.quantisation_cases(BF16)
    ),
}
RUNS = [
    ("common", "910B3"),
    ("A2", "910B3"),
    *((suite, chip) for suite in ("functions", "rows", "moves") for chip in ("910B3", "310P3")),
    ("common", "950PR"),
]


def _marks(suite, chip):
    return [pytest.mark.slow] * ((suite, chip) != RUNS[0])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return functools.cache(
        lambda suite, chip: harness.run_cases(SUITES[suite], chip, tmp_path_factory.mktemp("cases"))
    )


@pytest.mark.parametrize(
    ("suite", "chip", "name"),
    [pytest.param(*each, name, marks=_marks(*each)) for each in RUNS for name in SUITES[each[0]]],
)
def test_a_call_agrees_with_numpy(run, suite, chip, name):
    harness.assert_agrees(SUITES[suite][name], run(suite, chip)[1][name])


@pytest.mark.parametrize(
    ("suite", "chip"), [pytest.param(*each, marks=_marks(*each)) for each in RUNS]
)
def test_the_calls_need_no_help_from_the_compilers_barriers(run, suite, chip):
    launch, _ = run(suite, chip)
    assert not launch.hazards
    assert not check(launch.program, auto_sync=False)


def test_the_report_says_which_calls_are_approximate(run):
    launch, _ = run(*RUNS[0])
    assert {"Sigmoid", "SoftMax", "Broadcast"} <= set(launch.approximate)
    assert "approximate" in str(launch)
    assert launch.estimate.time_us > 0


_SOURCE = """
#include "kernel_operator.h"
using namespace AscendC;
__global__ __vector__ void misuse(GM_ADDR out, int which) {
    TPipe pipe;
    TBuf<> buffer, rest;
    pipe.InitBuffer(buffer, 4096);
    auto x = buffer.Get<float>(), y = x[512];
    GlobalTensor<float> gm;
    gm.SetGlobalBuffer((float*)out);
    static constexpr SinConfig reduction{SinAlgo::RADIAN_REDUCTION};
    uint32_t to[] = {4, 8}, from[] = {2, 8};
    SoftMaxShapeInfo odd{2, 12, 2, 12};
    if (which == 0) Lgamma(y, x, 64);
    if (which == 1) Sin<float, false, reduction>(y, x, 64);
    if (which == 2) SoftMax<float, false, false, true>(y, y, y, x, SoftMaxTiling(), odd);
    if (which == 3) Sigmoid(y.ReinterpretCast<int32_t>(), x.ReinterpretCast<int32_t>(), 64);
    if (which == 4) pipe.InitBuffer(rest, 188 * 1024), Sin(y, x, 64);
    if (which == 5) SoftMax(y, x, SoftMaxTiling(), odd);
    if (which == 6) Broadcast<float, 2, 0>(y, x, to, from);
    if (which == 7) DataCopy(x, gm, 64), Sigmoid(y, x, 64);
    if (which == 8) Fill(gm, 99, 2.5f);
}
"""


@pytest.fixture(scope="module")
def misuse(tmp_path_factory):
    path = tmp_path_factory.mktemp("misuse") / "misuse.asc"
    path.write_text(_SOURCE)
    source = ascendc.load(path)
    return lambda which: source.launch({"out": np.zeros(100, F32), "which": which})


@pytest.mark.parametrize(
    ("which", "error", "message"),
    [
        (0, ascendc.NotModelledError, "Lgamma is not modelled"),
        (1, ascendc.NotModelledError, "Sin with another algo"),
        (2, ascendc.NotModelledError, "SoftMax with isDataFormatNZ"),
        (3, ascendc.NotModelledError, "Sigmoid of int32_t"),
        (4, ascendc.NotModelledError, r"Sin with under \d+ bytes of temporary space"),
        (5, ascendc.KernelError, "srcK to be a multiple of 8 elements.*got 12"),
        (6, ascendc.KernelError, "cannot turn 2 x 8 into 4 x 8"),
    ],
)
def test_what_is_not_modelled_or_wrong_is_named_with_its_line(misuse, which, error, message):
    with pytest.raises(error, match=rf"misuse.asc:{14 + which}: .*{message}"):
        misuse(which)


def test_a_missing_flag_before_a_library_call_is_found_at_its_line(misuse):
    race, *_ = misuse(7).hazards
    assert race.kind == "read-after-write"
    assert "Sigmoid at misuse.asc:21" in str(race)


def test_fill_writes_just_its_elements(misuse):
    launch = misuse(8)
    assert launch.outputs["out"].tolist() == [2.5] * 99 + [0]
    assert not launch.hazards


_FULL_UB = """
#include "kernel_operator.h"
using namespace AscendC;
__global__ __aicore__ void spread(bool by_brcb) {
    LocalTensor<float> x(TPosition::VECCALC, 0, 8), y(TPosition::VECCALC, TOTAL_UB_SIZE - 256, 64);
    LocalTensor<uint8_t> scratch(TPosition::VECCALC, 1024, 1024);
    uint32_t to[] = {8, 8}, from[] = {8, 1};
    by_brcb ? Brcb(y, x, 1, {1, 8}) : Broadcast<float, 2, 1>(y, x, to, from, scratch);
}
"""


@pytest.mark.slow
def test_only_the_kernels_own_brcb_reserves_the_end_of_ub(tmp_path):
    (tmp_path / "spread.asc").write_text(_FULL_UB)
    source = ascendc.load(tmp_path / "spread.asc", chip="310P3")
    kinds = [[each.kind for each in source.launch({"by_brcb": n}).hazards] for n in (0, 1)]
    assert kinds == [[], ["over-capacity"]]
