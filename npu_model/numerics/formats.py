"""Number formats as data, and rounding to any of them in any mode.

Rounding works in float64, where each of its steps is exact.
"""

import dataclasses
import functools
import re
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from npu_model.arguments import whole_number
from npu_model.numerics import guarded
from npu_model.numerics.guarded import pin

TYPE_NAMES = (
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)
ALIASES = {"exact": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
MODES = ("ties_even", "ties_away", "towards_zero", "up", "down", "to_odd", "stochastic")
# The formats of OCP's Microscaling specification, and the 950's second FP4, by their elements.
MX_ELEMENTS = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "float6_e2m3fn",
    "mxfp6_e3m2": "float6_e3m2fn",
    "mxfp4_e2m1": "float4_e2m1fn",
    "mxfp4_e1m2": "float4_e1m2",
}


@dataclasses.dataclass(frozen=True)
class Format:
    """The values that a format holds. All have a sign and subnormals."""

    name: str
    mantissa_bits: int
    least_exponent: int  # of a normal value
    largest: float
    overflow: str  # what a larger value becomes: "inf", "nan" or "largest"
    negative_zero: bool
    is_integer: bool = False  # it then has one more negative value

    @property
    def fits_float32(self) -> bool:
        return self.mantissa_bits <= 23 and self.largest < 2.0**128

    @property
    def nearest(self) -> str:
        """Its usual mode. The 950 has no cast to HiF8 that takes a tie to even."""
        return "ties_away" if self.name == "hifloat8" else "ties_even"

    def holds(self, other: "Format") -> bool:
        """Whether each finite value of `other` is one of this format's."""
        least, others_least = (x.least_exponent - x.mantissa_bits for x in (self, other))
        finer = self.mantissa_bits >= other.mantissa_bits and least <= others_least
        return finer and self.largest >= other.largest


# Those that ml_dtypes does not describe. HiF8's fraction shortens away from 1: see `_last_place`.
_OTHERS = {
    format.name: format
    for format in (
        Format("hifloat8", 3, -19, 2.0**15, "inf", False),
        Format("float4_e1m2", 2, 0, 1.75, "largest", True),
        Format("int8", 7, 7, 127.0, "largest", False, is_integer=True),
        Format("int4", 3, 3, 7.0, "largest", False, is_integer=True),
    )
}


def as_format(value: DTypeLike | tuple[int, int]) -> Format:
    """A type or its name, "hf32", "exact", "e6m9", or `(exponent bits, mantissa bits)`.

    An MX format gives its elements' values, under its own name.

    Example:
        >>> [as_format(x).largest for x in ("float8_e4m3fn", "e4m3", (5, 10))]
        [448.0, 240.0, 65504.0]
    """
    if isinstance(value, tuple) and len(value) == 2:
        return _with_widths(*value)
    if isinstance(value, str):
        name = ALIASES.get(value.lower(), value.lower())
    else:
        name = np.dtype(value).name if isinstance(value, type | np.dtype) else ""
    if name == "hf32":
        return dataclasses.replace(_with_widths(8, 10), name=name)
    if name in MX_ELEMENTS:
        return dataclasses.replace(as_format(MX_ELEMENTS[name]), name=name)
    if name in _OTHERS:
        return _OTHERS[name]
    if widths := re.fullmatch(r"e(\d{1,3})m(\d{1,3})", name):
        return _with_widths(*map(int, widths.groups()))
    if name not in TYPE_NAMES:
        names = ", ".join([*TYPE_NAMES, *_OTHERS, *MX_ELEMENTS])
        raise ValueError(
            f"format must be one of exact, hf32, {names}, widths such as 'e6m9' or (6, 9), or a "
            f"function; got {value!r}"
        )
    return _of_type(name)


def _with_widths(exponent_bits: object, mantissa_bits: object) -> Format:
    """Laid out as in IEEE 754: the top exponent holds infinity and NaN."""
    exponent = whole_number("a format's exponent bits", exponent_bits, least=2, most=11)
    mantissa = whole_number("a format's mantissa bits", mantissa_bits, least=0, most=52)
    bias = 2 ** (exponent - 1) - 1
    largest = (2 - 2.0**-mantissa) * 2.0**bias
    return Format(f"e{exponent}m{mantissa}", mantissa, 1 - bias, largest, "inf", True)


