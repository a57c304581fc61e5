"""The reference as mathematics: accuracy, gradients, variants and edge cases."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from gdr_jax import KERNEL
from gdr_jax.definition import Problem, float64_outputs, problem_of
from gdr_jax.diagnosis.cases import CASES, random_inputs
from gdr_jax.exact import STAGES, reference
from gdr_jax.exact.plan import VECTOR_ONLY, Variant
from npu_model.numerics import EXACT, FLOAT32, FLOAT64, Arithmetic
from tests.gdr_jax.exact.measures import MIXED, arrays_and_lengths
from tests.gdr_jax.oracle import relative_rms
from tests.npu_model.numerics.bits import assert_same_bits

TAIL = Problem((9,), 1, 1, 4, 4)


def widened(inputs):
    arrays, lengths = arrays_and_lengths(inputs)
    return {name: x.astype(np.float32) for name, x in arrays.items()}, lengths


def assert_equals_recurrence(inputs, **options):
    results = reference(**inputs, **options, arithmetic=FLOAT64)
    for actual, expected in zip(results, float64_outputs(**inputs), strict=True):
        assert actual.dtype == np.float64
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12 * abs(expected).max())


@pytest.mark.parametrize("correlation", [0, 0.9])
@pytest.mark.parametrize("decay", [0, 0.1, 27.6])
def test_float64_equals_the_recurrence(decay, correlation):
    assert_equals_recurrence(random_inputs(MIXED, decay=decay, key_correlation=correlation))


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [VECTOR_ONLY, Variant(scan="hillis_steele", inverse="blocked", products="cube")],
    ids=["vector", "cube"],
)
def test_every_variant_is_the_same_mathematics(variant):
    assert_equals_recurrence(random_inputs(MIXED), variant=variant)


def test_the_recurrence_restarts_at_each_sequence():
    ones = np.ones((5, 1, 1))
    out, state = float64_outputs(
        query=ones,
        key=ones,
        value=ones,
        beta=ones[..., 0] / 2,
        initial_state=np.array([0.0, 7, 0.5]).reshape(3, 1, 1, 1),
        actual_seq_lengths=[3, 0, 2],
    )
    assert out.ravel().tolist() == [0.5, 0.75, 0.875, 0.75, 0.875]
    assert state.ravel().tolist() == [0.875, 0, 0.875]


@pytest.mark.slow
def test_each_cheaper_variant_costs_accuracy():
    inputs = random_inputs(Problem((256,), 1, 1, 80, 16), decay=0.002)
    truth = float64_outputs(**inputs)[1]
    variants = [VECTOR_ONLY, Variant(), Variant(split=False), Variant(state_type="bfloat16")]
    errors = [relative_rms(reference(**inputs, variant=variant)[1], truth) for variant in variants]
    assert errors == sorted(set(errors))
    assert errors[-1] < 2**-7  # a few roundings to bf16


@pytest.mark.slow
@pytest.mark.parametrize(
    "arithmetic",
    [
        Arithmetic(subnormals="keep_add_mul", fused_multiply_add=True),
        Arithmetic(exp="native", div="native", mmad="native"),
    ],
    ids=["950", "native"],
)
def test_other_arithmetics_differ_by_far_less_than_the_kernels_error(arithmetic):
    inputs = random_inputs(MIXED)
    exact = reference(**inputs)[0]
    own_error = relative_rms(exact, float64_outputs(**inputs)[0])
    assert relative_rms(reference(**inputs, arithmetic=arithmetic)[0], exact) < own_error / 4


@functools.cache
def gradient(arithmetic, lengths):
    def loss(arrays, size):
        results = reference(**arrays, actual_seq_lengths=lengths, arithmetic=arithmetic)
        return size * sum((x.astype(np.float32) ** 2).sum() for x in results)

    return jax.jit(jax.grad(loss))


def central_difference(inputs, name, direction, step=1e-6):
    def loss(sign):
        moved = inputs | {name: np.float64(inputs[name]) + sign * step * direction}
        return sum((x**2).sum() for x in float64_outputs(**moved))

    return (loss(1) - loss(-1)) / (2 * step)


@pytest.mark.slow
def test_float64_gradients_are_the_recurrences_without_the_x64_flag():
    inputs = random_inputs(TAIL)
    arrays, lengths = widened(inputs)
    for name, grad in gradient(FLOAT64, lengths)(arrays, 1.0).items():
        assert grad.dtype == np.float32
        size = np.linalg.norm(np.float64(grad))
        assert central_difference(inputs, name, np.float64(grad) / size) == pytest.approx(
            size, 1e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [Problem((128,), 1, 1, 16, 16), MIXED],
    ids=["cube", "mixed"],
)
def test_gradients_pass_through_the_roundings(problem):
    rounded = gradient(EXACT, problem.lengths)
    for decay, size in [(0.05, 1.0), (0.05, 1e-12), (0.05, 1e9), (30, 1.0)]:
        inputs = random_inputs(problem, decay=decay)
        for name, grad in rounded(widened(inputs)[0], size).items():
            grad = np.float64(grad) / size
            length = np.linalg.norm(grad)
            assert np.isfinite(length)
            if decay < 1:
                # The forward values carry fp16 roundings of 2**-11 each.
                slope = central_difference(inputs, name, grad / length)
                assert slope == pytest.approx(length, rel=2**-9)


def test_a_tails_padding_keeps_gradients_finite_under_strong_decay():
    arrays, lengths = widened(random_inputs(TAIL, decay=200))
    assert all(np.isfinite(x).all() for x in gradient(FLOAT64, lengths)(arrays, 1.0).values())


def test_wider_inputs_are_rounded_and_give_the_same_values_in_fp32():
    inputs = random_inputs(TAIL)
    nudged = {name: np.float64(inputs[name]) * (1 + 2**-14) for name in ("query", "key", "beta")}
    expected = tuple(np.float32(x) for x in reference(**inputs))
    assert_same_bits(reference(**inputs | nudged), expected)


@pytest.mark.slow
def test_float32_is_the_algorithm_without_fp16():
    inputs = random_inputs(TAIL)
    out, _ = reference(**inputs, arithmetic=FLOAT32)
    assert out.dtype == np.float32
    assert relative_rms(out, float64_outputs(**inputs)[0]) < 2**-20


def test_an_infinite_gate_returns_and_spares_earlier_tokens():
    inputs = random_inputs(TAIL)
    clean = np.asarray(reference(**inputs)[0])
    inputs["g"][5] = -np.inf
    out = np.asarray(reference(**inputs)[0])
    assert_same_bits(out[:5], clean[:5])
    assert np.isnan(out[5:]).all()  # -inf - (-inf), as the kernel's decay matrix has it


def test_nan_stays_in_its_own_sequence():
    inputs = random_inputs(MIXED)
    clean = jax.device_get(reference(**inputs, arithmetic=FLOAT64))
    for name in ("query", "key", "value", "beta", "g"):
        inputs[name][0] = np.nan
    out, state = jax.device_get(reference(**inputs, arithmetic=FLOAT64))
    assert_same_bits((out[133:], state[1:]), (clean[0][133:], clean[1][1:]))


@pytest.mark.parametrize("lengths", [(), (0, 0)])
def test_no_tokens_give_empty_outputs_and_zero_states(lengths):
    inputs = random_inputs(Problem(lengths, 1, 2, 4, 3))
    results = KERNEL.run_stages(**inputs)
    assert list(results) == list(STAGES)
    assert results["Kb"].shape == (0, 2, 64, 4)
    expected = np.zeros((0, 2, 3)), np.zeros((len(lengths), 2, 3, 4))
    assert_same_bits((results["out"], results["final_state"]), tuple(map(np.float16, expected)))
    assert_same_bits(float64_outputs(**inputs), expected)


def test_every_narrowing_names_its_site():
    sites = set()

    @dataclasses.dataclass(frozen=True)
    class Listing(Arithmetic):
        def round_to(self, x, dtype, *, site="round"):
            sites.add(site)
            return super().round_to(x, dtype, site=site)

    jax.eval_shape(lambda: reference(**random_inputs(MIXED), arithmetic=Listing()))
    split = ["Kb", "Qs", "A10", "T00", "T11", "A10T00", "T", "Kc", "Qe", "M", "Kw"]
    plain = {"K", "Kg", "Vb", "S", "Vn", "out", "final_state"}
    assert sites == plain | {f"{name}.{part}" for name in split for part in ("hi", "lo")}


@pytest.mark.parametrize("name", CASES)
def test_cases_are_valid_and_seeded(name):
    inputs = CASES[name]()
    assert sum(problem_of(inputs).lengths) == len(inputs["query"])
    assert_same_bits(CASES[name](), inputs)
    assert (CASES[name](seed=1)["key"] != inputs["key"]).any()


def test_the_first_case_has_correlated_keys_and_a_tail():
    key = np.float32(next(iter(CASES.values()))()["key"][:, 0])
    assert len(key) % 64
    assert (key @ key.T).mean() == pytest.approx(0.5, abs=0.05)
