"""`Problem`: the sizes and types of one softmax."""

import dataclasses
import math
from typing import Any

import numpy as np

from npu_model.arguments import whole_number
from npu_model.kernel.operands import true_or_false, type_name

# Far above any memory, and low enough that counts of bytes and instructions fit int64.
MAX_VALUES = 2**48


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
