import numpy as np
import pytest

from npu_model import ascendc, check
from tests.npu_model.ascendc.matmul_cases import (
    A2,
    CALLBACK,
    COMMON,
    SET,
    WHOLE,
    Case,
    run_case,
    write_source,
)

_BY_TILES = SET + "while (mm.Iterate()) mm.GetTensorC(c, 0, true);"
MISUSES = {
    "unknown_order": Case("t.stepN = 2; mm.Init(&t);" + _BY_TILES),
    "padded": Case(config="c.enableStaticPadZeros = true"),
    "saturating": Case("AscendCUtils::SetOverflow(0);" + WHOLE),
    "no_factors": Case("mm.IterateAll(c);"),
    "not_transposable": Case(SET + "mm.SetTensorB(b, true); mm.IterateAll(c);"),
    "not_awaited": Case(
        SET + "mm.IterateAll<false>(c); DataCopy(in_ub<float>(64), c, 64);", mixed=True
    ),
    "preloaded": Case(WHOLE, config="c = CFG_MDL; c.doMTE2Preload = 1"),
}
# L1 has room for five of its six steps along K.
_DEEP = Case(
    "if (t.stepKa != 4) Trap();" + WHOLE,
    shape=(128, 256, 384),
    tiling="api.SetFixSplit(128, 256, 64);",
)
QUICK = {name: COMMON[name] for name in ("plain", "to_ub")} | MISUSES | {"whole_lines": _DEEP}
SOURCES = {"quick": QUICK, "common": COMMON, "A2": A2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    paths = {
        key: write_source(cases, tmp_path_factory.mktemp(key), CALLBACK)
        for key, cases in SOURCES.items()
    }
    return lambda key, name, chip="910B3": run_case(paths[key], name, SOURCES[key][name], chip)


@pytest.mark.parametrize(
    ("key", "name", "chip"),
    [
        ("quick", "plain", "910B3"),
        ("quick", "to_ub", "910B3"),
        pytest.param("quick", "whole_lines", "910B3", marks=pytest.mark.slow),
        *(
            pytest.param(key, name, chip, marks=pytest.mark.slow)
            for key, chips in (("common", ("910B3", "310P3")), ("A2", ("910B3",)))
            for chip in chips
            for name in SOURCES[key]
        ),
    ],
)
def test_the_result_is_numpys_and_has_no_hazard(run, key, name, chip):
    launch, expected = run(key, name, chip)
    np.testing.assert_array_equal(launch.outputs["c_"], expected)
    assert not launch.hazards
    assert not check(launch.program, auto_sync=False)
    assert "Matmul" in launch.approximate


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("unknown_order", ascendc.NotModelledError, "order of Matmul's tiles with stepN above 1"),
        ("padded", ascendc.NotModelledError, "Matmul with enableStaticPadZeros"),
        ("saturating", ascendc.NotModelledError, "a call after SetOverflow"),
        ("no_factors", ascendc.KernelError, "needs SetTensorA and SetTensorB"),
    ],
)
def test_what_is_not_modelled_or_wrong_is_named(run, name, error, message):
    with pytest.raises(error, match=rf"matmuls.asc:\d+: .*{message}"):
        run("quick", name)


@pytest.mark.parametrize(
    ("name", "kind", "severity"),
    [("not_transposable", "unsupported", "warning"), ("not_awaited", "read-after-write", "error")],
)
def test_a_misuse_is_a_finding(run, name, kind, severity):
    launch, _ = run("quick", name)
    assert (kind, severity) in {(hazard.kind, hazard.severity) for hazard in launch.hazards}


def test_the_report_names_an_option_that_is_not_timed(run):
    launch, expected = run("quick", "preloaded")
    np.testing.assert_array_equal(launch.outputs["c_"], expected)
    assert "Matmul without its doMTE2Preload" in launch.approximate
