"""Runs a whole tree of additions under an `Arithmetic`.

`Arithmetic.add` guards each operand and result, and a tree of those takes up to 10 s to compile.
No product or constant stands between a tree's levels, so guarding its leaves gives the same bits.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.numerics import Arithmetic
from npu_model.numerics.guarded import from_float64, pin, to_float64
from softmax_jax.orders import Add
from softmax_jax.unguarded import hidden

Tree = Callable[[Add, Array], Array]


def summed(arithmetic: Arithmetic, tree: Tree, values: Array) -> Array:
    """`tree(arithmetic.add, values)`, for values of the working type."""
    return arithmetic.chain(
        "add", functools.partial(_summed, tree), lambda v: tree(lax.add, v), values
    )


def _summed(tree: Tree, arithmetic: Arithmetic, values: Array) -> Array:
    if type(arithmetic).add is not Arithmetic.add:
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
