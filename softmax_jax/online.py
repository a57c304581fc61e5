"""ARA Online's first pass, built from its published formulas alone: no golden confirms it.

For each bin: `m' = max(m, max(bin));  l = l exp(m - m') + sum(exp(bin - m'))`. A bin is taken to
be summed row by row, and the product to be rounded before the sum.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from npu_model.arguments import ceil_div
from npu_model.numerics import Arithmetic
from softmax_jax import orders


def in_bins(x: Float[Array, "A1 R A0"], bin_size: int) -> Float[Array, "A1 bins size A0"]:
    """Pads the last bin with -inf, which adds nothing."""
    a1, r, a0 = x.shape
    bins = ceil_div(r, bin_size)
    padding = ((0, 0), (0, bins * bin_size - r), (0, 0))
    return jnp.pad(x, padding, constant_values=-np.inf).reshape(a1, bins, bin_size, a0)


def running_max(bins: Float[Array, "A1 bins size A0"]) -> Float[Array, "A1 bins A0"]:
    """m after each bin.

    It starts from the lowest finite value. From -inf, as the formulas have it, a leading bin of
    -inf would give -inf - (-inf) = NaN; any other column gets the same bits either way.
    """
    return jnp.maximum(lax.cummax(bins.max(axis=2), axis=1), np.finfo(bins.dtype).min)


def bin_sums(
    bins: Float[Array, "A1 bins size A0"],
    maxima: Float[Array, "A1 bins A0"],
    arithmetic: Arithmetic,
) -> Float[Array, "A1 bins A0"]:
    """Each bin's sum, relative to the maximum so far."""
    exponentials = arithmetic.exponential(arithmetic.sub(bins, maxima[:, :, None]))
    return arithmetic.chain(
        "add", lambda ar, v: orders.row_by_row(ar.add, v), lambda v: v.sum(axis=2), exponentials
    )


def rescaled_total(
    sums: Float[Array, "A1 bins A0"], maxima: Float[Array, "A1 bins A0"], arithmetic: Arithmetic
) -> Float[Array, "A1 A0"]:
    """l after the last bin."""

    def step(total: Array, scale_and_sum: tuple[Array, Array]) -> tuple[Array, None]:
        scale, bin_sum = scale_and_sum
        return arithmetic.add(arithmetic.mul(total, scale), bin_sum), None

    scales = arithmetic.exponential(arithmetic.sub(maxima[:, :-1], maxima[:, 1:]))
    return lax.scan(step, sums[:, 0], (scales.swapaxes(0, 1), sums[:, 1:].swapaxes(0, 1)))[0]
