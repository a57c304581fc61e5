"""Measures an array's error in units of the error that correct implementations make there.

Arrays here are float64 and [blocks, rows, columns]. A row is cut into spans of about 64 values,
and each span is judged alone, so that one wrong row or tile is not averaged away.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.compare.metrics import float_info, ulp
from npu_model.guide import Values

SPAN = 64
# In units of the expected error: the limits on a span's rms, on one value, and on a row's mean.
SPAN_LIMIT, VALUE_LIMIT, GAIN_LIMIT = 3.0, 10.0, 1.25
# The rms and the mean of n values may exceed their limits by this over sqrt(n).
SCATTER = 7.0
# Intermediates differ more between correct implementations than results do.
STAGE_LENIENCE = 4.0
_HUGE = 1e12


def _starts(size: int) -> Values:
    """Where the spans begin. A short last one joins its neighbour."""
    return np.arange(0, max(size - SPAN // 2, 1), SPAN)


def span_sums(x: Values, axis: int = 2) -> Values:
    sums: Values = np.add.reduceat(x, _starts(x.shape[axis]), axis=axis, dtype=np.float64)
    return sums


def span_maxima(x: Values) -> Values:
    maxima: Values = np.maximum.reduceat(x, _starts(x.shape[2]), axis=2)
    return maxima


def per_value(by_span: Values, size: int, axis: int = 2) -> Values:
    """Gives each value the figure of its span."""
    return np.repeat(by_span, np.diff(_starts(size), append=size), axis=axis)


def smoothed(squares: Values, live: Values, samples: int) -> Values:
    """The variance of each value's error, from the mean of `samples` squared errors.

    It is that of its span, times a factor for its column among up to 64 rows.
    """
    _, rows, columns = squares.shape
    by_span = per_value(span_sums(squares) / np.maximum(span_sums(live), 1), columns)
    shares = np.divide(squares, by_span, out=np.zeros_like(squares), where=by_span > 0)
    counts = span_sums(live, axis=1)
    factors = span_sums(shares, axis=1) / np.maximum(counts, 1)
    # A column counts as quiet only on many samples, and with a margin.
    quiet = np.where(counts * samples >= 16, np.minimum(4 * factors, 1), 1)
    variances: Values = np.maximum(
        by_span * per_value(np.maximum(factors, quiet), rows, 1), squares / 4
    )
    return variances


class Sample(NamedTuple):
    """One run of a correct implementation, with the truth for its inputs."""

    values: Values
    truth: Values
    weights: Values | float


class Marks(NamedTuple):
    """How wrong an array is.

    Attributes:
        errors: Of each value, signed, in units of the expected error.
        scores: Of each span, as a multiple of its limit: over 1 is wrong.
    """

    errors: Values
    scores: Values


@dataclasses.dataclass(frozen=True, eq=False)
class Yardstick:
    """The error to expect of each value of one array.

    Attributes:
        own: The reference on the real inputs.
        dtype: The type in which the array is stored.
        judged: False for the values that may hold anything.
        lenience: A factor on all limits.
        variance: Of each value's error, from the samples so far.
        allowance: An error that is not counted at all.
    """

    own: Sample
    dtype: np.dtype[Any]
    judged: Values
    lenience: float
    variance: Values | float = 0.0
    allowance: Values | float = 0.0

    @functools.cached_property
    def truth(self) -> Values:
        return self.in_range(self.own.truth)

    @functools.cached_property
    def reference(self) -> Values:
        return self.in_range(self.own.values)

    @functools.cached_property
    def numbers(self) -> Values:
        """Where a number is due. If only the reference overflows, there is nothing to judge by."""
        overflows = np.isinf(self.own.values) & (abs(self.truth) < abs(self.reference) / 2)
        due: Values = self.judged & ~np.isnan(self.truth + self.reference) & ~overflows
        return due

    @functools.cached_property
    def live(self) -> Values:
        """The numbers other than structural zeros, which would dilute a mean."""
        live: Values = self.numbers & ((self.truth != 0) | (self.reference != 0))
        return live

    @functools.cached_property
    def sigma(self) -> Values:
        sigma: Values = np.fmax(np.sqrt(self.variance), self.rounding_of(self.truth))
        return sigma * self.lenience

    def in_range(self, x: Values) -> Values:
        """Overflow and saturation are both right, so infinity counts as the largest value."""
        largest = float(float_info(self.dtype).max)
        clipped: Values = np.clip(x, -largest, largest)
        return clipped

    def rounding_of(self, x: Values) -> Values:
        """The rms error of one rounding to the type, where a chip may flush fp32 subnormals."""
        rms: Values = np.maximum(ulp(x, self.dtype) / 12**0.5, 2.0**-126)
        return rms

    def widened(self, samples: Sequence[Sample], allowance: Values | float = 0.0) -> "Yardstick":
        """The same, but no stricter than the errors of `samples`, which one implementation made."""
        squares = np.zeros_like(self.truth)
        for values, truth, weights in samples:
            errors = (self.in_range(values) - self.in_range(truth)) / weights
            usable = self.live & np.isfinite(values) & np.isfinite(errors)
            squares += np.square(errors, out=np.zeros_like(errors), where=usable)
        variance = smoothed(squares / len(samples), self.live, len(samples)) * self.own.weights**2
        return dataclasses.replace(
            self,
            variance=np.fmax(self.variance, variance),
            allowance=np.fmax(self.allowance, allowance),
        )

    def marks(self, observed: Values, excused: Values | bool = False) -> Marks:
        """Each span's distance from the truth or from the reference, whichever is nearer.

        Args:
            observed: The array to judge.
            excused: Where a number may stand for NaN, as after a cast that saturates.
        """
        hidden = self.judged & np.isnan(self.truth) & np.isnan(self.reference) & ~np.array(excused)
        hidden &= np.isfinite(observed)
        first, second = (
            np.where(hidden, _HUGE, self.errors(observed, centre, self.sigma))
            for centre in (self.truth, self.reference)
        )
        return Marks(first, np.minimum(self.scores(first), self.scores(second)))

    def errors(self, observed: Values, centre: Values, sigma: Values) -> Values:
        """Positive where `observed` is too large in magnitude. A stray NaN is a huge error."""
        difference = self.in_range(observed) - centre
        excess = np.maximum(abs(difference) - self.allowance, 0)
        errors = np.copysign(np.fmin(excess / sigma, _HUGE), difference * centre)
        return np.where(self.numbers, errors, 0)

    def scores(self, errors: Values) -> Values:
        counts = np.maximum(span_sums(self.live | (errors != 0)), 1)
        limits = np.maximum(SPAN_LIMIT, GAIN_LIMIT + SCATTER / np.sqrt(counts))
        by_span = np.sqrt(span_sums(errors**2) / counts) / limits
        by_value = span_maxima(abs(errors)) / VALUE_LIMIT
        # A gain shows only in sums over many values. It is laid to the spans that share in it.
        pulls, strengths = (
            span_sums(x * self.strength) for x in (errors.clip(-VALUE_LIMIT, VALUE_LIMIT), 1)
        )
        by_gain = np.maximum(*(self._gain(pulls, strengths, axes) for axes in (2, (0, 1, 2))))
        by_gain = np.where(abs(pulls) >= GAIN_LIMIT * strengths, by_gain * (pulls != 0), 0)
        scores: Values = np.maximum(np.maximum(by_span, by_value), by_gain)
        return scores

    @functools.cached_property
    def strength(self) -> Values:
        """How clearly each value would show a wrong factor."""
        return np.where(self.live, abs(self.truth) / self.sigma, 0)

    def _gain(self, pulls: Values, strengths: Values, axes: int | tuple[int, ...]) -> Values:
        """The mean error along `axes`, weighted by `strength`, as a multiple of its limit."""
        pull, total, squares = (
            x.sum(axes, keepdims=True) for x in (pulls, strengths, span_sums(self.strength**2))
        )
        limit = GAIN_LIMIT * total + SCATTER * np.sqrt(squares)
        gain: Values = abs(pull) / np.where(limit > 0, limit, 1)
        return gain
