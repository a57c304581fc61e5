"""The two `Kernel` records: stages, cases, and inputs from files."""

import jax
import numpy as np
import pytest

from npu_model.precision import intermediates
from streamk_jax import (
    FUSED_KERNEL,
    KERNEL,
    FusedProblem,
    Problem,
    Tiling,
    default_tiling,
    random_inputs,
)
from tests.datasets import load_arrays
from tests.npu_model.numerics.bits import assert_same_bits
from tests.streamk_jax.transcript import float32_sums

TILING = Tiling(4, 16, 16, 32, 41, 64)
PROBLEM = FusedProblem(40, 35, 150, "float16", bias=True, negative_slope=0.25, cast_first=True)


def test_each_stage_follows_from_the_one_before():
    inputs = random_inputs(PROBLEM)
    found = intermediates(FUSED_KERNEL, inputs, tiling=TILING)
    assert list(found) == list(FUSED_KERNEL.stages)
    total = float32_sums(inputs["a"], inputs["b"], inputs["bias"], TILING)
    first, second, third, fourth = np.asarray(found.pop("partials"))
    assert_same_bits(first + second + third + fourth, total)
    assert second[32:, 32:].all()
    assert not second[:32].any()
    h = np.float16(total)
    y = np.where(h < 0, h * np.float16(0.25), h)
    assert_same_bits(
        found, {"sum": total, "cast": np.float32(h), "activation": np.float32(y), "y": y}
    )


@pytest.mark.parametrize(
    ("name", "y"), [("partials", -2), ("sum", -0.5), ("cast", -0.5), ("activation", -2)]
)
def test_later_stages_read_a_given_one(name, y):
    given = {name: np.full((4, 40, 35) if name == "partials" else (40, 35), -2.0)}
    found = intermediates(
        FUSED_KERNEL, random_inputs(PROBLEM), names="y", given=given, tiling=TILING
    )
    assert_same_bits(found["y"], np.full((40, 35), y, np.float16))


def test_a_given_stage_can_be_recomputed_from_the_dumps_own_inputs():
    ones = np.ones((1, 1), np.float16)
    given = {"sum": [[2049.0]], "cast": [[7.0]]}
    found = KERNEL.run_stages(ones, ones, given=given, recomputed=True)
    assert [x.item() for x in found.values()] == [1, 1, 2048, 7]


def test_large_partials_are_returned_only_when_asked_for():
    a, b = (jax.ShapeDtypeStruct(shape, "float16") for shape in ((3840, 4096), (4096, 3840)))
    assert set(jax.eval_shape(KERNEL.run_stages, a, b)) == {"sum", "cast", "c"}
    asked = jax.eval_shape(lambda a, b: KERNEL.run_stages(a, b, names=["partials"]), a, b)
    assert asked["partials"].shape == (32, 3840, 3840)


def test_the_cases_take_every_path_on_a_950():
    problems = [KERNEL.problem_of(case()) for case in KERNEL.cases.values()]
    tilings = [default_tiling(problem) for problem in problems]
    assert {problem.operands for problem in problems} == {"16-bit", "float32", "hf32"}
    assert {tiling.scheduler for tiling in tilings} == {"stream_k", "data_parallel"}
    assert {tiling.pad32 for tiling in tilings} == {t.split_k for t in tilings} == {True, False}


@pytest.mark.parametrize("kernel", [KERNEL, FUSED_KERNEL])
def test_the_definition_is_the_plain_formula(kernel):
    a, b = np.float16([[1, 2], [3, 4]]), np.float16([[1, 1], [-1, 0]])
    found = kernel.definition(a=a, b=b, bias=[0.5, 0.0], trans_a=True)
    below = -1.5 if kernel is KERNEL else -1.5 * 0.001
    assert_same_bits(found, np.float64([[below, 1], [below, 2]]))


@pytest.mark.slow
def test_a_trained_models_file_is_complete():
    inputs, notes = KERNEL.complete_inputs(load_arrays("real/matmul.npz"))
    assert (KERNEL.problem_of(inputs), notes) == (Problem(64, 128, 3072, "f2", bias=True), [])


def test_a_file_is_completed_with_a_note_for_each_change():
    arrays = {"a": np.ones((2, 3, 4)), "b": np.ones((5, 4), "f4"), "bias": np.ones(5, "f2")}
    options = {"trans_b": np.array([1]), "out_dtype": np.array("float16"), "c": np.ones(1)}
    inputs, notes = FUSED_KERNEL.complete_inputs(arrays | options)
    expected = FusedProblem(3, 5, 4, "float32", trans_b=True, bias=True, batch=2, out_dtype="f2")
    assert FUSED_KERNEL.problem_of(inputs) == expected
    assert inputs["b"].shape == (2, 5, 4)
    assert {inputs[name].dtype.name for name in arrays} == {"float32"}
    starts = "Converted a", "Converted bias", "Spread b", "Not inputs", "No negative", "No cast"
    assert all(note.startswith(start) for note, start in zip(notes, starts, strict=True))
