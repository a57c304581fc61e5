import numpy as np
import pytest

from npu_model import get_chip
from npu_model.chips import chip_names
from npu_model.chips.chip import BASES


@pytest.mark.parametrize("name", chip_names())
def test_every_constant_says_what_it_rests_on(name):
    for constant in get_chip(name).constants:
        assert constant.basis in BASES, constant
        assert len(constant.source) > 3, constant


@pytest.mark.parametrize(
    ("name", "cores", "ub_kib", "peak_tflops"),
    [
        ("310P3", (8, 8), 256, 69.5),
        ("310P1", (10, 10), 256, 86.8),
        ("910B1", (24, 48), 192, 363.7),
        ("910B2", (24, 48), 192, 353.9),
        ("910B3", (20, 40), 192, 294.9),
        ("910B4", (20, 40), 192, 270.3),  # at the 1650 MHz of its profiles
        ("A3", (24, 48), 192, 363.7),
        ("950PR", (32, 64), 248, 432.5),
    ],
)
def test_cores_memory_and_peak(name, cores, ub_kib, peak_tflops):
    chip = get_chip(name)
    assert (chip.cube_cores, chip.vector_cores, chip.ub_bytes) == (*cores, ub_kib * 1024)
    assert chip.cube_cores * 8192 * chip.clock_mhz / 1e6 == pytest.approx(peak_tflops, abs=0.06)


def test_each_family_rounds_in_its_own_way():
    old, a2, new = (get_chip(name).arithmetic for name in ("310P3", "910B3", "950PR"))
    assert [float(ar.round_to(1e6, "float16")) for ar in (old, a2)] == [65504, np.inf]
    tiny = np.float32(2e-38)
    assert [bool(np.asarray(ar.mul(tiny, 0.25)).view(np.int32)) for ar in (old, a2)] == [
        False,
        True,
    ]
    assert (a2.fused_multiply_add, new.fused_multiply_add) == (False, True)


def test_paths_differ_by_family():
    pipes = [get_chip(name).copy_pipe("L0C", "UB") for name in ("310P3", "910B3", "950PR")]
    assert pipes == ["V", None, "FIX"]


def test_names_are_forgiving_and_overrides_leave_the_original_alone():
    assert get_chip("ascend910b3") == get_chip("A2") == get_chip("910B3")
    small = get_chip("910B3", ub_bytes=1024, vector_cores=6)
    assert (small.ub_bytes, small.vector_cores, small.cube_cores) == (1024, 6, 20)
    assert small.to_dict()["constants"]["ub_bytes"]["basis"] == "override"
    assert len({small, get_chip("910B3")}) == 2


@pytest.mark.parametrize(
    ("name", "overrides", "error", "message"),
    [
        ("911", {}, ValueError, "unknown chip '911'; use one of 310P3"),
        (None, {}, TypeError, "chip must be a name"),
        ("310P3", {"ub_byte": 1}, ValueError, "did you mean ub_bytes"),
        ("310P3", {"cube_cores": 0}, ValueError, "cube_cores must be from 1"),
        ("310P3", {"clock_mhz": float("nan")}, ValueError, "finite and above 0"),
        ("310P3", {"clock_mhz": "fast"}, TypeError, "must be a number"),
    ],
)
def test_bad_chips_are_refused(name, overrides, error, message):
    with pytest.raises(error, match=message):
        get_chip(name, **overrides)
