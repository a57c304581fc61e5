"""How an array is stored (its type, shape and layout), and how to put it in row-major order."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from npu_model.arguments import ceil_div, one_of, round_up, whole_number

Values = npt.NDArray[Any]
Shape = tuple[int, ...]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
LAYOUTS = ("ND", "NZ", "NZ8")

_SPELLINGS = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    # In AscendC, CANN and torch, "float" has 32 bits; in NumPy it has 64.
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
    "float8_e4m3fn": ("float8_e4m3", "fp8_e4m3fn", "fp8_e4m3", "f8_e4m3"),
    "float8_e5m2": ("fp8_e5m2", "f8_e5m2"),
    "float8_e8m0fnu": ("float8_e8m0", "fp8_e8m0", "f8_e8m0"),
    "float8_e4m3fnuz": ("f8_e4m3fnuz",),
    "float8_e5m2fnuz": ("f8_e5m2fnuz",),
    "int8": (),
    "uint8": (),
    "int16": (),
    "uint16": (),
    "int32": ("int",),
    "uint32": (),
    "int64": ("long",),
    "uint64": (),
    "bool": (),
}
_NAMES = {other: name for name, others in _SPELLINGS.items() for other in (name, *others)}

_FRACTAL_ROWS = 16


def is_narrow_float(dtype: np.dtype[Any]) -> bool:
    """Whether it is a float of 8 or 16 bits. People often save those as integers of that size."""
    return "float" in dtype.name and dtype.itemsize <= 2


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """A type, or its name as NumPy, torch, CANN or AscendC spell it."""
    if isinstance(dtype, str):
        name = dtype.strip().lower().rpartition(".")[2].removeprefix("dt_").removesuffix("_t")
        if name in _NAMES:
            return np.dtype(_NAMES[name])
    try:
        parsed: np.dtype[Any] = np.dtype(dtype)
        if parsed.name in _SPELLINGS:
            return parsed
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be one of {', '.join(_SPELLINGS)}; got {dtype!r}")


@dataclasses.dataclass(frozen=True, init=False)
class Form:
    """How an array is stored. The fields are `load`'s arguments."""

    dtype: np.dtype[Any] | None
    shape: Shape | None
    layout: str
    row_pitch: int | None

    def __init__(
        self,
        dtype: Any = None,
        shape: int | Sequence[int] | None = None,
        layout: str = "ND",
        row_pitch: int | None = None,
    ) -> None:
        vars(self).update(
            dtype=None if dtype is None else as_dtype(dtype),
            shape=None if shape is None else _as_shape(shape),
            layout=one_of("layout", str(layout).upper().removeprefix("FRACTAL_"), LAYOUTS),
            row_pitch=None if row_pitch is None else whole_number("row_pitch", row_pitch, least=1),
        )
        if self.is_plain:
            return
        if self.layout != "ND":
            if row_pitch is not None:
                raise ValueError(f"row_pitch is for the ND layout; got layout {self.layout}")
            if self.shape is None or len(self.shape) < 2 or -1 in self.shape:
                raise ValueError(f"{self.layout} needs the whole shape, [..., M, N]; got {shape}")
        elif not self.shape or not 0 <= self.shape[-1] <= (row_pitch or 0):
            raise ValueError(
                f"row_pitch needs a shape whose last size is from 0 to {row_pitch}; got {shape}"
            )

    @property
    def is_plain(self) -> bool:
        """Whether the values lie in row-major order, with no padding."""
        return self.layout == "ND" and self.row_pitch is None


def _as_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be whole numbers, such as (64, 128); got {shape!r}") from None
    if min(sizes, default=0) < -1 or sizes.count(-1) > 1 or {0, -1} <= set(sizes):
        raise ValueError(f"shape must hold sizes, with at most one -1 for the rest; got {sizes}")
    return sizes


def stored_shape(form: Form, itemsize: int) -> Shape:
    """The shape in memory, padding included. It may hold the -1 of `form.shape`."""
    shape = (-1,) if form.shape is None else form.shape
    if form.row_pitch is not None:
        return (*shape[:-1], form.row_pitch)
    if form.layout == "ND":
        return shape
    *batch, rows, columns = shape
    width = 8 if form.layout == "NZ8" else 32 if itemsize == 1 else 16
    return (*batch, ceil_div(columns, width), round_up(rows, _FRACTAL_ROWS), width)


def fits(count: int, form: Form, itemsize: int) -> bool:
    """Whether `count` stored values make an array of this form."""
    shape = stored_shape(form, itemsize)
    size = abs(math.prod(shape))
    return count % size == 0 if -1 in shape else count == size


def arrange(values: Values, form: Form) -> Values:
    """The array that `values`, taken in row-major order, store. Their count must fit."""
    stored = values.reshape(stored_shape(form, values.itemsize))
    if form.is_plain or form.shape is None:
        return stored
    if form.layout != "ND":
        *batch, strips, rows, width = stored.shape
        stored = stored.swapaxes(-3, -2).reshape(*batch, rows, strips * width)
        stored = stored[..., : form.shape[-2], :]
    return stored[..., : form.shape[-1]].copy()


def describe(form: Form) -> str:
    if form.shape is None:
        return "a flat array"
    if form.row_pitch is not None:
        return f"shape {form.shape} with row_pitch {form.row_pitch}"
    return f"shape {form.shape}" + ("" if form.layout == "ND" else f" in layout {form.layout}")
