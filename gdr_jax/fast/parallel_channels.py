"""The GPU and TPU schedule for per-channel decay: `channels.py` on all chunks at once.

As in `parallel.py`, only the state's own update is a loop. Each value head decays the keys in its
own way, so here it has its own copy of them. Arrays are [chunks, B, H, G, C, ...].
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gdr_jax.fast import channels
from gdr_jax.fast.channels import Chunk
from gdr_jax.fast.chunk import Feedback
from gdr_jax.fast.operands import Method, Operands, Results, blank_absent, fill_absent
from gdr_jax.fast.parallel import Chunking, plan_chunks
from gdr_jax.fast.tokens import Tokens, normalize_and_scale, normalize_and_scale_gradient


def _split(operands: Operands, chunking: Chunking) -> tuple[Tokens, Array]:
    """The tokens in the working type, and a scale that broadcasts against beta."""
    scale = chunking.group(operands.scale)[None, ..., None]
    q, k, v, g, beta = (
        chunking.split(blank_absent(x, operands.presence)).astype(scale.dtype)
        for x in operands.tokens
    )
    return Tokens(jnp.broadcast_to(q, g.shape), jnp.broadcast_to(k, g.shape), v, g, beta), scale


def _prepare(tokens: Tokens, scale: Array, method: Method) -> Chunk:
    scaled = normalize_and_scale(tokens, scale, l2_norm=method.l2_norm)
    return channels.prepare(scaled, method.precision)


@jax.named_scope("gated_delta_rule_forward")
def forward_pass(operands: Operands, method: Method, chunk_size: int) -> tuple[Results, Array]:
    """The outputs and the final states, then E."""
    chunking, precision = plan_chunks(operands, chunk_size), method.precision
    tokens, scale = _split(operands, chunking)
    chunks = _prepare(tokens, scale, method)

    def advance(state: Array, chunk: Chunk, v: Array) -> tuple[Array, tuple[Array, Array]]:
        return channels.advance(state, chunk, v, precision)

    states, (errors, read) = chunking.scan(advance, operands.states, chunks, tokens.v)
    out = channels.outputs(chunks, errors, read, precision).astype(operands.tokens.v.dtype)
    return (fill_absent(chunking.join(out), operands.presence), states), chunking.join(errors)


@jax.named_scope("gated_delta_rule_backward")
def backward_pass(
    operands: Operands, errors: Array, d_results: Results, method: Method, chunk_size: int
) -> Operands:
    """The operands' gradients. One scan replays the states, and one takes their gradient back."""
    chunking, precision = plan_chunks(operands, chunk_size), method.precision
    (tokens, scale), presence = _split(operands, chunking), operands.presence
    chunks, errors = _prepare(tokens, scale, method), chunking.split(errors)
    d_out = chunking.split(blank_absent(d_results[0], presence)).astype(scale.dtype)

    def replay(state: Array, chunk: Chunk, errors: Array) -> tuple[Array, Array]:
        return channels.write(state, chunk, errors, precision), state

    def retreat(d_next: Array, chunk: Chunk, d_out: Array) -> tuple[Array, tuple[Array, Feedback]]:
        d_state, feedback = channels.retreat(d_next, chunk, d_out, precision)
        return d_state, (d_next, feedback)

    _, states = chunking.scan(replay, operands.states, chunks, errors)
    d_states, (d_next, feedback) = chunking.scan(retreat, d_results[1], chunks, d_out, reverse=True)
    d_chunks = channels.token_gradients(states, d_next, chunks, errors, d_out, feedback, precision)
    parts, d_scale = normalize_and_scale_gradient(tokens, scale, d_chunks, l2_norm=method.l2_norm)
    parts = parts._replace(q=parts.q.sum(3, keepdims=True), k=parts.k.sum(3, keepdims=True))
    d_tokens = (
        fill_absent(chunking.join(part.astype(like.dtype)), presence)
        for part, like in zip(parts, operands.tokens, strict=True)
    )
    return Operands(Tokens(*d_tokens), d_scale.sum((0, -1)).reshape(operands.scale.shape), d_states)
