"""The forward and backward loops over a whole call."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gdr_jax.fast.chunk import Saved, backward_step, forward_step, replay_step
from gdr_jax.fast.schedule import (
    Schedule,
    Tile,
    Window,
    current_state,
    for_each_tile,
    plan_windows,
    replace_state,
)
from gdr_jax.fast.tokens import (
    Tokens,
    keep,
    normalize_and_scale,
    normalize_and_scale_gradient,
    repeat_key_heads,
)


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


@jax.named_scope("gated_delta_rule_forward")
def forward_pass(operands: Operands, method: Method, schedule: Schedule) -> tuple[Array, Array]:
    """The outputs and the final states."""
    tokens = operands.tokens
    windows = plan_windows(tokens.v.shape[1], schedule.chunk_size, operands.offsets)

    def visit(results: tuple[Array, Array], tile: Tile) -> tuple[Array, Array]:
        def step(carry: tuple[Array, Array], window: Window) -> tuple[tuple[Array, Array], None]:
            out, states = carry
            chunk = _read_tokens(operands, tile, window)
            chunk = normalize_and_scale(chunk, operands.scale, l2_norm=method.l2_norm)
            state, part = forward_step(
                current_state(states, window.sequence), chunk, method.precision
            )
            out = tile.write(out, window, _fill_absent(part, operands, tile, window))
            return (out, replace_state(states, window.sequence, state)), None

        out, states = results
        (out, final), _ = jax.lax.scan(step, (out, tile.read_states(states)), windows)
        return out, tile.write_states(states, final)

    return for_each_tile(visit, (jnp.zeros_like(tokens.v), operands.states), tokens, schedule)


def _replay_tile(operands: Operands, method: Method, tile: Tile, windows: Window) -> Saved:
    def step(states: Array, window: Window) -> tuple[Array, Saved]:
        chunk = _read_tokens(operands, tile, window)
        chunk = normalize_and_scale(chunk, operands.scale, l2_norm=method.l2_norm)
        state, saved = replay_step(current_state(states, window.sequence), chunk, method.precision)
        return replace_state(states, window.sequence, state), saved

    return jax.lax.scan(step, tile.read_states(operands.states), windows)[1]


@jax.named_scope("gated_delta_rule_backward")
def backward_pass(
    operands: Operands, d_out: Array, d_final: Array, method: Method, schedule: Schedule
) -> Operands:
    """The operands' gradients. Each tile's states are recomputed, then walked in reverse."""
    tokens = operands.tokens
    windows = plan_windows(tokens.v.shape[1], schedule.chunk_size, operands.offsets)
    scale, l2_norm = operands.scale, method.l2_norm

    def visit(total: Operands, tile: Tile) -> Operands:
        def step(total: Operands, item: tuple[Window, Saved]) -> tuple[Operands, None]:
            window, saved = item
            raw = _read_tokens(operands, tile, window)
            chunk = normalize_and_scale(raw, scale, l2_norm=l2_norm)
            d_part = _blank_absent(tile.read(d_out, window), operands, tile, window)
            d_state = current_state(total.states, window.sequence)
            d_state, d_chunk = backward_step(d_state, d_part, chunk, saved, method.precision)
            d_chunk, d_scale = normalize_and_scale_gradient(raw, scale, d_chunk, l2_norm=l2_norm)

            def write(whole: Array, part: Array) -> Array:
                part = _fill_absent(part, operands, tile, window)
                part = _add_up_groups(part, whole.shape[2] // tile.head_parts)
                return tile.write(whole, window, part)

            d_tokens = Tokens(*map(write, total.tokens, d_chunk))
            d_states = replace_state(total.states, window.sequence, d_state)
            return Operands(d_tokens, total.scale + d_scale, d_states), None

        saved = _replay_tile(operands, method, tile, windows)
        start = total._replace(states=tile.read_states(total.states))
        end, _ = jax.lax.scan(step, start, (windows, saved), reverse=True)
        return end._replace(states=tile.write_states(total.states, end.states))

    zeros = Operands(Tokens(*map(jnp.zeros_like, tokens)), jnp.zeros_like(operands.scale), d_final)
    return for_each_tile(visit, zeros, tokens, schedule)
