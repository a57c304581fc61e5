"""The token-by-token rule on checked arrays."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision
from jaxtyping import Array, Int

from gdr_jax.fast.channels import decay_and_add
from gdr_jax.fast.chunk import dot, halves, stack
from gdr_jax.fast.operands import Operands
from gdr_jax.fast.packing import documents_from_ids, ids_from_offsets
from gdr_jax.fast.schedule import current_state, replace_state
from gdr_jax.fast.tokens import Tokens, keep, normalize_and_scale, repeat_key_heads

# For each token: its inputs, whether it restarts the state, and whose state it advances.
Step = tuple[Tokens, Array | None, Array | None]


def _advance(state: Array, token: Tokens) -> tuple[Array, Array]:
    """One token, with k and q read from the old state together: two passes over it, not four."""
    q, k, v = (x[..., None, :] for x in token[:3])
    decay, beta = jnp.exp(token.g)[..., None, None], token.beta[..., None, None]
    recalled, read = halves(decay * dot(stack(k, q), state, Precision.HIGHEST))
    update = beta * (v - recalled)
    out = read + (q * k).sum(-1, keepdims=True) * update
    return decay * state + k.mT * update, out[..., 0, :]


def _advance_by_channel(state: Array, token: Tokens) -> tuple[Array, Array]:
    """As `_advance`, with a decay for each row of the state."""
    q, k, v, g = (x[..., None, :] for x in token[:4])
    recalled, read = halves(dot(jnp.exp(g) * stack(k, q), state, Precision.HIGHEST))
    update = token.beta[..., None, None] * (v - recalled)
    out = read + (q * k).sum(-1, keepdims=True) * update
    return decay_and_add(state, g.mT, lambda x: x + k.mT * update), out[..., 0, :]


def _token_step(states: Array, step: Step) -> tuple[Array, tuple[Array, Array]]:
    token, restarts, sequence = step
    state = current_state(states, sequence)
    if restarts is not None:
        state = keep(~restarts, state)
    state, out = (_advance_by_channel if token.per_channel else _advance)(state, token)
    return replace_state(states, sequence, state), (out, state)


@partial(jax.jit, static_argnames=("l2_norm", "all_states"))
@jax.named_scope("gated_delta_rule_recurrent")
def run_recurrent(
    operands: Operands,
    segment_ids: Int[Array, "B T"] | None,
    *,
    l2_norm: bool,
    all_states: Any = None,
) -> tuple[Array, Array]:
    """The outputs and final states of a call with at least one token.

    If `all_states` is a type, the states are those after every token, `[B, T, Hv, Dk, Dv]`.
    """
    tokens = Tokens(*(x.astype(operands.scale.dtype) for x in operands.tokens))
    live = restarts = sequence = None
    if operands.offsets is not None:
        ids = ids_from_offsets(operands.offsets, tokens.v.shape[1])
        # Padding stays with the sequence before it.
        live, sequence = ids > 0, jax.lax.cummax(jnp.maximum(ids - 1, 0)[0])
    elif segment_ids is not None:
        documents = documents_from_ids(segment_ids)
        live, restarts = documents.live, documents.restarts.T
    if live is not None:
        # With all its inputs 0, a token changes nothing.
        tokens = Tokens(*(keep(live, x) for x in tokens))
    tokens = repeat_key_heads(tokens, axis=2)
    if all_states is None:
        tokens = normalize_and_scale(tokens, operands.scale[:, None], l2_norm=l2_norm)

    def advance(states: Array, step: Step) -> tuple[Array, tuple[Array, Array | None]]:
        if all_states is None:
            states, (out, _) = _token_step(states, step)
            return states, (out, None)
        # The order of a norm's sum depends on the array's size. Taken a token at a time, it is
        # that of a one-token call, whose bits speculative decoding must reproduce.
        token = normalize_and_scale(step[0], operands.scale, l2_norm=l2_norm)
        states, (out, state) = _token_step(states, (token, *step[1:]))
        return states, (out, state.astype(all_states))

    steps = (Tokens(*(x.swapaxes(0, 1) for x in tokens)), restarts, sequence)
    # Without the checkpoint, a gradient would store several states for each token, not one.
    step = jax.checkpoint(advance, prevent_cse=False)
    states, (out, kept) = jax.lax.scan(step, operands.states, steps)
    out = out.swapaxes(0, 1).astype(operands.tokens.v.dtype)
    out = out if live is None else keep(live, out)
    return out, (states if kept is None else kept.swapaxes(0, 1))
