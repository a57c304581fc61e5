"""The calls under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    DIFFERENTIABLE,
    arguments,
    assert_close,
    assert_matches_oracle,
    both_calls,
    compiled,
    outputs_and_gradients,
    random_case,
)

pytestmark = pytest.mark.unoptimised
SHORT = {"rows": 1, "length": 11}
PACKINGS = {
    "plain": ({}, {}),
    "segment_ids": ({}, {"segment_ids": np.int32([[1] * 3 + [0] + [2] * 7])}),
    "cu_seqlens": ({"states": 3}, {"cu_seqlens": np.int32([0, 3, 3, 10])}),
}
plain_chunks = functools.partial(chunk_gated_delta_rule, custom_vjp=False, chunk_size=4)
short_chunks = functools.partial(chunk_gated_delta_rule, chunk_size=4)


def short_case(packing, seed=0):
    sizes, layout = PACKINGS[packing]
    return random_case(**SHORT, **sizes, seed=seed) | layout


def oracle_slope(case, direction):
    """The derivative of the oracle's outputs and gradients along `direction`."""
    ahead, behind = (
        oracle.gated_delta_rule(
            **case
            | {name: np.float64(case[name]) + step * np.float64(x) for name, x in direction.items()}
        )
        for step in (1e-6, -1e-6)
    )
    return {name: (ahead[name] - behind[name]) / 2e-6 for name in ahead}


def split(case):
    """The differentiable arguments, and a random direction to move them in."""
    random = np.random.default_rng(1)
    point = {name: case[name] for name in DIFFERENTIABLE}
    return point, {name: np.float32(random.normal(size=x.shape)) for name, x in point.items()}


def assert_second_derivatives(rule, mode, packing):
    case = short_case(packing)
    point, direction = split(case)

    def gradients(point):
        results = outputs_and_gradients(rule, case | point)
        return {name: results[name] for name in point}

    @jax.jit
    def hessian_times(direction):
        if mode == "forward":
            return jax.jvp(gradients, (point,), (direction,))[1]
        return jax.vjp(gradients, point)[1](direction)[0]

    assert_close(hessian_times(direction), oracle_slope(case, direction))


@both_calls
@pytest.mark.slow
@pytest.mark.parametrize("packing", ["segment_ids", "cu_seqlens"])
def test_vmap_maps_every_argument_boundaries_included(rule, packing):
    cases = [short_case(packing, seed) for seed in range(2)]
    cases[1][packing] = cases[1][packing] // 2
    results = jax.jit(jax.vmap(compiled(rule)))(jax.tree.map(lambda *x: np.stack(x), *cases))
    for n, case in enumerate(cases):
        assert_close({name: x[n] for name, x in results.items()}, oracle.gated_delta_rule(**case))


@pytest.mark.slow
def test_unpacked_gradients_work_under_vmap_of_checkpoint_without_jit():
    def rematerialized(output_final_state, **inputs):
        return jax.checkpoint(lambda x: short_chunks(**x, output_final_state=True))(inputs)

    case = short_case("plain")
    run = jax.vmap(functools.partial(outputs_and_gradients, rematerialized))
    results = run(jax.tree.map(lambda x: np.stack([0 * x, x]), case))
    assert_close({name: x[1] for name, x in results.items()}, oracle.gated_delta_rule(**case))


@pytest.mark.parametrize("rule", [short_chunks, recurrent_gated_delta_rule], ids=["chunk", "token"])
@pytest.mark.parametrize(
    "packing", ["segment_ids", pytest.param("cu_seqlens", marks=pytest.mark.slow)]
)
def test_forward_mode_gives_the_slope_of_the_recurrence(rule, packing):
    case = short_case(packing)
    point, direction = split(case)
    run = functools.partial(rule, **PACKINGS[packing][1], output_final_state=True)
    _, (out, state) = jax.jvp(lambda point: run(**point), (point,), (direction,))
    assert_close({"o": out, "final_state": state}, oracle_slope(case, direction))


@pytest.mark.slow
def test_a_gradient_of_vmap_adds_up_over_a_shared_argument():
    cases = [short_case("plain", seed) for seed in range(2)]
    cases[1]["k"] = cases[0]["k"]
    stacked = jax.tree.map(lambda *x: np.stack(x), *cases) | {"k": cases[0]["k"]}
    axes = dict.fromkeys(DIFFERENTIABLE, 0) | {"k": None}

    def mapped(output_final_state, **inputs):
        return jax.vmap(lambda x: short_chunks(**x, output_final_state=True), (axes,))(inputs)

    results = compiled(mapped)(stacked)
    first, second = (oracle.gated_delta_rule(**case) for case in cases)
    assert_close({"k": results.pop("k")}, {"k": first["k"] + second["k"]})
    assert_close({name: x[1] for name, x in results.items()}, second)


@pytest.mark.slow
def test_forward_mode_is_not_lost_in_bfloat16():
    inputs = arguments(short_case("cu_seqlens")) | {"initial_state": None}
    inputs |= {name: jnp.asarray(inputs[name], jnp.bfloat16) for name in ("q", "k", "v")}
    v = inputs.pop("v")
    run = functools.partial(short_chunks, **inputs, output_final_state=True)
    # From a zero state, both results are linear in v.
    results, slopes = jax.jvp(lambda v: run(v=v), (v,), (v,))
    assert results[0].any()
    assert oracle.relative_rms(slopes[0], results[0]) < 2**-8  # one bfloat16 rounding
    assert_close({"state": slopes[1]}, {"state": results[1]})


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["segment_ids", "cu_seqlens"])
def test_plain_autodiff_gives_the_same_gradients(packing):
    case = short_case(packing)
    case["g"][0, 6] = -np.inf
    assert_matches_oracle(plain_chunks, case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "packing"), [("forward", "segment_ids"), ("reverse", "cu_seqlens")]
)
def test_second_derivatives_pass_through_the_custom_rule(mode, packing):
    assert_second_derivatives(short_chunks, mode, packing)


def test_precision_reaches_the_matrix_products():
    def low_precision_products(**options):
        program = compiled(chunk_gated_delta_rule, **options).lower(short_case("plain")).as_text()
        return sum("dot_general" in line and "HIGHEST" not in line for line in program.splitlines())

    with jax.default_matmul_precision("bfloat16"):
        assert low_precision_products() == 0
    assert low_precision_products(precision="default") > 0
