"""Products of small matrices. Any leading axes are batch axes."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax.lax import Precision
from jaxtyping import Array, Float

# A loop that adds more outer products than this runs out of vector registers.
MOST_FUSED_ROWS = 16


def dot(a: Array, b: Array, precision: Precision) -> Array:
    """`a b`."""
    return _contract(a, b, b.ndim - 2, precision)


def dot_transposed(a: Array, b: Array, precision: Precision) -> Array:
    """`a b^T`, without the copy that XLA makes of a transposed batch."""
    return _contract(a, b, b.ndim - 1, precision)


def dot_transposed_large(a: Array, b: Array, precision: Precision) -> Array:
    """`a b^T` where b is the larger. A CPU repacks the right operand, so b goes on the left."""
    return _as_written(dot_transposed(b, a, precision)).mT


def _as_written(x: Array) -> Array:
    """Keeps XLA from folding a transpose into the product beside it, which picks a slower one."""
    fixed: Array = jax.lax.optimization_barrier(x)  # type: ignore[no-untyped-call]
    return fixed


def _contract(a: Array, b: Array, b_axis: int, precision: Precision) -> Array:
    batch = tuple(range(a.ndim - 2))
    return jax.lax.dot_general(a, b, (((a.ndim - 1,), (b_axis,)), (batch, batch)), precision)


def add_outer_products(
    base: Float[Array, "... M N"],
    a: Float[Array, "... C M"],
    b: Float[Array, "... C N"],
    precision: Precision,
) -> Float[Array, "... M N"]:
    """`base + a^T b`.

    XLA's CPU backend cannot accumulate a product into an array. A few rows are faster as plain
    multiplications, which it fuses into one pass over `base`.
    """
    rows = a.shape[-2]
    if rows > MOST_FUSED_ROWS:
        return base + dot(_as_written(a.mT), b, precision)
    terms = [base, *(a[..., i, :, None] * b[..., i, None, :] for i in range(rows))]
    # Two sums, so that one need not wait for the other's last addition.
    middle = len(terms) // 2
    return reduce(jnp.add, terms[:middle]) + reduce(jnp.add, terms[middle:])


def stack(top: Array, bottom: Array) -> Array:
    return jnp.concatenate([top, bottom], axis=-2)


def halves(x: Array) -> tuple[Array, Array]:
    """The reverse of `stack`."""
    size = x.shape[-2] // 2
    return x[..., :size, :], x[..., size:, :]
