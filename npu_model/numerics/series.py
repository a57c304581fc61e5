"""An exp for the scalar unit, which has no instruction for one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from npu_model.numerics.arithmetic import EXACT, Arithmetic

TAYLOR_TERMS = 12
# exp(2**7) is already infinite in fp32, so more halvings than this change no result.
MOST_HALVINGS = 8


def taylor_exp(x: ArrayLike, *, arithmetic: Arithmetic = EXACT) -> Float[Array, "..."]:
    """The Taylor exp with which the delta rule's vector path weighs its state update.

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
        [1.0, 0.3678794205188751, 0.0]
    """
    if arithmetic.exp == "native":
        return arithmetic.exponential(x)
    return arithmetic.chain("taylor_exp", _series, jnp.exp, arithmetic.widen(x))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _series(arithmetic: Arithmetic, x: Array) -> Array:
    def add_term(carry: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
        term = arithmetic.mul(carry[0], arithmetic.divide(reduced, i))
        return (term, arithmetic.add(carry[1], term)), None

    def square(y: Array, bound: Array) -> tuple[Array, None]:
        return jnp.where(size > bound, arithmetic.mul(y, y), y), None

    bounds = jnp.asarray([2**k for k in range(MOST_HALVINGS)], x.dtype)
    size = reduced = jnp.minimum(abs(x), x.dtype.type(2**MOST_HALVINGS))
    for _ in range(MOST_HALVINGS):
        reduced = lax.select(reduced > 1, reduced * x.dtype.type(0.5), reduced)
    ones, divisors = jnp.ones_like(x), jnp.asarray(range(1, TAYLOR_TERMS + 1), np.float32)
    (_, y), _ = lax.scan(add_term, (ones, ones), divisors)
    y, _ = lax.scan(square, y, bounds)
    return jnp.where(x < 0, arithmetic.divide(ones, y), y)


@_series.defjvp
def _series_derivative(
    arithmetic: Arithmetic, x: tuple[Array], dx: tuple[Array]
) -> tuple[Array, Array]:
    # Through the squarings, an underflow to 0 would have the derivative inf / inf.
    y = _series(arithmetic, x[0])
    return y, y * dx[0]
