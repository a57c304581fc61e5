"""The schedule for a GPU or TPU: all rows, heads and chunks at once, and scans of the state alone.

It computes what `chunk.py` defines, in the same letters, but memory traffic sets the cost here.
So Q and K enter every product as they came: in their own type, and as one copy for the G value
heads that share them. Their norms and the scale go into the other operand or the result.

Arrays are [chunks, B, H, G, C, ...], with G = 1 for what belongs to a key head.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.lax import Precision
from jaxtyping import Array, Float, Int

from gdr_jax.fast.chunk import LOWEST_GATE, Rows, Square, halves, stack
from gdr_jax.fast.operands import Method, Operands, Results, blank_absent, fill_absent
from gdr_jax.fast.schedule import current_state, plan_windows, replace_state
from gdr_jax.fast.tokens import L2_NORM_EPSILON, Tokens, keep

Vector = Float[Array, "... C"]
Tree = TypeVar("Tree")

GRAM_CHANNELS = 32


# The identity, which fixes an array's order in memory. It is a primitive because whether XLA can
# be asked for that is known only when the program is lowered.
_row_major_p = Primitive("row_major")


def _lower_row_major(context: Any, value: Any) -> Any:
    module = context.module_context
    devices = getattr(module.axis_context, "num_devices", 1)
    # `jax.export` refuses the constraint, and off a TPU older releases gather a sharded operand.
    gathers = jax.__version_info__ < (0, 11, 2) and devices > 1 and "tpu" not in module.platforms
    if module.lowering_parameters.for_export or gathers:
        return [value]
    layout = Layout(tuple(range(context.avals_in[0].ndim)))
    constrain = partial(with_layout_constraint, layouts=layout)
    return mlir.lower_fun(constrain, multiple_results=False)(context, value)


_row_major_p.def_impl(lambda x: x)  # type: ignore[no-untyped-call]
_row_major_p.def_abstract_eval(lambda x: x)  # type: ignore[no-untyped-call]
ad.deflinear2(_row_major_p, lambda cotangent, _: [_row_major_p.bind(cotangent)])  # type: ignore[no-untyped-call]
batching.defvectorized(_row_major_p)  # type: ignore[no-untyped-call]
mlir.register_lowering(_row_major_p, _lower_row_major)


def _row_major(tree: Tree) -> Tree:
    """Keeps the arrays' axes in memory in the order that they are written in.

    Left alone, the TPU compiler may put the chunk or the group on the lanes. Every slice of a
    scan then cuts across them, or an array is padded to 64 times its size.
    """
    fixed: Tree = jax.tree.map(_row_major_p.bind, tree)
    return fixed


class Chunking(NamedTuple):
    """How the tokens of a call are dealt into chunks."""

    length: int
    size: int
    key_heads: int
    # Where each sequence has a state of its own: the token in each place of each chunk, or
    # `length` for none, and each chunk's sequence.
    positions: Int[Array, " chunks*C"] | None = None
    sequences: Int[Array, " chunks"] | None = None

    def split(self, x: Array) -> Array:
        """`[chunks, B, H, G, C, ...]` from `[B, T, heads, ...]`. Spare places hold zeros."""
        rows, _, heads, *channels = x.shape
        if self.positions is None:
            x = jnp.pad(x, [(0, 0), (0, -self.length % self.size), *[(0, 0)] * (x.ndim - 2)])
        else:
            x = jnp.take(x, self.positions, axis=1, mode="fill", fill_value=0)
        x = x.reshape(rows, -1, self.size, self.key_heads, heads // self.key_heads, *channels)
        return _row_major(jnp.moveaxis(x, (1, 2), (0, 4)))

    def join(self, x: Array) -> Array:
        """The reverse of `split`, with zeros for the tokens of no sequence."""
        _, rows, key_heads, group, _, *channels = x.shape
        x = jnp.moveaxis(_row_major(x), (0, 4), (1, 2))
        x = x.reshape(rows, -1, key_heads * group, *channels)
        if self.positions is None:
            return x[:, : self.length]
        places = jnp.arange(self.positions.size, dtype=np.int32)
        nowhere = jnp.full(self.length, places.size, np.int32)
        places = nowhere.at[self.positions].set(places, mode="drop")
        return jnp.take(x, places, axis=1, mode="fill", fill_value=0)

    def group(self, x: Array) -> Array:
        """`[B, H, G, ...]` from `[B, Hv, ...]`."""
        return x.reshape(x.shape[0], self.key_heads, -1, *x.shape[2:])

    def scan(
        self,
        step: Callable[..., tuple[Array, Tree]],
        states: Array,
        *arrays: Any,
        reverse: bool = False,
    ) -> tuple[Array, Tree]:
        """Runs `step(state, *one_chunk_of_each)` over the chunks, each on its sequence's state."""

        def on_own_state(states: Array, item: Any) -> tuple[Array, Tree]:
            sequence, parts = item
            state, found = step(current_state(states, sequence), *parts)
            return replace_state(states, sequence, state), found

        items = (self.sequences, _row_major(arrays))
        final, found = jax.lax.scan(on_own_state, self.group(states), items, reverse=reverse)
        return final.reshape(states.shape), _row_major(found)


