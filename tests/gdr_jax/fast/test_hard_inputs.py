"""Small inputs of the kinds that have broken other implementations."""

import jax.numpy as jnp
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    arguments,
    assert_close,
    assert_matches_oracle,
    both_calls,
    compiled,
    random_case,
)

UNIT = np.eye(16, dtype=np.float32)
# These faults grow with the chunk, so the longest usual one is tried too.
default_and_long_chunks = pytest.mark.parametrize("chunk_size", [None, 64])


def with_chunks(size):
    return compiled(chunk_gated_delta_rule, **({"chunk_size": size} if size else {}))


def scalar_rule(rule, v, *, g, beta, key_length=1, **options):
    """With q and k along one axis the state is one number: `s = exp(g) s; s += beta (v - s)`."""
    ones = np.ones((1, len(v), 1), np.float32)
    axis = ones[..., None] * UNIT[0]
    out, state = rule(
        axis, key_length * axis, np.float32(v)[:, None, None] * axis, g=g * ones, beta=beta * ones,
        scale=1.0, output_final_state=True, **options,
    )  # fmt: skip
    return np.asarray(out)[0, :, 0, 0], np.asarray(state)[:, 0, 0, 0]


@default_and_long_chunks
def test_equal_running_sums_keep_the_causal_mask(chunk_size):
    out, _ = scalar_rule(chunk_gated_delta_rule, [1] * 130, g=0, beta=0.5, chunk_size=chunk_size)
    np.testing.assert_allclose(out, 1 - 0.5 ** np.arange(1, 131), atol=1e-6)


@default_and_long_chunks
def test_a_short_last_chunk_does_not_overflow(chunk_size):
    out, _ = scalar_rule(chunk_gated_delta_rule, [1] * 130, g=-20, beta=0.5, chunk_size=chunk_size)
    np.testing.assert_allclose(out, 0.5, atol=1e-6)


@default_and_long_chunks
@pytest.mark.parametrize(("beta", "last"), [(1, 1), (0.9, 0.99913194), (0.5, 0.9921875)])
def test_identical_keys_do_not_blow_up_the_inverse(beta, last, chunk_size):
    ramp = np.arange(1, 131) / 128
    out, _ = scalar_rule(chunk_gated_delta_rule, ramp, g=0, beta=beta, chunk_size=chunk_size)
    assert out[127] == pytest.approx(last, abs=1e-6)
    if beta == 1:
        np.testing.assert_allclose(out, ramp, atol=1e-6)


@pytest.mark.slow
@default_and_long_chunks
@pytest.mark.parametrize(
    ("where", "gate"),
    [
        (np.random.default_rng(0).random(77) < 0.5, 0),
        (np.s_[:], -3),
        (np.s_[:], -27.6),
        (10, -1e4),
        (10, -1e9),
        (10, -np.inf),
        (0, -np.inf),
        (np.s_[:], -np.inf),
    ],
)
def test_extreme_gates_give_right_values_and_gradients(where, gate, chunk_size):
    case = random_case(beta=(0, 1))
    case["g"][:, where] = gate
    assert_close(with_chunks(chunk_size)(case), oracle.gated_delta_rule(**case))


@default_and_long_chunks
def test_a_run_of_strong_gates_does_not_swallow_the_weak_ones_after_it(chunk_size):
    case = random_case(beta=(0, 1))
    case["g"][:, :32] = -80
    actual, expected = with_chunks(chunk_size)(case), oracle.gated_delta_rule(**case)
    # This one is about exp(-80) = 2e-35, and XLA flushes its terms below 1.2e-38 to zero.
    np.testing.assert_allclose(actual.pop("initial_state"), expected["initial_state"], atol=1e-37)
    assert_close(actual, expected)


def test_zero_betas_still_have_a_gradient():
    case = random_case()
    case["beta"][:, ::3] = 0
    assert_matches_oracle(chunk_gated_delta_rule, case)


@both_calls
def test_an_empty_sequence_keeps_its_state_and_shifts_nothing(rule):
    states = np.zeros((3, 1, 16, 16), np.float32)
    states[1, 0, 0, 0] = 7
    out, final = scalar_rule(
        rule, [1] * 5, g=0, beta=0.5, initial_state=states, cu_seqlens=[0, 3, 3, 5]
    )
    assert out.tolist() == [0.5, 0.75, 0.875, 0.5, 0.75]
    assert final.tolist() == [0.875, 7, 0.75]


