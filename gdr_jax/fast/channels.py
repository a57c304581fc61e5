"""One chunk with a decay for each key channel, forward and backward (Kimi delta attention).

The letters and the functions are those of `chunk.py`. But e and f are [C, Dk] here, and D cannot
be taken out of the sums over channels:

    A_ij = sum over c of K_ic K_jc exp(g_(j+1)c + ... + g_ic) for j < i, and P likewise from Q
    E = inverse(I + A B) (V - (e * K) S)        U = B E
    O = (e * Q) S + P U                         S' = e_C * S + (f * K)^T U

To make A a matrix product, the exponential must be split into a factor for i and one for j. The
usual exp(G_i) exp(-G_j), with running sums G, overflows. So the chunk is halved again and again.
Each pair j < i is separated by exactly one of those cuts, and its span is split there: i takes
the gates after the cut, and j those before it. No factor then exceeds 1, and all the cuts of one
level share a product.

Kimi Team, "Kimi Linear: An Expressive, Efficient Attention Architecture", 2025.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from jaxtyping import Array, Float

from gdr_jax.fast.chunk import (
    LOWEST_GATE,
    Feedback,
    Rows,
    Square,
    State,
    add_outer_products,
    dot,
    dot_transposed,
    dot_transposed_large,
    find_coupling,
    gram,
    halves,
    identity_minus,
    joins,
    masked,
    stack,
)
from gdr_jax.fast.tokens import Tokens, row_sums

Keys = Float[Array, "... C Dk"]

WEAK_GATE = -0.5


def decay_and_add(
    state: State, g: Float[Array, "... Dk 1"], add: Callable[[State], State]
) -> State:
    """`add(exp(g) * state)`, where `add` adds something to its argument.

    A steady channel would meet the same rounding of exp(g) at every step of its long memory. So a
    weak decay is applied as `1 + expm1(g)`, whose error is far smaller.
    """
    is_weak = g > WEAK_GATE
    rest = jnp.where(is_weak, jnp.expm1(g), jnp.exp(g))
    return is_weak.astype(state.dtype) * state + add(rest * state)


def _widths(size: int) -> list[int]:
    """For each level, the number of tokens between its cuts."""
    return [2**level for level in range((size - 1).bit_length())]


def _gates_to_cut(size: int, width: int) -> np.ndarray:
    """[token, gate]: the gates between each token and the cut that joins its block to another."""
    block, up_to_row = np.arange(size) // width, np.tri(size, dtype=bool)
    is_late = block[:, None] % 2 == 1
    inside: np.ndarray = (block[:, None] == block) & (up_to_row == is_late)
    return inside


def _add_rows(which: np.ndarray, x: Array) -> Array:
    """`which x`, for a boolean matrix: each sum is made of its own terms alone."""
    ones = jnp.broadcast_to(which.astype(x.dtype), (*x.shape[:-2], *which.shape))
    return dot(ones, x, Precision.HIGHEST)


class Chunk(NamedTuple):
    """All that does not depend on the state or the values."""

    kq: Float[Array, "... 2*C Dk"]  # K over Q
    beta: Float[Array, "... C 1"]
    to_cuts: tuple[Keys, ...]  # for each level, the decay between each token and its cut
    from_start: Keys  # e
    to_end: Keys  # f
    total_gate: Float[Array, "... Dk 1"]  # the logarithm of e_C
    scores: Square  # P
    coupling: Square  # W, as in `chunk.find_coupling`

    @property
    def readers(self) -> Float[Array, "... 2*C Dk"]:
        """`e * K` over `e * Q`."""
        return _decayed(self.from_start, self.kq)

    @property
    def writers(self) -> Keys:
        """`f * K`."""
        return self.to_end * halves(self.kq)[0]


def _decayed(decay: Keys, kq: Array) -> Array:
    return stack(*(decay * x for x in halves(kq)))


def prepare(tokens: Tokens, precision: Precision) -> Chunk:
    q, k, size = tokens.q, tokens.k, tokens.k.shape[-2]
    kq, beta, gates = stack(k, q), tokens.beta[..., None], jnp.maximum(tokens.g, LOWEST_GATE)

    def decay(which: np.ndarray) -> Keys:
        return jnp.exp(_add_rows(which, gates))

    to_cuts = tuple(decay(_gates_to_cut(size, width)) for width in _widths(size))
    own = jnp.broadcast_to(row_sums(q * k)[..., None], (*k.shape[:-1], size))
    overlaps, scores = jnp.zeros_like(own), masked(own, np.eye(size, dtype=bool))
    for width, to_cut in zip(_widths(size), to_cuts, strict=True):
        kk, qk = halves(gram(_decayed(to_cut, kq), to_cut * k, precision))
        overlaps += masked(kk, joins(size, width))
        scores += masked(qk, joins(size, width))
    up_to_row = np.tri(size, dtype=bool)
    coupling = find_coupling(overlaps, beta, precision)
    prefixes = _add_rows(up_to_row, gates)
    ends = (jnp.exp(prefixes), decay(~up_to_row), prefixes[..., -1, :, None])
    return Chunk(kq, beta, to_cuts, *ends, scores, coupling)


def write(state: State, chunk: Chunk, errors: Rows, precision: Precision) -> State:
    """S', given E."""
    add = partial(add_outer_products, a=chunk.beta * chunk.writers, b=errors, precision=precision)
    return decay_and_add(state, chunk.total_gate, add)


