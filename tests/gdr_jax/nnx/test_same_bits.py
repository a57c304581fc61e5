"""Which of the layer's results are the same bits, as docs/training/layer.md lists them."""

import chex
import jax
import numpy as np
import pytest

from gdr_jax.nnx import Config
from tests.gdr_jax.nnx.layers import assert_close, inputs, new_layer, take, used_cache

pytestmark = pytest.mark.slow
ROWS, PROMPT = 3, 21
both_phases = pytest.mark.parametrize("length", [1, PROMPT], ids=["decoding", "prefill"])


@pytest.fixture(scope="module")
def layer():
    """Its sizes are no other test's, so it reuses no program that was compiled quickly."""
    return new_layer(Config(24, 1, 3, 20, 12))


def extend(layer, x, cache, mask=None):
    return layer.extend(x, cache, mask=np.ones(x.shape[:2], bool) if mask is None else mask)


@both_phases
def test_a_row_does_not_depend_on_what_the_other_rows_hold(layer, length):
    x, cache = inputs(ROWS, length), used_cache(layer, ROWS)
    expected = take(extend(layer, x, cache), 1)
    for factor in (0, 1e36, np.nan):
        other = jax.tree.map(lambda x, f=factor: np.stack([x[2] * f, x[1], x[0]]), (x, cache))
        chex.assert_trees_all_equal(take(extend(layer, *other), 1), expected)


@both_phases
def test_a_masked_row_keeps_its_cache(layer, length):
    cache, mask = used_cache(layer, ROWS), np.ones((ROWS, length), bool)
    mask[0] = False
    following = extend(layer, inputs(ROWS, length), cache, mask)[1]
    chex.assert_trees_all_equal(take(following, 0), take(cache, 0))


def test_an_output_does_not_depend_on_later_tokens(layer):
    x, other = inputs(ROWS, PROMPT), inputs(ROWS, PROMPT)
    other[:, 11:] = 1e30 * inputs(ROWS, PROMPT - 11, seed=1)
    first, second = (extend(layer, u, used_cache(layer, ROWS))[0] for u in (x, other))
    np.testing.assert_array_equal(np.asarray(first)[:, :11], np.asarray(second)[:, :11])


def test_other_batch_sizes_and_decoding_agree_with_prefill_to_a_few_roundings(layer):
    x, cache = inputs(ROWS, PROMPT), used_cache(layer, ROWS)
    prefilled, cache, outputs = take(extend(layer, x, cache), slice(1)), take(cache, slice(1)), []
    for t in range(PROMPT):
        y, cache = layer.extend(x[:1, t : t + 1], cache)
        outputs.append(y)
    assert_close((np.concatenate(outputs, axis=1), cache), prefilled, 2e-6)
