"""Checks a call's arguments, reads its problem from them, and completes a file's arrays."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from npu_model.kernel.operands import (
    float_operand,
    ignored_inputs,
    real_array,
    single_value,
    true_or_false,
)
from streamk_jax.problem import FusedProblem, Problem

FLAGS = ("trans_a", "trans_b", "hf32")
ARGUMENTS = ("a", "b", "bias", *FLAGS, "out_dtype")
FUSED_ARGUMENTS = (*ARGUMENTS, "negative_slope", "cast_first")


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
            inputs[name] = spread.reshape(problem.batch, *matrix)
    return inputs, notes + ignored_inputs(arrays, known)


def _from_file(name: str, value: Any) -> Any:
    if name in ("a", "b", "bias"):
        return np.asarray(value)
    return single_value(name, value, flag=name in (*FLAGS, "cast_first"))
