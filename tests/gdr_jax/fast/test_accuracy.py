"""Outputs and gradients against the float64 recurrence."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    DECAYS,
    REFLECTING_TOLERANCE,
    TOLERANCE,
    arguments,
    assert_close,
    assert_matches_oracle,
    both_calls,
    compiled,
    random_case,
)


@both_calls
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
def test_outputs_and_gradients_match_the_recurrence(rule, correlation, decay):
    assert_matches_oracle(rule, random_case(correlation=correlation, decay=decay))


@both_calls
def test_betas_near_two_stay_accurate(rule):
    case = random_case(correlation=0.9, decay="none", beta=(1.98, 2))
    assert_matches_oracle(rule, case, REFLECTING_TOLERANCE)


@pytest.mark.slow
@both_calls
def test_l2_norm_is_applied_and_differentiated(rule):
    case = random_case()
    lengths = np.random.default_rng(1).uniform(0.01, 10, (2, *case["q"].shape[:3], 1))
    case |= {"q": np.float32(case["q"] * lengths[0]), "k": np.float32(case["k"] * lengths[1])}
    assert_matches_oracle(rule, case, use_qk_l2norm_in_kernel=True)


@both_calls
def test_defaults_are_no_decay_no_state_and_the_usual_scale(rule):
    q, k, v, beta = (random_case()[name] for name in ("q", "k", "v", "beta"))
    out, state = rule(q, k, v, g=None, beta=beta)
    assert state is None
    assert_close({"o": out}, oracle.gated_delta_rule(q, k, v, g=None, beta=beta))


@both_calls
def test_state_v_first_transposes_both_states(rule):
    inputs = arguments(random_case())
    turned = inputs | {"initial_state": inputs["initial_state"].mT}
    out, state = rule(**turned, state_v_first=True, output_final_state=True)
    assert_close({"o": out, "final_state": state.mT}, oracle.gated_delta_rule(**inputs))


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (chunk_gated_delta_rule, jnp.bfloat16),
        (recurrent_gated_delta_rule, jnp.float16),
        pytest.param(chunk_gated_delta_rule, jnp.float16, marks=pytest.mark.slow),
        pytest.param(recurrent_gated_delta_rule, jnp.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_16_bit_results_are_rounded_only_once(rule, dtype):
    case = random_case()
    case |= {name: case[name].astype(dtype) for name in ("q", "k", "v", "beta", "d_out")}
    actual, expected = compiled(rule)(case), oracle.gated_delta_rule(**case)
    narrow = {name: actual.pop(name) for name in ("o", "q", "k", "v", "beta")}
    assert {x.dtype for x in narrow.values()} == {np.dtype(dtype)}
    assert {x.dtype for x in actual.values()} == {np.dtype(np.float32)}
    assert_close(actual, expected)
    for name, x in narrow.items():
        one_rounding = oracle.relative_rms(expected[name].astype(dtype), expected[name])
        assert oracle.relative_rms(x, expected[name]) < 1.01 * one_rounding, name


@pytest.mark.slow
@both_calls
def test_float64_stays_float64(rule):
    case = {name: np.float64(x) for name, x in random_case(length=4).items()}
    case["segment_ids"] = np.array([[1, 0, 2, 2], [3, 3, 3, 0]])
    with jax.enable_x64(True):
        assert_matches_oracle(rule, case, 1e-13)


@both_calls
@pytest.mark.parametrize("sizes", [{"length": 0}, {"rows": 0}])
def test_without_tokens_the_state_passes_through(rule, sizes):
    assert_matches_oracle(rule, random_case(**sizes), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "chunk_size"), [(1, None), (63, 1), (63, 7), (50, 100)])
def test_any_length_and_chunk_size_work(length, chunk_size):
    assert_matches_oracle(chunk_gated_delta_rule, random_case(length=length), chunk_size=chunk_size)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 500, "heads": 2, "value_heads": 2, "key_dim": 128, "value_dim": 128},
        {"length": 1000, "heads": 1, "value_heads": 3, "key_dim": 60, "value_dim": 100},
        {"length": 256, "heads": 2, "value_heads": 2, "key_dim": 256, "value_dim": 32},
    ],
    ids=lambda sizes: "x".join(map(str, sizes.values())),
)
def test_accuracy_holds_at_model_sizes(sizes):
    for seed, (correlation, decay) in enumerate(itertools.product((0, 0.6, 0.9), DECAYS)):
        for beta, tolerance in (((0, 2), TOLERANCE), ((1.9, 2), REFLECTING_TOLERANCE)):
            case = random_case(
                rows=1, **sizes, correlation=correlation, decay=decay, beta=beta, seed=seed
            )
            expected = oracle.gated_delta_rule(**case)
            for chunk_size in (None, 64):
                run = compiled(chunk_gated_delta_rule, chunk_size=chunk_size)
                assert_close(run(case), expected, tolerance)
