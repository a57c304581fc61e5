import jax
import numpy as np
import pytest
from jax import lax

from softmax_jax import KERNEL, bin_fold_sum
from softmax_jax.exact import bin_fold
from tests.softmax_jax.oracle import assert_same_bits, logits


@pytest.mark.parametrize("rows", [17, 20, 23, 32])
def test_folding_in_parts_equals_folding_the_whole(rows):
    @jax.jit
    def both(x):
        whole = bin_fold.far_pairs(lax.add, bin_fold._runs(bin_fold._fold(lax.add, x, 16), 4))
        return bin_fold._fold_and_sum(lax.add, x, 16, 4, bin_fold.far_pairs), whole

    assert_same_bits(*both(logits((rows, 32))))


def test_the_kernels_sum_is_the_public_one():
    found = KERNEL.run_stages(**KERNEL.cases["folded_bins"]())
    assert_same_bits(found["sum"], bin_fold_sum(np.asarray(found["exponentials"]), 1))
