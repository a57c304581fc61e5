import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from npu_model import FLOAT64
from softmax_jax import softmax
from tests.softmax_jax.oracle import logits

FORWARD, REVERSE = jax.jacfwd, jax.jacrev
X, WHERE = logits((3, 2), spread=1), np.array([[True, True], [True, False], [True, True]])


def plain(x):
    e = jnp.exp(x) * WHERE
    return e / e.sum(axis=0)


def nested(function, modes):
    return jax.jit(functools.reduce(lambda f, mode: mode(f), modes, function))


@pytest.mark.slow
@pytest.mark.parametrize(
    "modes",
    [
        pytest.param([FORWARD], id="forward"),
        pytest.param([REVERSE], id="reverse"),
        pytest.param([REVERSE, FORWARD], id="hessian"),
        pytest.param([REVERSE, REVERSE], id="reverse-twice"),
    ],
)
def test_first_and_second_derivatives(modes):
    actual = nested(lambda x: softmax(x, 0, where=WHERE), modes)(X)
    np.testing.assert_allclose(actual, nested(plain, modes)(X), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("modes", [[FORWARD, REVERSE, FORWARD], [REVERSE] * 4], ids=["3", "4"])
def test_higher_derivatives_along_a_line(modes):
    direction = logits(X.shape, spread=1, seed=1)
    actual = nested(lambda t: softmax(X + t * direction, 0, where=WHERE)[0].sum(), modes)(0.0)
    with jax.enable_x64(True):
        expected = nested(lambda t: plain(X + t * direction)[0].sum(), modes)(np.float64(0))
    assert float(actual) == pytest.approx(float(expected), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["ara_online", "ar_recompute"])
def test_float64_gradients_match_finite_differences(template):
    x, weights, step = (logits((2, 300), np.float64, seed=seed) for seed in range(3))
    with jax.enable_x64(True):
        run = functools.partial(softmax, template=template, arithmetic=FLOAT64)
        gradient = np.asarray(jax.grad(lambda x: (run(x) * weights).sum())(x))
        change = np.asarray(run(x + 1e-5 * step) - run(x - 1e-5 * step)) / 2e-5
    assert (gradient * step).sum() == pytest.approx((change * weights).sum(), rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(np.float32, None), (np.float16, None), (ml_dtypes.bfloat16, None), (np.float16, np.float32)],
)
def test_the_backward_pass_keeps_the_output_alone(dtype, out_dtype):
    x = jnp.asarray(logits((300, 4), dtype))
    y, pull = jax.vjp(lambda x: softmax(x, 0, out_dtype=out_dtype), x)
    (kept,) = jax.tree.leaves(pull)
    assert kept.dtype == y.dtype
    assert (kept == y).all()
    cotangent = logits(y.shape, y.dtype, seed=1)
    (gradient,) = pull(cotangent)
    y, cotangent = np.asarray(y, np.float64), cotangent.astype(np.float64)
    expected = y * (cotangent - (y * cotangent).sum(axis=0))
    assert gradient.dtype == dtype
    rounding = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(np.asarray(gradient, float), expected, rtol=rounding, atol=1e-7)


def test_gradients_under_vmap_with_a_mapped_mask():
    x, where = logits((3, 6)), logits((3, 6), seed=1) > -1

    def per_row(function):
        return jax.jit(jax.vmap(jax.grad(lambda x, where: function(x, where=where)[2])))(x, where)

    np.testing.assert_allclose(per_row(softmax), per_row(jax.nn.softmax), atol=1e-7)
