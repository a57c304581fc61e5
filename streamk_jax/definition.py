"""The true answers: the plain mathematics in float64, with no rounding of any kind."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_model.arguments import one_of
from streamk_jax.inputs import ARGUMENTS, FUSED_ARGUMENTS, fused_problem_of, problem_of
from streamk_jax.problem import Problem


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
        return np.where(d >= 0, d, problem.negative_slope * d)


def _product(
    inputs: Mapping[str, Any], problem: Problem, known: tuple[str, ...]
) -> NDArray[np.float64]:
    for name in inputs:
        one_of("each input", name, known)
    a, b = (np.asarray(inputs[name], np.float64) for name in ("a", "b"))
    bias = np.asarray(inputs["bias"] if problem.bias else 0, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        return (a.mT if problem.trans_a else a) @ (b.mT if problem.trans_b else b) + bias
