"""One chunk of C tokens, forward and backward. Any leading axes are batch axes.

With S the state on entry, and vectors scaling rows:

    D_ij = exp(g_(j+1) + ... + g_i) for j <= i, else 0
    e_i = exp(g_1 + ... + g_i)                  f = the last row of D
    T = inverse(I + strict_lower(beta * K K^T * D))
    Z = V - e * (K S)                           U = T (beta * Z)
    O = e * (Q S) + (Q K^T * D) U               S' = e_C * S + K^T (f * U)

K and Q are stacked wherever both meet the same matrix. That saves a product, and leaves the
state one reader, after which XLA can update it in place.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from jaxtyping import Array, Float

from gdr_jax.fast.tokens import Tokens, row_sums

State = Float[Array, "... Dk Dv"]
Square = Float[Array, "... C C"]

# Its exp is 0 in every float type. Unlike -inf, it can be multiplied by a mask's zeros.
LOWEST_GATE = -1e4


class Decays(NamedTuple):
    """How much survives between two points of a chunk."""

    between: Square  # D
    from_start: Float[Array, "... C 1"]  # e
    to_end: Float[Array, "... C 1"]  # f
    whole: Float[Array, "... 1 1"]  # e_C


class Saved(NamedTuple):
    """What the backward step needs from the forward one."""

    state: State  # S
    inverse: Square  # T
    errors: Float[Array, "... C Dv"]  # Z
    updates: Float[Array, "... C Dv"]  # U


def _dot(a: Array, b: Array, precision: Precision, axes: tuple[int, int] = (-1, -2)) -> Array:
    batch = tuple(range(a.ndim - 2))
    contracted = ((a.ndim + axes[0],), (b.ndim + axes[1],))
    return jax.lax.dot_general(a, b, (contracted, (batch, batch)), precision)


def _dot_transposed(a: Array, b: Array, precision: Precision) -> Array:
    """`a b^T`, without the copy that XLA makes of a transposed batch."""
    return _dot(a, b, precision, (-1, -1))


def _stack(top: Array, bottom: Array) -> Array:
    return jnp.concatenate([top, bottom], axis=-2)


def _halves(x: Array) -> tuple[Array, Array]:
    size = x.shape[-2] // 2
    return x[..., :size, :], x[..., size:, :]


def _masked(x: Square, mask: np.ndarray) -> Square:
    return jnp.where(np.expand_dims(mask, tuple(range(x.ndim - 2))), x, 0)


def _lower(x: Square, diagonal: int = 0) -> Square:
    return _masked(x, np.tri(x.shape[-1], k=diagonal, dtype=bool))


def _decays(g: Float[Array, "... C"]) -> Decays:
    # Each span is summed from its own gates. A difference of running sums would lose every
    # small gate that follows a large one.
    size = g.shape[-1]
    gates = jnp.maximum(g, LOWEST_GATE)
    up_to_row = _lower(jnp.broadcast_to(gates[..., None, :], (*g.shape, size)))
    after_column = np.tri(size, k=-1, dtype=g.dtype)
    between = _lower(jnp.exp(jnp.matmul(up_to_row, after_column, precision=Precision.HIGHEST)))
    from_start = between[..., :1] * jnp.exp(gates[..., :1, None])
    return Decays(between, from_start, between[..., -1, :, None], from_start[..., -1:, :])


def _gate_gradient(d_spans: Square, d_prefixes: Float[Array, "... C"]) -> Float[Array, "... C"]:
    """Gives each gate the gradients of the exponents of D and e that contain it.

    Adding only those keeps dg accurate under strong decay, where the usual difference of row
    and column sums is all rounding error.
    """
    before_column = np.tri(d_spans.shape[-1], k=-1, dtype=d_spans.dtype).T
    opened = jnp.matmul(d_spans, before_column, precision=Precision.HIGHEST)
    return row_sums(_lower(opened + d_prefixes[..., None]).mT)


def _unit_lower_inverse(a: Square, precision: Precision) -> Square:
    """The inverse of `I + strict_lower(a)`, by merging diagonal blocks of doubling size.

    Every intermediate is part of the answer. The shorter `(I - A)(I + A^2)(I + A^4)...` passes
    through huge powers when keys are alike, and loses all its digits.
    """
    size = a.shape[-1]

    def joins(width: int) -> Square:
        block = np.arange(size) // width
        return _masked(a, (block[:, None] == block + 1) & (block % 2 == 0))

    inverse = jnp.broadcast_to(np.eye(size, dtype=a.dtype), a.shape) - joins(1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _dot(_dot(inverse, joins(2**level), precision), inverse, precision)
    return inverse


def _advance(
    state: State, chunk: Tokens, decays: Decays, kk: Square, recalled: Array, precision: Precision
) -> tuple[State, Saved]:
    """Finds U and S', given `K K^T` and `K S`."""
    beta = chunk.beta[..., None]
    inverse = _unit_lower_inverse(beta * kk * decays.between, precision)
    errors = chunk.v - decays.from_start * recalled
    updates = _dot(inverse * beta.mT, errors, precision)
    written = _dot((decays.to_end * chunk.k).mT, updates, precision)
    return decays.whole * state + written, Saved(state, inverse, errors, updates)


