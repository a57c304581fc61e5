"""What the kernels compute: a call's sizes, the products in float64, and their arguments."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from npu_model.arguments import one_of, whole_number
from npu_model.chips import Chip
from npu_model.kernel.operands import (
    check_size,
    float_operand,
    ignored_inputs,
    real_array,
    single_value,
    true_or_false,
    type_name,
)
from npu_model.kernel.sizes import ValueCounts

# Item maps index in int32.
MAX_SIZE = 2**31 - 1
FLAGS = ("trans_a", "trans_b", "hf32")
ARGUMENTS = ("a", "b", "bias", *FLAGS, "out_dtype")
FUSED_ARGUMENTS = (*ARGUMENTS, "negative_slope", "cast_first")


@dataclasses.dataclass(frozen=True)
class Problem:
    """One product `[M, K] @ [K, N]`, or a batch of them.

    Attributes:
        m: Rows of the result. Any of the three sizes may be 0.
        n: Columns of the result.
        k: The length of each sum.
        dtype: The operands' type: float16, bfloat16 or float32. It is kept as its name.
        trans_a: A is stored as [K, M].
        trans_b: B is stored as [N, K].
        hf32: float32 operands are rounded to HF32. It has no effect on 16-bit ones.
        bias: There is a bias of N values, which all batches share.
        b_nz: B is stored in the NZ format. Only the tiling depends on it.
        batch: The number of products, or None for the operator that has no batch axis.
        out_dtype: The result's type, or "same" for that of the operands.

    Example:
        >>> Problem(64, 128, 3072, "bf16").result_dtype
        'bfloat16'
    """

    m: int
    n: int
    k: int
    dtype: str
    trans_a: bool = False
    trans_b: bool = False
    hf32: bool = False
    bias: bool = False
    b_nz: bool = False
    batch: int | None = None
    _: dataclasses.KW_ONLY
    out_dtype: str = "same"

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"dtype": type_name("dtype", self.dtype)}
        for name in ("m", "n", "k") if self.batch is None else ("m", "n", "k", "batch"):
            checked[name] = whole_number(name, getattr(self, name), least=0, most=MAX_SIZE)
        for name in ("trans_a", "trans_b", "hf32", "bias", "b_nz"):
            checked[name] = true_or_false(name, getattr(self, name))
        same = self.out_dtype is None or str(self.out_dtype) == "same"
        checked["out_dtype"] = "same" if same else type_name("out_dtype", self.out_dtype)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def result_dtype(self) -> str:
        """The name of the result's type."""
        return self.dtype if self.out_dtype == "same" else self.out_dtype

    @property
    def element_bytes(self) -> int:
        """Bytes in one value of A or B."""
        return 4 if self.dtype == "float32" else 2

    @property
    def batches(self) -> int:
        """The number of products: 1 if there is no batch axis."""
        return 1 if self.batch is None else self.batch

    @property
    def full_float32(self) -> bool:
        """Whether the cube multiplies all 24 bits of float32 operands."""
        return self.dtype == "float32" and not self.hf32

    @property
    def operands(self) -> str:
        """What the cube multiplies, as `Arithmetic.matmul_add` names it."""
        if self.dtype != "float32":
            return "16-bit"
        return "hf32" if self.hf32 else "float32"


@dataclasses.dataclass(frozen=True)
class FusedProblem(Problem):
    """A product followed by LeakyReLU.

    Attributes:
        negative_slope: The factor for negative values, before it is rounded to their type.
        cast_first: Cast the sum to the result's type and activate that, not the fp32 sum.
    """

    _: dataclasses.KW_ONLY
    negative_slope: float = 0.001
    cast_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        slope: Any = self.negative_slope
        if isinstance(slope, bool) or not isinstance(slope, numbers.Real):
            raise TypeError(f"negative_slope must be a number; got {slope!r}")
        if not math.isfinite(slope):
            raise ValueError(f"negative_slope must be finite; got {slope}")
        object.__setattr__(self, "negative_slope", float(slope))
        object.__setattr__(self, "cast_first", true_or_false("cast_first", self.cast_first))


