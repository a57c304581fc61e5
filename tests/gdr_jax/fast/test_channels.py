"""Per-channel decay against the float64 recurrence."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    TOLERANCE,
    accelerator_rule,
    assert_close,
    assert_matches_oracle,
    by_channel,
    compiled,
    long_case,
    random_case,
)
from tests.gdr_jax.fast.test_transforms import oracle_slope, short_case, short_chunks, split

slow = pytest.mark.slow
CHUNK = pytest.param(chunk_gated_delta_rule, id="chunk")
RECURRENT = pytest.param(recurrent_gated_delta_rule, id="recurrent")
ACCELERATOR = pytest.param(accelerator_rule, id="accelerator", marks=slow)
every_schedule = pytest.mark.parametrize("rule", [CHUNK, RECURRENT, ACCELERATOR])
# Most tests share this one program.
PACKED = {"use_qk_l2norm_in_kernel": True}


def two_documents(**decay):
    ids = np.int32([[1] * 50 + [0] * 3 + [2] * 24, [1] * 77])
    return by_channel(random_case(), **decay) | {"segment_ids": ids}


def test_the_oracle_has_the_right_gradient_and_reduces_to_the_scalar_one():
    scalar = short_case("plain")
    equal = oracle.gated_delta_rule(**scalar | {"g": scalar["g"][..., None].repeat(24, 3)})
    assert_close(equal | {"g": equal["g"].sum(3)}, oracle.gated_delta_rule(**scalar), 1e-13)
    case = by_channel(scalar)
    direction = split(case)[1]["g"]
    slope = oracle_slope(case, {"g": direction})
    expected = (slope["o"] * case["d_out"]).sum() + (slope["final_state"] * case["d_state"]).sum()
    assert (oracle.gated_delta_rule(**case)["g"] * direction).sum() == pytest.approx(expected)


@every_schedule
def test_each_channel_decays_its_own_row_of_the_state(rule):
    case = two_documents(high=0.1)
    case["beta"][:] = 0
    expected = np.exp(77 * np.float64(case["g"][1, 0]))[..., None] * case["initial_state"][1]
    np.testing.assert_allclose(compiled(rule, **PACKED)(case)["final_state"][1], expected, 3e-6)


@every_schedule
@pytest.mark.parametrize("steady", [True, False])
@pytest.mark.parametrize(("low", "high"), [(0.001, 40), (1e-6, 1e-3), (10, 40), (1e-3, 1e30)])
def test_values_and_gradients_hold_for_any_decay(rule, low, high, steady):
    case = two_documents(low=low, high=high, steady=steady)
    for name in ("q", "k", "v", "g", "beta", "d_out"):
        case[name][case["segment_ids"] == 0] = np.nan
    assert_matches_oracle(rule, case, **PACKED)


@every_schedule
def test_a_strong_channels_gradient_is_not_lost_beside_a_weak_ones(rule):
    case = two_documents()
    actual, expected = compiled(rule, **PACKED)(case), oracle.gated_delta_rule(**case, **PACKED)
    for channel in range(24):  # the last one's is 1e-18 of the first one's
        assert_close({"g": actual["g"][..., channel]}, {"g": expected["g"][..., channel]})


@every_schedule
@pytest.mark.parametrize("gate", [-np.inf, -80, 0, 0.05])
def test_one_gate_does_not_swallow_those_around_it(rule, gate):
    case = two_documents(high=0.1)
    case["g"][np.random.default_rng(0).random(case["g"].shape) < 0.1] = gate
    assert_matches_oracle(rule, case, **PACKED)


@every_schedule
def test_a_nan_gate_stays_in_its_head_and_document(rule):
    case, run = two_documents(), compiled(rule, **PACKED)
    clean = np.asarray(run(case)["o"])
    case["g"][0, 43, 1, 5] = np.nan
    reached = np.zeros(clean.shape, bool)
    reached[0, 43:50, 1] = True
    np.testing.assert_array_equal(run(case)["o"], np.where(reached, np.nan, clean))


@slow
def test_each_sequence_has_its_own_states():
    assert_matches_oracle(chunk_gated_delta_rule, by_channel(long_case("cu_seqlens")))


@slow
@pytest.mark.parametrize(("length", "chunk_size"), [(1, None), (23, 7)])
def test_any_length_and_chunk_size_work(length, chunk_size):
    case = by_channel(random_case(length=length))
    assert_matches_oracle(chunk_gated_delta_rule, case, chunk_size=chunk_size)


@slow
def test_16_bit_results_are_rounded_only_once():
    case, narrow = by_channel(random_case()), ("q", "k", "v", "g")
    case |= {name: case[name].astype(jnp.bfloat16) for name in (*narrow, "d_out")}
    actual, expected = compiled(short_chunks)(case), oracle.gated_delta_rule(**case)
    for name in ("o", *narrow):
        one_rounding = oracle.relative_rms(expected[name].astype(jnp.bfloat16), expected[name])
        assert oracle.relative_rms(actual.pop(name), expected[name]) < 1.01 * one_rounding, name
    assert_close(actual, expected)


@slow
def test_forward_mode_gives_the_slope_of_the_recurrence():
    case = by_channel(short_case("plain"))
    point, direction = split(case)
    _, slope = jax.jvp(lambda point: short_chunks(**point)[0], (point,), (direction,))
    assert_close({"o": slope}, oracle_slope(case, direction))


@slow
def test_accuracy_holds_at_a_model_size():
    sizes = {"rows": 1, "length": 1000, "heads": 1, "value_heads": 1}
    betas = ((0, 0.02), (0, 2), (1.9, 2))
    for correlation, steady, beta in itertools.product((0, 0.9), (True, False), betas):
        case = random_case(**sizes, key_dim=128, value_dim=128, correlation=correlation, beta=beta)
        case = by_channel(case, steady=steady)
        expected = oracle.gated_delta_rule(**case)
        for rule in (chunk_gated_delta_rule, recurrent_gated_delta_rule, accelerator_rule):
            assert_close(compiled(rule)(case), expected, TOLERANCE)
