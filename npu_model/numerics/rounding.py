"""`Rounding` and `round_to_format`: a cast to any format, in any mode, with or without scales."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float
from numpy.typing import NDArray

from npu_model.arguments import one_of, whole_number
from npu_model.numerics.arithmetic import EXACT, FLOAT64, sealed
from npu_model.numerics.formats import MODES, Format, as_format, from_wide, round_wide, to_wide
from npu_model.numerics.guarded import hidden, with_tangent_of
from npu_model.numerics.scaling import Block, Quantized, Scaling, quantize, scaling_of

FormatLike = DTypeLike | tuple[int, int] | Callable[[Array], Array]
_FLOAT32 = np.dtype(np.float32)


class _Default(str):
    """A default that can be told from the same word given by a caller."""


_NEAREST = _Default("ties_even")


class Cast(NamedTuple):
    """A rounding with every choice made. It works on float64, in a local x64 context."""

    element: Format
    mode: str
    saturate: bool
    scaling: Scaling | None = None
    function: Callable[[Array], Array] | None = None  # a user's, in place of all the above

    def __call__(self, x: Array, words: Array) -> Array:
        if self.function is not None:
            return to_wide(_users_result(self.function, from_wide(x, _FLOAT32)))
        if self.scaling is not None:
            return self.quantize(x, words).values
        return round_wide(x, self.element, self.mode, words, saturate=self.saturate)

    def quantize(self, x: Array, words: Array) -> Quantized:
        assert self.scaling is not None
        elements = self._replace(scaling=None, saturate=True)
        return quantize(x, self.element, self.scaling, lambda y: elements(y, words))

    def fits(self, dtype: np.dtype[Any]) -> bool:
        """Whether `dtype` holds all that this can give."""
        values = self.element if self.scaling is None else as_format(_FLOAT32)
        return as_format(dtype).holds(values)


def _users_result(function: Callable[[Array], Array], x: Array) -> Array:
    with jax.enable_x64(False):
        result = jnp.asarray(function(hidden(x)))
    if result.shape != x.shape:
        raise ValueError(f"a format's function must keep the shape {x.shape}; got {result.shape}")
    return EXACT.widen(result)


def _is_function(format: Any) -> bool:
    return callable(format) and not isinstance(format, type)


def _cast(format: Any, mode: str | None, saturate: bool, block: Any, axis: Any, scale: Any) -> Cast:
    one_of("saturate", saturate, (False, True))
    if _is_function(format):
        if (mode, saturate, block, axis, scale) != (None, False, None, -1, None):
            raise ValueError("a function does all the rounding: give no mode, block or scale")
        return Cast(as_format(_FLOAT32), "ties_even", False, function=format)
    element = as_format(format)
    scaling = scaling_of(element, block, axis, scale)
    return Cast(element, mode or element.nearest, bool(saturate), scaling)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How one site rounds: see `round_to_format`, whose arguments these are.

    A `format` or `mode` of None keeps the site's own. The key is kept as a pair of integers.

    Example:
        >>> str(Rounding("bf16", mode="stochastic", key=jax.random.key(7)))
        'bfloat16 stochastic key=7'
        >>> str(Rounding("int8", block="row"))
        'int8 block=row'
    """

    format: FormatLike | None = None
    _: dataclasses.KW_ONLY
    mode: str | None = None
    key: Any = None
    saturate: bool = False
    block: Block | None = None
    axis: int = -1
    scale: str | float | None = None

    def __post_init__(self) -> None:
        if self.format is not None and not _is_function(self.format):
            object.__setattr__(self, "format", as_format(self.format).name)  # type: ignore[arg-type]
        words = _checked_key("ties_even" if self.mode is None else self.mode, self.key)
        if isinstance(words, jax.core.Tracer):
            raise TypeError("a Rounding's key is static, so make it outside jit or pass a seed")
        object.__setattr__(self, "key", None if self.key is None else tuple(map(int, words)))
        if self.cast.scaling is not None and self.format is None:
            raise ValueError("block and scale need a format; got None")

    @property
    def cast(self) -> Cast:
        """What it does. Without a format, that of float32."""
        format = self.format or "float32"
        return _cast(format, self.mode, self.saturate, self.block, self.axis, self.scale)

    @property
    def words(self) -> NDArray[np.uint32]:
        """The key as a new array; zeros if there is none."""
        return np.array(self.key or (0, 0), np.uint32)

    @property
    def format_text(self) -> str:
        """The format with its blocks and scale; empty if there is none."""
        name = self.format or ""
        name = name if isinstance(name, str) else getattr(name, "__name__", "function")
        axis = None if self.axis == -1 else self.axis
        options = {"block": self.block, "axis": axis, "scale": self.scale}
        return " ".join([name, *(f"{key}={x}" for key, x in options.items() if x is not None)])

    def __str__(self) -> str:
        key = self.key and f"key={self.key[0] << 32 | self.key[1]}"
        parts = self.format_text, self.mode, key, self.saturate and "saturating"
        return " ".join(str(part) for part in parts if part) or "unchanged"


