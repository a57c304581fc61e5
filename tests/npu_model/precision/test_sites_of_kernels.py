"""A change to a kernel's site takes effect there, and nowhere else."""

import jax
import ml_dtypes
import numpy as np
import pytest

import gdr_jax
from npu_model import FLOAT64, Rounding, change_sites, execute, round_to_format
from npu_model.compare import nrmse
from softmax_jax import softmax
from streamk_jax import Problem, build_program, matmul, matmul_leaky_relu
from tests.npu_model.numerics.bits import assert_same_bits

A, B = np.float16(np.random.default_rng(0).standard_normal((2, 16, 16)))
DELTA = gdr_jax.random_inputs(gdr_jax.Problem((70, 0, 3), 1, 2, 16, 8))


def test_a_change_to_one_kernel_leaves_the_next_its_own_cast():
    changed = change_sites({"y": "float8_e4m3fn"})
    product = matmul(A, B, arithmetic=changed)
    assert_same_bits(product, matmul(A, B))
    expected = np.asarray(softmax(product, out_dtype="float32")).astype(ml_dtypes.float8_e4m3fn)
    assert_same_bits(softmax(product, arithmetic=changed), np.float16(expected))


@pytest.mark.parametrize(
    ("run", "site", "dtype"),
    [
        (lambda ar: matmul(A, B, arithmetic=ar), "cast", "float16"),
        (lambda ar: matmul(A, B, out_dtype="float32", arithmetic=ar), "cast", "float32"),
        (lambda ar: matmul_leaky_relu(A, B, arithmetic=ar), "activation", "float16"),
        (lambda ar: softmax(A, arithmetic=ar), "y", "float16"),
        (lambda ar: softmax(np.float32(A), arithmetic=ar), "y", "float32"),
        pytest.param(
            lambda ar: gdr_jax.reference(**DELTA, arithmetic=ar)[0],
            *("out", "float16"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_result_keeps_its_type_unless_its_own_cast_needs_more(run, site, dtype):
    def type_with(changes):
        return jax.eval_shape(lambda: run(change_sites(changes))).dtype

    assert type_with({"elsewhere": "exact", site: "float8_e5m2"}) == dtype
    assert type_with({site: "bfloat16"}) == np.float32


def test_scopes_nest_and_take_in_casts():
    changed = change_sites({"first.*": "e5m2", "second.inner.x": "e5m1", "bare": "e5m3"})

    def rounded(arithmetic, site):
        return float(arithmetic.round_to(1.35, "float16", site=site))

    second = changed.at("second")
    assert [rounded(ar, "x") for ar in (changed.at("first"), second.at("inner"))] == [1.25, 1.5]
    assert [rounded(second, site) for site in ("x", "bare")] == [np.float16(1.35), 1.375]


def test_the_operands_of_an_fp16_product_can_be_changed():
    changed = change_sites({"a": "float8_e4m3fn", "b": Rounding("mxfp4_e2m1", block=4)})
    a, b = round_to_format(A, "float8_e4m3fn"), round_to_format(B, "mxfp4_e2m1", block=4, axis=0)
    assert_same_bits(matmul(A, B, arithmetic=changed), matmul(np.float16(a), np.float16(b)))


@pytest.mark.slow
def test_the_carried_state_can_be_changed_to_any_format():
    rounding = Rounding("int8", block="row")
    changed = gdr_jax.reference(**DELTA, arithmetic=change_sites({"carried_state": rounding}))
    assert_same_bits(
        changed, gdr_jax.reference(**DELTA, variant=gdr_jax.Variant(state_type=rounding))
    )
    assert 2e-3 < nrmse(changed[1], gdr_jax.KERNEL.definition(**DELTA)[1]) < 2e-2


def test_the_state_can_be_rounded_after_each_token():
    variant = gdr_jax.Variant(state_every="token", state_type="float8_e5m2")
    inputs = DELTA | {"scale": 1.0}
    q, k, v, beta, g = (np.float64(inputs[x][70:]) for x in ("query", "key", "value", "beta", "g"))
    state = np.float64(inputs["initial_state"][2, 1]).T
    for t in range(3):
        state = state * np.exp(g[t, 1])
        state += np.outer(k[t, 0], beta[t, 1] * (v[t, 1] - k[t, 0] @ state))
        last, state = q[t, 0] @ state, np.float64(state.astype(ml_dtypes.float8_e5m2))
    out, final = gdr_jax.reference(**inputs, variant=variant)
    np.testing.assert_array_equal(final[2, 1].T, state)
    assert nrmse(out[-1, 1], last) < 1e-3
    with pytest.raises(ValueError, match="has no scan, inverse, products or split"):
        gdr_jax.Variant(state_every="token", split=False)


@pytest.mark.slow
def test_token_by_token_is_the_definition():
    variant = gdr_jax.Variant(state_every="token")
    results = gdr_jax.reference(**DELTA, variant=variant, arithmetic=FLOAT64)
    assert max(map(nrmse, results, gdr_jax.KERNEL.definition(**DELTA))) < 1e-14


def test_execute_refuses_a_change():
    program = build_program(Problem(16, 16, 16, "float16"), chip="910B3")
    with pytest.raises(ValueError, match="cannot follow change_sites"):
        execute(program, {"a": A, "b": B}, arithmetic=change_sites({"cast": "bfloat16"}))
