"""Each fault gives the wrong result that it describes, and only where it applies."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from streamk_jax import FUSED_KERNEL, KERNEL, FusedProblem, Problem, Tiling, matmul, random_inputs
from tests.npu_model.numerics.bits import assert_same_bits

TILING = Tiling(4, 16, 16, 32, 41, 64)
FAULTS = FUSED_KERNEL.faults


def wrong(name, inputs, tiling=TILING, kernel=KERNEL):
    (result,) = kernel.faults[name].outputs(inputs, tiling=tiling).values()
    return np.asarray(result)


def test_every_fault_names_a_stage_of_its_kernel():
    for kernel in (KERNEL, FUSED_KERNEL):
        assert {fault.stage for fault in kernel.faults.values()} <= set(kernel.stages)


@pytest.mark.slow
def test_slips_equal_the_call_that_was_really_made():
    inputs = random_inputs(Problem(20, 32, 48, "float16", bias=True))
    a, b, tiling = inputs["a"], inputs["b"], dataclasses.replace(TILING, cores=1)
    k, n = np.indices(b.shape)
    nz = np.empty(b.size, b.dtype)
    nz[(n // 16 * 48 + k) * 16 + n % 16] = b
    made = {
        "a_transposed": {"a": a.ravel("F").reshape(a.shape)},
        "b_transposed": {"b": b.ravel("F").reshape(b.shape)},
        "b_in_nz": {"b": nz.reshape(b.shape)},
        "bias_left_out": {"bias": np.zeros(32, np.float32)},
    }
    for name, change in made.items():
        assert_same_bits(wrong(name, inputs, tiling), matmul(**inputs | change, tiling=tiling))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "a", "bias", "right", "faulty"),
    [
        ("k_tail_dropped", np.ones((1, 20), "f2"), None, 20, 16),
        ("bias_added_last", np.float32([[-(2**24), 0.5]]), [2.0**24], 0.5, 0),
        ("hf32_switched", np.float32([[2049]]), None, 2049, 2050),
        ("input_type_misread", np.ones((1, 1), jnp.bfloat16), None, 1, 1.875**2),
    ],
)
def test_one_sum(name, a, bias, right, faulty):
    inputs = {"a": a, "b": np.ones_like(a.T), "bias": bias}
    assert (matmul(**inputs, tiling=TILING).item(), wrong(name, inputs).item()) == (right, faulty)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "y"),
    [("cast_order_swapped", [0x9A25, 0xD460]), ("slope_in_float32", [0x9A25, 0xFC00])],
)
def test_the_activations_types(name, y):
    inputs = {"a": np.float16([[-1]]), "b": np.float16([[3, 6e4]]), "bias": [0, -1e4]}
    found = wrong(name, inputs | {"cast_first": True}, kernel=FUSED_KERNEL)
    assert found.view(np.uint16).tolist() == [y]


def test_whole_rounds_lose_the_last_one():
    inputs = {"a": np.ones((128, 2), "f2"), "b": np.ones((2, 1), "f2")}
    assert wrong("last_round_lost", inputs).ravel().tolist() == [2] * 64 + [0] * 64


def test_the_tail_offset_misses_rows_of_a_short_tile_only():
    inputs = {"a": -np.ones((26, 1), "f4"), "b": np.ones((1, 1), "f4"), "negative_slope": 0.5}
    tiling = dataclasses.replace(TILING, scheduler="data_parallel")
    found = wrong("tail_offset", inputs, tiling, FUSED_KERNEL).ravel()
    assert np.flatnonzero(found != -0.5).tolist() == [21, 22, 23]


@pytest.mark.slow
def test_all_faults_give_different_results():
    results = dict.fromkeys(("right", *FAULTS), b"")
    tiling = Tiling(4, 16, 16, 32, 50, 64)
    for problem in (
        FusedProblem(40, 35, 150, "float16", bias=True, cast_first=True, batch=1),
        FusedProblem(40, 35, 150, "float32", True, True, bias=True),
        FusedProblem(32, 32, 150, "bfloat16"),
    ):
        inputs = random_inputs(problem)
        results["right"] += np.asarray(FUSED_KERNEL.reference(**inputs, tiling=tiling)).tobytes()
        for name in FAULTS:
            results[name] += wrong(name, inputs, tiling, FUSED_KERNEL).tobytes()
    assert len(set(results.values())) == len(results)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 32])
def test_a_fault_that_is_not_triggered_gives_the_right_result(rows):
    inputs = random_inputs(FusedProblem(rows, 16, 32, "float16"))
    tiling = dataclasses.replace(TILING, scheduler="data_parallel")
    always = {"a_transposed", "b_transposed", "cast_order_swapped"} if rows else set()
    right = FUSED_KERNEL.reference(**inputs, tiling=tiling)
    for name in FAULTS.keys() - always:
        assert_same_bits({name: wrong(name, inputs, tiling, FUSED_KERNEL)}, {name: right})
