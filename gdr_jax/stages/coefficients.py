"""The decay coefficients of a chunk."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gdr_jax.stages.calling import stage, working_types
from npu_model.arguments import one_of
from npu_model.numerics import EXACT, Arithmetic

TAYLOR_TERMS = 12
# exp(2**7) is already infinite in fp32, so more halvings than this change no result.
MOST_HALVINGS = 8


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
    if one_of("method", method, ("hillis_steele", "serial")) == "serial":
        zero = jnp.zeros((), g.dtype)
        return lax.scan(lambda total, x: (arithmetic.add(total, x),) * 2, zero, g)[1]

    def add_partners(sums: Array, distance: Array) -> tuple[Array, None]:
        partner = jnp.arange(len(g), dtype=np.int32) - distance
        partners = sums.at[partner].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(partner >= 0, arithmetic.add(sums, partners), sums), None

    if len(g) < 2:
        return g
    return lax.scan(add_partners, g, 2 ** np.arange((len(g) - 1).bit_length(), dtype=np.int32))[0]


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
    return arithmetic.exponential(jnp.tril(arithmetic.sub(g_cumsum[:, None], g_cumsum)))


def taylor_exp(x: Float[Array, "..."], *, arithmetic: Arithmetic = EXACT) -> Float[Array, "..."]:
    """The scalar exp with which the vector path weighs the keys of the state update.

    `|x|` is halved until it is at most 1, put through 12 terms of the series, and squared back;
    a negative `x` takes the reciprocal. At infinities, where the kernel's loop never ends, this
    gives 0 and inf. An arithmetic with a native exp uses that instead.

    Args:
        x: Exponents.
        arithmetic: How to round.

    Returns:
        About `exp(x)`: each squaring doubles the relative error.

    Example:
        >>> taylor_exp(np.array([0.0, -1.0, -np.inf])).tolist()
        [1.0, 0.3678793907165527, 0.0]
    """
    with working_types(arithmetic):
        if arithmetic.exp == "native":
            return arithmetic.exponential(x)
        result: Array = _series(arithmetic, arithmetic.widen(x))
        return result


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _series(arithmetic: Arithmetic, x: Array) -> Array:
    def add_term(carry: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
        term = arithmetic.mul(carry[0], arithmetic.divide(reduced, i))
        return (term, arithmetic.add(carry[1], term)), None

    def square(y: Array, bound: Array) -> tuple[Array, None]:
        return jnp.where(size > bound, arithmetic.mul(y, y), y), None

    bounds = np.float32(2) ** np.arange(MOST_HALVINGS, dtype=np.float32)
    size = reduced = jnp.minimum(abs(x), 2 * bounds[-1])
    for _ in bounds:
        reduced = lax.select(reduced > 1, reduced * np.float32(0.5), reduced)
    ones = jnp.ones_like(x)
    (_, y), _ = lax.scan(add_term, (ones, ones), np.arange(1, TAYLOR_TERMS + 1, dtype=np.float32))
    y, _ = lax.scan(square, y, bounds)
    return jnp.where(x < 0, arithmetic.divide(ones, y), y)


@_series.defjvp
def _series_derivative(
    arithmetic: Arithmetic, x: tuple[Array], dx: tuple[Array]
) -> tuple[Array, Array]:
    # Through the squarings, an underflow to 0 would have the derivative inf / inf.
    y = _series(arithmetic, x[0])
    return y, y * dx[0]
