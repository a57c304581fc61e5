"""What the kernel computes: a call's sizes, softmax in float64, and its arguments."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from npu_model.arguments import one_of, whole_number
from npu_model.kernel.operands import (
    as_array,
    float_operand,
    ignored_inputs,
    single_value,
    true_or_false,
    type_name,
)
from npu_model.kernel.sizes import ValueCounts

# Far above any memory, and low enough that counts of bytes and instructions fit int64.
MAX_VALUES = 2**48
_SCALARS = ("axis", "out_dtype", "batch_invariant")
ARGUMENTS = ("x", "where", *_SCALARS)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of one call: everything that the kernel's control flow depends on.

    Attributes:
        shape: Of x and y. A scalar counts as one element along axis 0.
        axis: The axis that is normalised; stored without its sign.
        dtype: x's type, stored by name: float32, float16 or bfloat16.
        out_dtype: y's type, stored as None if it is x's. Only float16 may widen, to float32.
        batch_invariant: Keep to templates that give a row the same bits in any batch.

    Example:
        >>> problem = Problem((2, 3, 700, 5), -2, np.float16)
        >>> problem.axis, problem.dtype, problem.sizes
        (2, 'float16', (6, 700, 5))
    """

    shape: tuple[int, ...]
    axis: int
    dtype: Any
    out_dtype: Any = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        try:
            given = list(self.shape)
        except TypeError:
            raise TypeError(
                f"shape must list sizes, such as (4, 8192, 128); got {self.shape!r}"
            ) from None
        shape = tuple(whole_number("each size in shape", n, least=0) for n in given)
        if (values := math.prod(max(n, 1) for n in shape)) > MAX_VALUES:
            raise ValueError(f"shape may hold at most {MAX_VALUES:,} values; got {values:,}")
        dtype = type_name("dtype", self.dtype)
        out_dtype = dtype if self.out_dtype is None else type_name("out_dtype", self.out_dtype)
        if out_dtype != dtype and (dtype, out_dtype) != ("float16", "float32"):
            raise TypeError(
                f"out_dtype must be x's type, or float32 for a float16 x; got {out_dtype} for "
                f"{dtype}"
            )
        invariant = true_or_false("batch_invariant", self.batch_invariant)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "axis", checked_axis(self.axis, shape))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "out_dtype", None if out_dtype == dtype else out_dtype)
        object.__setattr__(self, "batch_invariant", invariant)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """`(A1, R, A0)`: the elements before, along and after the axis."""
        return collapse(self.shape, self.axis)

    @property
    def x_dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.dtype))

    @property
    def y_dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.out_dtype or self.dtype))


def check_problem(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a softmax_jax.Problem; got {type(problem).__name__}")


def collapse(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), math.prod(shape[axis : axis + 1]), math.prod(shape[axis + 1 :])


def checked_axis(axis: Any, shape: tuple[int, ...]) -> int:
    """`axis` counted from the front."""
    rank = max(len(shape), 1)
    return whole_number(f"axis of shape {shape}", axis, least=-rank, most=rank - 1) % rank


def float64_outputs(**inputs: Any) -> NDArray[np.float64]:
    """What `softmax` approximates: `y = exp(x - max(x)) / sum(exp(x - max(x)))` along the axis.

    Args:
        **inputs: `x`, and any of `axis`, `where`, `out_dtype` and `batch_invariant`. The last two
            change nothing here.

    Returns:
        y as a NumPy array, with NaN and masked elements as in `softmax`.

    Example:
        >>> float64_outputs(x=np.log([1.0, 3.0])).round(12).tolist()
        [0.25, 0.75]
    """
    problem = problem_of(inputs)
    where = True if inputs.get("where") is None else np.asarray(inputs["where"])
    # In place, since each float64 copy is four times the size of a 16-bit x.
    y = np.array(inputs["x"], np.float64, order="C")
    np.copyto(y, -np.inf, where=np.logical_not(where))
    rows = y.reshape(problem.sizes)
    with np.errstate(invalid="ignore"):
        rows -= rows.max(axis=1, keepdims=True, initial=-np.inf)
        np.exp(rows, out=rows)
        rows /= rows.sum(axis=1, keepdims=True)
    np.copyto(y, 0.0, where=np.logical_not(where))
    return y


def value_counts(problem: Problem) -> ValueCounts:
    """The large intermediates are the exponentials and y."""
    return ValueCounts(math.prod(problem.shape), 2 * math.prod(problem.shape))


def problem_of(inputs: Mapping[str, Any]) -> Problem:
    """The sizes of a call of `softmax`. Reads no values of x.

    Args:
        inputs: `x`, and any of `axis`, `where`, `out_dtype` and `batch_invariant`.

    Returns:
        The problem. A float64 x counts as float32, which it is rounded to.

    Raises:
        ValueError, TypeError: If x is missing, or an input does not fit it.

    Example:
        >>> problem_of({"x": np.zeros((2, 300, 8), np.float16), "axis": 1}).sizes
        (2, 300, 8)
    """
    for name in inputs:
        one_of("each input", name, ARGUMENTS)
    if inputs.get("x") is None:
        raise ValueError("x is required")
    x, axis = float_operand("x", inputs["x"]), inputs.get("axis", -1)
    mask_of(inputs.get("where"), x.shape)
    if isinstance(axis, jax.core.Tracer):
        raise TypeError("axis must be static; got a traced value: use static_argnames='axis'")
    dtype = np.float32 if x.dtype == np.float64 else x.dtype
    options = inputs.get("out_dtype"), inputs.get("batch_invariant", False)
    return Problem(x.shape, axis, dtype, *options)


def complete_inputs(arrays: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A file's arrays as inputs of the kernel, and a note on each thing filled in or changed.

    Example:
        >>> complete_inputs({"x": np.zeros((1, 300, 8), np.float16)})[1]
        ['No axis: taking axis 1 of the 3-D x, as in [A1, R, A0].']
    """
    if "x" not in arrays:
        raise ValueError(f"the inputs lack x; they hold {', '.join(arrays) or 'nothing'}")
    x, notes = np.asarray(as_array("x", arrays["x"])), []
    inputs = {
        name: single_value(name, arrays[name], flag=name == "batch_invariant")
        for name in _SCALARS
        if name in arrays
    }
    if "axis" not in inputs and x.ndim == 3:
        inputs["axis"] = 1
        notes.append("No axis: taking axis 1 of the 3-D x, as in [A1, R, A0].")
    elif "axis" not in inputs:
        inputs["axis"] = -1
        notes.append("No axis: taking the last axis of x.")
    problem_of(inputs | {"x": x, "where": arrays.get("where")})
    if x.dtype == np.float64:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)
        notes.append("Rounded x to float32, the kernel's widest type.")
    if "where" in arrays:
        x = np.where(arrays["where"], x, x.dtype.type(-np.inf))
        notes.append("The kernel takes no mask: set x to -inf where `where` is false.")
    return {"x": x} | inputs, notes + ignored_inputs(arrays, ARGUMENTS)


def mask_of(where: Any, shape: tuple[int, ...]) -> Any:
    """`where` as a boolean array that broadcasts to `shape`, or None."""
    if where is None:
        return None
    mask = as_array("where", where)
    if mask.dtype != np.bool_:
        raise TypeError(f"where must be boolean; got {mask.dtype}")
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(f"where must broadcast to x's shape {shape}; got {mask.shape}")
    return mask
