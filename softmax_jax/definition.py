"""The true answer: softmax in float64, with no bins and no rounding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from softmax_jax.inputs import problem_of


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
    x = np.where(where, np.asarray(inputs["x"], np.float64), -np.inf).reshape(problem.sizes)
    with np.errstate(invalid="ignore"):
        e = np.exp(x - x.max(axis=1, keepdims=True, initial=-np.inf))
        y = e / e.sum(axis=1, keepdims=True)
    return np.where(where, y.reshape(problem.shape), 0.0)
