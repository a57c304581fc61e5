"""One chunk of C tokens, forward and backward. Any leading axes are batch axes.

With S the state on entry, and vectors scaling rows:

    D_ij = exp(g_(j+1) + ... + g_i) for j <= i, else 0
    e_i = exp(g_1 + ... + g_i)                  f = the last row of D
    A = strict_lower(K K^T * D)                 B = diag(beta)
    E = inverse(I + A B) (V - e * (K S))        U = B E
    O = e * (Q S) + (Q K^T * D) U               S' = e_C * S + K^T (f * U)

Row i of E is what token i finds missing from the state, and row i of U what it writes.
K and Q are stacked wherever both meet the same matrix. That saves a product, and leaves the
state one reader, after which XLA can update it in place.
"""

from functools import reduce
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
    decays: Decays
    overlaps: Square  # K K^T * D
    scores: Square  # Q K^T * D
    coupling: Square  # W, as in `_coupling`
    errors: Float[Array, "... C Dv"]  # E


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


def _identity_minus(x: Square) -> Square:
    return jnp.broadcast_to(np.eye(x.shape[-1], dtype=x.dtype), x.shape) - x


def _coupling(a: Square, beta: Float[Array, "... C 1"], precision: Precision) -> Square:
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
        left, right = _identity_minus(w * beta.mT), _identity_minus(beta * w)
        w += _dot(_dot(left, joins(2**level), precision), right, precision)
    return w


def _gram(kq: Array, k: Array, precision: Precision) -> Array:
    """`K K^T` over `Q K^T`.

    When keys are alike, the rounding of these long sums is the largest error of all, and longer
    chunks amplify it more. So they sum fewer channels at a time.
    """
    width = max(32, 2048 // k.shape[-2])
    blocks = (np.s_[..., start : start + width] for start in range(0, k.shape[-1], width))
    return reduce(jnp.add, (_dot_transposed(kq[block], k[block], precision) for block in blocks))


def _written(k: Array, weights: Array, errors: Array, precision: Precision) -> State:
    """`K^T (weights * E)`.

    On a CPU, transposing K first is faster for up to 8 rows. More rows of the caller's array
    fall into the same cache sets and evict each other.
    """
    if k.shape[-2] <= 8:
        return _dot((weights * k).mT, errors, precision)
    return _dot(k, weights * errors, precision, (-2, -2))


def _advance(
    state: State, chunk: Tokens, kq: Array, recalled: Array, precision: Precision
) -> tuple[State, Saved]:
    """Finds E and S', given K over Q and `K S`."""
    beta = chunk.beta[..., None]
    decays = _decays(chunk.g)
    kk, qk = _halves(_gram(kq, chunk.k, precision))
    overlaps, scores = kk * decays.between, qk * decays.between
    coupling = _coupling(overlaps, beta, precision)
    inverse = _identity_minus(coupling * beta.mT)
    errors = _dot(inverse, chunk.v - decays.from_start * recalled, precision)
    written = _written(chunk.k, decays.to_end * beta, errors, precision)
    saved = Saved(state, decays, overlaps, scores, coupling, errors)
    return decays.whole * state + written, saved


def forward_step(
    state: State, chunk: Tokens, precision: Precision
) -> tuple[State, Float[Array, "... C Dv"]]:
    """The state after the chunk, and the chunk's outputs."""
    kq = _stack(chunk.k, chunk.q)
    recalled, read = _halves(_dot(kq, state, precision))
    state, saved = _advance(state, chunk, kq, recalled, precision)
    within = _dot(saved.scores * chunk.beta[..., None, :], saved.errors, precision)
    return state, saved.decays.from_start * read + within


def replay_step(state: State, chunk: Tokens, precision: Precision) -> tuple[State, Saved]:
    """`forward_step` without the outputs, keeping what `backward_step` needs."""
    recalled = _dot(chunk.k, state, precision)
    return _advance(state, chunk, _stack(chunk.k, chunk.q), recalled, precision)


def backward_step(
    d_state: State, d_out: Array, chunk: Tokens, saved: Saved, precision: Precision
) -> tuple[State, Tokens]:
    """From the gradients of S' and O, those of S and of the chunk's tokens."""
    between, from_start, to_end, whole = saved.decays
    beta = chunk.beta[..., None]
    updates = beta * saved.errors
    kq = _stack(chunk.k, chunk.q)

    # U reaches S', O and the later rows of E.
    d_via_state = to_end * _dot(chunk.k, d_state, precision)
    d_direct = _dot(saved.scores.mT, d_out, precision) + d_via_state
    d_updates = _dot(_identity_minus(beta * saved.coupling).mT, d_direct, precision)
    d_v = beta * d_updates
    d_beta = row_sums(d_updates * saved.errors)

    # Through K S, Q S and the write to the state.
    d_reads = _stack(-from_start * d_v, from_start * d_out)
    d_kq_via_reads = _dot_transposed(d_reads, saved.state, precision)
    d_k, d_q = _halves(d_kq_via_reads)
    d_k += to_end * _dot_transposed(updates, d_state, precision)

    # Through K K^T and Q K^T.
    d_overlaps, d_scores = _halves(_dot_transposed(_stack(-d_v, d_out), updates, precision))
    d_overlaps = _lower(d_overlaps, -1)
    d_kk, d_qk = d_overlaps * between, d_scores * between
    d_q += _dot(d_qk, chunk.k, precision)
    d_k += _dot(_stack(d_kk + d_kk.mT, d_qk).mT, kq, precision)

    # Through the exponents. f is the last row of D, and e_C the last entry of e.
    size = between.shape[-1]
    is_last = jnp.broadcast_to(np.arange(size) == size - 1, chunk.g.shape)
    d_to_end = row_sums(updates * d_via_state)[..., None, :]
    d_spans = d_overlaps * saved.overlaps + d_scores * saved.scores
    d_spans += jnp.where(is_last[..., None], d_to_end, 0)
    d_whole = whole[..., 0] * (saved.state * d_state).sum((-2, -1))[..., None]
    d_prefixes = row_sums(jnp.add(*_halves(kq * d_kq_via_reads)))
    d_g = _gate_gradient(d_spans, d_prefixes + jnp.where(is_last, d_whole, 0))

    d_state = whole * d_state + _dot(kq.mT, d_reads, precision)
    return d_state, Tokens(d_q, d_k, d_v, d_g, d_beta)
