"""Arrays that carry a power of two beside them, so that no step of the layer overflows.

The layer normalises q, k and the rule's output, and passes its gates through bounded functions. So
a step far beyond a type's range can still lead to an ordinary result. Scaling by a power of two
changes no rounding, which leaves ordinary values with the bits that they would have without it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# The magnitude of a zero, a NaN or an infinity: none of them is a reason to scale.
NO_MAGNITUDE = -(2**20)


class Scaled(NamedTuple):
    """The value `mantissa * 2 ** exponent`. The exponent is never negative, and broadcasts."""

    mantissa: Float[Array, "..."]
    exponent: Int[Array, "..."]

    def value(self) -> Array:
        """Infinite where the type cannot hold it."""
        value: Array = times_power_of_two(self.mantissa, self.exponent)
        return value


def as_scaled(x: Array) -> Scaled:
    return Scaled(x, jnp.zeros((1,) * x.ndim, np.int32))


@jax.jit
def times_power_of_two(x: Array, exponent: Array) -> Array:
    """`x * 2 ** exponent`, exactly. It takes two factors, since one may be out of range."""
    info = jnp.finfo(x.dtype)  # type: ignore[no-untyped-call]
    for _ in range(2):
        part = jnp.clip(exponent, info.minexp, -info.minexp)
        bits = (part + (1 - info.minexp)).astype(f"int{info.bits}") << info.nmant
        x, exponent = x * jax.lax.bitcast_convert_type(bits, x.dtype), exponent - part
    return x


@partial(jax.jit, static_argnames="axis")
def magnitude(x: Scaled, axis: int | tuple[int, ...] = -1) -> Int[Array, "..."]:
    """The least n with `|x| < 2 ** n` all along `axis`, which is kept."""
    info = jnp.finfo(x.mantissa.dtype)  # type: ignore[no-untyped-call]
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(x.mantissa)), axis, keepdims=True)
    field = jax.lax.bitcast_convert_type(largest, f"int{info.bits}") >> info.nmant
    own = field.astype(np.int32) + info.minexp
    return jnp.where((largest > 0) & (largest < np.inf), own + x.exponent, NO_MAGNITUDE)


def with_exponent(x: Scaled, exponent: Array) -> Scaled:
    return Scaled(times_power_of_two(x.mantissa, x.exponent - exponent), exponent)


def rescale(x: Scaled, bits: int, axis: int | tuple[int, ...] = -1) -> Scaled:
    """The same value, with the least exponent that keeps the mantissa below `2 ** bits`."""
    return with_exponent(x, jnp.maximum(magnitude(x, axis) - bits, 0))


def add(x: Scaled, y: Scaled) -> Scaled:
    exponent = jnp.maximum(x.exponent, y.exponent) + 1
    total = with_exponent(x, exponent).mantissa + with_exponent(y, exponent).mantissa
    return Scaled(total, exponent)


def silu(x: Scaled) -> Scaled:
    return Scaled(x.mantissa * jax.nn.sigmoid(x.value()), x.exponent)
