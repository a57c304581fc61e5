"""Cuts a call into tiles (rows and heads), windows (tokens) and spans (windows).

On a CPU nothing is padded or transposed as a whole: each step slices its chunk from the caller's
arrays and updates the results in place. But XLA's CPU backend widens a whole bfloat16 array and
narrows it again around every write, which makes a loop of writes quadratic. So such loops run
under `with_bfloat16_as_bits`, and the reads and writes here take a uint16 array for bfloat16.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from gdr_jax.fast.tokens import Tokens, keep
from npu_model.arguments import round_up

# A span's states, one for each chunk, should stay in cache. But each span stores a state.
SPAN_LENGTHS = range(128, 321)
BEST_SPAN_LENGTH = 256

Result = TypeVar("Result")


class Schedule(NamedTuple):
    """How one pass walks over a call."""

    chunk_size: int
    span_length: int  # tokens between the states that the forward pass stores
    tile_state_bytes: int | None  # None takes every row and head at once


class Window(NamedTuple):
    """The tokens of one step. Stacked, those of several steps."""

    start: Int[Array, ""]
    # A short chunk still reads C tokens. These are its own; None where all are.
    owned: Bool[Array, " C"] | None
    # Whose state it advances, and whether it is the first to; None where each row has one state.
    sequence: Int[Array, ""] | None = None
    opens: Bool[Array, ""] | None = None


def is_symbolic(*sizes: Any) -> bool:
    """Whether `jax.export` leaves any of these sizes open until the program runs."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def count_up_to(rising: Int[Array, " N"], values: Array) -> Array:
    """How many of `rising` are at most each value. A binary search needs a fixed N."""
    if is_symbolic(rising.size):
        return (rising[None] <= values[:, None]).sum(1, dtype=np.int32)
    return jnp.searchsorted(rising, values, side="right").astype(np.int32)


def choose_span_length(length: int, chunk_size: int) -> int:
    """Whole chunks, in a number that leaves the last span few steps with nothing to do."""
    spans = [span for span in SPAN_LENGTHS if span % chunk_size == 0] or [chunk_size]
    if is_symbolic(length):
        return spans[0]
    return min(spans, key=lambda span: (round_up(length, span), abs(span - BEST_SPAN_LENGTH)))


def _window_count(length: int, size: int, offsets: Array | None) -> int:
    """Enough for any offsets."""
    sequences = 1 if offsets is None else offsets.shape[0] - 1
    return (length + sequences * (size - 1)) // size


def plan_windows(
    length: int, size: int, offsets: Int[Array, " N+1"] | None, multiple: int = 1
) -> Window:
    """Windows that own each token once, in order, and never span two sequences.

    Their number is a multiple of `multiple`. The spare ones come last and own nothing.
    """
    step = jnp.arange(round_up(_window_count(length, size, offsets), multiple), dtype=np.int32)
    if offsets is None:
        first, stop, sequence, opens = step * size, jnp.int32(length), None, None
        if step.shape[0] * size == length:
            return Window(first, None)
    else:
        counts = (jnp.diff(offsets) + (size - 1)) // size
        ends = jnp.cumsum(counts, dtype=np.int32)
        sequence = count_up_to(ends[:-1], step)
        first = offsets[sequence] + (step - (ends - counts)[sequence]) * size
        stop, opens = offsets[sequence + 1, None], first == offsets[sequence]
    start = jnp.minimum(first, length - size)
    position = start[:, None] + jnp.arange(size, dtype=np.int32)[None]
    return Window(start, (position >= first[:, None]) & (position < stop), sequence, opens)


def plan_spans(length: int, offsets: Int[Array, " N+1"] | None, schedule: Schedule) -> Window:
    """The windows, stacked as [spans, steps]."""
    size = schedule.chunk_size
    steps, count = schedule.span_length // size, _window_count(length, size, offsets)
    steps = steps if is_symbolic(count) else min(steps, count)
    windows = plan_windows(length, size, offsets, steps)
    spans: Window = jax.tree.map(lambda x: x.reshape(-1, steps, *x.shape[1:]), windows)
    return spans