@functools.cache
def _of_type(name: str) -> Format:
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    infinity, zero = np.array([np.inf, -0.0]).astype(dtype).astype(np.float64)
    overflow = "inf" if np.isinf(infinity) else "nan" if np.isnan(infinity) else "largest"
    largest, signed = float(info.max), bool(np.signbit(zero))
    return Format(name, int(info.nmant), int(info.minexp), largest, overflow, signed)


def to_wide(x: Array) -> Array:
    """A value of the working type in float64, subnormals included."""
    return x if x.dtype == np.float64 else guarded.to_float64(pin(x), keep_subnormals=True)


def from_wide(x: Array, dtype: np.dtype[Any]) -> Array:
    return x if dtype == np.float64 else guarded.from_float64(x, keep_subnormals=True)


def round_wide(x: Array, target: Format, mode: str, words: Array, *, saturate: bool) -> Array:
    """The value of `target` that `mode` picks for float64 `x`. `words` seed a stochastic one."""
    if target.name == "float64":
        return x
    x = pin(x)
    bits, size = lax.bitcast_convert_type(x, np.int64), lax.abs(x)
    negative = bits < 0
    last_place = _last_place(exponent_of(x), target)
    units = size * power_of_two(-last_place)
    below = lax.floor(units)
    rest, odd = units - below, lax.floor(below * 0.5) * 2 != below
    outwards = {"up": ~negative, "down": negative}.get(mode)
    if mode == "ties_even":
        grows = (rest > 0.5) | ((rest == 0.5) & odd)
    elif mode == "ties_away":
        grows = rest >= 0.5
    elif mode == "stochastic":
        grows = _uniform(bits, words) < rest
    else:
        outwards = jnp.zeros_like(negative) if outwards is None else outwards
        grows = (rest > 0) & (~odd if mode == "to_odd" else outwards)
    rounded = pin(jnp.where(grows, below + 1, below) * power_of_two(last_place))

    largest: Any = target.largest
    if target.is_integer:
        largest = jnp.where(negative, largest + 1, largest)
    beyond = {"inf": np.inf, "nan": np.nan, "largest": largest}
    limit: Any = beyond["largest" if saturate else target.overflow]
    if outwards is not None:
        limit = jnp.where(outwards | jnp.isinf(x), limit, largest)
    rounded = jnp.where(rounded > largest, limit, rounded)
    return jnp.where(
        negative if target.negative_zero else negative & (rounded > 0), -rounded, rounded
    )


def _last_place(exponent: Array, target: Format) -> Array:
    """The exponent of the gap between `target`'s values that have this exponent."""
    if target.name == "hifloat8":
        size = abs(exponent)
        fraction = jnp.where(size < 4, 3, jnp.where(size < 8, 2, jnp.where(exponent < -15, 0, 1)))
        return jnp.clip(exponent - fraction, -22, 1022)
    normal = jnp.maximum(exponent, target.least_exponent)
    return jnp.clip(normal - target.mantissa_bits, -1022, 1022)


def exponent_of(x: Array) -> Array:
    """`floor(log2(abs(x)))` of a float64, and -1023 for 0."""
    return ((lax.bitcast_convert_type(x, np.int64) >> 52) & 0x7FF) - 1023


def power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type((exponent + 1023) << 52, np.float64)


def _uniform(bits: Array, words: Array) -> Array:
    """A number in [0, 1) from the key, an element's position and its value.

    The value takes part so that the rounds of a loop, which share a key, draw differently.
    """
    high, low = jnp.asarray(words).astype(np.uint64)
    position = lax.iota(np.uint64, bits.size).reshape(bits.shape)
    stream = _mix(_mix(high << 32 | low) + position)
    draw = _mix(stream ^ _mix(lax.bitcast_convert_type(bits, np.uint64)))
    return (draw >> 11).astype(np.float64) * 2.0**-53


def _mix(z: Array) -> Array:
    """One step of SplitMix64 (Steele, Lea and Flood, 2014)."""
    z += np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> 31
