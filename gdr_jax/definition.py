"""The gated delta rule as plain mathematics: one token at a time, in any float type."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def delta_step(
    state: Float[Array, "... Dk Dv"],
    q: Float[Array, "... Dk"],
    k: Float[Array, "... Dk"],
    v: Float[Array, "... Dv"],
    g: Float[Array, "..."],
    beta: Float[Array, "..."],
) -> tuple[Float[Array, "... Dk Dv"], Float[Array, "... Dv"]]:
    """Advances the state by one token and reads it with an already scaled query.

    `S = exp(g) S;  S += k (beta (v - S^T k))^T;  o = S^T q`. Returns `(S, o)`.
    """
    # Multiply and add, not `dot`: a float64 dot loses its type under vmap when x64 is local.
    state = state * jnp.exp(g)[..., None, None]
    error = v - jnp.sum(state * k[..., None], axis=-2)
    state = state + k[..., None] * (beta[..., None] * error)[..., None, :]
    return state, jnp.sum(state * q[..., None], axis=-2)


def recurrence(
    state: Float[Array, "... Dk Dv"],
    q: Float[Array, "T ... Dk"],
    k: Float[Array, "T ... Dk"],
    v: Float[Array, "T ... Dv"],
    g: Float[Array, "T ..."],
    beta: Float[Array, "T ..."],
) -> tuple[Float[Array, "... Dk Dv"], Float[Array, "T ... Dv"]]:
    """Runs `delta_step` over one sequence. Returns the last state and every output."""
    return jax.lax.scan(lambda state, token: delta_step(state, *token), state, (q, k, v, g, beta))
