"""The flags that apply a layer's activations inside the call, and inputs of mixed types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdr_jax
from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from gdr_jax.fast.gates import log_decay
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import arguments, assert_close, both_calls, random_case

pytestmark = pytest.mark.unoptimised
slow = pytest.mark.slow


def sigmoid(x):
    return 1 / (1 + np.exp(-np.float64(x)))


def gated_oracle(case, limit):
    """The oracle behind the activations, and the chain rule through them."""
    plain = {name: x for name, x in case.items() if name not in ("A_log", "dt_bias")}
    raw, opened = np.float64(np.nan_to_num(case["g"])), sigmoid(np.nan_to_num(case["beta"]))
    x = raw + case["dt_bias"].reshape(raw.shape[2:])
    rate = np.exp(np.float64(case["A_log"])).reshape(-1, *[1] * (x.ndim - 3))
    g = -rate * np.logaddexp(0, x)
    found = oracle.gated_delta_rule(**plain | {"g": g, "beta": limit * opened})
    d_raw = -rate * sigmoid(x) * found["g"]
    return found | {
        "g": d_raw,
        "beta": found["beta"] * limit * opened * (1 - opened),
        "A_log": (found["g"] * g).sum((0, 1, *range(3, x.ndim))).reshape(case["A_log"].shape),
        "dt_bias": d_raw.sum((0, 1)).reshape(case["dt_bias"].shape),
    }


@pytest.mark.parametrize(
    ("rule", "channels", "limit", "packing"),
    [
        (
            recurrent_gated_delta_rule,
            (),
            2,
            {"segment_ids": np.int32([[1] * 4 + [2] * 5 + [0] * 2])},
        ),
        pytest.param(chunk_gated_delta_rule, (24,), 1, {"cu_seqlens": [0, 9]}, marks=slow),
    ],
)
def test_activations_are_applied_and_differentiated_whatever_padding_holds(
    rule, channels, limit, packing
):
    random, case = np.random.default_rng(0), random_case(rows=1, length=11)
    shapes = {
        "g": (1, 11, 4, *channels),
        "beta": (1, 11, 4),
        "A_log": (1, 1, 4, 1) if channels else 4,
    }
    shapes["dt_bias"] = np.prod((4, *channels))
    case |= {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
    case["g"][:, 9:] = case["beta"][:, 9:] = np.nan
    flags = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    flags |= {"allow_neg_eigval": limit == 2, "output_final_state": True}

    @jax.jit
    def run(inputs):
        (out, state), pull_back = jax.vjp(lambda x: rule(**x, **flags, **packing), inputs)
        return {"o": out, "final_state": state} | pull_back((case["d_out"], case["d_state"]))[0]

    assert_close(run(arguments(case)), gated_oracle(case | packing, limit))


def test_the_decay_is_right_where_one_of_its_factors_overflows():
    a_log = np.float32([-200, -30, 0, 3, 50, 100, 200, 1e30])
    a = np.float32([-1e30, -201, -99, -50, -39, -1, 0, 20, 1e30, np.inf])
    a = a[None, :, None].repeat(len(a_log), 2)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        exponent = a_log + np.where(a < -700, a, np.log(np.logaddexp(0, np.float64(a))))
        expected = -np.minimum(np.exp(exponent), 1e4)
    g, pull_back = jax.vjp(lambda a, a_log: log_decay(a, a_log, None), a, a_log)
    np.testing.assert_allclose(g[:, :-1], expected[:, :-1], rtol=1e-5, atol=1e-30)
    assert all(np.isfinite(x).all() for x in (g, *pull_back(jnp.ones_like(g))))


@both_calls
def test_mixed_types_are_widened_and_the_output_has_the_type_of_v(rule):
    inputs = arguments(random_case())
    inputs |= {"k": inputs["k"].astype(jnp.bfloat16), "v": np.float16(inputs["v"])}
    out, state = rule(**inputs, output_final_state=True)
    wide = inputs | {name: np.float32(inputs[name]) for name in "kv"}
    expected = rule(**wide, output_final_state=True)
    assert out.dtype == np.float16
    np.testing.assert_array_equal(out, np.float16(expected[0]))
    np.testing.assert_array_equal(state, expected[1])


def test_the_recurrent_call_also_has_flash_linear_attentions_name():
    assert gdr_jax.fused_recurrent_gated_delta_rule is recurrent_gated_delta_rule


def test_the_chunked_call_takes_flash_linear_attentions_order_of_arguments():
    case = random_case()
    order = ("q", "k", "v", "g", "beta", "scale", "initial_state")
    out, state = chunk_gated_delta_rule(*(case[name] for name in order), True, False)
    assert_close({"o": out, "final_state": state}, oracle.gated_delta_rule(**case))