def _to_bits(x: Array) -> Array:
    return x.view(np.uint16) if x.dtype == jnp.bfloat16 else x


def _from_bits(x: Array) -> Array:
    return x.view(jnp.bfloat16) if x.dtype == np.uint16 else x


def _widen(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype == jnp.bfloat16 else x


def with_bfloat16_as_bits(loop: Callable[..., Result], *arguments: Any) -> Result:
    """`loop(*arguments)`, with bfloat16 arrays passing in and out as uint16."""
    if not any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(arguments)):
        return loop(*arguments)

    @jax.custom_jvp
    def on_bits(*arguments: Any) -> Any:
        return jax.tree.map(_from_bits, loop(*jax.tree.map(_to_bits, arguments)))

    @on_bits.defjvp
    def derivative(point: Any, direction: Any) -> Any:
        # A bit cast would silently give a zero derivative.
        _, slope = jax.jvp(lambda *x: loop(*jax.tree.map(_widen, x)), point, direction)
        result = on_bits(*point)
        return result, jax.tree.map(lambda d, x: d.astype(x.dtype), slope, result)

    result: Result = on_bits(*arguments)
    return result


def _start(x: Array, corner: Sequence[Array]) -> list[ArrayLike]:
    return [*corner, *(np.int32(0) for _ in x.shape[len(corner) :])]


def read_part(x: Array, corner: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The part of `x` at `corner`. Axes beyond those of `corner` and `shape` are taken whole."""
    start, sizes = _start(x, corner), (*shape, *x.shape[len(shape) :])
    return _from_bits(jax.lax.dynamic_slice(x, start, sizes, allow_negative_indices=False))


def write_part(x: Array, corner: Sequence[Array], part: Array, mask: Array | None = None) -> Array:
    """`x` with `part` at `corner`: all of it, or where a mask over its leading axes holds."""
    start = _start(x, corner)
    part = _to_bits(part.astype(jnp.bfloat16)) if x.dtype == np.uint16 else part.astype(x.dtype)
    if mask is not None:
        old = jax.lax.dynamic_slice(x, start, part.shape, allow_negative_indices=False)
        part = keep(mask, part, old)
    return jax.lax.dynamic_update_slice(x, part, start, allow_negative_indices=False)


def current_state(states: Array, sequence: Array | None) -> Array:
    """One sequence's state, as a batch of one. With None, every row's."""
    return states if sequence is None else read_part(states, (sequence,), (1,))


def replace_state(states: Array, sequence: Array | None, state: Array) -> Array:
    """Puts back what `current_state` took."""
    return state if sequence is None else write_part(states, (sequence,), state)


def entering_state(carried: Array, initial_states: Array, window: Window) -> Array:
    """The state that the window before left, unless this one opens a sequence."""
    if window.opens is None:
        return carried
    return jnp.where(window.opens, current_state(initial_states, window.sequence), carried)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tile:
    """One cell of a grid of equal parts over rows and heads, be they key or value heads."""

    row_part: Array
    head_part: Array
    row_parts: int = field(metadata={"static": True})
    head_parts: int = field(metadata={"static": True})
    chunk_size: int = field(metadata={"static": True})

    def read_states(self, states: Array, *leading: Array) -> Array:
        """The tile's part of `states[*leading]`, whose first axes are rows and heads."""
        rows, heads = states.shape[len(leading) :][:2]
        rows, heads = rows // self.row_parts, heads // self.head_parts
        corner = (*leading, self.row_part * rows, self.head_part * heads)
        return read_part(states, corner, (*(1 for _ in leading), rows, heads))[(0,) * len(leading)]

    def write_states(self, states: Array, part: Array, *leading: Array) -> Array:
        """The reverse of `read_states`."""
        rows, heads = part.shape[:2]
        corner = (*leading, self.row_part * rows, self.head_part * heads)
        return write_part(states, corner, part[(None,) * len(leading)])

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
    if is_symbolic(count):
        return count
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
    row, head = (
        jax.lax.broadcasted_iota(np.int32, (row_parts, head_parts), n).ravel() for n in (0, 1)
    )
    return Tile(row, head, row_parts, head_parts, schedule.chunk_size)
