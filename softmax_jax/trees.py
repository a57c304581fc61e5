"""The templates' sums along an axis. They are what the kernel's reference runs.

Each takes float32, float16 or bfloat16 values, adds them in the arithmetic's working type, and
returns that type without the axis. An empty axis sums to 0; infinities and NaN follow IEEE 754.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from npu_model.arguments import whole_number
from npu_model.kernel.operands import as_operand, float_operand
from npu_model.kernel.stages import Recorder
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import working_types
from softmax_jax.definition import checked_axis, collapse
from softmax_jax.exact import bin_fold
from softmax_jax.tiling.tiles import MAX_BIN, TEMPLATES

__all__ = [
    "ar_full_load_sum",
    "ar_recompute_sum",
    "ar_small_r_sum",
    "ara_full_load_sum",
    "bin_fold_sum",
    "nlast_reduce_sum",
]


def bin_fold_sum(
    x: Float[ArrayLike, "..."],
    axis: int,
    *,
    bin_size: int = MAX_BIN,
    arithmetic: Arithmetic = EXACT,
) -> Float[Array, "..."]:
    """ARA Recompute's sum: bins folded in pairs, summed, and merged by the cache tree.

    With B the largest power of two strictly below the number of bins:
    `p[i] = nlast_reduce_sum(bin[i] + bin[B + i]);  s = ((p[0] + p[1]) + (p[2] + p[3])) + ...`.
    A short last bin is added to the first rows of its partner.

    Args:
        x: The values.
        axis: The axis to sum.
        bin_size: Rows in a bin, at most 128. The vendor always uses 128.
        arithmetic: How to add.

    Returns:
        The sums.

    Example:
        >>> x = np.float32([2**24] + [1] * 299)  # added in order, every 1 would be lost
        >>> int(bin_fold_sum(x, 0)) - 2**24
        298
    """
    size = whole_number("bin_size", bin_size, least=1, most=MAX_BIN)
    return _checked_sum(bin_fold.nlast, x, axis, arithmetic, bin_size=size)


def nlast_reduce_sum(
    x: Float[ArrayLike, "..."], axis: int, *, arithmetic: Arithmetic = EXACT
) -> Float[Array, "..."]:
    """The sum of one bin of ARA Recompute.

    Up to 8 rows add far pairs first: `((0+4)+(2+6)) + ((1+5)+(3+7))`. More are folded onto the
    largest power of two below their number; each run of 8 is then summed so, and so are the runs.

    Args:
        x: The values.
        axis: The axis to sum, of at most 128 values.
        arithmetic: How to add.

    Returns:
        The sums.

    Example:
        >>> float(nlast_reduce_sum(np.float32([2**24, 1, -(2**24)]), 0))
        1.0
    """
    return _checked_sum(bin_fold.nlast, x, axis, arithmetic, most=MAX_BIN)


def ara_full_load_sum(
    x: Float[ArrayLike, "..."], axis: int, *, arithmetic: Arithmetic = EXACT
) -> Float[Array, "..."]:
    """ARA FullLoad's sum: one fold, and then neighbours first.

    With P the largest power of two strictly below the length:
    `w[i] = x[i] + x[P + i];  s = ((w[0] + w[1]) + (w[2] + w[3])) + ...`.

    Args:
        x: The values.
        axis: The axis to sum.
        arithmetic: How to add.

    Returns:
        The sums.

    Example:
        >>> float(ara_full_load_sum(np.float32([2**24, 1, -(2**24), 1]), 0))
        2.0
    """
    return _checked_sum(bin_fold.ara_full_load, x, axis, arithmetic)


def ar_recompute_sum(
    x: Float[ArrayLike, "..."], axis: int, *, bin_size: int, arithmetic: Arithmetic = EXACT
) -> Float[Array, "..."]:
    """AR Recompute's sum: `bin_fold_sum` with long bins, each summed by the toolkit's ReduceSum.

    That folds a bin onto a power of two, adds its registers of 64 lane by lane, and adds the
    lanes neighbours first. For a bin of at most 64 values only the last step is assumed to remain.

    Args:
        x: The values.
        axis: The axis to sum.
        bin_size: The tiling's, which depends on the size of UB and on the types.
        arithmetic: How to add.

    Returns:
        The sums.

    Example:
        >>> float(ar_recompute_sum(np.ones(1000, np.float16), 0, bin_size=256))
        1000.0
    """
    size = whole_number("bin_size", bin_size, least=1)
    return _checked_sum(bin_fold.library, x, axis, arithmetic, bin_size=size)


def ar_full_load_sum(
    x: Float[ArrayLike, "..."], axis: int, *, arithmetic: Arithmetic = EXACT
) -> Float[Array, "..."]:
    """AR FullLoad's sum: neighbours first in each register of 64, and then over the registers.

    More than 64 values are first folded onto the largest power of two below their number, and so
    are more than 64 registers' sums.

    Args:
        x: The values.
        axis: The axis to sum, of at most 16,384 values.
        arithmetic: How to add.

    Returns:
        The sums.

    Example:
        >>> float(ar_full_load_sum(np.float32([2**24, 1, -(2**24), 1]), 0))
        1.0
    """
    most = TEMPLATES["ar_full_load"].max_r
    return _checked_sum(bin_fold.ar_full_load, x, axis, arithmetic, most=most)


def ar_small_r_sum(
    x: Float[ArrayLike, "..."], axis: int, *, arithmetic: Arithmetic = EXACT
) -> Float[Array, "..."]:
    """AR small R's sum, far pairs first: `((0+4)+(2+6)) + ((1+5)+(3+7))`.

    Args:
        x: The values.
        axis: The axis to sum, of at most 16 values.
        arithmetic: How to add.

    Returns:
        The sums.

    Example:
        >>> float(ar_small_r_sum(np.float32([2**24, 1, -(2**24), 1]), 0))
        2.0
    """
    return _checked_sum(bin_fold.far_pairs, x, axis, arithmetic, most=TEMPLATES["ar_small_r"].max_r)


def _checked_sum(
    order: bin_fold.Order,
    x: Any,
    axis: int,
    arithmetic: Arithmetic,
    *,
    bin_size: int | None = None,
    most: int | None = None,
) -> Array:
    with working_types(arithmetic):
        x = as_operand(float_operand("x", x), arithmetic)
        axis = checked_axis(axis, x.shape)
        length = collapse(x.shape, axis)[1]
        if most is not None and length > most:
            raise ValueError(f"x may have at most {most} values along axis {axis}; got {length}")
        sums: Array = _sum(arithmetic.widen(x), axis, order, bin_size or length, arithmetic)
    return sums


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _sum(
    x: Array, axis: int, order: bin_fold.Order, bin_size: int, arithmetic: Arithmetic
) -> Array:
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    if not x.size:
        return jnp.zeros(shape, np.dtype(x.dtype))
    rows = x.reshape(collapse(x.shape, axis))
    total = bin_fold.bin_fold_sum(rows, bin_size, order, arithmetic, arithmetic, Recorder())
    return total.reshape(shape)
