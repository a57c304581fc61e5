import dataclasses

import numpy as np
import pytest

from npu_model import check, execute, get_chip
from npu_model.compare.metrics import differing_values
from npu_model.tile import Builder
from softmax_jax import Problem, build_program, default_tiling, softmax
from softmax_jax.program.template import Strip, apply
from softmax_jax.tiling.host import tilings
from softmax_jax.tiling.tiles import TEMPLATES

SMALL_950 = get_chip("950PR", cube_cores=2)
TYPES = [("float32",), ("float16",), ("bfloat16",), ("float16", "float32")]


def logits(problem, seed=0):
    return np.random.default_rng(seed).normal(0, 3, problem.shape).astype(problem.x_dtype)


def assert_is_the_reference(problem, chip, tiling, x=None):
    x, arithmetic = logits(problem) if x is None else x, chip.arithmetic
    program = build_program(problem, chip=chip, tiling=tiling)
    options = {"out_dtype": problem.out_dtype, "tiling": tiling, "arithmetic": arithmetic}
    executed = execute(program, {"x": x, "axis": problem.axis}, arithmetic=arithmetic)["y"]
    assert differing_values(executed, softmax(x, problem.axis, **options)) == 0
    assert check(program) == []


@pytest.mark.parametrize(
    ("template", "shape", "types"),
    [
        ("ara_recompute", (3, 700, 150), TYPES[1]),
        ("ara_online", (2, 300, 75), TYPES[0]),
        ("ara_full_load", (3, 21, 70), TYPES[2]),
        ("ar_recompute", (5, 30001), TYPES[3]),
        ("ar_full_load", (41, 9001), TYPES[1]),
        ("ar_small_r", (1300, 13), TYPES[0]),
    ],
)
def test_each_template_is_its_reference(template, shape, types):
    problem = Problem(shape, 1, *types)
    tiling = default_tiling(problem, SMALL_950, template=template)
    assert_is_the_reference(problem, SMALL_950, tiling)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["310P3", "910B3"])
@pytest.mark.parametrize(
    ("template", "shape"),
    [
        ("auto", (2, 300, 21)),
        ("auto", (70, 421)),
        ("ar_full_load", (70, 421)),
        ("ara_full_load", (2, 30, 21)),
        ("auto", (8, 5, 3)),
        ("ar_recompute", (2, 30001)),
        ("ar_full_load", (5, 9000)),
    ],
)
def test_templates_run_as_a_what_if(name, template, shape):
    chip, problem = get_chip(name, cube_cores=2), Problem(shape, 1, "float16")
    assert build_program(problem, chip=chip).what_if
    assert_is_the_reference(problem, chip, default_tiling(problem, chip, template=template))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["310P3", "910B3"])
@pytest.mark.parametrize("r", [1, 2, 7, 64, 65, 128, 129, 200, 256, 257, 512, 513])
def test_short_rows_in_batches_keep_their_bits(name, r):
    chip = get_chip(name, cube_cores=1, ub_bytes=2**17)
    problem = Problem((150, r), 1, *TYPES[(0, 1, 3)[r % 3]])
    assert_is_the_reference(problem, chip, default_tiling(problem, chip, template="ar_full_load"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["310P3", "910B3", "950PR"])
@pytest.mark.parametrize("types", TYPES[:2])
def test_every_listed_tiling_fits_its_chip(name, types):
    chip, problem = get_chip(name), Problem((1, 5000, 20000), 1, *types)
    used = [
        build_program(problem, chip=chip, tiling=tiling).buffer_use["UB"]
        for tiling in tilings(problem, chip)
        if tiling.tile_len > 60
    ]
    assert 0.9 * chip.ub_bytes < max(used) <= chip.ub_bytes


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
def test_special_values_go_through_the_program_as_through_the_reference(template):
    problem = Problem((6, 14 if template == "ar_small_r" else 140), 1, "float32")
    x = logits(problem)
    x[0, :-3], x[1], x[2, 5], x[3, 9], x[4, ::2] = -np.inf, -np.inf, np.inf, np.nan, -100
    tiling = default_tiling(problem, SMALL_950, template=template)
    assert_is_the_reference(problem, SMALL_950, tiling, x)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_seeded_shapes_tilings_and_chips(seed):
    rng = np.random.default_rng(seed)
    chip = get_chip(["950PR", "950PR", "950PR", "910B3", "310P3"][seed % 5], cube_cores=2)
    r = int(2 ** rng.uniform(0, 10))
    shape = (int(rng.integers(1, 5)), r, int(rng.integers(1, 90)) if seed % 2 else 1)
    problem = Problem(shape, 1, *TYPES[rng.choice([0, 1, 3] if chip.unified else 4)])
    listed = list(tilings(problem, chip))
    assert_is_the_reference(problem, chip, listed[rng.integers(len(listed))])


def test_an_empty_tensor_gives_an_empty_program():
    program = build_program(Problem((3, 0, 5), 1, "float32"), chip="950PR")
    assert not program.counts()
    assert execute(program, {"x": np.zeros((3, 0, 5))})["y"].shape == (3, 0, 5)


def test_inputs_that_the_program_was_not_built_for_are_refused():
    program, x = build_program(Problem((4, 4), 1, "float32"), chip=SMALL_950), np.zeros((4, 4))
    assert (execute(program, {"x": x, "axis": -1})["y"] == 0.25).all()
    with pytest.raises(ValueError, match="built for axis"):
        execute(program, {"x": x, "axis": 0})
    with pytest.raises(ValueError, match="built without where"):
        execute(program, {"x": x, "where": x == 0})


def test_what_a_chip_cannot_run_is_refused():
    problem = Problem((4, 10), 1, "float16")
    with pytest.raises(ValueError, match="transposing copy, which the 910B3 lacks"):
        build_program(problem, chip="910B3", tiling=default_tiling(problem, "950PR"))
    with pytest.raises(TypeError, match="bfloat16, which the 310P3 lacks"):
        build_program(dataclasses.replace(problem, dtype="bfloat16"), chip="310P3")
    with pytest.raises(ValueError, match="axis may hold at most 2,147,483,648 values"):
        build_program(Problem((2**31 + 1, 2), 0, "float16"), chip="950PR")


def test_rows_too_far_apart_for_a_repeat_stride_get_a_call_each():
    b = Builder("910B3")
    x = b.buffer("x", 3 * 2048, "float32")
    apply(b.duplicate, 64, 3, Strip(x, 2040), scalar=1.0)
    apply(b.abs, 64, 3, Strip(x, 2048), Strip(x, 2040))
    counts = b.finish().counts()
    assert (counts["duplicate"], counts["abs"]) == (1, 3)