def plan_chunks(operands: Operands, size: int) -> Chunking:
    _, length, key_heads, _ = operands.tokens.k.shape
    if operands.offsets is None:
        return Chunking(length, size, key_heads)
    start, owned, sequences, _ = plan_windows(length, size, operands.offsets)
    assert owned is not None
    positions = jnp.where(owned, start[:, None] + jnp.arange(size, dtype=np.int32)[None], length)
    return Chunking(length, size, key_heads, positions.ravel(), sequences)


def _product(a_axis: int, b_axis: int, a: Array, b: Array, precision: Precision) -> Array:
    """Sums over one of the last two axes of each, in float32 or wider. G = 1 is broadcast."""
    leading = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, (*leading, *x.shape[-2:])) for x in (a, b))
    batch = tuple(range(len(leading)))
    axes = ((a.ndim + a_axis,), (b.ndim + b_axis,)), (batch, batch)
    dtype = np.float64 if a.dtype == np.float64 else np.float32
    return jax.lax.dot_general(a, b, axes, precision, dtype)


_dot = partial(_product, -1, -2)  # a b
_row_dots = partial(_product, -1, -1)  # a b^T
_column_dots = partial(_product, -2, -2)  # a^T b


def _row_sums(x: Array) -> Vector:
    return _row_major(x.sum(-1))


def _group_sums(x: Array) -> Array:
    return _row_major(reduce(jnp.add, jnp.split(x, x.shape[3], axis=3)))


def _on_rows(factors: Vector, x: Array) -> Array:
    return factors[..., None] * x


def _on_columns(x: Array, factors: Vector) -> Array:
    return x * factors[..., None, :]


def _below_diagonal(shape: tuple[int, ...]) -> Array:
    """Each entry's row less its column. Unlike a constant, XLA shares it between the passes."""
    row, column = (jax.lax.broadcasted_iota(np.int32, shape, len(shape) - n) for n in (2, 1))
    return row - column


def _lower(x: Square, diagonal: int = 0) -> Square:
    return keep(_below_diagonal(x.shape) >= -diagonal, x)


def _identity_minus(x: Square) -> Square:
    return (_below_diagonal(x.shape) == 0).astype(x.dtype) - x


def _find_decays(g: Vector) -> tuple[Square, Vector, Vector]:
    """D, e and f. Each exponent is the sum of its own gates, as in `chunk.find_decays`."""
    size = g.shape[-1]
    gates = jnp.broadcast_to(jnp.maximum(g, LOWEST_GATE)[..., None, :], (*g.shape, size))
    up_to_row = _row_major(_lower(gates))
    spans = _dot(up_to_row, _lower(jnp.ones_like(gates), -1), Precision.HIGHEST)
    between = _row_major(_lower(jnp.exp(_row_major(spans))))
    return between, jnp.exp(_row_sums(up_to_row)), jnp.exp(_row_sums(_lower(gates.mT, -1).mT))


def _gate_gradient(d_spans: Square, d_prefixes: Vector) -> Vector:
    """As `chunk.gate_gradient`."""
    after_column = _lower(jnp.ones_like(d_spans), -1)
    opened = _row_major(_row_dots(_row_major(d_spans), after_column, Precision.HIGHEST))
    return _row_major(_lower(opened + d_prefixes[..., None]).sum(-2))


