"""Both modes of differentiation, against formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from npu_model import FLOAT64
from streamk_jax import KERNEL, Problem, Tiling, matmul, matmul_leaky_relu, random_inputs

TILING = Tiling(3, 16, 16, 16, 25, 32)


def operands(seed, dtype="float32"):
    inputs = random_inputs(Problem(20, 18, 70, dtype, bias=True), seed=seed)
    return inputs["a"], inputs["b"], inputs["bias"]


def assert_close(found, expected, error=2e-5):
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float64(x), y, atol=error * np.abs(y).max(), rtol=0)


def plain(a, b, bias):
    return matmul(a, b, bias=bias, tiling=TILING)


def fused(a, b, bias):
    return matmul_leaky_relu(a, b, bias=bias, negative_slope=0.25, tiling=TILING)


@pytest.mark.parametrize(
    ("function", "slope"), [pytest.param(plain, 1, marks=pytest.mark.slow), (fused, 0.25)]
)
def test_forward_and_reverse(function, slope):
    (a, b, bias), (da, db, dbias) = (map(np.float64, operands(seed)) for seed in (0, 1))
    factor = np.where(a @ b + bias >= 0, 1, slope)
    _, tangent = jax.jit(lambda x, dx: jax.jvp(function, x, dx))(operands(0), operands(1))
    assert_close([tangent], [factor * (da @ b + a @ db + dbias)])
    weights = np.random.default_rng(2).standard_normal(factor.shape, np.float32)
    found = jax.jit(jax.grad(lambda x: (function(*x) * weights).sum()))(operands(0))
    inner = factor * weights
    assert_close(found, [inner @ b.T, a.T @ inner, inner.sum(0)])


def test_a_transposed_batch_gets_gradients_in_its_own_shapes_and_types():
    a, b, _ = operands(0, "bfloat16")

    def loss(a, b):
        return matmul(a, b, trans_a=True, out_dtype="float32").sum()

    found = jax.jit(jax.grad(loss, (0, 1)))(np.stack([a.T, a.T]), b)
    assert [x.dtype for x in found] == [jnp.bfloat16] * 2
    by_k = np.float64(b).sum(1)[:, None], 2 * np.float64(a).sum(0)[:, None]
    assert_close(found, [np.tile(by_k[0], (2, 1, 20)), np.tile(by_k[1], 18)], 2**-8)


@pytest.mark.parametrize(("cast_first", "slope"), [(True, np.float16(0.001)), (False, 0.001)])
def test_the_derivative_is_one_from_zero_up_and_the_rounded_slope_below(cast_first, slope):
    a, b = np.zeros((1, 1), "f2"), np.zeros((1, 3), "f2")

    def loss(bias, slope):
        y = matmul_leaky_relu(a, b, bias=bias, negative_slope=slope, cast_first=cast_first)
        return y.astype("float32").sum()

    by_bias, by_slope = jax.jit(jax.grad(loss, (0, 1)))(np.float32([-3, 0, 2]), 0.001)
    assert (by_bias.tolist(), by_slope) == ([np.float32(slope), 1, 1], -3)


def test_an_infinite_operand_does_not_spoil_the_tangent_of_the_bias():
    a, b = np.float32([[np.inf]]), np.float32([[1]])
    _, tangent = jax.jvp(
        lambda bias: matmul(a, b, bias=bias), [np.ones(1, "f4")], [np.ones(1, "f4")]
    )
    assert tangent.item() == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_float64_gradients_need_no_global_flag():
    def loss(a):
        c = matmul(a, np.float32([[2**24, 1, -(2**24)]]), arithmetic=FLOAT64)
        with jax.enable_x64(True):
            return c.sum().astype("float32")

    assert jax.grad(loss)(np.ones((1, 1), "f4")).item() == 1


def test_second_derivatives():
    a = np.float32([[1, 2, 3]])
    hessian = jax.jit(jax.hessian(lambda x: matmul(x, x, trans_b=True).sum()))(a)
    assert hessian.reshape(3, 3).tolist() == (2 * np.eye(3)).tolist()


def test_each_partial_depends_on_its_own_slice_of_k():
    def partials(a, bias):
        b, tiling = np.ones((40, 1), "f4"), Tiling(4, 16, 16, 16, 16, 16)
        return KERNEL.run_stages(a, b, bias=bias, tiling=tiling)["partials"].ravel()

    by_a, by_bias = jax.jit(jax.jacrev(partials, (0, 1)))(np.ones((1, 40), "f4"), np.ones(1, "f4"))
    np.testing.assert_array_equal(by_a[:, 0], np.arange(40) // 16 == np.arange(3)[:, None])
    assert by_bias.ravel().tolist() == [1, 0, 0]
