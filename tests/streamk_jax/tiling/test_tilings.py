import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_model.chips import get_chip
from streamk_jax import SCHEDULERS, Problem, Tiling, default_tiling, host_tiling, schedule
from streamk_jax.tiling.tiles import buffer_bytes, check_tiling
from streamk_jax.tiling.tuning import tilings
from tests.streamk_jax.recorded import recorded

SIZES = st.integers(0, 600) | st.integers(0, 9000) | st.integers(1, 24).map(lambda x: 256 * x)
PROBLEMS = st.builds(
    Problem,
    SIZES,
    SIZES,
    st.integers(0, 300) | st.integers(2000, 70000),
    st.sampled_from(["float16", "bfloat16", "float32"]),
    *[st.booleans()] * 5,
    st.none() | st.integers(0, 5),
)


@pytest.mark.parametrize(("group", "count"), [("vendor_tests", 32), ("generated", 1000)])
def test_host_tiling_is_the_vendors(group, count):
    cases = recorded("tiling_cases")[group]
    assert len(cases) == count
    for case in cases:
        sizes = dict(case["input"])
        chip = get_chip("950PR", cube_cores=sizes.pop("cores"))
        expected = case["expect"] and Tiling(chip.cube_cores, **case["expect"])
        assert host_tiling(Problem(**sizes), chip) == expected, case["input"]
        assert expected is None or default_tiling(Problem(**sizes), chip) == expected


@pytest.mark.parametrize("chip", ["910B3", "310P3", get_chip("950PR", vector_cores=56)])
def test_the_host_declines_on_other_chips(chip):
    assert host_tiling(Problem(256, 256, 16384, "float16"), chip) is None


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(PROBLEMS, st.sampled_from(["950PR", "910B3", "310P3"]), st.integers(1, 40))
def test_every_scheduler_gets_a_sound_tiling_that_can_be_double_buffered(problem, name, cores):
    chip = get_chip(name, cube_cores=cores)
    if name == "310P3":
        problem = dataclasses.replace(problem, dtype="float16")
    found = list(tilings(problem, chip))
    assert found[0] == default_tiling(problem, chip)
    assert sorted(tiling.scheduler for tiling in found[:5]) == sorted(SCHEDULERS)
    assert len(set(found)) == len(found)
    for tiling in found[:5] + found[5 :: 1 + len(found) // 20]:
        check_tiling(problem, tiling, chip)
        items = schedule(problem.m, problem.n, problem.k, tiling=tiling, batch=problem.batch).table
        volume = problem.batches * problem.m * problem.n * problem.k
        assert (items.rows * items.cols * items.k_len).sum() == volume
        needs = buffer_bytes(tiling, problem.element_bytes)
        assert all(2 * needs[memory] <= chip.capacity(memory) for memory in ("L0A", "L0B", "L1"))


@pytest.mark.parametrize(("chip", "tile"), [("910B1", (128, 256)), ("950PR", (256, 256))])
def test_a_large_product_gets_the_tile_of_the_vendors_examples(chip, tile):
    tiling = default_tiling(Problem(8192, 8192, 8192, "float16"), chip)
    assert (tiling.base_m, tiling.base_n, tiling.base_k) == (*tile, 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_k": 512}, "base_m=128, base_k=512 needs 131072 bytes of L0A"),
        ({"base_k": 256}, "131072 bytes of L0B"),
        ({"base_m": 256}, "262144 bytes of L0C .* has 131072"),
        ({"k_l1": 1024}, "786432 bytes of L1"),
        ({"cores": 21}, "at most the 910B3's 20"),
        ({"base_n": 100}, "base_n must be a multiple of 16"),
    ],
)
def test_a_tiling_that_does_not_fit_is_refused(change, message):
    tiling = dataclasses.replace(Tiling(20, 128, 256, 64, 512, 256), **change)
    with pytest.raises(ValueError, match=message):
        check_tiling(Problem(512, 512, 512, "float16"), tiling, get_chip("910B3"))


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"dtype": "bfloat16"}, "^dtype is bfloat16, which the 310P3 lacks"),
        ({"dtype": "float16", "out_dtype": "bfloat16"}, "^out_dtype is bfloat16"),
        ({"dtype": "float32", "hf32": True}, "neither it nor HF32"),
    ],
)
def test_a_type_that_the_chip_lacks_is_refused(types, message):
    with pytest.raises(TypeError, match=message):
        default_tiling(Problem(16, 16, 16, **types), "310P3")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Problem(-1, 1, 1, "float16"), ValueError, "m must be from 0"),
        (lambda: Problem(1, 1.5, 1, "float16"), TypeError, "n must be a whole number"),
        (lambda: Problem(1, 1, 1, "int8"), TypeError, "dtype must be one of .*; got int8"),
        (lambda: Problem(1, 1, 1, "half16"), TypeError, "got 'half16'"),
        (lambda: Problem(1, 1, 1, "float16", "no"), TypeError, "trans_a must be True or False"),
        (lambda: Tiling(0, 16, 16, 16, 16, 16), ValueError, "cores must be from 1"),
        (lambda: Tiling(1, 16, 16, 16, 16, 16, scheduler="x"), ValueError, "one of stream_k"),
        (lambda: default_tiling((1, 1, 1)), TypeError, "must be a streamk_jax.Problem"),
        (lambda: schedule(1, 1, 1, tiling=None), TypeError, "must be a streamk_jax.Tiling"),
    ],
)
def test_bad_fields_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