@both_calls
def test_a_square_state_is_read_key_first(rule):
    q, state = UNIT[0][None, None, None], np.outer(UNIT[0], UNIT[1])[None, None]
    options = {"g": None, "beta": np.zeros((1, 1, 1), np.float32), "scale": 1}
    out, _ = rule(q, q, q, initial_state=state, **options)
    turned, _ = rule(q, q, q, initial_state=state.mT, state_v_first=True, **options)
    assert out.ravel().tolist() == turned.ravel().tolist() == UNIT[1].tolist()


@both_calls
def test_the_state_decays_in_float32_between_16_bit_calls(rule):
    token, state = jnp.ones((1, 1, 1, 1), jnp.bfloat16), jnp.ones((1, 1, 1, 1))
    gates = {"g": jnp.full((1, 1, 1), -1e-4), "beta": jnp.zeros((1, 1, 1))}
    for _ in range(1000):
        _, state = rule(token, token, token, **gates, initial_state=state, output_final_state=True)
    # The one rounding of exp(g), up to 3e-8, is applied 1000 times.
    assert state.item() == pytest.approx(0.904837, abs=3e-5)


@both_calls
def test_the_l2_norm_adds_its_epsilon_under_the_root(rule):
    axis = np.eye(128, dtype=np.float32)[0][None, None, None]
    _, state = rule(
        axis, 0.001 * axis, axis, g=None, beta=axis[..., 0], use_qk_l2norm_in_kernel=True,
        output_final_state=True,
    )  # fmt: skip
    assert state[0, 0, 0, 0] == pytest.approx(0.70710678, rel=1e-6)


@both_calls
def test_long_keys_diverge_unless_normalized(rule):
    options = {"g": 0, "beta": 1, "key_length": 2}
    normalized, _ = scalar_rule(rule, [1] * 20, **options, use_qk_l2norm_in_kernel=True)
    np.testing.assert_allclose(normalized, 1, atol=1e-5)
    assert scalar_rule(rule, [1] * 20, **options)[0][-1] == pytest.approx(-1743392200, rel=1e-6)


def assert_a_step_goes_on_from(rule, length):
    tokens = arguments(random_case(length=length, beta=(0, 1)))
    fixed = {"scale": tokens.pop("scale"), "output_final_state": True}
    start = tokens.pop("initial_state")
    whole, final = rule(**tokens, **fixed, initial_state=start)
    early, late = ({n: x[:, part] for n, x in tokens.items()} for part in (np.s_[:-1], np.s_[-1:]))
    first, state = rule(**early, **fixed, initial_state=start)
    last, state = recurrent_gated_delta_rule(**late, **fixed, initial_state=state)
    joined = {"o": np.concatenate([first, last], axis=1), "final_state": state}
    assert_close(joined, {"o": whole, "final_state": final}, 1e-6)


@pytest.mark.parametrize("length", [6, pytest.param(65, marks=pytest.mark.slow)])
def test_prefill_then_one_step_equals_one_call(length):
    assert_a_step_goes_on_from(chunk_gated_delta_rule, length)


def assert_copies_of_a_head_agree(rule, copies):
    case = random_case(rows=1, length=600, heads=1, value_heads=1, key_dim=16, value_dim=16)
    head = {name: case[name] for name in ("q", "k", "v", "g", "beta")}
    out, _ = rule(**{name: x.repeat(copies, 2) for name, x in head.items()})
    np.testing.assert_array_equal(out, out[:, :, :1].repeat(copies, 2))
    assert_close({"o": out[:, :, :1]}, oracle.gated_delta_rule(**head))


@pytest.mark.parametrize(
    "copies", [16, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 8))]
)
def test_every_copy_of_a_head_gives_the_same_result(copies):
    assert_copies_of_a_head_agree(chunk_gated_delta_rule, copies)


def test_without_segment_ids_a_nan_reaches_back_only_to_the_start_of_its_chunk():
    inputs = arguments(random_case())
    inputs["v"][0, 43, 1] = np.nan
    out, _ = chunk_gated_delta_rule(**inputs, chunk_size=8)
    reached = np.zeros(out.shape, bool)
    reached[0, 40:, 1] = True
    np.testing.assert_array_equal(np.isnan(out), reached)
