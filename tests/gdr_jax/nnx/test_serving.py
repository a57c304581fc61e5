"""Every token's cache, narrow caches and `cu_seqlens`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from npu_model import EXACT
from tests.gdr_jax.nnx.layers import assert_close, inputs, new_layer, take, used_cache

pytestmark = pytest.mark.unoptimised
# An empty sequence, two that are shorter than the convolution, and padding at the end.
OFFSETS = np.int32([0, 1, 1, 3, 10])


@pytest.fixture(scope="module")
def layer():
    return new_layer()


def decode(layer, x, cache, mask=None):
    """The output and the cache after each token, stacked on axis 1."""
    steps = []
    for t in range(x.shape[1]):
        own = None if mask is None else mask[:, t : t + 1]
        y, cache = layer.extend(x[:, t : t + 1], cache, mask=own)
        steps.append((np.asarray(y)[:, 0], cache))
    return jax.tree.map(lambda *x: np.stack(x, axis=1), *steps)


def test_every_tokens_cache_is_the_one_that_decoding_leaves(layer):
    x, cache = inputs(length=6), used_cache(layer)
    mask = np.bool([[1] * 6, [0, 1, 0, 0, 1, 0]])
    results = layer.extend(x, cache, mask=mask, output_all_states=True)
    assert_close(results, decode(layer, x, cache, mask))


@pytest.mark.parametrize("all_states", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_packed_sequences_continue_their_own_caches(layer, all_states):
    x, cache = inputs(rows=1, length=12), used_cache(layer, 4)
    x[:, 10:] = np.nan
    y, following = jax.jit(
        lambda layer, x, cache, offsets: layer.extend(
            x, cache, cu_seqlens=offsets, output_all_states=all_states
        )
    )(layer, x, cache, OFFSETS)
    assert not np.asarray(y)[:, 10:].any()
    for n in (0, 2, 3):
        own = slice(*OFFSETS[n : n + 2])
        alone = take(decode(layer, x[[0, 0], own], take(cache, [n, n])), 0)
        assert_close(take(y, 0, own), alone[0])
        if all_states:
            assert_close(take(following, 0, own), alone[1])
        else:
            assert_close(take(following, n), take(alone[1], -1))
    if not all_states:
        chex.assert_trees_all_equal(take(following, 1), take(cache, 1))


@pytest.mark.slow
def test_offsets_pack_whole_sequences_as_ids_do(layer):
    x, ids = inputs(rows=1, length=12), np.int32([[1, 3, 3, *[4] * 7, 0, 0]])
    np.testing.assert_array_equal(layer(x, cu_seqlens=OFFSETS), layer(x, segment_ids=ids))
    rounded = new_layer(arithmetic=EXACT)
    traced = jax.make_jaxpr(lambda x: rounded(x, cu_seqlens=OFFSETS))(x)
    assert traced.out_avals[0].shape == x.shape


def test_a_narrow_cache_is_the_wide_one_rounded_once(layer):
    def narrow(cache):
        return jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), cache)

    x, cache = inputs(length=1), narrow(used_cache(layer))
    y, following = layer.extend(x, cache)
    chex.assert_trees_all_equal_shapes_and_dtypes(following, layer.init_cache(2, "bfloat16"))
    wide_y, wide = layer.extend(x, jax.tree.map(np.float32, cache))
    assert_close(y, wide_y)
    assert_close(following, narrow(wide), 1e-3)  # a last bit may tip a rounding


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"cu_seqlens": [0, 2, 5]},
            r"cache.q must have shape \[2, 3, 2, 16\] for this layer and N=2",
        ),
        ({"cu_seqlens": [0, 9]}, "cu_seqlens must end at T=5"),
        ({"cu_seqlens": [0, 5], "mask": [[1] * 5]}, "cu_seqlens cannot be used with mask"),
        ({"output_all_states": 1}, "output_all_states must be True or False"),
    ],
)
def test_bad_arguments_are_named(layer, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer.extend(inputs(1, 5), layer.init_cache(1), **options)