def _merge_blocks(a: Float[Array, "blocks B C C M"], beta: Float[Array, "blocks B C M"]) -> Array:
    """Each block's W from those of its two diagonal blocks. C is a power of two, M any batch."""
    half = a.shape[2] // 2
    if not half:
        return jnp.zeros_like(a)

    def times(x: Array, y: Array) -> Array:
        return _row_major((_row_major(x)[:, :, :, :, None] * _row_major(y)[:, :, None]).sum(3))

    early, late = np.s_[:half], np.s_[half:]
    diagonal = jnp.concatenate([a[:, :, early, early], a[:, :, late, late]])
    first, second = jnp.split(_merge_blocks(diagonal, jnp.concatenate(halves(beta))), 2)
    eye = (_below_diagonal(first.shape[:-1]) == 0).astype(a.dtype)[..., None]
    left, right = eye - second * beta[:, :, None, late], eye - beta[:, :, early, None] * first
    corner = times(times(left, a[:, :, late, early]), right)
    rows = ([first, jnp.zeros_like(corner)], [corner, second])
    return _row_major(jnp.concatenate([jnp.concatenate(row, 3) for row in rows], 2))


def _find_coupling(a: Square, beta: Vector) -> Square:
    """W as in `chunk.find_coupling`, but each merge touches only its own blocks.

    Most blocks are too small for a matrix unit. So chunks and heads go to the last axis, where
    they fill the vector unit. Rows stay apart and heads lead, so that both can stay sharded.
    """
    chunks, rows, key_heads, group, size = beta.shape
    spare = 2 ** (size - 1).bit_length() - size

    def batch_last(x: Array) -> Array:
        x = _row_major(jnp.moveaxis(x, 0, 3).reshape(rows, -1, *x.shape[4:]))
        x = jnp.pad(x, [(0, 0)] * 2 + [(0, spare)] * (x.ndim - 2))
        return _row_major(jnp.moveaxis(x, 1, -1))

    (w,) = _merge_blocks(batch_last(a)[None], batch_last(beta)[None])
    w = _row_major(jnp.moveaxis(w[:, :size, :size], -1, 1))
    return _row_major(jnp.moveaxis(w.reshape(rows, key_heads, group, chunks, size, size), 3, 0))


