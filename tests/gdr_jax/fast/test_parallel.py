"""The GPU and TPU schedule, run on a CPU. It arranges a chunk's arithmetic in a way of its own."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    DECAYS,
    REFLECTING_TOLERANCE,
    TOLERANCE,
    accelerator_rule,
    assert_close,
    assert_matches_oracle,
    compiled,
    long_case,
    outputs_and_gradients,
    random_case,
)
from tests.gdr_jax.settings import unusual_settings

pytestmark = pytest.mark.unoptimised
slow = pytest.mark.slow
PER_TOKEN = ("q", "k", "v", "g", "beta")
# The tests that run by default all use this one program.
PACKED = {"use_qk_l2norm_in_kernel": True}


def one_document(**options):
    return random_case(length=601, **options) | {"segment_ids": np.ones((2, 601), np.int32)}


@pytest.mark.parametrize(
    "packing", ["segment_ids", *(pytest.param(p, marks=slow) for p in (None, "cu_seqlens"))]
)
def test_it_matches_the_recurrence_with_keys_of_any_length(packing):
    case = long_case(packing)
    lengths = np.random.default_rng(1).uniform(0.01, 10, (2, *case["q"].shape[:3], 1))
    case |= {"q": np.float32(case["q"] * lengths[0]), "k": np.float32(case["k"] * lengths[1])}
    assert_matches_oracle(accelerator_rule, case, **PACKED)


@pytest.mark.parametrize(
    ("name", "where", "value"),
    [
        ("g", np.s_[:], -27.6),
        ("g", np.s_[5:32], -80),
        ("g", 10, -1e9),
        ("g", [0, 63, 64, 100], -np.inf),
        ("beta", np.s_[::3], 0),
    ],
)
def test_extreme_gates_give_right_values_and_gradients(name, where, value):
    case = one_document(beta=(0, 1))
    case[name][:, where] = value
    assert_matches_oracle(accelerator_rule, case, **PACKED)


@pytest.mark.parametrize(("correlation", "beta"), [(0.9, (1.98, 2)), (0.99, (0.9, 1))])
def test_keys_alike_do_not_blow_up_the_inverse(correlation, beta):
    case = one_document(correlation=correlation, decay="none", beta=beta)
    assert_matches_oracle(accelerator_rule, case, REFLECTING_TOLERANCE, **PACKED)


@pytest.mark.parametrize("name", PER_TOKEN)
def test_a_nan_reaches_no_earlier_token_other_document_or_other_head(name):
    case, run = one_document(), compiled(accelerator_rule, **PACKED)
    case["segment_ids"][:, 50:] = 2
    clean = jax.device_get(run(case))
    case[name][0, 43, 0] = np.nan
    spoiled = jax.device_get(run(case))
    # Value heads 0 and 1 share key head 0.
    reached = np.zeros(clean["o"].shape, bool)
    reached[0, 43:50, : 2 if name in "qk" else 1] = True
    np.testing.assert_array_equal(np.isnan(spoiled["o"]), reached)
    np.testing.assert_array_equal(spoiled["o"][~reached], clean["o"][~reached])
    assert np.isnan(spoiled["k"][0, 43:50, 0]).all()
    for result in PER_TOKEN:
        np.testing.assert_array_equal(spoiled[result][:, 50:], clean[result][:, 50:])


@slow
@pytest.mark.parametrize(
    ("dtype", "custom_vjp"), [(jnp.bfloat16, True), (jnp.float16, True), (jnp.bfloat16, False)]
)
def test_16_bit_results_are_rounded_only_once(dtype, custom_vjp):
    case = random_case(length=128)
    case |= {name: case[name].astype(dtype) for name in ("q", "k", "v", "d_out")}
    actual = compiled(accelerator_rule, custom_vjp=custom_vjp)(case)
    expected = oracle.gated_delta_rule(**case)
    for name in "oqkv":
        narrow = actual.pop(name)
        one_rounding = oracle.relative_rms(expected[name].astype(dtype), expected[name])
        assert narrow.dtype == dtype
        assert oracle.relative_rms(narrow, expected[name]) < 1.01 * one_rounding, name
    assert_close(actual, expected)


@slow
@pytest.mark.parametrize(("length", "chunk_size"), [(1, None), (63, 7), (150, 100)])
def test_any_length_and_chunk_size_work(length, chunk_size):
    case = random_case(length=length, heads=1, value_heads=3)
    assert_matches_oracle(accelerator_rule, case, chunk_size=chunk_size)


@slow
def test_it_works_under_vmap_and_unusual_settings():
    cases = [
        random_case(rows=1, states=3, seed=seed) | {"cu_seqlens": np.int32(offsets)}
        for seed, offsets in enumerate([[0, 3, 3, 70], [0, 0, 66, 77]])
    ]
    run = jax.jit(jax.vmap(lambda case: outputs_and_gradients(accelerator_rule, case, **PACKED)))
    with unusual_settings():
        results = jax.device_get(run(jax.tree.map(lambda *x: np.stack(x), *cases)))
    for n, case in enumerate(cases):
        expected = oracle.gated_delta_rule(**case, **PACKED)
        assert_close({name: x[n] for name, x in results.items()}, expected)


@slow
def test_accuracy_holds_at_a_model_size():
    sizes = {"length": 500, "heads": 1, "value_heads": 2, "key_dim": 128, "value_dim": 128}
    for seed, (correlation, decay) in enumerate(itertools.product((0, 0.6, 0.9), DECAYS)):
        for beta, tolerance in (((0, 2), TOLERANCE), ((1.9, 2), REFLECTING_TOLERANCE)):
            case = random_case(
                rows=1, **sizes, correlation=correlation, decay=decay, beta=beta, seed=seed
            )
            assert_matches_oracle(accelerator_rule, case, tolerance)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_both_passes_lower_with_all_chunks_at_once_and_no_gather(platform):
    exported = jax.export.export(compiled(chunk_gated_delta_rule), platforms=[platform])
    program = exported(random_case(length=320)).mlir_module()
    assert "5x2x2x2x64x64xf32" in program  # chunks, rows, key heads, groups and a chunk's square
    assert "x4x8x8xf32" not in program  # the CPU's
    assert "stablehlo.gather" not in program
    assert program.count("stablehlo.while") == 3  # the state, its replay and its gradient
