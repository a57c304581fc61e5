"""The token-by-token rule on checked arrays."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.lax import Precision
from jaxtyping import Array, Int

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


def _token_step(states: Array, step: Step) -> tuple[Array, Array]:
    token, restarts, sequence = step
    state = current_state(states, sequence)
    if restarts is not None:
        state = keep(~restarts, state)
    state, out = _advance(state, token)
    return replace_state(states, sequence, state), out


@partial(jax.jit, static_argnames="l2_norm")
@jax.named_scope("gated_delta_rule_recurrent")
def run_recurrent(
    operands: Operands, segment_ids: Int[Array, "B T"] | None, *, l2_norm: bool
) -> tuple[Array, Array]:
    """The outputs and final states of a call with at least one token."""
    tokens = Tokens(*(x.astype(operands.scale.dtype) for x in operands.tokens))
    live = restarts = sequence = None
    if operands.offsets is not None:
        ids = ids_from_offsets(operands.offsets, tokens.v.shape[1])
        live, sequence = ids > 0, jnp.maximum(ids - 1, 0)[0]
    elif segment_ids is not None:
        documents = documents_from_ids(segment_ids)
        live, restarts = documents.live, documents.restarts.T
    if live is not None:
        # With all its inputs 0, a token changes nothing.
        tokens = Tokens(*(keep(live, x) for x in tokens))
    tokens = repeat_key_heads(tokens, axis=2)
    tokens = normalize_and_scale(tokens, operands.scale[:, None], l2_norm=l2_norm)

    steps = (Tokens(*(x.swapaxes(0, 1) for x in tokens)), restarts, sequence)
    # Without the checkpoint, a gradient would store several states for each token, not one.
    step = jax.checkpoint(_token_step, prevent_cse=False)
    states, out = jax.lax.scan(step, operands.states, steps)
    out = out.swapaxes(0, 1).astype(operands.tokens.v.dtype)
    return (out if live is None else keep(live, out)), states
