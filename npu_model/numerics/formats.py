"""Binary float formats as data, and rounding to any of them in any mode.

Rounding works in float64, where each of its steps is exact.
"""

import dataclasses
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from npu_model.arguments import one_of, whole_number
from npu_model.numerics import guarded
from npu_model.numerics.arithmetic import EXACT, FLOAT64
from npu_model.numerics.guarded import pin, with_tangent_of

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
FormatLike = DTypeLike | tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Format:
    """The values that a format holds. All have a sign and subnormals."""

    name: str
    mantissa_bits: int
    least_exponent: int  # of a normal value
    largest: float
    overflow: str  # what a larger value becomes: "inf", "nan" or "largest"
    negative_zero: bool

    @property
    def fits_float32(self) -> bool:
        return self.mantissa_bits <= 23 and self.largest < 2.0**128


def as_format(value: DTypeLike | tuple[int, int]) -> Format:
    """A type or its name, "hf32", "exact", "e6m9", or `(exponent bits, mantissa bits)`.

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
    if widths := re.fullmatch(r"e(\d{1,3})m(\d{1,3})", name):
        return _with_widths(*map(int, widths.groups()))
    if name not in TYPE_NAMES:
        raise ValueError(
            f"format must be one of exact, hf32, {', '.join(TYPE_NAMES)}, or widths such as "
            f"'e6m9' or (6, 9); got {value!r}"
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


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How one site rounds: see `round_to_format`, whose arguments these are.

    A `format` or `mode` of None keeps the site's own. The key is kept as a pair of integers.

    Example:
        >>> str(Rounding("bf16", mode="stochastic", key=jax.random.key(7)))
        'bfloat16 stochastic key=7'
    """

    format: FormatLike | None = None
    _: dataclasses.KW_ONLY
    mode: str | None = None
    key: Any = None
    saturate: bool = False

    def __post_init__(self) -> None:
        if self.format is not None:
            object.__setattr__(self, "format", as_format(self.format).name)
        words = _checked_key("ties_even" if self.mode is None else self.mode, self.key)
        if isinstance(words, jax.core.Tracer):
            raise TypeError("a Rounding's key is static, so make it outside jit or pass a seed")
        object.__setattr__(self, "key", None if self.key is None else tuple(map(int, words)))
        one_of("saturate", self.saturate, (False, True))

    def __str__(self) -> str:
        key = self.key and f"key={self.key[0] << 32 | self.key[1]}"
        parts = self.format, self.mode, key, self.saturate and "saturating"
        return " ".join(str(part) for part in parts if part) or "unchanged"


def round_to_format(
    x: Float[ArrayLike, "..."],
    format: FormatLike,
    *,
    mode: str = "ties_even",
    key: Any = None,
    saturate: bool = False,
) -> Float[Array, "..."]:
    """The value of `x` after a cast to `format` and back. The gradient passes unchanged.

    Subnormals are kept and NaN stays NaN. Beyond the largest value a result is what the type
    gives: infinity, NaN if it has none, or the largest value if it has neither. A mode that rounds
    a finite value towards zero stops at the largest value.

    Args:
        x: Floats of any type. float64 ones are rounded once.
        format: "float32", "float16", "bfloat16", "hf32", one of ml_dtypes' signed 8-, 6- and
            4-bit types such as "float8_e4m3fn", or widths: "e6m9" or `(6, 9)`, laid out as in
            IEEE 754. So "e4m3" ends at 240 and "float8_e4m3fn" at 448.
        mode: "ties_even" and "ties_away" go to the nearest value; "towards_zero", "up" and "down"
            in that direction; "to_odd" to the neighbour whose last bit is set; "stochastic" to
            either neighbour, with the odds that make the mean equal `x`.
        key: For "stochastic" alone: a `jax.random` key, or an integer seed.
        saturate: Give the largest value in place of any larger one, infinity included.

    Returns:
        float64 for float64 `x` or a format wider than fp32; otherwise float32.

    Example:
        >>> float(round_to_format(1.3, "e5m2")), float(round_to_format(1.3, "e5m2", mode="up"))
        (1.25, 1.5)
    """
    target, words = as_format(format), _checked_key(mode, key)
    one_of("saturate", saturate, (False, True))
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    narrow = target.fits_float32 and x.dtype.itemsize <= 4
    with jax.enable_x64(True):
        x = (EXACT if narrow else FLOAT64).widen(x)
        rounded: Array = _round(x, words, target, mode, bool(saturate))
    return rounded


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _round(x: Array, words: Array, target: Format, mode: str, saturate: bool) -> Array:
    rounded = round_wide(to_wide(lax.stop_gradient(x)), target, mode, words, saturate=saturate)
    return with_tangent_of(from_wide(rounded, x.dtype), x)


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
    exponent = jnp.maximum(((bits >> 52) & 0x7FF) - 1023, target.least_exponent)
    last_place = jnp.clip(exponent - target.mantissa_bits, -1022, 1022)
    units = size * _power_of_two(-last_place)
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
    rounded = pin(jnp.where(grows, below + 1, below) * _power_of_two(last_place))

    beyond = {"inf": np.inf, "nan": np.nan, "largest": target.largest}
    limit: Any = beyond["largest" if saturate else target.overflow]
    if outwards is not None:
        limit = jnp.where(outwards | jnp.isinf(x), limit, target.largest)
    rounded = jnp.where(rounded > target.largest, limit, rounded)
    return jnp.where(
        negative if target.negative_zero else negative & (rounded > 0), -rounded, rounded
    )


def _power_of_two(exponent: Array) -> Array:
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


def _checked_key(mode: str, key: Any) -> Any:
    """The key as two 32-bit words; zeros if the mode needs none."""
    if (one_of("mode", mode, MODES) == "stochastic") != (key is not None):
        raise ValueError(
            f"mode 'stochastic' needs a key, and no other takes one; got {mode!r} with key={key}"
        )
    if key is None or isinstance(key, int | np.integer):
        seed = whole_number("key", 0 if key is None else key, least=0, most=2**64 - 1)
        return np.array(divmod(seed, 2**32), np.uint32)
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    words = np.asarray(key, np.uint32) if isinstance(key, tuple) else key
    if np.shape(words) not in ((2,), (4,)) or getattr(words, "dtype", None) != np.uint32:
        raise TypeError(f"key must be one jax.random key or an integer seed; got {key!r}")
    return words[:2]
