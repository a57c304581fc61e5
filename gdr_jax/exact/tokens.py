"""The recurrence one token at a time in fp32, as in decoding, with the state rounded after each.

It follows no vendor source: each product is rounded, and sums over Dk are trees of neighbours.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdr_jax.exact.plan import Plan
from npu_model.numerics import Arithmetic, unguarded
from npu_model.numerics.sites import cast_to


def run_tokens(ar: Arithmetic, state_type: Any, operands: Any, plan: Plan) -> tuple[Array, Array]:
    """Each sequence's last state as [B, Hv, Dk, Dv], and O. There is at least one token."""
    initial, heads = operands.initial_state.mT, operands.value.shape[1]
    q, k = (jnp.repeat(x, heads // x.shape[1], axis=1) for x in (operands.query, operands.key))
    tokens = ar.at("Qs").mul(q, operands.scale), k, operands.value, operands.beta
    step = plan.step_of[plan.chunk_of, 0]
    sequences, firsts = plan.steps.item[step] // heads, plan.steps.first[step] & (plan.row_of == 0)
    advance = jax.checkpoint(jax.vmap(functools.partial(_token, ar, state_type)), prevent_cse=False)

    def body(carry: tuple[Array, Array], work: Any) -> tuple[Any, Array]:
        (previous, finals), (sequence, first, token, decay) = carry, work
        state, o = advance(jnp.where(first, initial[sequence], previous), *token, decay)
        return (state, lax.dynamic_update_index_in_dim(finals, state, sequence, 0)), o

    work = sequences, firsts, tokens, ar.at("E").exponential(operands.g)
    (_, finals), o = lax.scan(body, (jnp.zeros_like(initial[0]), jnp.zeros_like(initial)), work)
    return finals, o


def _token(
    ar: Arithmetic,
    state_type: Any,
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    e: Array,
) -> tuple[Array, Array]:
    def read(stage: Arithmetic, state: Array, key: Array) -> Array:
        return unguarded.summed(stage, unguarded.neighbours, stage.mul(state, key[:, None]))

    state = ar.at("S").mul(state, e)
    written = ar.at("Vn").mul(beta, ar.at("Vn").sub(v, read(ar.at("Vn"), state, k)))
    state = ar.at("S").multiply_add(k[:, None], written, state)
    return cast_to(ar, state, state_type, "carried_state"), read(ar.at("O"), state, q)
