"""Inputs that have broken other softmaxes, each among ordinary columns that must not change."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from softmax_jax import softmax
from tests.softmax_jax.oracle import assert_same_bits, logits

LONG_TEMPLATES = ["ara_recompute", "ara_online", "ar_recompute", "ar_full_load"]


def among_ordinary(hard, template, **options):
    """The softmax of each of `hard`, as rows in an AR template and as columns otherwise."""
    ordinary = logits((len(hard) + 2, hard.shape[1]), hard.dtype)
    mixed = np.concatenate([ordinary[:1], hard, ordinary[-1:]])

    def run(rows):
        if template.startswith("ar_"):
            return np.asarray(softmax(rows, 1, template=template, **options))
        return np.asarray(softmax(rows.T[None], 1, template=template, **options))[0].T

    y = run(mixed)
    assert_same_bits(y[[0, -1]], run(ordinary)[[0, -1]])
    return y[1:-1]


@pytest.mark.parametrize("template", [*LONG_TEMPLATES, "ara_full_load", "ar_small_r"])
def test_infinities_and_nan(template):
    r = {"ara_full_load": 150, "ar_small_r": 16}.get(template, 300)
    hard = np.zeros((4, r), np.float32)
    hard[0, :-2] = hard[1] = -np.inf
    hard[2, -1], hard[3, 5] = np.inf, np.nan
    y = among_ordinary(hard, template)
    assert y[0].tolist() == [0] * (r - 2) + [0.5, 0.5]
    assert np.isnan(y[1:]).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "template",
    [pytest.param(t, marks=[pytest.mark.slow] * (t != "ara_recompute")) for t in LONG_TEMPLATES],
)
def test_a_16_bit_sum_does_not_stall(template, dtype):
    assert (among_ordinary(np.zeros((1, 4096), dtype), template) == 2.0**-12).all()


@pytest.mark.parametrize(
    "template",
    [
        pytest.param(t, marks=[pytest.mark.slow] * (t != "ara_recompute"))
        for t in LONG_TEMPLATES[:3]
    ],
)
def test_a_sum_beyond_float16(template):
    y = among_ordinary(np.zeros((1, 70000), np.float16), template)
    assert (y == np.float16(1.4305e-5)).all()


def test_the_gradient_of_a_sum_beyond_float16():
    y, pull = jax.vjp(lambda x: softmax(x, 1), jnp.zeros((1, 70000, 3), np.float16))
    # Summed in fp16, this cotangent overflows too.
    (gradient,) = pull(jnp.full_like(y, 30000).at[0, 0].set(-30000))
    np.testing.assert_allclose(gradient[0, 0], -60000 / 70000, rtol=5e-3)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("hidden", [200, np.inf, np.nan])
def test_a_masked_value_reaches_neither_result_nor_gradient(hidden):
    x, where = np.float32([2, 2, hidden]), np.array([True, True, False])
    assert softmax(x, where=where).tolist() == [0.5, 0.5, 0]
    assert jax.grad(lambda x: softmax(x, where=where)[0])(x).tolist() == [0.25, -0.25, 0]


@pytest.mark.parametrize("template", ["ara_recompute", "ara_online"])
def test_a_fully_masked_column_is_zero(template):
    x, where = logits((300, 3)), np.array([True, False, True])
    x[:, 1] = -np.inf
    with jax.debug_nans():
        y, pull = jax.vjp(lambda x: softmax(x, 0, where=where, template=template), x)
        (gradient,) = pull(logits(x.shape, seed=1))
    assert not y[:, 1].any()
    assert not gradient[:, 1].any()
    np.testing.assert_allclose(y[:, ::2], jax.nn.softmax(x[:, ::2], 0), rtol=1e-5)
