"""One chunk's arithmetic, forward and backward, for every device.

The letters are those of `gdr_jax.fast.chunk`. Two things differ:

- q and k stay as the caller gave them, which in bfloat16 is one exact part. The L2 norm and the
  scale are factors for each token, applied to the results of products.
- S, E and their gradients are transposed, with value channels as rows. Whatever depends on the
  state is then the left side of its product, which a GPU takes straight from registers.

A strip is the C value channels of one row of tiles. Strips need nothing from each other until
`key_gradients`.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from gdr_jax.fast.pallas.tiles import Ops, Pair, Tile
from gdr_jax.fast.tokens import L2_NORM_EPSILON

# A head's input vectors: the gates' running sum in two terms, beta, the factors of k and q, and
# the decays e, f and e_C.
COARSE, FINE, BETA, KEY, QUERY, FROM_START, TO_END, WHOLE = range(8)
# Its output vectors: the gradients of the gates through D, of beta and of the factor of q. Then
# the inner products `dO . Q S`, `dU . K S`, `E . K dS'` and `S . dS'`, the last in C terms, which
# give the gradients of e, f and e_C.
D_SPANS, D_BETA, D_QUERY, READ, RECALLED, WRITTEN, KEPT = range(7)

State = list[Array]  # one strip, as its tiles along Dk
Sums = dict[int, Array]


class Chunk(NamedTuple):
    """All that one value head needs and that does not depend on the state."""

    q: Sequence[Tile]
    k: Sequence[Tile]
    vectors: Tile
    coupling: Tile  # W
    scores: Tile  # Q K^T * D


class Strip(NamedTuple):
    """What the two scans leave for `key_gradients`."""

    d_out: Tile
    errors: Tile
    d_updates: Tile
    state: Sequence[Tile]
    d_next_state: Sequence[Tile]


class Head(NamedTuple):
    """One value head in `key_gradients`."""

    vectors: Tile
    d_vectors: Tile
    strips: Sequence[Strip]


def _inner(a: Sequence[Tile], b: Sequence[Tile]) -> list[Pair]:
    """The terms of `a b^T`."""
    return [(x, y.T) for x, y in zip(a, b, strict=True)]


def _across(ops: Ops, vectors: Tile, *indices: int) -> Array:
    return reduce(jnp.multiply, (ops.across(vectors, index) for index in indices))


def _down(ops: Ops, vectors: Tile, *indices: int) -> Array:
    return reduce(jnp.multiply, (ops.down(vectors, index) for index in indices))


def _decays(ops: Ops, vectors: Tile) -> Array:
    """D. Both running sums are exact, so a large gate does not swallow the small ones after it."""
    row, column = ops.indices()
    coarse, fine = (ops.down(vectors, x) - ops.across(vectors, x) for x in (COARSE, FINE))
    return jnp.where(row >= column, jnp.exp(coarse + fine), 0.0)


def find_squares(
    ops: Ops, q: Sequence[Tile], k: Sequence[Tile], vectors: Tile
) -> tuple[Array, Tile]:
    """`K K^T * D` and `Q K^T * D`."""
    decays = _decays(ops, vectors) * ops.across(vectors, KEY)
    scores = ops.split(ops.dot(*_inner(q, k)) * decays * ops.down(vectors, QUERY))
    return ops.dot(*_inner(k, k)) * decays * ops.down(vectors, KEY), scores


def find_coupling(ops: Ops, overlaps: Array, vectors: Tile) -> Tile:
    """W, by merging diagonal blocks of doubling size."""
    weighted = ops.stage(ops.split(-ops.down(vectors, BETA) * overlaps))

    def joins(x: Array, level: int) -> Array:
        row, column = ops.indices()
        return jnp.where(row >> level == (column >> level) ^ 1, x, 0.0)

    w = joins(overlaps, 0)
    for level in range(1, w.shape[-1].bit_length() - 1):
        with ops.scope():
            blocks = ops.split(w)
            staged = ops.stage(blocks)
            left = joins(ops.dot((blocks, weighted), add=overlaps), level)
            w = ops.dot((ops.split(-ops.across(vectors, BETA) * left), staged), add=w + left)
    return ops.split(w)


def _solve(ops: Ops, x: Array, coupling: Tile, vectors: Tile) -> Array:
    """`x (I - B coupling)`."""
    return ops.dot((ops.split(-ops.across(vectors, BETA) * x), coupling), add=x)


def advance(
    ops: Ops, chunk: Chunk, state: State, v: Tile, out: Tile, saved: Sequence[Tile]
) -> State:
    """S'. Writes O, and E and S to `saved` if it has places for them."""
    q, k, vectors, coupling, scores = chunk
    factor = partial(_across, ops, vectors)
    entering = [ops.split(x) for x in state]
    if saved:
        ops.write(saved[1:], entering)
    recalled, read = ops.dot(*_inner(entering, k)), ops.dot(*_inner(entering, q))
    errors = _solve(ops, ops.read(v.T) - factor(FROM_START, KEY) * recalled, coupling.T, vectors)
    if saved:
        ops.write(saved[:1], [ops.split(errors)])
    updates = ops.across(vectors, BETA) * errors
    result = ops.dot((ops.split(updates), scores.T), add=factor(FROM_START, QUERY) * read)
    ops.write([out.T], [ops.split(result, len(out.parts))])
    written, whole = ops.split(factor(TO_END, KEY) * updates), ops.down(vectors, WHOLE)
    return [ops.dot((written, key), add=whole * x) for x, key in zip(state, k, strict=True)]


