"""Guards against the compiler's rewrites. Each is an identity that XLA cannot see through."""

import jax
import numpy as np
from jax import Array, lax


def pin(x: Array) -> Array:
    """Keeps `x` a rounded value: no fused multiply-add, no merged constants, no dropped cast.

    Every NaN becomes the same NaN.
    """
    return lax.select(lax.eq(x, x), x, lax.full_like(x, np.nan))


def guarded_add(a: Array, b: Array) -> Array:
    """`a + b`. XLA would drop an addition of a constant 0, which turns -0 into +0."""
    numbers, nan = lax.eq(a, a) & lax.eq(b, b), lax.full_like(a, np.nan)
    return pin(lax.add(lax.select(numbers, a, nan), lax.select(numbers, b, nan)))


def guarded_divide(a: Array, b: Array) -> Array:
    """`a / b`. XLA would multiply by the reciprocal of a constant or broadcast divisor."""
    divisor = lax.optimization_barrier(lax.select(lax.eq(a, a), b, a))  # type: ignore[no-untyped-call]
    return pin(lax.div(a, divisor))


@jax.custom_jvp
def with_tangent_of(value: Array, smooth: Array) -> Array:
    """`value`, which differentiates as `smooth` does."""
    return value


@with_tangent_of.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    with jax.enable_x64(True):
        return with_tangent_of(*primals), tangents[1].astype(primals[0].dtype)
