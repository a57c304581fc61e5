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

Only `advance`, `write` and `retreat` must run in order. The rest can take many chunks at once.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from jaxtyping import Array, Float

from gdr_jax.fast.products import (
    add_outer_products,
    dot,
    dot_transposed,
    dot_transposed_large,
    halves,
    stack,
)
from gdr_jax.fast.tokens import Tokens, row_sums
from gdr_jax.fast.triangles import (
    Decays,
    Square,
    find_coupling,
    find_decays,
    gate_gradient,
    identity_minus,
    lower,
)

State = Float[Array, "... Dk Dv"]
Rows = Float[Array, "... C Dv"]


class Chunk(NamedTuple):
    """All that does not depend on the state or the values."""

    kq: Float[Array, "... 2*C Dk"]  # K over Q
    beta: Float[Array, "... C 1"]
    decays: Decays
    overlaps: Square  # K K^T * D
    scores: Square  # Q K^T * D
    coupling: Square  # W, as in `find_coupling`


class Feedback(NamedTuple):
    """What the backward step finds on its way from the gradient of S' to that of S."""

    d_updates: Rows  # the gradient of U, through the later rows of E too
    d_via_state: Rows  # its part that comes from S'


def _gram(kq: Array, k: Array, precision: Precision) -> Array:
    """`K K^T` over `Q K^T`.

    When keys are alike, the rounding of these long sums is the largest error of all, and longer
    chunks amplify it more. So they sum fewer channels at a time.
    """
    width = max(32, 2048 // k.shape[-2])
    blocks = (np.s_[..., start : start + width] for start in range(0, k.shape[-1], width))
    return reduce(jnp.add, (dot_transposed(kq[block], k[block], precision) for block in blocks))


def prepare(tokens: Tokens, precision: Precision) -> Chunk:
    kq, beta, decays = stack(tokens.k, tokens.q), tokens.beta[..., None], find_decays(tokens.g)
    kk, qk = halves(_gram(kq, tokens.k, precision))
    overlaps, scores = kk * decays.between, qk * decays.between
    return Chunk(kq, beta, decays, overlaps, scores, find_coupling(overlaps, beta, precision))


def write(state: State, chunk: Chunk, errors: Rows, precision: Precision) -> State:
    """S', given E."""
    keys = chunk.decays.to_end * chunk.beta * halves(chunk.kq)[0]
    return add_outer_products(chunk.decays.whole * state, keys, errors, precision)


def advance(
    state: State, chunk: Chunk, v: Rows, precision: Precision
) -> tuple[State, tuple[Rows, Rows]]:
    """S', then E and `Q S`."""
    recalled, read = halves(dot(chunk.kq, state, precision))
    inverse = identity_minus(chunk.coupling * chunk.beta.mT)
    errors = dot(inverse, v - chunk.decays.from_start * recalled, precision)
    return write(state, chunk, errors, precision), (errors, read)


def outputs(chunk: Chunk, errors: Rows, read: Rows, precision: Precision) -> Rows:
    """O, given E and `Q S`."""
    return chunk.decays.from_start * read + dot(chunk.scores * chunk.beta.mT, errors, precision)


def _d_reads(chunk: Chunk, d_out: Rows, d_updates: Rows) -> Array:
    """The gradient of `K S` over `Q S`."""
    from_start = chunk.decays.from_start
    return stack(-from_start * (chunk.beta * d_updates), from_start * d_out)


def retreat(
    d_state: State, chunk: Chunk, d_out: Rows, precision: Precision
) -> tuple[State, Feedback]:
    """The gradient of S, from those of S' and O."""
    # U reaches S', O and the later rows of E.
    d_via_state = chunk.decays.to_end * dot(halves(chunk.kq)[0], d_state, precision)
    d_direct = dot(chunk.scores.mT, d_out, precision) + d_via_state
    d_updates = dot(identity_minus(chunk.beta * chunk.coupling).mT, d_direct, precision)
    d_reads = _d_reads(chunk, d_out, d_updates)
    d_state = add_outer_products(chunk.decays.whole * d_state, chunk.kq, d_reads, precision)
    return d_state, Feedback(d_updates, d_via_state)


def token_gradients(
    state: State,
    d_next_state: State,
    chunk: Chunk,
    errors: Rows,
    d_out: Rows,
    feedback: Feedback,
    precision: Precision,
) -> Tokens:
    """The gradients of the chunk's tokens, given S, E and the gradients of S' and O."""
    between, _, to_end, whole = chunk.decays
    updates, d_v = chunk.beta * errors, chunk.beta * feedback.d_updates
    d_beta = row_sums(feedback.d_updates * errors)

    # Through K S, Q S and the write to the state.
    d_reads = _d_reads(chunk, d_out, feedback.d_updates)
    d_kq_via_reads = dot_transposed_large(d_reads, state, precision)
    d_k, d_q = halves(d_kq_via_reads)
    d_k += to_end * dot_transposed_large(updates, d_next_state, precision)

    # Through K K^T and Q K^T.
    d_overlaps, d_scores = halves(dot_transposed(stack(-d_v, d_out), updates, precision))
    d_overlaps = lower(d_overlaps, -1)
    d_kk, d_qk = d_overlaps * between, d_scores * between
    d_q += dot(d_qk, halves(chunk.kq)[0], precision)
    d_k += dot(stack(d_kk + d_kk.mT, d_qk).mT, chunk.kq, precision)

    # Through the exponents. f is the last row of D, and e_C the last entry of e.
    size = between.shape[-1]
    is_last = jnp.broadcast_to(np.arange(size) == size - 1, d_beta.shape)
    d_to_end = row_sums(updates * feedback.d_via_state)[..., None, :]
    d_spans = d_overlaps * chunk.overlaps + d_scores * chunk.scores
    d_spans += jnp.where(is_last[..., None], d_to_end, 0)
    inner = jnp.einsum("...kv,...kv->...", state, d_next_state, precision=Precision.HIGHEST)
    d_whole = whole[..., 0] * inner[..., None]
    d_prefixes = row_sums(jnp.add(*halves(chunk.kq * d_kq_via_reads)))
    d_g = gate_gradient(d_spans, d_prefixes + jnp.where(is_last, d_whole, 0))
    return Tokens(d_q, d_k, d_v, d_g, d_beta)
