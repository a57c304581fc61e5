"""The loops for a GPU or TPU: every row, head and chunk at once, and a scan of the state alone."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gdr_jax.fast.chunk import Chunk, advance, outputs, retreat, token_gradients, write
from gdr_jax.fast.operands import Method, Operands, Results, View
from gdr_jax.fast.schedule import Tile, Window, current_state, plan_windows, replace_state
from gdr_jax.fast.tokens import Tokens, keep


def _all_views(operands: Operands, chunk_size: int) -> View:
    windows = plan_windows(operands.tokens.v.shape[1], chunk_size, operands.offsets)
    return View(operands, Tile(jnp.int32(0), jnp.int32(0), 1, 1, chunk_size), windows)


# For `jax.vmap`: only the windows are stacked.
EACH_WINDOW = View(None, None, 0)  # type: ignore[arg-type]


def _join(parts: Array, windows: Window, like: Array) -> Array:
    """`[B, T, H, ...]` from `[windows, B, H, C, ...]`, with zeros for tokens that none owns."""
    length, size = like.shape[1], parts.shape[3]
    joined = jnp.moveaxis(parts, (0, 3), (1, 2)).reshape(len(like), -1, *like.shape[2:])
    if windows.owned is not None:
        position = windows.start[:, None] + jnp.arange(size, dtype=np.int32)[None]
        position = jnp.where(windows.owned, position, length).ravel()
        slots = jnp.arange(position.size, dtype=np.int32)
        slots = jnp.full(length, -1, np.int32).at[position].set(slots, mode="drop")
        joined = keep(slots[None] >= 0, jnp.take(joined, slots, axis=1, mode="clip"))
    return joined.astype(like.dtype)


@jax.named_scope("gated_delta_rule_forward")
def forward_pass(operands: Operands, method: Method, chunk_size: int) -> tuple[Results, Array]:
    """The outputs and the final states, then E."""
    views = _all_views(operands, chunk_size)
    chunks, v = jax.vmap(lambda view: view.read_chunk(method), (EACH_WINDOW,))(views)

    def step(states: Array, item: tuple[Array | None, Chunk, Array]) -> tuple[Array, Any]:
        sequence, chunk, v = item
        state, found = advance(current_state(states, sequence), chunk, v, method.precision)
        return replace_state(states, sequence, state), found

    states, (errors, read) = jax.lax.scan(step, operands.states, (views.window.sequence, chunks, v))
    out = outputs(chunks, errors, read, method.precision)
    out = jax.vmap(View.fill_absent, (EACH_WINDOW, 0))(views, out)
    like = operands.tokens.v
    errors = _join(errors, views.window, jnp.zeros_like(like, errors.dtype))
    return (_join(out, views.window, like), states), errors


@jax.named_scope("gated_delta_rule_backward")
def backward_pass(
    operands: Operands, errors: Array, d_results: Results, method: Method, chunk_size: int
) -> Operands:
    """The operands' gradients. Two scans give each chunk its state and the next one's gradient."""
    views, precision = _all_views(operands, chunk_size), method.precision
    chunks, _ = jax.vmap(lambda view: view.read_chunk(method), (EACH_WINDOW,))(views)
    read = jax.vmap(View.read, (EACH_WINDOW, None))
    errors, d_out, sequences = read(views, errors), read(views, d_results[0]), views.window.sequence

    def replay(states: Array, item: tuple[Array | None, Chunk, Array]) -> Results:
        sequence, chunk, errors = item
        state = current_state(states, sequence)
        return replace_state(states, sequence, write(state, chunk, errors, precision)), state

    def reverse(d_states: Array, item: tuple[Array | None, Chunk, Array]) -> tuple[Array, Any]:
        sequence, chunk, d_out = item
        d_next = current_state(d_states, sequence)
        d_state, feedback = retreat(d_next, chunk, d_out, precision)
        return replace_state(d_states, sequence, d_state), (d_next, feedback)

    _, states = jax.lax.scan(replay, operands.states, (sequences, chunks, errors))
    d_states, (d_next, feedback) = jax.lax.scan(
        reverse, d_results[1], (sequences, chunks, d_out), reverse=True
    )
    d_chunks = token_gradients(states, d_next, chunks, errors, d_out, feedback, precision)
    parts, d_scale = jax.vmap(
        lambda view, d_chunk: view.input_gradients(d_chunk, method), (EACH_WINDOW, 0)
    )(views, d_chunks)
    d_tokens = (
        _join(x, views.window, like) for x, like in zip(parts, operands.tokens, strict=True)
    )
    return Operands(Tokens(*d_tokens), d_scale.sum(0), d_states)
