"""Error measures, computed in float64 on the host."""

import math

import numpy as np
from numpy.typing import ArrayLike

_VALUES_AT_ONCE = 2**20


def nrmse(actual: ArrayLike, golden: ArrayLike) -> float:
    """`rms(actual - golden) / rms(golden)`.

    Equal values have no error, equal infinities included, and an infinity adds nothing to the
    scale. A NaN gives NaN; an error against a golden of zeros gives inf; empty arrays give 0.

    Example:
        >>> nrmse([3.0, 4.5], [3.0, 4.0])
        0.1
    """
    if np.shape(actual) != np.shape(golden):
        raise ValueError(f"actual must have shape {np.shape(golden)}; got {np.shape(actual)}")
    left, right = np.asarray(actual).ravel(), np.asarray(golden).ravel()
    error = scale = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(left), _VALUES_AT_ONCE):
            a, b = (x[start : start + _VALUES_AT_ONCE].astype(np.float64) for x in (left, right))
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
    with np.errstate(invalid="ignore"):
        a, b = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    return int(((a.view(np.int64) != b.view(np.int64)) & ~(np.isnan(a) & np.isnan(b))).sum())
