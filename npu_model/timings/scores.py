"""Summaries of predicted over measured times."""

from collections.abc import Sequence

import numpy as np


def errors_of(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The median, the 90th percentile and the largest of `|ratio - 1|`."""
    median, high, worst = np.quantile(np.abs(np.array(ratios) - 1), [0.5, 0.9, 1]).tolist()
    return median, high, worst


def error_text(ratios: Sequence[float]) -> list[str]:
    return [f"{error:.1%}" for error in errors_of(ratios)]