def _gram(kq: Array, k: Array, precision: Precision) -> Array:
    """`K K^T` over `Q K^T`, a few channels at a time for the reason that `chunk.py` gives.

    A mask picks the channels, since a slice of them would be copied to another layout.
    """
    if k.dtype.itemsize == 2:  # rounding the results to 16 bits then loses far more
        return _row_dots(kq, k, precision)
    block = jax.lax.broadcasted_iota(np.int32, k.shape, k.ndim - 1) // GRAM_CHANNELS
    parts = (keep(block == n, k) for n in range(-(-k.shape[-1] // GRAM_CHANNELS)))
    return reduce(jnp.add, (_row_dots(kq, part, precision) for part in parts))


class Chunks(NamedTuple):
    """All that does not depend on the state. Q is without the scale here."""

    tokens: Tokens
    kq: Float[Array, "... 2*C Dk"]  # k over q, as they came
    k_factor: Vector  # K = k_factor * k
    q_factor: Vector
    scale: Float[Array, "... 1"]
    beta: Vector
    between: Square  # D
    from_start: Vector  # e
    to_end: Vector  # f
    overlaps: Square  # K K^T * D
    scores: Square  # Q K^T * D
    coupling: Square  # W

    @property
    def whole(self) -> Array:
        """e_C."""
        return self.from_start[..., -1]

    @property
    def write_factors(self) -> Vector:
        """What takes the rows of E to those that k writes to S'."""
        return self.to_end * self.beta * self.k_factor

    def read_factors(self, on_k: Vector | int = 1) -> Float[Array, "... 2*C"]:
        """What takes `k S` over `q S` to `on_k * e * (K S)` over `scale * e * (Q S)`."""
        factors = (on_k * self.k_factor, self.scale * self.q_factor)
        return jnp.concatenate([self.from_start * x for x in factors], axis=-1)


def _prepare(operands: Operands, method: Method, chunking: Chunking) -> Chunks:
    tokens = Tokens(*(chunking.split(blank_absent(x, operands.presence)) for x in operands.tokens))
    scale = chunking.group(operands.scale)[None, ..., None]
    kq, beta = stack(tokens.k, tokens.q), tokens.beta.astype(scale.dtype)

    def factor(x: Array) -> Vector:
        if not method.l2_norm:
            return jnp.ones(x.shape[:-1], scale.dtype)
        return jax.lax.rsqrt(_row_sums(jnp.square(x.astype(scale.dtype))) + L2_NORM_EPSILON)

    k_factor, q_factor = factor(tokens.k), factor(tokens.q)
    decays = _find_decays(tokens.g.astype(scale.dtype))
    kk, qk = halves(_row_major(_gram(kq, tokens.k, method.precision)))
    overlaps, scores = (
        _row_major(_on_rows(factors, _on_columns(gram, k_factor)) * decays[0])
        for factors, gram in ((k_factor, kk), (q_factor, qk))
    )
    coupling = _find_coupling(overlaps, beta)
    return Chunks(tokens, kq, k_factor, q_factor, scale, beta, *decays, overlaps, scores, coupling)


def _write(state: Array, whole: Array, keys: Array, rows: Rows, precision: Precision) -> Array:
    return whole[..., None, None] * state + _column_dots(keys, rows, precision)


@jax.named_scope("gated_delta_rule_forward")
def forward_pass(operands: Operands, method: Method, chunk_size: int) -> tuple[Results, Array]:
    """The outputs and the final states, then E."""
    chunking, precision = plan_chunks(operands, chunk_size), method.precision
    chunks = _prepare(operands, method, chunking)

    def advance(state: Array, *parts: Array) -> tuple[Array, tuple[Rows, Rows]]:
        v, kq, k, inverse, scores, read_factors, write_factors, whole = parts
        recalled, read = halves(_on_rows(read_factors, _dot(kq, state, precision)))
        errors = _dot(inverse, v.astype(state.dtype) - recalled, precision)
        out = read + _dot(scores, errors, precision)
        state = _write(state, whole, k, _on_rows(write_factors, errors), precision)
        return state, (out.astype(v.dtype), errors)

    states, (out, errors) = chunking.scan(
        advance,
        operands.states,
        chunks.tokens.v,
        chunks.kq,
        chunks.tokens.k,
        _identity_minus(_on_columns(chunks.coupling, chunks.beta)),
        _on_columns(chunks.scores, chunks.scale * chunks.beta),
        chunks.read_factors(),
        chunks.write_factors,
        chunks.whole,
    )
    return (fill_absent(chunking.join(out), operands.presence), states), chunking.join(errors)


class Feedback(NamedTuple):
    """What the backward scan finds on its way from the gradient of S' to that of S."""

    d_updates: Rows  # the gradient of U, through the later rows of E too
    d_writers: Float[Array, "... C Dk"]  # E dS'^T, the gradient of the keys `f * beta * K`
    d_whole: Float[Array, "..."]  # the gradient of e_C, through S'


def _replay(
    chunks: Chunks, chunking: Chunking, states: Array, errors: Rows, precision: Precision
) -> Array:
    """The state that enters each chunk. E makes that one product each."""

    def step(state: Array, *parts: Array) -> tuple[Array, Array]:
        k, errors, write_factors, whole = parts
        return _write(state, whole, k, _on_rows(write_factors, errors), precision), state

    parts = (chunks.tokens.k, errors, chunks.write_factors, chunks.whole)
    return chunking.scan(step, states, *parts)[1]


def _token_gradients(
    chunks: Chunks, states: Array, errors: Rows, d_out: Rows, feedback: Feedback, method: Method
) -> tuple[Tokens, Array]:
    """The gradients of the tokens and of the scale, given S, E and the gradient of O."""
    tokens, kq, k_factor, q_factor, scale, beta, between, from_start, to_end, *_ = chunks
    (d_updates, d_writers, d_whole), precision = feedback, method.precision
    k = _on_rows(k_factor, tokens.k.astype(scale.dtype))
    q = _on_rows(q_factor, tokens.q.astype(scale.dtype))

    def row_dots(a: Array, b: Array) -> Array:
        return _row_major(_row_dots(a, b, precision))

    # Through K S, Q S and the write to the state.
    d_k_via_read = _on_rows(-from_start * beta, row_dots(d_updates, states))
    d_q_via_read = _on_rows(from_start, row_dots(d_out, states))
    d_k_via_write = _on_rows(to_end * beta, d_writers)

    # Through K K^T and Q K^T.
    d_overlaps = _lower(_on_rows(-beta, _on_columns(row_dots(d_updates, errors), beta)), -1)
    d_scores = _on_columns(row_dots(d_out, errors), beta)
    d_kk, d_qk = _group_sums(d_overlaps * between), _group_sums(_on_rows(scale, d_scores * between))
    d_gram = stack(_on_rows(k_factor, d_kk + d_kk.mT), _on_rows(q_factor, d_qk))
    d_k = _group_sums(d_k_via_read + d_k_via_write) + _column_dots(d_gram, kq, precision)
    d_q = _group_sums(_on_rows(scale, d_q_via_read))
    d_q += _dot(_on_columns(d_qk, k_factor), tokens.k, precision)
    if method.l2_norm:
        d_k = _on_rows(k_factor, d_k - _on_rows(_row_sums(k * d_k), k))
        d_q = _on_rows(q_factor, d_q - _on_rows(_row_sums(q * d_q), q))

    # Through the exponents. f is the last row of D, and e_C the last entry of e.
    is_last = jax.lax.broadcasted_iota(np.int32, beta.shape, 4) == beta.shape[4] - 1
    via_scores, via_read = d_scores * chunks.scores, _row_sums(q * d_q_via_read)
    d_spans = d_overlaps * chunks.overlaps + _on_rows(scale, via_scores)
    d_spans += jnp.where(is_last[..., None], _row_sums(k * d_k_via_write)[..., None, :], 0)
    d_prefixes = _row_sums(k * d_k_via_read) + scale * via_read
    d_prefixes += jnp.where(is_last, (chunks.whole * d_whole)[..., None], 0)
    d_v, d_beta = _on_rows(beta, d_updates), _row_sums(d_updates * errors)
    d_scale = (_row_sums(via_scores) + via_read).sum((0, -1))
    return Tokens(d_q, d_k, d_v, _gate_gradient(d_spans, d_prefixes), d_beta), d_scale


@jax.named_scope("gated_delta_rule_backward")
def backward_pass(
    operands: Operands, errors: Array, d_results: Results, method: Method, chunk_size: int
) -> Operands:
    """The operands' gradients. One scan replays the states, and one takes their gradient back."""
    chunking, precision = plan_chunks(operands, chunk_size), method.precision
    chunks, presence = _prepare(operands, method, chunking), operands.presence
    errors, d_out = chunking.split(errors), chunking.split(blank_absent(d_results[0], presence))
    states = _replay(chunks, chunking, operands.states, errors, precision)

    def retreat(d_next: Array, *parts: Array) -> tuple[Array, Feedback]:
        d_via_out, d_out, state, errors, kq, k, inverse, to_end, read_factors, whole = parts
        d_direct = d_via_out + _on_rows(to_end, _dot(k, d_next, precision))
        d_updates = _column_dots(inverse, d_direct, precision)
        d_reads = _on_rows(read_factors, stack(d_updates, d_out.astype(d_next.dtype)))
        d_writers, d_whole = _row_dots(errors, d_next, precision), (state * d_next).sum((-2, -1))
        return _write(d_next, whole, kq, d_reads, precision), Feedback(
            d_updates, d_writers, d_whole
        )

    d_states, feedback = chunking.scan(
        retreat,
        d_results[1],
        _on_rows(chunks.scale, _column_dots(chunks.scores, d_out, precision)),
        d_out,
        states,
        errors,
        chunks.kq,
        chunks.tokens.k,
        _identity_minus(_on_rows(chunks.beta, chunks.coupling)),
        chunks.to_end * chunks.k_factor,
        chunks.read_factors(-chunks.beta),
        chunks.whole,
        reverse=True,
    )
    parts, d_scale = _token_gradients(chunks, states, errors, d_out, feedback, method)
    d_tokens = (
        fill_absent(chunking.join(part.astype(like.dtype)), presence)
        for part, like in zip(parts, operands.tokens, strict=True)
    )
    return Operands(Tokens(*d_tokens), d_scale.reshape(operands.scale.shape), d_states)
