import dataclasses

import numpy as np
import pytest

from npu_model import check, execute, get_chip
from npu_model.compare.metrics import differing_values
from streamk_jax import (
    SCHEDULERS,
    FusedProblem,
    Problem,
    Tiling,
    build_program,
    matmul,
    matmul_leaky_relu,
    random_inputs,
    schedule,
)
from streamk_jax.program.hand_over import HAND_OVERS

CHIPS = {name: get_chip(name, cube_cores=4) for name in ("950PR", "910B3", "310P3")}
# Nine tiles on four cores: two whole rounds, and one tile cut into three slices.
RAGGED = Problem(65, 75, 203, "float16", bias=True)
HYBRID = Tiling(4, 32, 32, 32, 70, 64)


def assert_is_the_reference(problem, tiling, chip, **options):
    inputs, arithmetic = random_inputs(problem), CHIPS[chip].arithmetic
    program = build_program(problem, chip=CHIPS[chip], tiling=tiling, **options)
    reference = matmul_leaky_relu if isinstance(problem, FusedProblem) else matmul
    (executed,) = execute(program, inputs, arithmetic=arithmetic).values()
    assert (
        differing_values(executed, reference(**inputs, tiling=tiling, arithmetic=arithmetic)) == 0
    )
    assert check(program) == []


@pytest.mark.parametrize("chip", CHIPS)
def test_stream_k_on_a_ragged_shape_is_the_reference(chip):
    assert_is_the_reference(RAGGED, HYBRID, chip)


@pytest.mark.parametrize("scheduler", SCHEDULERS[1:])
def test_each_other_scheduler_is_the_reference(scheduler):
    tiling = dataclasses.replace(HYBRID, scheduler=scheduler, shuffle_k=scheduler == "catlass")
    assert_is_the_reference(RAGGED, tiling, "910B3")


@pytest.mark.parametrize(
    ("chip", "hand_over"),
    [
        *(("950PR", name) for name in HAND_OVERS),
        *(("910B3", name) for name in HAND_OVERS if name != "mode-4"),
        ("310P3", "fused"),
        ("310P3", "unfused"),
    ],
)
def test_every_hand_over_gives_the_same_bits(chip, hand_over):
    problem = FusedProblem(**vars(RAGGED), cast_first=True)
    assert_is_the_reference(problem, HYBRID, chip, hand_over=hand_over)


@pytest.mark.parametrize("hf32", [False, True])
def test_long_float32_sums_are_added_in_gm_chunk_by_chunk(hf32):
    problem = Problem(9, 21, 6301, "float32", trans_a=True, bias=True, hf32=hf32)
    assert_is_the_reference(problem, Tiling(2, 16, 32, 64, 3200, 128, split_k=True), "950PR")


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("chip", ["950PR", "310P3"])
def test_k_of_zero_gives_the_bias_or_zeros(chip, bias):
    assert_is_the_reference(FusedProblem(40, 37, 0, "float16", bias=bias), HYBRID, chip)


@pytest.mark.parametrize("sizes", [(0, 5, 7), (5, 0, 7)])
def test_an_empty_result_gives_an_empty_program(sizes):
    problem = Problem(*sizes, "float16")
    program = build_program(problem, chip="950PR")
    assert not program.counts()
    assert execute(program, random_inputs(problem))["c"].shape == sizes[:2]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(36))
def test_seeded_shapes_types_and_tilings(seed):
    rng, chip = np.random.default_rng(seed), list(CHIPS)[seed % 3]
    unified = CHIPS[chip].unified

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    flags = {name: pick(False, True) for name in ("trans_a", "trans_b", "hf32", "bias")}
    m, n, k = *rng.integers(1, 100, 2), pick(*rng.integers(1, 300, 3), 3300)
    dtype = "float16" if unified else pick("float16", "bfloat16", "float32")
    problem = Problem(m, n, k, dtype, **flags, batch=pick(None, 2), out_dtype=pick("same", "f4"))
    if pick(False, True):
        problem = FusedProblem(**vars(problem), negative_slope=0.01, cast_first=pick(False, True))
    base_k = pick(16, 24, 32, 64)
    tiling = Tiling(
        *(pick(1, 3, 4), pick(16, 32, 64), pick(16, 48, 64), base_k, k),
        *(base_k * pick(1, 2, 3) + pick(0, 0, 8), pick(False, True), not unified),
        scheduler=pick(*SCHEDULERS),
        shuffle_k=pick(False, True),
    )
    last_round = schedule(m, n, k, tiling=tiling, batch=problem.batch).tiles % tiling.cores
    slices = tiling.cores // last_round if last_round else 2
    assert_is_the_reference(
        problem, dataclasses.replace(tiling, single_core_k=-(-k // slices)), chip
    )
