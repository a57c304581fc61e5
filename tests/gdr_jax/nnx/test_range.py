"""The layer gives the true result wherever its type can hold that, however large the steps."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.gdr_jax.nnx.definition import parameters_of, run_definition
from tests.gdr_jax.nnx.layers import CONFIG, assert_close, inputs, new_layer, results_and_gradients

pytestmark = pytest.mark.unoptimised
# Factors for parameters, x and the state. A_log and dt_bias are set, not multiplied.
BEYOND_FLOAT16 = {
    "state": {"state": 1e7},
    "projections": {"q_kernel": 1e6, "k_kernel": 1e6, "v_kernel": 1e6},
    "convolution": {"q_conv": 1e6, "k_conv": 1e6, "v_conv": 1e6},
    "gate and scale": {"z_kernel": 1e5, "norm_scale": 1e5, "out_kernel": 1e-9},
    "input": {"x": 1e6, "out_kernel": 1e-6},
}
BEYOND_FLOAT32 = {
    "squares of the state": {"state": 1e25},
    "sums of the state": {"state": 7e37},
    "squares of q, k and v": {"q_kernel": 1e25, "k_kernel": 1e25, "v_kernel": 1e25},
    "q and k": {"q_kernel": 3e38, "k_kernel": 3e38, "q_conv": 3e38, "k_conv": 3e38},
    "v": {"v_kernel": 3e38, "v_conv": 1e10},
    "z": {"z_kernel": 3e38, "norm_scale": 1e20, "out_kernel": 1e-25},
    "the norm's scale": {"norm_scale": 3e38, "z_kernel": 1e-20, "out_kernel": 1e-3},
    "the output's kernel": {"out_kernel": 3e38, "norm_scale": 1e-10},
    "x": {"x": 7e37, "out_kernel": 1e-10},
    "a and b": {"a_kernel": 3e38, "b_kernel": 3e38},
    "the rate": {"A_log": 200},
    "a rate against no step": {"A_log": 200, "dt_bias": -205},
    "a step against no rate": {"A_log": -200, "dt_bias": 3e38},
}
CASES = BEYOND_FLOAT16 | BEYOND_FLOAT32


def prepare(case, length, config=CONFIG, **options):
    layer, changes = new_layer(config, **options), CASES[case]
    changed = {
        name: np.float32(
            x * 0 + changes[name] if name in ("A_log", "dt_bias") else x * changes[name]
        )
        for name, x in parameters_of(layer).items()
        if name in changes
    }
    nnx.update(layer, changed)
    x = inputs(length=length) * np.float32(changes.get("x", 1))
    cache = layer.init_cache(2)
    state = np.random.default_rng(1).standard_normal(cache.state.shape, np.float32)
    return layer, x, cache._replace(state=state * np.float32(changes.get("state", 1)))


def check(layer, x, cache, tolerance):
    y, following = layer.extend(x, cache)
    expected, state = run_definition(layer.config, parameters_of(layer), x, cache.state)
    assert_close(y, expected, tolerance)
    if abs(state).max() < np.finfo(np.float32).max:
        assert_close(following.state, state, tolerance)


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize("case", CASES)
def test_float32_gives_the_true_result(case, length):
    check(*prepare(case, length), 2e-5)  # A_log + dt_bias is only known to 200 * 2**-24


@pytest.mark.parametrize("case", BEYOND_FLOAT16)
def test_float16_gives_the_true_result(case):
    check(*prepare(case, 1, dtype=jnp.float16), 2**-11)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_gives_the_true_result(case):
    # Where x is huge, its rounding flips a gate that is fully open or fully shut.
    layer, x, cache = prepare(case, 70, dtype=jnp.bfloat16)
    gates = {name: getattr(layer, name)[...] for name in ("a_kernel", "b_kernel")}
    nnx.update(layer, {name: np.float32(w.astype(jnp.bfloat16)) for name, w in gates.items()})
    check(layer, x.astype(jnp.bfloat16), cache, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_per_channel_decay_with_a_bound_gives_the_true_result(case):
    options = {"per_channel_decay": True, "decay_lower_bound": -5, "conv_bias": True}
    config = dataclasses.replace(CONFIG, **options, output_gate_type="sigmoid")
    check(*prepare(case, 1, config, bias_init=nnx.initializers.ones), 2e-5)


@pytest.mark.parametrize("case", ["squares of q, k and v", "the rate", "a rate against no step"])
def test_gradients_are_true_too(case):
    layer, x, _ = prepare(case, 70)
    d_y, direction = inputs(seed=1), inputs(seed=2)
    gradients = results_and_gradients(layer, x, d_y)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    ahead, behind = (
        run_definition(CONFIG, parameters_of(layer), x + step * np.float64(direction))[0]
        for step in (1e-9, -1e-9)
    )
    slope = np.sum(d_y * (ahead - behind)) / 2e-9
    np.testing.assert_allclose(np.sum(np.float64(gradients["x"]) * direction), slope, rtol=1e-3)
