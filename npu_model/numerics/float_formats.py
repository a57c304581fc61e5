"""Binary float formats as data: by name, or by the widths of exponent and mantissa."""

import dataclasses
import functools
import re

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from npu_model.arguments import whole_number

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