def check_problem(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a streamk_jax.Problem; got {problem!r}")


def check_types(problem: Problem, chip: Chip) -> None:
    """Raises if the problem needs a type that the chip lacks."""
    if chip["bf16"] == "none" and "bfloat16" in (problem.dtype, problem.result_dtype):
        name = "dtype" if problem.dtype == "bfloat16" else "out_dtype"
        raise TypeError(f"{name} is bfloat16, which the {chip.name} lacks; use float16")
    if chip.family == "310P" and problem.dtype == "float32":
        raise TypeError(
            f"dtype is float32, but the {chip.name}'s cube has neither it nor HF32; use float16"
        )


def float64_matmul(**inputs: Any) -> NDArray[np.float64]:
    """What `matmul` approximates: `a @ b + bias`.

    Args:
        **inputs: Its arguments, without `tiling` and `arithmetic`.

    Returns:
        `c`, as a NumPy array.

    Example:
        >>> float64_matmul(a=np.ones((1, 3)), b=np.ones((3, 1)), bias=[0.5]).item()
        3.5
    """
    return _product(inputs, problem_of(inputs), ARGUMENTS)


def float64_matmul_leaky_relu(**inputs: Any) -> NDArray[np.float64]:
    """What `matmul_leaky_relu` approximates: `d if d >= 0 else slope * d`, for that product d.

    Example:
        >>> float64_matmul_leaky_relu(a=-np.ones((1, 2)), b=np.ones((2, 1))).item()
        -0.002
    """
    problem = fused_problem_of(inputs)
    d = _product(inputs, problem, FUSED_ARGUMENTS)
    with np.errstate(invalid="ignore"):
        return np.multiply(d, problem.negative_slope, out=d, where=d < 0)


def _product(
    inputs: Mapping[str, Any], problem: Problem, known: tuple[str, ...]
) -> NDArray[np.float64]:
    for name in inputs:
        one_of("each input", name, known)
    a, b = (np.asarray(inputs[name], np.float64) for name in ("a", "b"))
    bias = np.asarray(inputs["bias"] if problem.bias else 0, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        product: NDArray[np.float64] = (a.mT if problem.trans_a else a) @ (
            b.mT if problem.trans_b else b
        )
        product += bias
    return product


def value_counts(problem: Problem) -> ValueCounts:
    """The partial sums, their sum, its cast and the result are each about the result's size."""
    results = problem.batches * problem.m * problem.n
    return ValueCounts(results, 4 * results)


def problem_of(inputs: Mapping[str, Any]) -> Problem:
    """The sizes and types of a call of `matmul`. Reads no array's values.

    Args:
        inputs: Its arguments by name. Only `a` and `b` are required. float64 counts as float32.

    Returns:
        The problem. Its batch is the number of products after broadcasting.

    Raises:
        ValueError, TypeError: If an input is missing, or its shape or type does not fit.

    Example:
        >>> problem = problem_of({"a": np.ones((5, 2, 3), "f2"), "b": np.ones((3, 4), "f2")})
        >>> problem.batch, problem.m, problem.n, problem.k
        (5, 2, 4, 3)
    """
    flags = {name: true_or_false(name, inputs.get(name, False)) for name in FLAGS}
    a, b = (_matrix(name, inputs.get(name)) for name in ("a", "b"))
    dtype, other = ("float32" if x.dtype == np.float64 else x.dtype.name for x in (a, b))
    if dtype != other:
        raise TypeError(f"a and b must have one type; got {a.dtype} and {b.dtype}: cast one")
    m, k = a.shape[:-3:-1] if flags["trans_a"] else a.shape[-2:]
    depth, n = b.shape[:-3:-1] if flags["trans_b"] else b.shape[-2:]
    if k != depth:
        left, right = "K, M" if flags["trans_a"] else "M, K", "N, K" if flags["trans_b"] else "K, N"
        raise ValueError(
            f"a and b must be [..., {left}] and [..., {right}] with one K; got {a.shape} and "
            f"{b.shape}, whose K are {k} and {depth}"
        )
    leading, bias = batch_shape(a, b), inputs.get("bias")
    if bias is not None and (shape := float_operand("bias", bias).shape) != (n,):
        raise ValueError(f"bias must be [N] = ({n},); got {shape}")
    batch, out_dtype = math.prod(leading) if leading else None, inputs.get("out_dtype", "same")
    return Problem(m, n, k, dtype, **flags, bias=bias is not None, batch=batch, out_dtype=out_dtype)


def fused_problem_of(inputs: Mapping[str, Any]) -> FusedProblem:
    """The same for a call of `matmul_leaky_relu`, whose slope must not be traced here."""
    slope = as_slope(inputs.get("negative_slope", FusedProblem.negative_slope))
    return FusedProblem(
        **vars(problem_of(inputs)),
        negative_slope=float(slope),
        cast_first=inputs.get("cast_first", False),
    )


def batch_shape(a: Any, b: Any) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of a and b must be equal or broadcast; got {a.shape} and {b.shape}"
        ) from None


def as_slope(value: Any) -> Any:
    array = real_array("negative_slope", value)
    if array.shape:
        raise ValueError(f"negative_slope must be a single number; got shape {array.shape}")
    if not isinstance(array, jax.core.Tracer) and not math.isfinite(array):
        raise ValueError(f"negative_slope must be finite; got {value}")
    return array


def _matrix(name: str, value: Any) -> Any:
    if value is None:
        raise ValueError(f"{name} is required")
    array = float_operand(name, value)
    if array.ndim < 2:
        raise ValueError(f"{name} must be a matrix or a batch of them; got shape {array.shape}")
    return array


def complete_inputs(arrays: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A file's arrays as arguments of `matmul`, and a note on each thing changed or ignored.

    The arrays come back as a program reads them: `a` and `b` with at most one batch axis, which
    they share, and `bias` in float32. Single values, such as `trans_b`, become Python's own.
    """
    return _completed(arrays, ARGUMENTS)


def complete_fused_inputs(arrays: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The same for `matmul_leaky_relu`."""
    inputs, notes = _completed(arrays, FUSED_ARGUMENTS)
    problem = fused_problem_of(inputs)
    if "negative_slope" not in inputs:
        notes.append(f"No negative_slope: using {problem.negative_slope}.")
    if "cast_first" not in inputs and problem.result_dtype != "float32":
        notes.append(
            f"No cast_first: activating in float32, then casting to {problem.result_dtype}."
        )
    return inputs, notes


def _completed(
    arrays: Mapping[str, Any], known: tuple[str, ...]
) -> tuple[dict[str, Any], list[str]]:
    if missing := [name for name in ("a", "b") if name not in arrays]:
        raise ValueError(
            f"the inputs lack {' and '.join(missing)}; they need a and b, and hold "
            f"{', '.join(arrays) or 'nothing'}"
        )
    inputs = {name: _from_file(name, x) for name, x in arrays.items() if name in known}
    problem, notes = problem_of(inputs), []
    for name in ("a", "b", "bias") if problem.bias else ("a", "b"):
        own = "float32" if name == "bias" else problem.dtype
        if inputs[name].dtype.name != own:
            notes.append(f"Converted {name} from {inputs[name].dtype} to {own}, the kernel's type.")
            with np.errstate(over="ignore"):
                inputs[name] = inputs[name].astype(own)
    leading = batch_shape(inputs["a"], inputs["b"])
    for name in ("a", "b") if problem.batch is not None else ():
        matrix = inputs[name].shape[-2:]
        if inputs[name].shape[:-2] != (problem.batch,):
            notes.append(f"Spread {name} over one batch axis of {problem.batch}.")
            spread = np.broadcast_to(inputs[name], (*leading, *matrix))
            # Merging several axes copies the matrices that they repeat.
            if (
                sum(size > 1 for size in leading) > 1
                and 1 < inputs[name][..., :1, :1].size < problem.batches
            ):
                check_size(f"{name}, repeated over the batch,", spread.size)
            inputs[name] = spread.reshape(problem.batch, *matrix)
    return inputs, notes + ignored_inputs(arrays, known)


def _from_file(name: str, value: Any) -> Any:
    if name in ("a", "b", "bias"):
        return np.asarray(value)
    return single_value(name, value, flag=name in (*FLAGS, "cast_first"))
