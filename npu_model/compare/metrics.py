"""Measures of error between arrays: bits, ulps and NRMSE. They run on the host, in float64."""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
from numpy.typing import ArrayLike

Values = npt.NDArray[Any]
Floats = npt.NDArray[np.float64]

# Small enough for the temporaries to stay in the CPU's cache.
_VALUES_AT_ONCE = 2**16


def nrmse(actual: ArrayLike, golden: ArrayLike) -> float:
    """The normalised rms error, `rms(actual - golden) / rms(golden)`, computed in float64.

    Equal values have no error, equal infinities included, and an infinity adds nothing to the
    scale. A NaN gives NaN; an error against a golden of zeros gives inf; empty arrays give 0.

    Args:
        actual: An array of real numbers. It is read on the host, so not under jit.
        golden: The right answer, of the same shape.

    Example:
        >>> nrmse([3.0, 4.5], [3.0, 4.0])
        0.1
    """
    error = scale = 0.0
    with np.errstate(all="ignore"):
        for block in blocks(*as_arrays(actual=actual, golden=golden)):
            a, b = map(widen, block)
            error += float(np.square(np.where(a == b, 0, a - b)).sum())
            scale += float(np.square(np.where(np.isinf(b), 0, b)).sum())
    if error == 0 or math.isnan(error):
        return error
    return math.sqrt(error / scale) if scale else math.inf


def differing_values(actual: ArrayLike, expected: ArrayLike) -> int:
    """How many values differ in their bits. All NaNs count as one value.

    Example:
        >>> differing_values([0.0, np.nan, 1.0], [-0.0, np.nan, 1.0])
        1
    """
    return int(other_bits(np.asarray(actual), np.asarray(expected)).sum())


def as_arrays(**named: Any) -> list[Values]:
    """Host arrays of real numbers and of one shape, or an error that names the argument."""
    arrays: list[Values] = []
    for name, value in named.items():
        if np.ma.is_masked(value):
            raise TypeError(f"{name} has masked values; pass only the others, as in x[~mask]")
        array = np.asarray(value)
        if not (array.dtype.kind in "iub" or is_float(array.dtype)):
            raise TypeError(
                f"{name} must hold integers, or floats of 8 to 64 bits; got {array.dtype}"
            )
        if arrays and array.shape != arrays[0].shape:
            raise ValueError(
                f"{next(iter(named))} and {name} must have one shape; got {arrays[0].shape} and "
                f"{array.shape}"
            )
        arrays.append(array)
    return arrays


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("float8_", "float16", "bfloat16", "float32", "float64"))


def float_info(dtype: npt.DTypeLike) -> Any:
    return ml_dtypes.finfo(np.dtype(dtype).type)  # type: ignore[no-untyped-call]


def widen(array: Values) -> Floats:
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def blocks(*arrays: Values) -> Iterator[list[Values]]:
    """Matching flat pieces, so that memory does not grow with the arrays."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _VALUES_AT_ONCE):
        yield [array[start : start + _VALUES_AT_ONCE] for array in flat]


def ulp(values: Floats, dtype: np.dtype[Any]) -> Floats:
    """The gap between neighbours of `dtype` at each value. It is 1 for integers."""
    if not is_float(dtype):
        return np.ones_like(values)
    info = float_info(dtype)
    _, exponent = np.frexp(np.fmin(np.fmax(abs(values), float(info.tiny)), float(info.max)))
    gaps: Floats = np.ldexp(1.0, exponent - 1 - info.nmant)
    return gaps


def round_to(values: Floats, dtype: np.dtype[Any]) -> Floats:
    """Rounds once, to nearest even. A cast to bfloat16 would round to fp32 first."""
    gaps = ulp(values, dtype)
    with np.errstate(all="ignore"):
        rounded: Floats = np.rint(values / gaps) * gaps
        return widen(rounded.astype(dtype)) if is_float(dtype) else rounded


def same_value(a: Values, b: Values) -> npt.NDArray[np.bool_]:
    """`a == b`, with NaN equal to NaN."""
    same: npt.NDArray[np.bool_] = (a == b) | (np.isnan(a) & np.isnan(b))
    return same


def other_bits(a: Values, b: Values) -> npt.NDArray[np.bool_]:
    """Where the values differ, the sign of zero included. All NaNs count as one value."""
    if is_float(a.dtype) or is_float(b.dtype):
        a, b = widen(a), widen(b)
        return np.asarray((a.view(np.int64) != b.view(np.int64)) & ~(np.isnan(a) & np.isnan(b)))
    return np.asarray(a != b)


def index_of(flat_index: int | np.intp, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat_index, shape)))
