"""What each instruction computes on its lanes. All rounding goes through `Arithmetic`."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from npu_model.numerics import Arithmetic
from npu_model.numerics.series import taylor_exp


class Lanes(NamedTuple):
    """An instruction's operands, widened to fp32. An int32 travels as the fp32 with its bits."""

    src0: Array
    src1: Array
    dst: Array
    active: Array  # which lanes the mask selects
    position: Array  # the instruction's immediate plus the number of each lane
    rounded: Callable[[Array], Array]  # to the destination's type and back


Meaning = Callable[[Arithmetic, Lanes], Array]


def _integer(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _carried(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.float32)


def move(_: Arithmetic, x: Lanes) -> Array:
    return x.src0


def add(arithmetic: Arithmetic, x: Lanes) -> Array:
    return arithmetic.add(x.src0, x.src1)


def sub(arithmetic: Arithmetic, x: Lanes) -> Array:
    return arithmetic.sub(x.src0, x.src1)


def mul(arithmetic: Arithmetic, x: Lanes) -> Array:
    return arithmetic.mul(x.src0, x.src1)


def div(arithmetic: Arithmetic, x: Lanes) -> Array:
    return arithmetic.divide(x.src0, x.src1)


def maximum(_: Arithmetic, x: Lanes) -> Array:
    return jnp.maximum(x.src0, x.src1)


def minimum(_: Arithmetic, x: Lanes) -> Array:
    return jnp.minimum(x.src0, x.src1)


def absolute(_: Arithmetic, x: Lanes) -> Array:
    return jnp.abs(x.src0)


def leaky_relu(arithmetic: Arithmetic, x: Lanes) -> Array:
    return arithmetic.leaky_relu(x.src0, x.src1)


def accumulate(arithmetic: Arithmetic, x: Lanes) -> Array:
    return arithmetic.add(x.dst, x.src0)


def exp(arithmetic: Arithmetic, x: Lanes) -> Array:
    return arithmetic.exponential(x.src0)


def series_exp(arithmetic: Arithmetic, x: Lanes) -> Array:
    return jnp.broadcast_to(taylor_exp(x.src0[:1], arithmetic=arithmetic), x.src0.shape)


def sqrt(arithmetic: Arithmetic, x: Lanes) -> Array:
    return arithmetic.sqrt(x.src0)


def multiply_add(arithmetic: Arithmetic, x: Lanes) -> Array:
    if arithmetic.fused_multiply_add:
        return arithmetic.multiply_add(x.src0, x.src1, x.dst)
    return arithmetic.add(x.rounded(arithmetic.mul(x.src0, x.src1)), x.dst)


def reduce_sum(arithmetic: Arithmetic, x: Lanes) -> Array:
    # Adding -0 changes no value, not even the sign of a zero.
    level = jnp.where(x.active, x.src0, -0.0)
    while level.size > 1:
        level = x.rounded(arithmetic.add(level[0::2], level[1::2]))
    return jnp.broadcast_to(level, x.src0.shape)


def reduce_max(_: Arithmetic, x: Lanes) -> Array:
    return jnp.broadcast_to(jnp.max(jnp.where(x.active, x.src0, -jnp.inf)), x.src0.shape)


def count_up(_: Arithmetic, x: Lanes) -> Array:
    return _carried(x.position)


def add_integers(_: Arithmetic, x: Lanes) -> Array:
    return _carried(_integer(x.src0) + _integer(x.src1))


def mul_integers(_: Arithmetic, x: Lanes) -> Array:
    return _carried(_integer(x.src0) * _integer(x.src1))
