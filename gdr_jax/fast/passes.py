"""The forward and backward loops over a whole call."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gdr_jax.fast.chunk import Saved, backward_step, forward_step, replay_step
from gdr_jax.fast.schedule import (
    Schedule,
    Tile,
    Window,
    current_state,
    plan_tiles,
    plan_windows,
    replace_state,
)
from gdr_jax.fast.slicing import write_part
from gdr_jax.fast.tokens import (
    Tokens,
    keep,
    normalize_and_scale,
    normalize_and_scale_gradient,
    repeat_key_heads,
)

Results = tuple[Array, Array]  # outputs and states


class Operands(NamedTuple):
    """The arrays of a call. `scale` and `states` have the type that the work is done in."""

    tokens: Tokens
    scale: Float[Array, ""]
    states: Float[Array, "N Hv Dk Dv"]
    # 1 for a token that takes part. The rest are skipped, and have this number (0 or NaN) for
    # their output and gradients.
    presence: Float[Array, "B T Hv"] | None = None
    offsets: Int[Array, " N+1"] | None = None


class Method(NamedTuple):
    """The choices of a call that are fixed when it is compiled."""

    l2_norm: bool
    precision: jax.lax.Precision


def _blank_absent(x: Array, operands: Operands, tile: Tile, window: Window) -> Array:
    """Zeroes the tokens that the step must skip: with all inputs 0, a token changes nothing."""
    mask = None if window.owned is None else window.owned[None, None]
    if operands.presence is not None:
        present = tile.read(operands.presence, window) == 1
        mask = present if mask is None else mask & present
    x = x.astype(operands.scale.dtype)
    return x if mask is None else keep(mask, x)


def _fill_absent(x: Array, operands: Operands, tile: Tile, window: Window) -> Array:
    if operands.presence is None:
        return x
    presence = tile.read(operands.presence, window)
    return keep(presence == 1, x, presence)


def _read_tokens(operands: Operands, tile: Tile, window: Window) -> Tokens:
    chunk = repeat_key_heads(Tokens(*(tile.read(x, window) for x in operands.tokens)), axis=1)
    return Tokens(*(_blank_absent(x, operands, tile, window) for x in chunk))


def _add_up_groups(gradient: Array, heads: int) -> Array:
    """The transpose of repeating `heads` heads along axis 1."""
    group = gradient.shape[1] // heads
    return reduce(jnp.add, (gradient[:, member::group] for member in range(group)))


def _result_like(x: Array, filler: int, offsets: Array | None) -> Array:
    """An array for the windows to overwrite, with zeros for the tokens that none of them owns.

    Each result has a filler of its own. XLA would build equal arrays once, in a temporary as
    large as a result, and copy them.
    """
    result = jnp.full_like(x, filler)
    if offsets is None:
        return result
    position = jnp.arange(x.shape[1], dtype=np.int32)[None]
    return keep((position >= offsets[0]) & (position < offsets[-1]), result)


def _read_chunk(operands: Operands, method: Method, tile: Tile, window: Window) -> Tokens:
    raw = _read_tokens(operands, tile, window)
    return normalize_and_scale(raw, operands.scale, l2_norm=method.l2_norm)


@jax.named_scope("gated_delta_rule_forward")
def forward_pass(operands: Operands, method: Method, schedule: Schedule) -> Results:
    """The outputs and the final states."""
    tokens = operands.tokens
    windows = plan_windows(tokens.v.shape[1], schedule.chunk_size, operands.offsets)

    def visit(results: Results, tile: Tile) -> tuple[Results, None]:
        def step(carry: Results, window: Window) -> tuple[Results, None]:
            out, states = carry
            chunk = _read_chunk(operands, method, tile, window)
            state = current_state(states, window.sequence)
            state, part = forward_step(state, chunk, method.precision)
            out = tile.write(out, window, _fill_absent(part, operands, tile, window))
            return (out, replace_state(states, window.sequence, state)), None

        out, states = results
        (out, final), _ = jax.lax.scan(step, (out, tile.read_states(states)), windows)
        return (out, tile.write_states(states, final)), None

    start = (_result_like(tokens.v, 1, operands.offsets), operands.states)
    return jax.lax.scan(visit, start, plan_tiles(tokens, schedule))[0]


def _replay_window(
    operands: Operands, method: Method, tile: Tile, window: Window, states: Array
) -> tuple[Array, Saved]:
    chunk = _read_chunk(operands, method, tile, window)
    state, saved = replay_step(current_state(states, window.sequence), chunk, method.precision)
    return replace_state(states, window.sequence, state), saved


def _empty_record(operands: Operands, method: Method, tiles: Tile, windows: Window) -> Saved:
    """Room for what each step of one tile saves. Tiles share it, so it is cleared only once."""

    def first_step() -> Saved:
        tile, window = jax.tree.map(lambda x: x[0], (tiles, windows))
        return _replay_window(operands, method, tile, window, tile.read_states(operands.states))[1]

    def room(x: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros_like(operands.states, shape=(len(windows.start), *x.shape))

    record: Saved = jax.tree.map(room, jax.eval_shape(first_step))
    return record


def _replay_tile(
    operands: Operands, method: Method, tile: Tile, windows: Window, record: Saved
) -> Saved:
    def step(carry: tuple[Array, Saved], item: tuple[Array, Window]) -> tuple[Any, None]:
        (states, record), (index, window) = carry, item
        states, saved = _replay_window(operands, method, tile, window, states)
        record = jax.tree.map(lambda room, x: write_part(room, (index,), x[None]), record, saved)
        return (states, record), None

    numbered = (jnp.arange(len(windows.start), dtype=np.int32), windows)
    (_, record), _ = jax.lax.scan(step, (tile.read_states(operands.states), record), numbered)
    return record


def _reverse_window(
    operands: Operands,
    d_out: Array,
    method: Method,
    tile: Tile,
    total: Operands,
    item: tuple[Window, Saved],
) -> tuple[Operands, None]:
    """Adds one window's gradients to `total`, whose states are the tile's alone."""
    window, saved = item
    scale, l2_norm = operands.scale, method.l2_norm
    raw = _read_tokens(operands, tile, window)
    chunk = normalize_and_scale(raw, scale, l2_norm=l2_norm)
    d_part = _blank_absent(tile.read(d_out, window), operands, tile, window)
    d_state = current_state(total.states, window.sequence)
    d_state, d_chunk = backward_step(d_state, d_part, chunk, saved, method.precision)
    d_chunk, d_scale = normalize_and_scale_gradient(raw, scale, d_chunk, l2_norm=l2_norm)

    def write(whole: Array, part: Array) -> Array:
        part = _fill_absent(part, operands, tile, window)
        return tile.write(whole, window, _add_up_groups(part, whole.shape[2] // tile.head_parts))

    d_tokens = Tokens(*map(write, total.tokens, d_chunk))
    d_states = replace_state(total.states, window.sequence, d_state)
    return Operands(d_tokens, total.scale + d_scale, d_states), None


@jax.named_scope("gated_delta_rule_backward")
def backward_pass(
    operands: Operands, d_out: Array, d_final: Array, method: Method, schedule: Schedule
) -> Operands:
    """The operands' gradients. Each tile's states are recomputed, then walked in reverse."""
    tokens = operands.tokens
    tiles = plan_tiles(tokens, schedule)
    windows = plan_windows(tokens.v.shape[1], schedule.chunk_size, operands.offsets)

    def visit(carry: tuple[Operands, Saved], tile: Tile) -> tuple[tuple[Operands, Saved], None]:
        total, record = carry
        record = _replay_tile(operands, method, tile, windows, record)
        step = partial(_reverse_window, operands, d_out, method, tile)
        start = total._replace(states=tile.read_states(total.states))
        end, _ = jax.lax.scan(step, start, (windows, record), reverse=True)
        return (end._replace(states=tile.write_states(total.states, end.states)), record), None

    d_tokens = Tokens(*(_result_like(x, 2 + n, operands.offsets) for n, x in enumerate(tokens)))
    total = Operands(d_tokens, jnp.zeros_like(operands.scale), d_final)
    record = _empty_record(operands, method, tiles, windows)
    (total, _), _ = jax.lax.scan(visit, (total, record), tiles)
    return total
