"""The CPU's loops: one chunk of one tile at a time, so that the work stays in cache."""

from functools import partial, reduce
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gdr_jax.fast import channels, chunk
from gdr_jax.fast.operands import Method, Operands, Results, Saved
from gdr_jax.fast.schedule import (
    Schedule,
    Tile,
    Window,
    current_state,
    entering_state,
    plan_spans,
    plan_tiles,
    replace_state,
    write_part,
)
from gdr_jax.fast.tokens import (
    Tokens,
    keep,
    normalize_and_scale,
    normalize_and_scale_gradient,
    repeat_key_heads,
)

Chunk = chunk.Chunk | channels.Chunk
Span = tuple[Array, Window]  # its number and its windows
Progress = tuple[Array, Saved, Array]  # outputs, what is saved, and states
Gradients = tuple[Operands, Array]  # those so far, and room for the states of one span


class View(NamedTuple):
    """One window of one tile. Its arrays are [rows, heads, C, ...]."""

    operands: Operands
    tile: Tile
    window: Window

    @property
    def formulas(self) -> ModuleType:
        """The arithmetic of one chunk. The two modules have the same functions."""
        return channels if self.operands.tokens.per_channel else chunk

    def read(self, x: Array) -> Array:
        """Zeroes the tokens to be skipped: with all inputs 0, a token changes nothing."""
        return self._blank_absent(self.tile.read(x, self.window))

    def read_chunk(self, method: Method) -> tuple[Chunk, Array]:
        """The prepared chunk and its values."""
        tokens = normalize_and_scale(self._tokens(), self._scale(), l2_norm=method.l2_norm)
        return self.formulas.prepare(tokens, method.precision), tokens.v

    def fill_absent(self, x: Array) -> Array:
        """Gives the skipped tokens their result."""
        if self.operands.presence is None:
            return x
        presence = self.tile.read(self.operands.presence, self.window)
        return keep(presence == 1, x, presence)

    def input_gradients(self, d_chunk: Tokens, method: Method) -> tuple[Tokens, Array]:
        """Takes gradients back through `read_chunk`, to the tokens and the scale."""
        d_tokens, d_scale = normalize_and_scale_gradient(
            self._tokens(), self._scale(), d_chunk, l2_norm=method.l2_norm
        )
        d_q, d_k, *rest = map(self.fill_absent, d_tokens)
        return Tokens(self._add_up_groups(d_q), self._add_up_groups(d_k), *rest), d_scale.sum(-1)

    def _tokens(self) -> Tokens:
        raw = Tokens(*(self.tile.read(x, self.window) for x in self.operands.tokens))
        q, k, *rest = repeat_key_heads(raw, axis=1)
        if self.operands.presence is None and self.operands.offsets is None:
            # A short last chunk rereads its own sequence, and zero gates are enough to skip that.
            q, k = (x.astype(self.operands.scale.dtype) for x in (q, k))
        else:
            q, k = map(self._blank_absent, (q, k))
        return Tokens(q, k, *map(self._blank_absent, rest))

    def _scale(self) -> Array:
        return self.tile.read_states(self.operands.scale)[..., None]

    def _blank_absent(self, x: Array) -> Array:
        mask = None if self.window.owned is None else self.window.owned[None, None]
        if self.operands.presence is not None:
            present = self.tile.read(self.operands.presence, self.window) == 1
            mask = present if mask is None else mask & present
        x = x.astype(self.operands.scale.dtype)
        return x if mask is None else keep(mask, x)

    def _add_up_groups(self, gradient: Array) -> Array:
        """The transpose of `repeat_key_heads`."""
        group = self.operands.tokens.v.shape[2] // self.operands.tokens.k.shape[2]
        grouped = gradient.reshape(gradient.shape[0], -1, group, *gradient.shape[2:])
        return reduce(jnp.add, (grouped[:, :, member] for member in range(group)))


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


def _numbered(windows: Window) -> Span:
    return jnp.arange(windows.start.shape[0], dtype=np.int32), windows


def _select(windows: Window, index: int | slice) -> Window:
    selected: Window = jax.tree.map(lambda x: x[index], windows)
    return selected


def empty_checkpoints(operands: Operands, schedule: Schedule) -> Array:
    rows, length = operands.tokens.v.shape[:2]
    spans = plan_spans(length, operands.offsets, schedule).start.shape[0]
    return jnp.zeros_like(operands.states, shape=(spans, rows, *operands.states.shape[1:]))


def _forward_window(
    operands: Operands, method: Method, tile: Tile, progress: Progress, window: Window
) -> tuple[Progress, None]:
    out, saved, states = progress
    view = View(operands, tile, window)
    chunk, v = view.read_chunk(method)
    state = current_state(states, window.sequence)
    state, (errors, read) = view.formulas.advance(state, chunk, v, method.precision)
    part = view.formulas.outputs(chunk, errors, read, method.precision)
    out = tile.write(out, window, view.fill_absent(part))
    saved = saved._replace(errors=tile.write(saved.errors, window, errors))
    return (out, saved, replace_state(states, window.sequence, state)), None