def retreat(
    ops: Ops, chunk: Chunk, d_state: State, d_next: Sequence[Tile], d_out: Tile, d_v: Tile
) -> tuple[State, Tile]:
    """The gradients of S and U, from that of S', whole and split. Writes that of V."""
    q, k, vectors, coupling, scores = chunk
    factor = partial(_across, ops, vectors)
    via_state = ops.dot(*_inner(d_next, k)) * factor(TO_END, KEY)
    d_updates = _solve(ops, ops.dot((d_out.T, scores), add=via_state), coupling, vectors)
    d_values = ops.across(vectors, BETA) * d_updates
    ops.write([d_v.T], [ops.split(d_values, len(d_v.parts))])
    d_recalled = ops.split(-factor(FROM_START, KEY) * d_values)
    d_read = ops.split(factor(FROM_START, QUERY) * ops.read(d_out.T))
    whole = ops.down(vectors, WHOLE)
    return [
        ops.dot((d_recalled, key), (d_read, query), add=whole * x)
        for x, key, query in zip(d_state, k, q, strict=True)
    ], ops.split(d_updates)


def _through_squares(
    ops: Ops, q: Sequence[Tile], k: Sequence[Tile], totals: list[Array], head: Head
) -> list[Array]:
    """Adds to the gradients of `Q K^T`, less q's factor, and `K K^T`. Writes beta's and D's."""
    (vectors,) = ops.fetch(head.vectors)
    decays = ops.settle(_decays(ops, vectors) * _across(ops, vectors, BETA, KEY))

    def add_strip(squares: list[Array], strip: Strip) -> list[Array]:
        d_out, errors, d_updates = ops.fetch(strip.d_out, strip.errors, strip.d_updates)
        return [
            ops.dot((x, errors), add=y) for x, y in zip((d_out, d_updates.T), squares, strict=True)
        ]

    d_qk, d_kk = ops.fold(add_strip, [ops.zeros(), ops.zeros()], head.strips)
    d_qk = ops.settle(d_qk * decays)
    row, column = ops.indices()
    d_beta = ops.settle(ops.row_sums(jnp.where(row == column, d_kk, 0.0)))
    d_kk = ops.settle(d_kk * decays)
    row, column = ops.indices()
    d_kk = jnp.where(row > column, d_kk * -_down(ops, vectors, BETA, KEY), 0.0)
    totals = [ops.settle(totals[0] + d_qk), ops.settle(totals[1] + d_kk)]
    d_spans = ops.settle(ops.dot(*_inner(q, k)) * ops.down(vectors, QUERY) * d_qk)
    spans = ops.stage(ops.split(d_spans + ops.dot(*_inner(k, k)) * d_kk))
    # Gate m is in the spans (i, j) with j < m <= i. Adding only those keeps its gradient accurate
    # under strong decay, and keeps other documents out of it.
    row, column = ops.indices()
    open_spans = ops.dot((ops.split(jnp.where(column >= row, 1.0, ops.zeros()), 1), spans))
    d_gates = ops.row_sums(jnp.where(column < row, open_spans, 0.0))
    ops.write_vectors(head.d_vectors, {D_SPANS: d_gates, D_BETA: d_beta})
    return totals


