"""Faster forms of `Arithmetic`'s operations, for uses in which most guards change no bit."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from npu_model.numerics.arithmetic import Arithmetic
from npu_model.numerics.guarded import from_float64, hidden, pin, to_float64

Add = Callable[[Array, Array], Array]
Tree = Callable[[Add, Array], Array]
"""Sums values in an order of its own, using only the `add` that it is handed."""


def summed(arithmetic: Arithmetic, tree: Tree, values: Array) -> Array:
    """`tree(arithmetic.add, values)` as the one site "add", for values of the working type.

    `Arithmetic.add` guards each operand and result, and a tree of those takes up to 10 s to
    compile. No product or constant stands between a tree's levels, so guarding its leaves gives
    the same bits.
    """
    rounded, unrounded = functools.partial(_summed, tree), functools.partial(tree, lax.add)
    return arithmetic.chain("add", rounded, unrounded, values)


def neighbours(add: Add, x: Array) -> Array:
    """The tree of `Arithmetic.tree_sum`, along the first axis."""
    while len(x) > 1:
        paired = len(x) // 2 * 2
        sums = add(*(lax.slice_in_dim(x, start, paired, 2) for start in (0, 1)))
        x = sums if paired == len(x) else jnp.concatenate([sums, x[paired:]])
    return x[0]


def _summed(tree: Tree, arithmetic: Arithmetic, values: Array) -> Array:
    if arithmetic.names_sites or type(arithmetic).add is not Arithmetic.add:
        return tree(arithmetic.add, values)
    if arithmetic.subnormals == "flush" or arithmetic.working_type == "float64":
        return tree(lax.add, pin(hidden(values)))
    return _keeping_subnormals(tree, values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _keeping_subnormals(tree: Tree, values: Array) -> Array:
    with jax.enable_x64(True):
        wide = to_float64(pin(hidden(values)), keep_subnormals=True)
        return from_float64(tree(_rounded_sum, wide), keep_subnormals=True)


@_keeping_subnormals.defjvp
def _derivative(tree: Tree, values: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _keeping_subnormals(tree, *values), tree(lax.add, *tangents)


def _rounded_sum(a: Array, b: Array) -> Array:
    """The fp32 sum of two fp32 values, all held in float64. A subnormal sum needs no rounding."""
    total = a + b
    rounded = pin(total.astype(np.float32)).astype(np.float64)
    return jnp.where(abs(total) < 2.0**-126, total, rounded)


def unguarded(arithmetic: Arithmetic) -> Arithmetic:
    """An arithmetic that gives the same bits sooner, if there is one; otherwise `arithmetic`.

    It is for a computation in which no product feeds a sum and every exponential that is added is
    0 or normal, such as a softmax. Only the input, the output and the divisor then need a guard.
    A guard after exp or a division makes XLA write the result to memory first, in float64 for exp:
    together they more than double the time.
    """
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