@jax.named_scope("gated_delta_rule_forward")
def forward_pass(operands: Operands, method: Method, schedule: Schedule) -> tuple[Results, Saved]:
    """The outputs and the final states. XLA drops the work for `Saved` if nothing reads it."""
    v, offsets = operands.tokens.v, operands.offsets
    spans = plan_spans(v.shape[1], offsets, schedule)

    def run_span(tile: Tile, progress: Progress, span: Span) -> tuple[Progress, None]:
        (out, saved, states), (number, windows) = progress, span
        state = current_state(states, _select(windows, 0).sequence)
        saved = saved._replace(checkpoints=tile.write_states(saved.checkpoints, state, number))
        step = partial(_forward_window, operands, method, tile)
        return jax.lax.scan(step, (out, saved, states), windows)

    def visit(progress: Progress, tile: Tile) -> tuple[Progress, None]:
        out, saved, states = progress
        start = (out, saved, tile.read_states(states))
        (out, saved, final), _ = jax.lax.scan(partial(run_span, tile), start, _numbered(spans))
        return (out, saved, tile.write_states(states, final)), None

    errors = _result_like(jnp.zeros_like(v, operands.scale.dtype), 2, offsets)
    saved = Saved(errors, empty_checkpoints(operands, schedule))
    start = (_result_like(v, 1, offsets), saved, operands.states)
    (out, saved, states), _ = jax.lax.scan(visit, start, plan_tiles(operands.tokens, schedule))
    return (out, states), saved


def _replay_span(
    operands: Operands,
    method: Method,
    tile: Tile,
    windows: Window,
    errors: Array,
    checkpoint: Array,
    record: Array,
) -> Array:
    """Fills `record` with the state that enters each window. E makes that one product each."""
    initial = tile.read_states(operands.states)

    def step(carry: Results, item: tuple[Window, Span]) -> tuple[Results, None]:
        (state, record), (window, (number, following)) = carry, item
        view = View(operands, tile, window)
        chunk, _ = view.read_chunk(method)
        state = view.formulas.write(state, chunk, errors[number], method.precision)
        state = entering_state(state, initial, following)
        return (state, write_part(record, (number + 1,), state[None])), None

    steps = (_select(windows, np.s_[:-1]), _numbered(_select(windows, np.s_[1:])))
    return jax.lax.scan(step, (checkpoint, record.at[0].set(checkpoint)), steps)[0][1]


def _reverse_window(
    operands: Operands,
    d_out: Array,
    method: Method,
    tile: Tile,
    total: Operands,
    item: tuple[Window, Array, Array],
) -> tuple[Operands, None]:
    """Adds one window's gradients to `total`, whose scale and states are the tile's alone."""
    window, state, errors = item
    view = View(operands, tile, window)
    chunk, d_part = view.read_chunk(method)[0], view.read(d_out)
    d_next = current_state(total.states, window.sequence)
    d_state, feedback = view.formulas.retreat(d_next, chunk, d_part, method.precision)
    d_chunk = view.formulas.token_gradients(
        state, d_next, chunk, errors, d_part, feedback, method.precision
    )
    parts, d_scale = view.input_gradients(d_chunk, method)
    d_tokens = jax.tree.map(lambda x, part: tile.write(x, window, part), total.tokens, parts)
    d_states = replace_state(total.states, window.sequence, d_state)
    return Operands(d_tokens, total.scale + d_scale, d_states), None


@jax.named_scope("gated_delta_rule_backward")
def backward_pass(
    operands: Operands, saved: Saved, d_results: Results, method: Method, schedule: Schedule
) -> Operands:
    """The operands' gradients. Each span's states are recomputed, then walked in reverse."""
    tokens, (d_out, d_final) = operands.tokens, d_results
    tiles = plan_tiles(tokens, schedule)
    spans = plan_spans(tokens.v.shape[1], operands.offsets, schedule)
    # Where the types allow, v's gradient overwrites E span by span, and E takes no room of its own.
    in_place = saved.errors.dtype == tokens.v.dtype

    def run_span(tile: Tile, carry: Gradients, span: Span) -> tuple[Gradients, None]:
        (total, record), (number, windows) = carry, span
        source = total.tokens.v if in_place else saved.errors
        errors = jax.lax.map(lambda window: View(operands, tile, window).read(source), windows)
        checkpoint = tile.read_states(saved.checkpoints, number)
        record = _replay_span(operands, method, tile, windows, errors, checkpoint, record)
        step = partial(_reverse_window, operands, d_out, method, tile)
        total, _ = jax.lax.scan(step, total, (windows, record, errors), reverse=True)
        return (total, record), None

    def visit(carry: Gradients, tile: Tile) -> tuple[Gradients, None]:
        total, record = carry
        own = Operands(total.tokens, tile.read_states(total.scale), tile.read_states(total.states))
        step = partial(run_span, tile)
        (own, record), _ = jax.lax.scan(step, (own, record), _numbered(spans), reverse=True)
        d_scale = tile.write_states(total.scale, own.scale)
        return (
            Operands(own.tokens, d_scale, tile.write_states(total.states, own.states)),
            record,
        ), None

    d_tokens = Tokens(*(_result_like(x, 3 + n, operands.offsets) for n, x in enumerate(tokens)))
    if in_place:
        d_tokens = d_tokens._replace(v=saved.errors)
    rows, heads, *matrix = saved.checkpoints.shape[1:]
    shape = (spans.start.shape[1], rows // tiles.row_parts, heads // tiles.head_parts, *matrix)
    total = Operands(d_tokens, jnp.zeros_like(operands.scale), d_final)
    (total, _), _ = jax.lax.scan(visit, (total, jnp.zeros_like(d_final, shape=shape)), tiles)
    return total
