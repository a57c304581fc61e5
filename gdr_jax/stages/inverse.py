"""The inverse of a unit lower-triangular matrix, in the kernel's two ways."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gdr_jax.stages.calling import stage
from gdr_jax.stages.products import Cube
from npu_model.isa.types import FRACTAL
from npu_model.numerics import EXACT, Arithmetic


@stage
def row_inverse(a: Float[Array, "C C"], *, arithmetic: Arithmetic = EXACT) -> Float[Array, "C C"]:
    """T by substitution in fp32, as tails and narrow V tiles compute it.

    `T = (I - A)^-1`. Row i starts as `A[i]` and gains `A[i, k] T[k, :k]` for k ascending.

    Args:
        a: A. Only the entries below the diagonal are read.
        arithmetic: How to round.

    Returns:
        T, with ones on the diagonal and zeros above it.

    Example:
        >>> row_inverse(np.array([[0, 0, 0], [2, 0, 0], [1, 3, 0]])).tolist()
        [[1.0, 0.0, 0.0], [2.0, 1.0, 0.0], [7.0, 3.0, 1.0]]
    """
    a = jnp.tril(a, -1)
    return unit_lower(_substitute(a, arithmetic, from_identity=False))


@stage
def block_inverse(
    a: Float[Array, "C C"], *, split: bool = True, arithmetic: Arithmetic = EXACT
) -> Float[Array, "C C"]:
    """T from blocks of 16, joined on the cube into 32 and then 64.

    `T = (I - A)^-1`. The diagonal 16 x 16 blocks are inverted by substitution. Two halves join
    as `T10 = T11 (A10 T00)`, with both operands of each product split into hi + residual.

    Args:
        a: A. Only the entries below the diagonal are read. The kernel's C is 64; another is
            padded with zeros to 16 times a power of two.
        split: Whether the operands keep their residuals.
        arithmetic: How to round.

    Returns:
        T, with ones on the diagonal and zeros above it.

    Example:
        >>> t = block_inverse(np.eye(64, k=-1))
        >>> bool((t == np.tri(64)).all())
        True
    """
    size = len(a)
    padded = max(FRACTAL, 1 << (size - 1).bit_length())
    a = jnp.pad(jnp.tril(a, -1), (0, padded - size))
    return unit_lower(invert_blocks(a, Cube(arithmetic, split)))[:size, :size]


def invert_blocks(a: Float[Array, "... C C"], cube: Cube) -> Float[Array, "... C C"]:
    """The recursion of `block_inverse`. As the kernel works in place, A01 stays where it is."""
    if a.shape[-1] == FRACTAL:
        return _substitute(a, cube.arithmetic, from_identity=True)
    (a00, a01), (a10, a11) = (jnp.split(rows, 2, axis=-1) for rows in jnp.split(a, 2, axis=-2))
    # Both halves at once, so that each size of block is compiled once.
    t00, t11 = jnp.unstack(invert_blocks(jnp.stack([a00, a11], axis=-3), cube), axis=-3)
    a10_t00 = cube.product((cube.compensated(a10, "A10"), cube.compensated(t00, "T00")))
    t10 = cube.product((cube.compensated(t11, "T11"), cube.compensated(a10_t00, "A10T00")))
    return jnp.block([[t00, a01], [t10, t11]])


def unit_lower(t: Float[Array, "C C"]) -> Float[Array, "C C"]:
    """`t` with ones on the diagonal and zeros above it."""
    return jnp.where(jnp.tri(len(t), k=-1, dtype=bool), t, jnp.eye(len(t), dtype=t.dtype))


def _substitute(a: Array, arithmetic: Arithmetic, *, from_identity: bool) -> Array:
    """Adds row k, once it is final, to the rows below it.

    Starting from I and starting from A give the same sums, except that `+0 + A` loses a -0.
    """
    index = jnp.arange(a.shape[-1], dtype=np.int32)

    def add_row(t: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        k, column = step
        row = lax.dynamic_index_in_dim(t, k, t.ndim - 2, allow_negative_indices=False)
        reached = (index[:, None] > k) & (index <= k if from_identity else index < k)[None]
        return jnp.where(reached, arithmetic.multiply_add(column[..., None], row, t), t), None

    if not len(index):
        return a
    start = jnp.broadcast_to(jnp.eye(len(index), dtype=a.dtype), a.shape) if from_identity else a
    return lax.scan(add_row, start, (index, jnp.moveaxis(a, -1, 0)))[0]