def advance(
    state: State, chunk: Chunk, v: Rows, precision: Precision
) -> tuple[State, tuple[Rows, Rows]]:
    """S', then E and `(e * Q) S`."""
    recalled, read = halves(dot(chunk.readers, state, precision))
    errors = dot(identity_minus(chunk.coupling * chunk.beta.mT), v - recalled, precision)
    return write(state, chunk, errors, precision), (errors, read)


def outputs(chunk: Chunk, errors: Rows, read: Rows, precision: Precision) -> Rows:
    """O, given E and `(e * Q) S`."""
    return read + dot(chunk.scores * chunk.beta.mT, errors, precision)


def retreat(
    d_state: State, chunk: Chunk, d_out: Rows, precision: Precision
) -> tuple[State, Feedback]:
    """The gradient of S, from those of S' and O."""
    d_via_state = dot(chunk.writers, d_state, precision)
    d_direct = dot(chunk.scores.mT, d_out, precision) + d_via_state
    d_updates = dot(identity_minus(chunk.beta * chunk.coupling).mT, d_direct, precision)
    d_reads = stack(-chunk.beta * d_updates, d_out)
    add = partial(add_outer_products, a=chunk.readers, b=d_reads, precision=precision)
    return decay_and_add(d_state, chunk.total_gate, add), Feedback(d_updates, d_via_state)


def token_gradients(
    state: State,
    d_next_state: State,
    chunk: Chunk,
    errors: Rows,
    d_out: Rows,
    feedback: Feedback,
    precision: Precision,
) -> Tokens:
    """The gradients of the chunk's tokens, given S, E and the gradients of S' and O.

    A gate gets the gradients of just those exponents that contain it. So nothing cancels in dg,
    and a strongly decaying channel's is as accurate as a weak one's.
    """
    (k, q), size = halves(chunk.kq), errors.shape[-2]
    updates, d_v = chunk.beta * errors, chunk.beta * feedback.d_updates
    d_reads, up_to_row = stack(-d_v, d_out), np.tri(size, dtype=bool)

    # Through the reads of the state, and the write to it.
    d_k, d_q = halves(_decayed(chunk.from_start, dot_transposed_large(d_reads, state, precision)))
    d_k_via_write = chunk.to_end * dot_transposed_large(updates, d_next_state, precision)
    d_whole = chunk.from_start[..., -1:, :] * row_sums(state * d_next_state)[..., None, :]
    d_gates = [
        _add_rows(up_to_row.T, k * d_k + q * d_q),
        _add_rows(~up_to_row.T, k * d_k_via_write),
        d_whole,
    ]

    # Through A and P: the diagonal, which has no decay, and then each level.
    d_overlaps, d_scores = halves(dot_transposed(d_reads, updates, precision))
    d_own = row_sums(d_out * updates)[..., None]
    d_q, d_k = d_q + d_own * k, d_k + d_k_via_write + d_own * q
    for width, to_cut in zip(_widths(size), chunk.to_cuts, strict=True):
        d_kk, d_qk = (masked(x, joins(size, width)) for x in (d_overlaps, d_scores))
        d_q_part = to_cut * dot(d_qk, to_cut * k, precision)
        d_gram = stack(d_kk + d_kk.mT, d_qk).mT
        d_k_part = to_cut * dot(d_gram, _decayed(to_cut, chunk.kq), precision)
        d_q, d_k = d_q + d_q_part, d_k + d_k_part
        d_gates.append(_add_rows(_gates_to_cut(size, width).T, k * d_k_part + q * d_q_part))
    return Tokens(d_q, d_k, d_v, reduce(jnp.add, d_gates), row_sums(feedback.d_updates * errors))
