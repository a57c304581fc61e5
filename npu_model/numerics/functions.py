"""The vector unit's Ln, its coarse Reciprocal and Rsqrt, and its order of floats.

Each takes any float type, works in fp32, and treats subnormals as its `Arithmetic` says.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.numerics import guarded
from npu_model.numerics.arithmetic import Arithmetic

_FLOAT64_FRACTION_BITS = 52
_ESTIMATE_FRACTION_BITS = 8


def log(arithmetic: Arithmetic, x: Array) -> Array:
    """The correctly rounded natural logarithm."""
    return _through_float64(arithmetic, lax.log, x)


def reciprocal_estimate(arithmetic: Arithmetic, x: Array) -> Array:
    """`1 / x` from a table of 256 entries, to 9 significant bits. So 1 gives 511/512."""
    return _through_float64(arithmetic, lambda x: _shortened(1 / _middle_of_step(x, 8)), x)


def rsqrt_estimate(arithmetic: Arithmetic, x: Array) -> Array:
    """`1 / sqrt(x)` from a table with 128 entries for each power of two, to 9 significant bits."""
    return _through_float64(
        arithmetic, lambda x: _shortened(1 / lax.sqrt(_middle_of_step(x, 7))), x
    )


def compare(
    arithmetic: Arithmetic, relation: Callable[[Array, Array], Array], a: Array, b: Array
) -> Array:
    """`relation(a, b)` by IEEE 754. XLA reads subnormals as 0, so kept ones go by float64."""
    a, b = arithmetic.widen(a), arithmetic.widen(b)
    if arithmetic.subnormals == "flush":
        return relation(a, b)
    with jax.enable_x64(True):
        return relation(*(guarded.to_float64(x, keep_subnormals=True) for x in (a, b)))


def extreme(arithmetic: Arithmetic, a: Array, b: Array, *, largest: bool) -> Array:
    """The larger or the smaller of two floats. NaN wins, and -0 is below +0."""
    a, b = arithmetic.widen(a), arithmetic.widen(b)
    plain = jnp.maximum(a, b) if largest else jnp.minimum(a, b)
    if arithmetic.subnormals == "flush":
        return plain
    return jnp.where(jnp.isnan(plain), plain, jnp.where((_rank(a) > _rank(b)) == largest, a, b))


def _rank(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, np.int32)
    return jnp.where(bits < 0, bits ^ np.int32(0x7FFF_FFFF), bits)


def _through_float64(arithmetic: Arithmetic, function: Callable[[Array], Array], x: Array) -> Array:
    keep = arithmetic.subnormals == "keep"
    with jax.enable_x64(True):
        wide = function(guarded.to_float64(arithmetic.widen(x), keep_subnormals=keep))
        return guarded.from_float64(guarded.pin(wide), keep_subnormals=keep)


def _middle_of_step(x: Array, fraction_bits: int) -> Array:
    """The middle of the values that share `x`'s leading bits of fraction."""
    dropped = _FLOAT64_FRACTION_BITS - fraction_bits
    bits = lax.bitcast_convert_type(x, np.int64) >> dropped << dropped | 1 << dropped - 1
    return jnp.where(jnp.isfinite(x) & (x != 0), lax.bitcast_convert_type(bits, np.float64), x)


def _shortened(x: Array) -> Array:
    dropped = _FLOAT64_FRACTION_BITS - _ESTIMATE_FRACTION_BITS
    bits = (lax.bitcast_convert_type(x, np.int64) + (1 << dropped - 1)) >> dropped << dropped
    return jnp.where(jnp.isfinite(x), lax.bitcast_convert_type(bits, np.float64), x)
