"""Cuts a call into tiles (rows and heads) and windows (tokens), and moves them in and out.

Nothing is padded or transposed as a whole: each step slices its chunk from the caller's arrays
and updates the results in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from gdr_jax.fast.tokens import Tokens, keep

Carry = TypeVar("Carry")


class Schedule(NamedTuple):
    """How one pass walks over a call."""

    chunk_size: int
    tile_state_bytes: int | None  # None takes every row and head at once


class Window(NamedTuple):
    """The tokens of one step. Stacked, those of all steps."""

    start: Int[Array, ""]
    # A short chunk still reads C tokens. These are its own; None where all are.
    owned: Bool[Array, " C"] | None
    # Whose state it advances; None where each row has one.
    sequence: Int[Array, ""] | None


def plan_windows(length: int, size: int, offsets: Int[Array, " N+1"] | None) -> Window:
    """Windows that own each token once, in order, and never span two sequences."""
    if offsets is None:
        first, sequence = jnp.arange(0, length, size, dtype=np.int32), None
        stop = jnp.int32(length)
        if length % size == 0:
            return Window(first, None, None)
    else:
        counts = (jnp.diff(offsets) + (size - 1)) // size
        ends = jnp.cumsum(counts, dtype=np.int32)
        # Enough for any offsets. The spare steps fall past the last sequence and own nothing.
        step = jnp.arange((length + len(counts) * (size - 1)) // size, dtype=np.int32)
        sequence = jnp.searchsorted(ends[:-1], step, side="right").astype(np.int32)
        first = offsets[sequence] + (step - (ends - counts)[sequence]) * size
        stop = offsets[sequence + 1, None]
    start = jnp.minimum(first, length - size)
    position = start[:, None] + jnp.arange(size, dtype=np.int32)[None]
    return Window(start, (position >= first[:, None]) & (position < stop), sequence)


def _start(x: Array, corner: tuple[Array, ...]) -> list[ArrayLike]:
    return [*corner, *(np.int32(0) for _ in x.shape[len(corner) :])]


def _slice(x: Array, corner: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
    sizes = (*shape, *x.shape[len(shape) :])
    return jax.lax.dynamic_slice(x, _start(x, corner), sizes, allow_negative_indices=False)


def _update(x: Array, corner: tuple[Array, ...], part: Array) -> Array:
    return jax.lax.dynamic_update_slice(x, part, _start(x, corner), allow_negative_indices=False)


def current_state(states: Array, sequence: Array | None) -> Array:
    """One sequence's state, as a batch of one. With None, every row's."""
    return states if sequence is None else _slice(states, (sequence,), (1,))


def replace_state(states: Array, sequence: Array | None, state: Array) -> Array:
    """Puts back what `current_state` took."""
    return state if sequence is None else _update(states, (sequence,), state)


@dataclass(frozen=True)
class Tile:
    """One cell of a grid of equal parts over rows and heads, be they key or value heads."""

    row_part: Array
    head_part: Array
    row_parts: int
    head_parts: int
    chunk_size: int

    def read_states(self, states: Array) -> Array:
        rows, heads = states.shape[0] // self.row_parts, states.shape[1] // self.head_parts
        return _slice(states, (self.row_part * rows, self.head_part * heads), (rows, heads))

    def write_states(self, states: Array, part: Array) -> Array:
        rows, heads = part.shape[:2]
        return _update(states, (self.row_part * rows, self.head_part * heads), part)

    def read(self, x: Array, window: Window) -> Array:
        """`[rows, heads, C, ...]` out of `[B, T, H, ...]`."""
        rows, heads = x.shape[0] // self.row_parts, x.shape[2] // self.head_parts
        corner = (self.row_part * rows, window.start, self.head_part * heads)
        return _slice(x, corner, (rows, self.chunk_size, heads)).swapaxes(1, 2)

    def write(self, x: Array, window: Window, chunk: Array) -> Array:
        """The reverse of `read`, for the tokens that the window owns."""
        rows, heads = chunk.shape[:2]
        corner = (self.row_part * rows, window.start, self.head_part * heads)
        part = chunk.swapaxes(1, 2).astype(x.dtype)
        if window.owned is not None:
            part = keep(window.owned[None], part, _slice(x, corner, part.shape))
        return _update(x, corner, part)


def _fewest_parts(count: int, most_in_a_part: int) -> int:
    sizes = range(1, max(1, min(count, most_in_a_part)) + 1)
    return count // max(size for size in sizes if count % size == 0)


def for_each_tile(
    visit: Callable[[Carry, Tile], Carry], carry: Carry, tokens: Tokens, schedule: Schedule
) -> Carry:
    """Folds `visit` over tiles whose states fit the schedule. Grouped heads stay together."""
    rows, _, key_heads, key_dim = tokens.k.shape
    _, _, value_heads, value_dim = tokens.v.shape
    row_parts = head_parts = 1
    if schedule.tile_state_bytes is not None:
        item_bytes = max(4, tokens.v.dtype.itemsize)
        row_bytes = value_heads * key_dim * value_dim * item_bytes
        row_parts = _fewest_parts(rows, schedule.tile_state_bytes // row_bytes)
        head_parts = _fewest_parts(key_heads, schedule.tile_state_bytes * key_heads // row_bytes)

    def step(carry: Carry, cell: Array) -> tuple[Carry, None]:
        return visit(
            carry, Tile(cell[0], cell[1], row_parts, head_parts, schedule.chunk_size)
        ), None

    cells = jnp.array(list(np.ndindex(row_parts, head_parts)), np.int32)
    return jax.lax.scan(step, carry, cells)[0]
