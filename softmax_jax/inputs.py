"""Checks the arguments of `softmax`, and reads the problem from them or from a file's arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from npu_model.arguments import one_of
from npu_model.kernel.operands import as_array, float_operand, ignored_inputs, single_value
from npu_model.numerics import Arithmetic
from softmax_jax.problem import Problem

_SCALARS = ("axis", "out_dtype", "batch_invariant")
ARGUMENTS = ("x", "where", *_SCALARS)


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


def operand(name: str, value: Any, arithmetic: Arithmetic) -> Any:
    """`value` in a type no wider than the working one, whatever the global x64 flag."""
    array = float_operand(name, value)
    if array.dtype.itemsize <= arithmetic.dtype.itemsize:
        return array
    with np.errstate(over="ignore"):
        return array.astype(arithmetic.dtype)
