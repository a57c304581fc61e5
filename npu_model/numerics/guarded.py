"""fp32 operations and casts that keep their bits under XLA.

XLA fuses, folds and reorders floating-point operations. The guards here are identities that it
cannot see through. It also flushes fp32 subnormals, so where those must stay, an operation runs in
float64: with 53 bits for 24, rounding a sum, product, quotient or root twice gives the same as
rounding it once. Operands have one shape, and callers hold a local x64 context.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from npu_model.arguments import one_of

NARROW_TYPES = (np.dtype(np.float16), np.dtype(jnp.bfloat16))
SIGN = np.uint32(0x8000_0000)
SMALLEST_NORMAL_BITS = np.uint32(0x0080_0000)

Arrays = TypeVar("Arrays")  # an array, or a pytree of them


def hidden(x: Arrays) -> Arrays:
    """Arrays as they are, out of sight of constant folding and algebraic rewrites.

    XLA folds constants by other rules than it runs by: for one, it keeps their subnormals.
    """
    same: Arrays = lax.optimization_barrier(x)  # type: ignore[no-untyped-call]
    return same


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
    return pin(lax.div(a, hidden(lax.select(lax.eq(a, a), b, a))))


@jax.custom_jvp
def with_tangent_of(value: Array, smooth: Array) -> Array:
    """`value`, which differentiates as `smooth` does."""
    return value


@with_tangent_of.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    with jax.enable_x64(True):
        return with_tangent_of(*primals), tangents[1].astype(primals[0].dtype)


def narrow_type(dtype: DTypeLike) -> np.dtype[np.generic]:
    narrow: np.dtype[np.generic] = jnp.dtype(dtype)
    return one_of("dtype", narrow, NARROW_TYPES)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.uint32)


def to_16_bits(x: Array, name: str, *, saturate: bool) -> Array:
    """To fp16 or bf16, to nearest even, subnormals kept. float64 passes through fp32."""
    x, dtype = x.astype(np.float32), jnp.dtype(name)
    if dtype == np.float16:
        bits = lax.bitcast_convert_type(pin(lax.convert_element_type(x, dtype)), np.uint16)
    else:
        # In integers: XLA drops casts to bf16, and some CPUs flush in their own instruction.
        wide = _bits(pin(x))
        bits = ((wide + np.uint32(0x7FFF) + ((wide >> 16) & np.uint32(1))) >> 16).astype(np.uint16)
    if saturate:
        # In integers too: a clamp would flush the fp32 subnormals that bf16 can hold.
        magnitude, infinity = bits & np.uint16(0x7FFF), np.array(np.inf, dtype).view(np.uint16)
        bits = lax.select(magnitude == infinity, bits - np.uint16(1), bits)
        bits = lax.select(magnitude > infinity, lax.full_like(bits, 0), bits)
    return lax.bitcast_convert_type(bits, dtype)


def from_16_bits(x: Array) -> Array:
    """fp16 or bf16 to fp32, which is exact."""
    if x.dtype == np.float16:
        return lax.convert_element_type(x, np.float32)
    bits = lax.bitcast_convert_type(x, np.uint16).astype(np.uint32)
    return lax.bitcast_convert_type(bits << 16, np.float32)


def to_hf32(x: Array, fraction_bits: int, rounding: str) -> Array:
    """fp32 with a shorter fraction. A carry out of the fraction raises the exponent."""
    bits, dropped = _bits(pin(x)), 23 - fraction_bits
    half = np.uint32(1 << dropped - 1)
    if rounding == "ties_away":
        bits += half
    elif rounding == "ties_even":
        bits += half - np.uint32(1) + ((bits >> dropped) & np.uint32(1))
    return lax.bitcast_convert_type(bits >> dropped << dropped, np.float32)


def is_negative(x: Array) -> Array:
    """`x < 0` for a number. In fp32 by its bits, since a comparison takes a subnormal for 0."""
    return _bits(x) > SIGN if x.dtype == np.float32 else x < 0


def is_subnormal(x: Array) -> Array:
    magnitude = _bits(x) & ~SIGN
    return (magnitude > np.uint32(0)) & (magnitude < SMALLEST_NORMAL_BITS)


def to_float64(x: Array, *, keep_subnormals: bool) -> Array:
    """fp32 to float64. The CPU reads a subnormal as 0, so a kept one crosses as an integer."""
    wide = lax.convert_element_type(x, np.float64)
    if not keep_subnormals:
        return wide
    magnitude = _bits(x) & ~SIGN
    # By way of int32, since CPUs have a vector conversion for signed integers only.
    tiny = lax.bitcast_convert_type(magnitude, np.int32).astype(np.float64) * 2.0**-149
    tiny = lax.select(_bits(x) >= SIGN, -tiny, tiny)
    return lax.select(magnitude < SMALLEST_NORMAL_BITS, tiny, wide)


def from_float64(x: Array, *, keep_subnormals: bool) -> Array:
    """float64 to fp32, to nearest even."""
    narrow = pin(lax.convert_element_type(x, np.float32))
    if not keep_subnormals:
        return narrow
    # Beside 2**-97, a float64's last place is 2**-149: the low bits count subnormal steps.
    units = lax.bitcast_convert_type(lax.abs(x) + 2.0**-97, np.uint64)
    tiny = lax.bitcast_convert_type(units.astype(np.uint32) | (_bits(narrow) & SIGN), np.float32)
    return lax.select(lax.abs(x) < 2.0**-126, tiny, narrow)


def step_ulp(x: Array, direction: int) -> Array:
    """The neighbour of a normal fp32 `x`, away from zero for +1 and towards it for -1.

    Zeros, subnormals, infinities, NaN and values whose neighbour is one of those stay.
    """
    moved = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int32) + direction, np.float32)
    normal = [lax.is_finite(y) & (lax.abs(y) >= 2.0**-126) for y in (x, moved)]
    return lax.select(normal[0] & normal[1], moved, x)


def _in_float64(operation: Callable[..., Array], *operands: Array, keep: bool) -> Array:
    wide = operation(*(to_float64(x, keep_subnormals=keep) for x in operands))
    return from_float64(pin(wide), keep_subnormals=keep)


def add(a: Array, b: Array, *, keep: bool) -> Array:
    return _in_float64(guarded_add, a, b, keep=True) if keep else guarded_add(a, b)


def mul(a: Array, b: Array, *, keep: bool) -> Array:
    return _in_float64(lax.mul, a, b, keep=True) if keep else pin(lax.mul(a, b))


def divide(a: Array, b: Array, *, keep: bool) -> Array:
    return _in_float64(guarded_divide, a, b, keep=True) if keep else guarded_divide(a, b)


def sqrt(x: Array, *, keep: bool) -> Array:
    return _in_float64(lax.sqrt, x, keep=True) if keep else pin(lax.sqrt(x))


def exp(x: Array, *, keep: bool) -> Array:
    # XLA's own fp32 exp is up to an ulp off, on a tenth of all inputs.
    return _in_float64(lax.exp, x, keep=keep)


def fused_multiply_add(a: Array, b: Array, c: Array, *, keep: bool) -> Array:
    """`a * b + c`, rounded once. The product is exact in float64, but the sum need not be."""
    return _in_float64(lambda a, b, c: _add_to_odd(pin(a * b), c), a, b, c, keep=keep)


def _add_to_odd(a: Array, b: Array) -> Array:
    """The float64 sum with its last bit set if inexact, so that it is never a false fp32 tie."""
    total = guarded_add(a, b)
    from_b = pin(total - a)
    error = pin(a - pin(total - from_b)) + pin(b - from_b)
    bits = lax.bitcast_convert_type(total, np.int64)
    truncated = bits - ((error < 0) != (total < 0)).astype(np.int64)
    odd = lax.bitcast_convert_type(truncated | 1, np.float64)
    return lax.select((error != 0) & lax.is_finite(total), odd, total)
