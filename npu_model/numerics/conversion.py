"""Cast's conversions between floats and integers, in each of its rounding modes.

They work in float64, which holds every source exactly or with a sticky last bit.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.numerics import guarded
from npu_model.numerics.formats import as_format, from_wide, round_wide, to_wide

_TO_WHOLE: dict[str, Callable[[Array], Array]] = {
    "ties_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "ties_away": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "down": lax.floor,
    "up": lax.ceil,
    "towards_zero": jnp.trunc,
}
_SPARE_BITS = 11  # that int64 has beyond float64's 53


def to_integer(x: Array, dtype: np.dtype[Any], mode: str) -> Array:
    """A float or an integer as `dtype`. Values beyond its range saturate, and NaN becomes 0."""
    with jax.enable_x64(True):
        result: Array = _to_integer(x, dtype, mode)
    return result


def to_float(x: Array, dtype: np.dtype[Any], mode: str) -> Array:
    """A float or an integer rounded to the values of `dtype`, and held in fp32."""
    with jax.enable_x64(True):
        result: Array = _to_float(x, dtype.name, mode)
    return result


def to_whole_number(x: Array, mode: str) -> Array:
    """fp32 without its fraction."""
    with jax.enable_x64(True):
        return from_wide(_TO_WHOLE[mode](_wide(x)), x.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _to_integer(x: Array, dtype: np.dtype[Any], mode: str) -> Array:
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.clip(x.astype(np.int64), least, most).astype(dtype)
    whole = _TO_WHOLE[mode](_wide(x))
    # int64's largest value is no float64, so the top end is chosen among integers.
    inside = jnp.where((whole > least) & (whole < most + 1.0), whole, 0).astype(np.int64)
    inside = jnp.where(whole <= least, least, inside)
    return jnp.where(whole >= most + 1.0, most, inside).astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _to_float(x: Array, name: str, mode: str) -> Array:
    no_seed = jnp.zeros(2, np.uint32)
    rounded = round_wide(_wide(x), as_format(name), mode, no_seed, saturate=False)
    return from_wide(rounded, np.dtype(np.float32))


def _wide(x: Array) -> Array:
    if x.dtype == np.int64:
        # Rounding to odd first keeps the later rounding to fp32 right in every mode.
        low = x & (2**_SPARE_BITS - 1)
        sticky = (x - low) | jnp.where(low != 0, 2**_SPARE_BITS, 0)
        x = jnp.where((x > -(2**53)) & (x < 2**53), x, sticky)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x.astype(np.float64)
    return to_wide(x if x.dtype == np.float32 else guarded.from_16_bits(x))
