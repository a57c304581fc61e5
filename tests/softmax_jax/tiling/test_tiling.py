import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_model import get_chip
from softmax_jax import KERNEL, Problem, default_tiling
from softmax_jax.tiling.host import check_tiling, library_tiling
from tests.softmax_jax.recorded import TYPES, chip_of, recorded

CHIP = get_chip("950PR")
LONG = Problem((4, 8192, 128), 1, "float32")


def recorded_tiling(case):
    problem = Problem(case["shape"], case["axis"], *TYPES[case["dtype"]], case["batch_invariant"])
    return default_tiling(problem, chip_of(case), template=case["forced"] or "auto")


def test_every_recorded_tiling_field_for_field():
    accepted = [case for case in recorded("tiling_cases") if case["key"]]
    assert len(accepted) == 596
    for case in accepted:
        tiling = recorded_tiling(case)
        assert (tiling.key, tiling.block_dim) == (case["key"], case["block_dim"]), case
        assert list(tiling.vendor_fields().items()) == list(case["fields"].items()), case


def test_what_the_vendor_refuses_is_refused():
    refused = [case for case in recorded("tiling_cases") if not case["key"]]
    for case, cause in zip(refused, ("is empty", "axis", "axis", "8 axes", "UB"), strict=True):
        with pytest.raises(ValueError, match=cause):
            recorded_tiling(case)


@pytest.mark.parametrize(
    ("dtype", "after", "largest", "templates"),
    [
        ("float32", 64, 198, ("ara_full_load", "ara_recompute")),
        ("bfloat16", 64, 123, ("ara_full_load", "ara_recompute")),
        ("float32", 1, 12616, ("ar_full_load", "ar_recompute")),
        ("float16", 1, 16384, ("ar_full_load", "ar_recompute")),
    ],
)
def test_where_a_full_load_stops_fitting(dtype, after, largest, templates):
    problems = (Problem((2, r, after), 1, dtype) for r in (largest, largest + 1))
    assert tuple(default_tiling(problem).template for problem in problems) == templates


def test_online_fields():
    fields = default_tiling(Problem((2, 700, 40), 1, "float16"), template="ara_online")
    assert (fields.key, fields.block_dim) == (None, 6)
    assert list(fields.vendor_fields().values()) == [700, 40, 6, 1, 6, 3, 16, 8, 128, 6, 60]


@pytest.mark.parametrize("kind", [int, np.int32])
def test_more_than_2_to_the_31_elements(kind):
    problem = Problem([kind(n) for n in (2**16, 2**20, 2**10)], 1, "float32")
    fields = default_tiling(problem).vendor_fields()
    assert (fields["tileA0Len"], fields["totalTiles"]) == (112, 10 * 2**16)
    assert (fields["binAddBasicBlockLoop"], fields["tilesPerCore"]) == (2**12, 10 * 2**10)
    assert default_tiling(Problem((3, 2**33), -1, "float16")).vendor_fields()["r"] == 2**33
    with pytest.raises(ValueError, match="shape may hold at most 281,474,976,710,656 values"):
        Problem([kind(10**7)] * 3, 1, "float32")


def test_the_default_leads_then_the_other_templates_then_other_sizes():
    problem = Problem((5000, 12), -1, "float32")
    listed = list(KERNEL.tilings(problem, CHIP))
    assert listed[0] == default_tiling(problem, CHIP)
    assert len({tiling.template for tiling in listed[:6]}) == 6
    assert all(t == default_tiling(problem, CHIP, template=t.template) for t in listed[:6])
    sizes = {(t.tile_len, t.bin_size) for t in KERNEL.tilings(LONG, CHIP)}
    assert {(8, 128), (120, 128), (128, 64), (32, 32)} <= sizes


@pytest.mark.parametrize("chip", ["310P3", "910B4", "A3"])
@pytest.mark.parametrize(
    ("shape", "template"),
    [
        ((3, 10), "ar_full_load"),
        ((2, 50257), "ar_recompute"),
        ((3, 21, 70), "ara_full_load"),
        ((3, 2100, 70), "ara_recompute"),
    ],
)
def test_other_chips_choose_among_the_templates_that_they_can_run(chip, shape, template):
    problem, chip = Problem(shape, 1, "float16"), get_chip(chip)
    listed = [t.template for t in KERNEL.tilings(problem, chip)]
    assert listed[0] == "ara_recompute"
    assert library_tiling(problem, chip).template == template
    assert {template, "ara_online"} <= set(listed)
    assert "ar_small_r" not in listed


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(1, 20) | st.integers(1, 70000), min_size=1, max_size=3),
    axis=st.sampled_from([0, -1]),
    types=st.sampled_from(list(TYPES.values())),
    chip=st.sampled_from(["950PR", "310P3", "910B2"]),
)
def test_every_listed_tiling_is_legal_and_listed_once(shape, axis, types, chip):
    problem, chip = Problem(shape, axis, *types), get_chip(chip)
    listed = list(KERNEL.tilings(problem, chip))
    assert len(set(listed)) == len(listed)
    for tiling in listed:
        check_tiling(problem, tiling, chip)
        assert tiling.ub_bytes <= chip.ub_bytes
        assert tiling.work_items - (tiling.block_dim - 1) * tiling.items_per_core > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bin_size": 129}, "bin_size of ara_recompute must be from 1 to 128; got 129"),
        ({"tile_len": 12}, "multiple of 8; got 12"),
        ({"tile_len": 128}, r"needs \d+ bytes of UB"),
        ({"cores": 65}, "at most the 950PR's 64"),
        ({"r": 4096}, "tiling.r must be 8192"),
        ({"template": "ar_recompute"}, "needs the last axis"),
        ({"template": "ara_full_load"}, "bytes of UB.*use ara_recompute"),
        ({"template": "online"}, "template must be one of"),
    ],
)
def test_a_bad_tiling_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        check_tiling(LONG, dataclasses.replace(default_tiling(LONG), **changes), CHIP)
