"""Cuts a call into tiles (rows and heads) and windows (tokens), and moves them in and out.

Nothing is padded or transposed as a whole: each step slices its chunk from the caller's arrays
and updates the results in place.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from gdr_jax.fast.slicing import read_part, write_part
from gdr_jax.fast.tokens import Tokens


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


def current_state(states: Array, sequence: Array | None) -> Array:
    """One sequence's state, as a batch of one. With None, every row's."""
    return states if sequence is None else read_part(states, (sequence,), (1,))


def replace_state(states: Array, sequence: Array | None, state: Array) -> Array:
    """Puts back what `current_state` took."""
    return state if sequence is None else write_part(states, (sequence,), state)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tile:
    """One cell of a grid of equal parts over rows and heads, be they key or value heads."""

    row_part: Array
    head_part: Array
    row_parts: int = field(metadata={"static": True})
    head_parts: int = field(metadata={"static": True})
    chunk_size: int = field(metadata={"static": True})

    def read_states(self, states: Array) -> Array:
        rows, heads = states.shape[0] // self.row_parts, states.shape[1] // self.head_parts
        return read_part(states, (self.row_part * rows, self.head_part * heads), (rows, heads))

    def write_states(self, states: Array, part: Array) -> Array:
        rows, heads = part.shape[:2]
        return write_part(states, (self.row_part * rows, self.head_part * heads), part)

    def read(self, x: Array, window: Window) -> Array:
        """`[rows, heads, C, ...]` out of `[B, T, H, ...]`."""
        rows, heads = x.shape[0] // self.row_parts, x.shape[2] // self.head_parts
        corner = (self.row_part * rows, window.start, self.head_part * heads)
        return read_part(x, corner, (rows, self.chunk_size, heads)).swapaxes(1, 2)

    def write(self, x: Array, window: Window, chunk: Array) -> Array:
        """The reverse of `read`, for the tokens that the window owns."""
        rows, heads = chunk.shape[:2]
        corner = (self.row_part * rows, window.start, self.head_part * heads)
        owned = None if window.owned is None else window.owned[None]
        return write_part(x, corner, chunk.swapaxes(1, 2), owned)


def _fewest_parts(count: int, most_in_a_part: int) -> int:
    sizes = range(1, max(1, min(count, most_in_a_part)) + 1)
    return count // max(size for size in sizes if count % size == 0)


def plan_tiles(tokens: Tokens, schedule: Schedule) -> Tile:
    """All tiles, stacked. Their states fit the schedule, but grouped heads stay together."""
    rows, _, key_heads, key_dim = tokens.k.shape
    _, _, value_heads, value_dim = tokens.v.shape
    row_parts = head_parts = 1
    if schedule.tile_state_bytes is not None:
        item_bytes = max(4, tokens.v.dtype.itemsize)
        row_bytes = value_heads * key_dim * value_dim * item_bytes
        row_parts = _fewest_parts(rows, schedule.tile_state_bytes // row_bytes)
        head_parts = _fewest_parts(key_heads, schedule.tile_state_bytes * key_heads // row_bytes)
    row, head = jnp.indices((row_parts, head_parts), np.int32).reshape(2, -1)
    return Tile(row, head, row_parts, head_parts, schedule.chunk_size)