def forward_step(
    state: State, chunk: Tokens, precision: Precision
) -> tuple[State, Float[Array, "... C Dv"]]:
    """The state after the chunk, and the chunk's outputs."""
    decays = _decays(chunk.g)
    kq = _stack(chunk.k, chunk.q)
    kk, qk = _halves(_dot_transposed(kq, chunk.k, precision))
    recalled, read = _halves(_dot(kq, state, precision))
    state, saved = _advance(state, chunk, decays, kk, recalled, precision)
    return state, decays.from_start * read + _dot(qk * decays.between, saved.updates, precision)


def replay_step(state: State, chunk: Tokens, precision: Precision) -> tuple[State, Saved]:
    """`forward_step` without the outputs, keeping what `backward_step` needs."""
    kk = _dot_transposed(chunk.k, chunk.k, precision)
    recalled = _dot(chunk.k, state, precision)
    return _advance(state, chunk, _decays(chunk.g), kk, recalled, precision)


def backward_step(
    d_state: State, d_out: Array, chunk: Tokens, saved: Saved, precision: Precision
) -> tuple[State, Tokens]:
    """From the gradients of S' and O, those of S and of the chunk's tokens."""
    between, from_start, to_end, whole = _decays(chunk.g)
    beta = chunk.beta[..., None]
    kq = _stack(chunk.k, chunk.q)
    kk, qk = _halves(_dot_transposed(kq, chunk.k, precision))

    # Through U = T (beta * Z).
    d_via_state = to_end * _dot(chunk.k, d_state, precision)
    d_updates = _dot((qk * between).mT, d_out, precision) + d_via_state
    d_weighted = _dot(saved.inverse.mT, d_updates, precision)
    d_v = beta * d_weighted

    # Through K K^T and Q K^T.
    d_mix, d_scores = _halves(_dot_transposed(_stack(d_weighted, d_out), saved.updates, precision))
    d_mix = -_lower(d_mix, -1) * between
    d_kk, d_qk = beta * d_mix, d_scores * between
    d_gram = _stack(d_kk, d_qk)
    d_beta = row_sums(d_weighted * saved.errors) + row_sums(d_mix * kk)

    # Through K S, Q S and the write to the state.
    d_reads = _stack(-from_start * d_v, from_start * d_out)
    d_kq_via_reads = _dot_transposed(d_reads, saved.state, precision)
    d_k, d_q = _halves(d_kq_via_reads + _dot(d_gram, chunk.k, precision))
    d_k += _dot(d_gram.mT, kq, precision)
    d_k += to_end * _dot_transposed(saved.updates, d_state, precision)

    # Through the exponents. f is the last row of D, and e_C the last entry of e.
    is_last = jnp.broadcast_to(np.arange(kk.shape[-1]) == kk.shape[-1] - 1, chunk.g.shape)
    d_to_end = row_sums(saved.updates * d_via_state)[..., None, :]
    d_spans = d_kk * kk + d_qk * qk + jnp.where(is_last[..., None], d_to_end, 0)
    d_whole = whole[..., 0] * row_sums(row_sums(saved.state * d_state))[..., None]
    d_prefixes = row_sums(jnp.add(*_halves(kq * d_kq_via_reads)))
    d_g = _gate_gradient(d_spans, d_prefixes + jnp.where(is_last, d_whole, 0))

    d_state = whole * d_state + _dot(kq.mT, d_reads, precision)
    return d_state, Tokens(d_q, d_k, d_v, d_g, d_beta)
