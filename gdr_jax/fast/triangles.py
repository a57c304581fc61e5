"""The C x C matrices of a chunk: its decays and the inverse. `chunk.py` defines the letters."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from jaxtyping import Array, Float

from gdr_jax.fast.products import dot
from gdr_jax.fast.tokens import row_sums

Square = Float[Array, "... C C"]

# Its exp is 0 in every float type. Unlike -inf, it can be multiplied by a mask's zeros.
LOWEST_GATE = -1e4


class Decays(NamedTuple):
    """How much survives between two points of a chunk."""

    between: Square  # D
    from_start: Float[Array, "... C 1"]  # e
    to_end: Float[Array, "... C 1"]  # f
    whole: Float[Array, "... 1 1"]  # e_C


def _masked(x: Square, mask: np.ndarray) -> Square:
    return jnp.where(np.expand_dims(mask, tuple(range(x.ndim - 2))), x, 0)


def lower(x: Square, diagonal: int = 0) -> Square:
    return _masked(x, np.tri(x.shape[-1], k=diagonal, dtype=bool))


def find_decays(g: Float[Array, "... C"]) -> Decays:
    # Each span is summed from its own gates. A difference of running sums would lose every
    # small gate that follows a large one.
    size = g.shape[-1]
    gates = jnp.maximum(g, LOWEST_GATE)
    up_to_row = lower(jnp.broadcast_to(gates[..., None, :], (*g.shape, size)))
    after_column = np.tri(size, k=-1, dtype=g.dtype)
    between = lower(jnp.exp(jnp.matmul(up_to_row, after_column, precision=Precision.HIGHEST)))
    from_start = between[..., :1] * jnp.exp(gates[..., :1, None])
    return Decays(between, from_start, between[..., -1, :, None], from_start[..., -1:, :])


def gate_gradient(d_spans: Square, d_prefixes: Float[Array, "... C"]) -> Float[Array, "... C"]:
    """Gives each gate the gradients of the exponents of D and e that contain it.

    Adding only those keeps dg accurate under strong decay, where the usual difference of row
    and column sums is all rounding error.
    """
    before_column = np.tri(d_spans.shape[-1], k=-1, dtype=d_spans.dtype).T
    opened = jnp.matmul(d_spans, before_column, precision=Precision.HIGHEST)
    return row_sums(lower(opened + d_prefixes[..., None]).mT)


def identity_minus(x: Square) -> Square:
    return jnp.broadcast_to(np.eye(x.shape[-1], dtype=x.dtype), x.shape) - x


def find_coupling(a: Square, beta: Float[Array, "... C 1"], precision: Precision) -> Square:
    """W such that `I - W B` inverts `I + A B` and `I - B W` inverts `I + B A`.

    Only the strictly lower part of `a` is read. The two passes need one inverse each, and W
    gives both without dividing by beta.

    It merges diagonal blocks of doubling size, so every intermediate is part of the answer.
    The shorter `(I - X)(I + X^2)(I + X^4)...` passes through huge powers when keys are alike,
    and loses all its digits.
    """
    size = a.shape[-1]

    def joins(width: int) -> Square:
        block = np.arange(size) // width
        return _masked(a, (block[:, None] == block + 1) & (block % 2 == 0))

    w = joins(1)
    for level in range(1, (size - 1).bit_length()):
        left, right = identity_minus(w * beta.mT), identity_minus(beta * w)
        w += dot(dot(left, joins(2**level), precision), right, precision)
    return w
