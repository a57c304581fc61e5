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

The products are arranged for a CPU. `parallel.py` arranges the same formulas for a GPU or TPU.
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
Rows = Float[Array, "... C Dv"]
Square = Float[Array, "... C C"]

# Its exp is 0 in every float type. Unlike -inf, it can be multiplied by a mask's zeros.
LOWEST_GATE = -1e4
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


class Decays(NamedTuple):
    """How much survives between two points of a chunk."""

    between: Square  # D
    from_start: Float[Array, "... C 1"]  # e
    to_end: Float[Array, "... C 1"]  # f
    whole: Float[Array, "... 1 1"]  # e_C


def masked(x: Square, mask: np.ndarray) -> Square:
    return jnp.where(np.expand_dims(mask, tuple(range(x.ndim - 2))), x, 0)


def lower(x: Square, diagonal: int = 0) -> Square:
    return masked(x, np.tri(x.shape[-1], k=diagonal, dtype=bool))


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


def joins(size: int, width: int) -> np.ndarray:
    """The entries that merge diagonal blocks of `width` in pairs: late rows, early columns."""
    block = np.arange(size) // width
    mask: np.ndarray = (block[:, None] == block + 1) & (block % 2 == 0)
    return mask


def find_coupling(a: Square, beta: Float[Array, "... C 1"], precision: Precision) -> Square:
    """W such that `I - W B` inverts `I + A B` and `I - B W` inverts `I + B A`.

    Only the strictly lower part of `a` is read. The two passes need one inverse each, and W
    gives both without dividing by beta.

    It merges diagonal blocks of doubling size, so every intermediate is part of the answer.
    The shorter `(I - X)(I + X^2)(I + X^4)...` passes through huge powers when keys are alike,
    and loses all its digits.
    """
    size = a.shape[-1]
    w = masked(a, joins(size, 1))
    for level in range(1, (size - 1).bit_length()):
        left, right = identity_minus(w * beta.mT), identity_minus(beta * w)
        w += dot(dot(left, masked(a, joins(size, 2**level)), precision), right, precision)
    return w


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


def gram(kq: Array, k: Array, precision: Precision) -> Array:
    """`K K^T` over `Q K^T`.

    When keys are alike, the rounding of these long sums is the largest error of all, and longer
    chunks amplify it more. So they sum fewer channels at a time.
    """
    width = max(32, 2048 // k.shape[-2])
    blocks = (np.s_[..., start : start + width] for start in range(0, k.shape[-1], width))
    return reduce(jnp.add, (dot_transposed(kq[block], k[block], precision) for block in blocks))


def prepare(tokens: Tokens, precision: Precision) -> Chunk:
    kq, beta, decays = stack(tokens.k, tokens.q), tokens.beta[..., None], find_decays(tokens.g)
    kk, qk = halves(gram(kq, tokens.k, precision))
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
