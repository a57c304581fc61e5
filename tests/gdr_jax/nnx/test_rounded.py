"""The layer with the kernel's own roundings."""

import jax
import numpy as np
import pytest

from gdr_jax import reference
from gdr_jax.fast.tokens import Tokens
from gdr_jax.nnx.rounded import rounded_rule
from npu_model import EXACT, FLOAT32
from tests.gdr_jax.nnx.layers import assert_close, inputs, new_layer, results_and_gradients
from tests.gdr_jax.oracle import relative_rms

pytestmark = pytest.mark.unoptimised
IDS = np.int32([[0] * 2 + [1] * 3 + [0] + [1] * 2 + [2] * 62, [0] * 70, [3] * 70])
# The kernel rounds its inputs, several intermediates and its output to 11 bits.
ROUNDING = 4e-3


@pytest.mark.slow
def test_the_output_is_rounded_and_gradients_pass_straight_through_however_small():
    x, d_y = inputs(rows=3), 1e-9 * inputs(rows=3, seed=1)
    x[IDS == 0] = np.nan
    rounded, plain = (
        results_and_gradients(new_layer(arithmetic=arithmetic), x, d_y, segment_ids=IDS)
        for arithmetic in (EXACT, None)
    )
    assert_close(rounded, plain, ROUNDING)
    assert relative_rms(rounded["y"], plain["y"]) > 1e-4


@pytest.mark.slow
def test_without_roundings_the_cache_and_masks_work_as_in_the_fast_layer():
    def run(layer):
        _, cache = layer.extend(inputs(3, 6), layer.init_cache(3))
        return layer.extend(inputs(3, 6, seed=1), cache, mask=IDS[:, :6])

    assert_close(run(new_layer(arithmetic=FLOAT32)), run(new_layer()))


@pytest.mark.slow
def test_each_document_gets_the_references_bits():
    random = np.random.default_rng(0)
    # Entries of 1 / 4 make unit rows, which fp16 cannot tell from their normalised form.
    q, k = np.float32(random.choice([-0.25, 0.25], (2, 1, 70, 2, 16)))
    v, beta = np.float32(random.normal(size=(1, 70, 4, 8))), np.float32(random.random((1, 70, 4)))
    states = np.float32(random.normal(size=(1, 4, 16, 8)))
    out, final = rounded_rule(
        Tokens(q, k, v, -beta, beta), jax.numpy.asarray(states), IDS[:1], EXACT
    )
    live = IDS[:1] > 0
    expected = reference(
        q[live], k[live], v[live], g=-beta[live], beta=beta[live], scale=0.25,
        initial_state=np.concatenate([states.mT, 0 * states.mT]), actual_seq_lengths=[5, 62],
    )  # fmt: skip
    np.testing.assert_array_equal(out[live], expected[0])
    np.testing.assert_array_equal(final[0].mT, expected[1][1])


def test_traced_boundaries_are_refused():
    layer = new_layer(arithmetic=EXACT)
    with pytest.raises(TypeError, match="must be known when tracing"):
        jax.jit(lambda ids: layer(inputs(rows=3), segment_ids=ids))(IDS)
