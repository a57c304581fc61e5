"""The sum that adds each partial as it is made, against the one that stores them all."""

import jax
import numpy as np
import pytest

from npu_model import EXACT, Rounding, change_sites, round_to_format
from streamk_jax import KERNEL, Problem, Tiling, matmul, random_inputs
from tests.npu_model.numerics.bits import assert_same_bits

# Eight whole tiles, and one in four slices.
INPUTS = random_inputs(Problem(40, 35, 100, "float32", bias=True))
TILING = Tiling(8, 16, 16, 16, 32, 32)
COARSE = change_sites({"sum": Rounding("bfloat16", mode="stochastic", key=1)})


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", [EXACT, COARSE], ids=["exact", "changed"])
def test_reading_the_partials_changes_no_bit(arithmetic):
    found = KERNEL.run_stages(**INPUTS, tiling=TILING, arithmetic=arithmetic)
    assert_same_bits(found["c"], matmul(**INPUTS, tiling=TILING, arithmetic=arithmetic))


def test_a_changed_sum_shows_in_the_partials():
    partials = KERNEL.run_stages(**INPUTS, tiling=TILING, arithmetic=COARSE)["partials"]
    assert_same_bits(partials, round_to_format(partials, "bfloat16"))


def test_a_changed_sum_keeps_the_derivative_of_the_product():
    def total(a):
        return matmul(**INPUTS | {"a": a}, tiling=TILING, arithmetic=COARSE).sum()

    expected = np.broadcast_to(INPUTS["b"].sum(axis=1), INPUTS["a"].shape)
    np.testing.assert_allclose(jax.grad(total)(INPUTS["a"]), expected, atol=1e-5)