def _queries_through_state(ops: Ops, q: Sequence[Tile], d_q: State, head: Head) -> State:
    """Adds to `d_q` what passes through `Q S`."""
    (vectors,) = ops.fetch(head.vectors)

    def add_strip(found: tuple[State, Array], strip: Strip) -> tuple[State, Array]:
        d_q, inner = list(found[0]), found[1]
        d_out, *states = ops.fetch(strip.d_out, *strip.state)
        for i, state in enumerate(states):
            read = ops.dot((d_out, state))
            inner += ops.row_sums(read * ops.read(q[i]))
            d_q[i] = ops.settle(d_q[i] + ops.down(vectors, FROM_START) * read)
        return d_q, inner

    d_q, inner = ops.fold(add_strip, (d_q, ops.row_sums(ops.zeros())), head.strips)
    ops.write_vectors(head.d_vectors, {READ: inner})
    return d_q


def _keys_through_state(ops: Ops, k: Sequence[Tile], d_k: State, head: Head) -> State:
    """Adds to `d_k` what passes through `K S` and S'."""
    (vectors,) = ops.fetch(head.vectors)

    def add_strip(found: tuple[State, Sums], strip: Strip) -> tuple[State, Sums]:
        d_k, inner = list(found[0]), dict(found[1])
        d_updates, errors = ops.fetch(strip.d_updates, strip.errors)
        for i, stored in enumerate(zip(strip.state, strip.d_next_state, strict=True)):
            with ops.scope():
                state, d_next = ops.fetch(*stored)
                recalled, written = ops.dot((d_updates.T, state)), ops.dot((errors.T, d_next))
                key = ops.read(k[i])
                inner[RECALLED] += ops.row_sums(recalled * key)
                inner[WRITTEN] += ops.row_sums(written * key)
                d_k[i] -= _down(ops, vectors, FROM_START, BETA, KEY) * recalled
                d_k[i] = ops.settle(d_k[i] + _down(ops, vectors, TO_END, BETA, KEY) * written)
                inner[KEPT] += ops.row_sums(ops.read(state) * ops.read(d_next))
        return d_k, inner

    inner = dict.fromkeys((RECALLED, WRITTEN, KEPT), ops.row_sums(ops.zeros()))
    d_k, inner = ops.fold(add_strip, (d_k, inner), head.strips)
    ops.write_vectors(head.d_vectors, inner)
    return d_k


def _along(ops: Ops, d_x: State, x: Sequence[Tile]) -> Array:
    """Each token's inner product of `d_x` and `x`."""
    return reduce(jnp.add, (ops.row_sums(d * ops.read(y)) for d, y in zip(d_x, x, strict=True)))


def _write_gradient(
    ops: Ops, places: Sequence[Tile], d_x: State, x: Sequence[Tile], l2_norm: bool
) -> None:
    """With the L2 norm, it leaves out the part that would only change the length of `x`."""
    if l2_norm:
        squares = reduce(jnp.add, (ops.row_sums(ops.read(tile) ** 2) for tile in x))
        share = ops.spread(_along(ops, d_x, x)) / (ops.spread(squares) + L2_NORM_EPSILON)
    for place, d, tile in zip(places, d_x, x, strict=True):
        gradient = d - share * ops.read(tile) if l2_norm else d
        ops.write([place], [ops.split(gradient, len(place.parts))])


def key_gradients(
    ops: Ops,
    q: Sequence[Tile],
    k: Sequence[Tile],
    heads: Sequence[Head],
    places: tuple[Sequence[Tile], Sequence[Tile]],
    l2_norm: bool,
) -> None:
    """Writes the gradients of one key head's q and k, and of its value heads' vectors."""
    d_qk, d_kk = ops.fold(partial(_through_squares, ops, q, k), [ops.zeros(), ops.zeros()], heads)
    # One gradient after the other, since a GPU has too few registers for both.
    with ops.scope():
        query = ops.down(ops.fetch(heads[0].vectors)[0], QUERY)
        by_query, by_key = ops.stage(ops.split(query * d_qk)), ops.stage(ops.split(d_kk))
        unscaled = ops.split(d_qk)
        d_q = [ops.dot((unscaled, key)) for key in k]
        d_q = ops.fold(partial(_queries_through_state, ops, q), d_q, heads)
        ops.write_vectors(heads[0].d_vectors, {D_QUERY: _along(ops, d_q, q)})
        _write_gradient(ops, places[0], [query * d for d in d_q], q, l2_norm)
        d_k = [
            ops.dot((by_query.T, x), (by_key, key), (by_key.T, key))
            for x, key in zip(q, k, strict=True)
        ]
    d_k = ops.fold(partial(_keys_through_state, ops, k), d_k, heads)
    _write_gradient(ops, places[1], d_k, k, l2_norm)
