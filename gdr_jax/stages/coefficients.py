"""The decay coefficients of a chunk: the Hillis-Steele scan, and the masked decay matrix."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gdr_jax.stages.calling import stage
from npu_model.arguments import one_of
from npu_model.numerics import EXACT, Arithmetic


@stage
def prefix_sum(
    g: Float[Array, "C"], *, method: str = "hillis_steele", arithmetic: Arithmetic = EXACT
) -> Float[Array, "C"]:
    """G, the running sum of the log decays.

    `G[i] = g[0] + ... + g[i]`. Hillis-Steele adds `G[i - d]` to every `G[i]` at once, for
    d = 1, 2, 4, ...; the serial form adds one term at a time to +0. They round differently.

    Args:
        g: Log decays, with tokens on the last axis.
        method: "hillis_steele" or "serial".
        arithmetic: How to round.

    Returns:
        G.

    Example:
        >>> prefix_sum(np.array([-1.0, -2.0, -3.0])).tolist()
        [-1.0, -3.0, -6.0]
    """
    orders = {"hillis_steele": _hillis_steele, "serial": _serial}
    return arithmetic.chain("sum", orders[one_of("method", method, orders)], _running_sum, g)


def _hillis_steele(arithmetic: Arithmetic, g: Array) -> Array:
    i, d = np.arange(len(g)), 1
    while d < len(g):
        g = jnp.where(i >= d, arithmetic.add(g, jnp.roll(g, d)), g)  # G[i] += G[i - d]
        d *= 2
    return g


def _serial(arithmetic: Arithmetic, g: Array) -> Array:
    def add_term(total: Array, term: Array) -> tuple[Array, Array]:
        total = arithmetic.add(total, term)
        return total, total

    return lax.scan(add_term, jnp.zeros((), g.dtype), g)[1]


def _running_sum(g: Array) -> Array:
    return jnp.where(jnp.tri(len(g), dtype=bool), g[None], 0).sum(axis=1)


@stage
def decay_matrix(
    g_cumsum: Float[Array, "C"], *, arithmetic: Arithmetic = EXACT
) -> Float[Array, "C C"]:
    """D, the decay from token j to token i.

    `D[i, j] = exp(G[i] - G[j])` for j <= i. Above the diagonal the difference is large and
    positive, so it is cleared before Exp: those entries are 1, and nothing overflows.

    Args:
        g_cumsum: G.
        arithmetic: How to round.

    Returns:
        D.

    Example:
        >>> decay_matrix(np.array([0.0, -200.0])).tolist()
        [[1.0, 1.0], [0.0, 1.0]]
    """
    differences = arithmetic.sub(g_cumsum[:, None], g_cumsum)
    # The gradient of G[i] - G[i] is +x and -x, which would round a small gradient of G[i] away.
    diagonal = jnp.eye(len(g_cumsum), dtype=bool)
    differences = jnp.where(diagonal, lax.stop_gradient(differences), differences)
    return arithmetic.exponential(jnp.tril(differences))
