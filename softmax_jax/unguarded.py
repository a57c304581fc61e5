"""`Arithmetic` without the guards that softmax's own chain of operations does not need.

A guard after exp or a division makes XLA write the unguarded result to memory first, in float64
for exp: together they more than double the time. Here no product feeds a sum and every
exponential is 0 or normal, so only the two ends and the divisor need one.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from npu_model.numerics import Arithmetic
from npu_model.numerics.guarded import pin


def for_softmax(arithmetic: Arithmetic) -> Arithmetic:
    """An arithmetic that gives softmax the same bits sooner, where there is one."""
    plain_rules = {arithmetic.exp, arithmetic.div} <= {"exact", "native"}
    if type(arithmetic) is not Arithmetic or arithmetic.subnormals == "keep" or not plain_rules:
        return arithmetic
    return _Unguarded(**dataclasses.asdict(arithmetic))


class _Unguarded(Arithmetic):
    """Takes arrays of the working type. It is never differentiated."""

    def sub(self, a: ArrayLike, b: ArrayLike) -> Array:
        # The caller may have made x by a product, which XLA would fuse with this.
        return jnp.subtract(a if self.exp == "native" else pin(jnp.asarray(a)), b)

    def add(self, a: ArrayLike, b: ArrayLike) -> Array:
        return jnp.add(a, b)

    def exponential(self, x: ArrayLike) -> Array:
        if self.exp == "native":
            return lax.exp(x)
        with jax.enable_x64(True):
            return lax.exp(lax.convert_element_type(x, np.float64)).astype(np.float32)

    def divide(self, a: ArrayLike, b: ArrayLike) -> Array:
        if self.div == "native":
            return jnp.divide(a, b)
        # XLA would multiply by the reciprocal of a divisor that it can see is broadcast.
        divisor = hidden(jnp.where(lax.eq(a, a), b, a))
        return hidden(lax.div(a, divisor))


def hidden(x: Array) -> Array:
    """`x`, out of sight of constant folding and algebraic rewrites."""
    same: Array = lax.optimization_barrier(x)  # type: ignore[no-untyped-call]
    return same
