"""Finds errors that are too small to see in one value, but that a whole group of values shares.

The groups are the lines along each axis, the spans, the slices across each axis, values of like
size, and the whole array. Rounding errors are correlated too, as when a row shares one divisor, so
each limit is set from the same statistic on correct results.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from npu_model.diagnosis.tolerance import VALUE_LIMIT, per_value, span_sums
from npu_model.kernel.guide import Values

_LEAST_LINE = 16
_SIZE_CLASSES = 32
# A group's limit is this many times the worst that a correct result had, plus the next two.
_MARGIN = 2.0
# For the mean error, the mean error away from zero, and the rms error.
_BASE = np.array([0.25, 0.25, 0.5])
# Divided by the square root of the group's size.
_SCATTER = 5.0


class Grouping(NamedTuple):
    """One way to divide an array. Both functions take and give values in the layout of rows."""

    sums: Callable[[Values], Values]
    per_value: Callable[[Values], Values]


def _along(shape: tuple[int, ...], rows: tuple[int, ...], axes: tuple[int, ...]) -> Grouping:
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return Grouping(
        lambda x: x.reshape(shape).sum(axes).ravel(),
        lambda x: np.broadcast_to(x.reshape(kept), shape).reshape(rows),
    )


def _spans(rows: tuple[int, ...]) -> Grouping:
    return Grouping(
        lambda x: span_sums(x).ravel(), lambda x: per_value(x.reshape(*rows[:2], -1), rows[2])
    )


def by_size(truth: Values) -> Grouping:
    """Classes of about equally many values, from the most negative to the most positive."""
    edges = np.quantile(np.nan_to_num(truth), np.linspace(0, 1, _SIZE_CLASSES + 1)[1:-1])
    classes = np.searchsorted(edges, truth).astype(np.uint8)
    return Grouping(
        lambda x: np.bincount(classes.ravel(), x.ravel(), _SIZE_CLASSES), lambda x: x[classes]
    )


class GroupTests:
    """The limits on the mean and the rms of each group's errors, which are in expected errors.

    Args:
        shape: The array's own. All arrays here are in the layout of rows.
        truth: The exact values.
        counted: The values that are judged.
        correct: The errors of some correct results. They are positive away from zero.
    """

    def __init__(
        self, shape: tuple[int, ...], truth: Values, counted: Values, correct: Iterable[Values]
    ) -> None:
        along, axes = functools.partial(_along, shape, truth.shape), range(len(shape))
        lines = [along((axis,)) for axis in reversed(axes) if shape[axis] >= _LEAST_LINE]
        others = ((*axes[:axis], *axes[axis + 1 :]) for axis in axes if shape[axis] > 1)
        slices = list(map(along, others)) if sum(size > 1 for size in shape) > 2 else []
        # The smallest groups come first, so that a fault is placed as narrowly as it can be.
        self._groupings = [_spans(truth.shape), *lines, *slices, by_size(truth), along((*axes,))]
        self._signs = np.where(np.signbit(truth), -1, 1).astype(np.int8)
        self._counts = [np.maximum(each.sums(counted), 1) for each in self._groupings]
        self._worst = np.zeros((len(self._groupings), len(_BASE)))
        for errors in correct:
            parts = self._parts(errors.clip(-VALUE_LIMIT, VALUE_LIMIT))
            for number, counts in enumerate(self._counts):
                usual = self._statistics(number, parts)[:, 2 * counts >= np.median(counts)]
                self._worst[number] = np.maximum(self._worst[number], usual.max(axis=1))

    def _parts(self, errors: Values) -> list[Values]:
        return [errors * self._signs, errors, errors**2]

    def _statistics(self, number: int, parts: list[Values]) -> Values:
        means = np.stack([self._groupings[number].sums(x) for x in parts]) / self._counts[number]
        return np.concatenate([abs(means[:2]), np.sqrt(means[2:])])

    def scores(self, errors: Values) -> Values:
        """For each value, how wrong its worst group is, as a multiple of that group's limit."""
        scores, parts = np.zeros(errors.shape), self._parts(errors)
        for number, grouping in enumerate(self._groupings):
            limits = _BASE + _MARGIN * self._worst[number]
            limits = limits[:, None] + _SCATTER / np.sqrt(self._counts[number])
            by_group = (self._statistics(number, parts) / limits).max(axis=0)
            if by_group.max() <= 1:
                scores = np.maximum(scores, by_group.max())
                continue
            own = grouping.per_value(by_group) * (parts[2] > 0)
            scores = np.maximum(scores, own)
            parts = [x * (own <= 1) for x in parts]
        return scores
