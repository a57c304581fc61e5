"""Summaries of predicted over measured times."""

from collections.abc import Sequence

import numpy as np


def errors_of(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The median, the 90th percentile and the largest of `|ratio - 1|`."""
    median, high, worst = np.quantile(np.abs(np.array(ratios) - 1), [0.5, 0.9, 1]).tolist()
    return median, high, worst


def error_text(ratios: Sequence[float]) -> list[str]:
    return [f"{error:.1%}" for error in errors_of(ratios)]


def range_of(ratios: Sequence[float]) -> tuple[float, float]:
    """The factors on a prediction between which 80% of the measured times lie. They include 1."""
    low, high = np.quantile(1 / np.array(ratios), [0.1, 0.9]).tolist()
    return min(low, 1.0), max(high, 1.0)