def as_rounding(value: Rounding | FormatLike) -> Rounding:
    return value if isinstance(value, Rounding) else Rounding(value)


def round_to_format(
    x: Float[ArrayLike, "..."],
    format: FormatLike,
    *,
    block: Block | None = None,
    axis: int = -1,
    scale: str | float | None = None,
    mode: str = _NEAREST,
    key: Any = None,
    saturate: bool = False,
) -> Float[Array, "..."]:
    """The value of `x` after a cast to `format` and back. The gradient passes unchanged.

    Subnormals are kept and NaN stays NaN. Beyond the largest value a result is what the type
    gives: infinity, NaN if it has none, or the largest value if it has neither. A mode that rounds
    a finite value towards zero stops at the largest value.

    With a scale s, the result is `s * cast(x / s)`, and that cast saturates. A block that holds an
    infinity or NaN has no scale, and becomes all NaN.

    Args:
        x: Floats of any type. float64 ones are rounded once.
        format: "float32", "float16", "bfloat16", "hf32", "hifloat8", one of ml_dtypes' signed 8-,
            6- and 4-bit types such as "float8_e4m3fn", or widths: "e6m9" or `(6, 9)`, laid out as
            in IEEE 754. So "e4m3" ends at 240 and "float8_e4m3fn" at 448. "int8" and "int4" have
            one scale for the array, and "mxfp8_e4m3", "mxfp8_e5m2" and "mxfp4_e2m1" one for each 32
            values, unless `block` says otherwise. A JAX function of float32 is a format too.
        block: The values that share a scale: a length along `axis`, "row" for all of that axis,
            "tensor", or lengths such as `(128, 128)` for the axes up to `axis`. The last block may
            be short. It gives a scale to a format that has none by default.
        axis: Where the blocks lie.
        scale: "absmax" is the fp32 number that takes a block's largest magnitude to the format's
            largest value. "ocp", the MX formats' default, is the power of two that gives those
            two one exponent, so the top of a block may be clipped. "round_up" is the least power
            of two that clips nothing. A number is a fixed scale.
        mode: "ties_even" and "ties_away" go to the nearest value; "towards_zero", "up" and "down"
            in that direction; "to_odd" to the neighbour whose last bit is set; "stochastic" to
            either neighbour, with the odds that make the mean equal `x`. For "hifloat8" the
            default is "ties_away", as on the 950.
        key: For "stochastic" alone: a `jax.random` key, or an integer seed.
        saturate: Give the largest value in place of any larger one, infinity included.

    Returns:
        float64 for float64 `x` or a format wider than fp32; otherwise float32.

    Example:
        >>> float(round_to_format(1.3, "e5m2")), float(round_to_format(1.3, "e5m2", mode="up"))
        (1.25, 1.5)
        >>> round_to_format(np.float32([0.3, 7, 30, 112]), "mxfp4_e2m1", block=2).tolist()
        [0.5, 6.0, 32.0, 96.0]
    """
    words = _checked_key(mode, key)
    cast = _cast(format, None if mode is _NEAREST else mode, saturate, block, axis, scale)
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    narrow = cast.element.fits_float32 and x.dtype.itemsize <= 4
    with jax.enable_x64(True):
        rounded: Array = apply_cast((EXACT if narrow else FLOAT64).widen(x), words, cast)
    return rounded


@functools.partial(jax.jit, static_argnums=2)
@sealed
def apply_cast(x: Array, words: Array, cast: Cast) -> Array:
    """`cast` on an array of a working type."""
    return with_tangent_of(from_wide(cast(to_wide(lax.stop_gradient(x)), words), x.dtype), x)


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
