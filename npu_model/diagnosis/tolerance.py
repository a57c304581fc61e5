"""Measures an array's error in units of the error that correct implementations make there.

Arrays here are float64 and [blocks, rows, columns]. A row is cut into spans of about 64 values,
and each span is judged alone, so that one wrong row or tile is not averaged away.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.compare.metrics import float_info, ulp
from npu_model.kernel.guide import Values

SPAN = 64
# In units of the expected error: the limits on a span's rms, on one value, and on a row's mean.
SPAN_LIMIT, VALUE_LIMIT, GAIN_LIMIT = 3.0, 10.0, 1.25
# The rms and the mean of n values may exceed their limits by this over sqrt(n).
SCATTER = 7.0
# Intermediates differ more between correct implementations than results do.
STAGE_MARGIN = 4.0
HUGE = 1e12
# Fewer rows than this could have a common factor by chance.
_LEAST_ROWS = 8
# An Exp and a Div that are each an ulp off could make a factor this near to 1.
_LEAST_ULPS = 2
# Two sizes or scatters count as different if one is this many times the other.
_RATIO = 3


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


def span_means(x: Values) -> Values:
    """Gives each value the mean of its span."""
    lengths = np.diff(_starts(x.shape[2]), append=x.shape[2])
    return per_value(span_sums(x) / lengths, x.shape[2])


def smoothed(squares: Values, live: Values, samples: int) -> Values:
    """The variance of each value's error, from the mean of `samples` squared errors.

    It is that of its span, times a factor for its column among up to 64 rows.
    """
    _, rows, columns = squares.shape
    by_span = per_value(span_sums(squares) / np.maximum(span_sums(live), 1), columns)
    shares = np.divide(squares, by_span, out=np.zeros_like(squares), where=by_span > 0)
    counts = span_sums(live, axis=1)
    factors = span_sums(shares, axis=1) / np.maximum(counts, 1)
    # A column may get a lower variance than its span only on many samples, and with a margin.
    least = np.where(counts * samples >= 16, np.minimum(4 * factors, 1), 1)
    variances: Values = np.maximum(
        by_span * per_value(np.maximum(factors, least), rows, 1), squares / 4
    )
    return variances


class Sample(NamedTuple):
    """One run of a correct implementation, with the truth for its inputs."""

    values: Values
    truth: Values
    weights: Values | float


class Deviation(NamedTuple):
    """How wrong an array is.

    Attributes:
        errors: Of each value, signed, in units of the expected error.
        scores: Of each span, as a multiple of its limit: over 1 is wrong.
    """

    errors: Values
    scores: Values


@dataclasses.dataclass(frozen=True, eq=False)
class Tolerance:
    """The error to expect of each value of one array.

    Attributes:
        own: The reference on the real inputs.
        dtype: The type in which the array is stored.
        judged: False for the values that may hold anything.
        margin: A factor on all limits.
        variance: Of each value's error, from the samples so far.
        allowance: An error that is not counted at all.
    """

    own: Sample
    dtype: np.dtype[Any]
    judged: Values
    margin: float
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
        return sigma * self.margin

    def in_range(self, x: Values) -> Values:
        """Overflow and saturation are both right, so infinity counts as the largest value."""
        largest = float(float_info(self.dtype).max)
        clipped: Values = np.clip(x, -largest, largest)
        return clipped

    def rounding_of(self, x: Values) -> Values:
        """The rms error of one rounding to the type, where a chip may flush fp32 subnormals."""
        rms: Values = np.maximum(ulp(x, self.dtype) / 12**0.5, 2.0**-126)
        return rms

    def widened(self, samples: Sequence[Sample], allowance: Values | float = 0.0) -> "Tolerance":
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

    def deviation(self, observed: Values, excused: Values | bool = False) -> Deviation:
        """Each span's distance from the truth or from the reference, whichever is nearer.

        Args:
            observed: The array to judge.
            excused: Where a number may stand for NaN, as after a cast that saturates.
        """
        hidden = self.judged & np.isnan(self.truth) & np.isnan(self.reference) & ~np.array(excused)
        hidden &= np.isfinite(observed)
        first, second = (
            np.where(hidden, HUGE, self.errors(observed, centre, self.sigma))
            for centre in (self.truth, self.reference)
        )
        return Deviation(first, np.minimum(self.scores(first), self.scores(second)))

    def errors(self, observed: Values, centre: Values, sigma: Values) -> Values:
        """Positive where `observed` is too large in magnitude. A stray NaN is a huge error."""
        difference = self.in_range(observed) - centre
        excess = np.maximum(abs(difference) - self.allowance, 0)
        errors = np.copysign(np.fmin(excess / sigma, HUGE), difference * centre)
        return np.where(self.numbers, errors, 0)

    def scores(self, errors: Values) -> Values:
        counts = np.maximum(span_sums(self.live | (errors != 0)), 1)
        limits = np.maximum(SPAN_LIMIT, GAIN_LIMIT + SCATTER / np.sqrt(counts))
        by_span = np.sqrt(span_sums(errors**2) / counts) / limits
        by_value = span_maxima(abs(errors)) / VALUE_LIMIT
        # A wrong factor shows only in the mean error of a whole row or array. Only the spans
        # whose own mean error is over the limit are marked for it.
        error_sums, weight_sums = (
            span_sums(x * self.sensitivity) for x in (errors.clip(-VALUE_LIMIT, VALUE_LIMIT), 1)
        )
        by_gain = np.maximum(
            *(self._gain(error_sums, weight_sums, axes) for axes in (2, (0, 1, 2)))
        )
        by_gain = np.where(
            abs(error_sums) >= GAIN_LIMIT * weight_sums, by_gain * (error_sums != 0), 0
        )
        scores: Values = np.maximum(np.maximum(by_span, by_value), by_gain)
        return scores

    @functools.cached_property
    def sensitivity(self) -> Values:
        """How clearly each value would show a wrong factor: its size in expected errors."""
        return np.where(self.live, abs(self.truth) / self.sigma, 0)

    def _gain(self, error_sums: Values, weight_sums: Values, axes: int | tuple[int, ...]) -> Values:
        """The mean error along `axes`, weighted by `sensitivity`, as a multiple of its limit."""
        error_sum, total, squares = (
            x.sum(axes, keepdims=True)
            for x in (error_sums, weight_sums, span_sums(self.sensitivity**2))
        )
        limit = GAIN_LIMIT * total + SCATTER * np.sqrt(squares)
        gain: Values = abs(error_sum) / np.where(limit > 0, limit, 1)
        return gain


def is_beyond_order(values: Values, tolerance: Tolerance, others: Iterable[Values]) -> bool:
    """Whether `values` have a common factor that no correct order of sums would give them.

    Another order errs by as much as a factor of a few ulps does, but differently in each row. An
    fp32 dump that repeats the reference's own error in every row has the reference's order, so
    other orders do not excuse it.

    Args:
        values: The dump.
        tolerance: The reference's.
        others: What other correct implementations give. Some inputs bias a sum the same way in
            every row, as when one large term swallows the small ones; these then show it.
    """
    if tolerance.dtype != np.float32:
        return False
    own, info = tolerance.reference, float_info(tolerance.dtype)
    normal = tolerance.numbers & (abs(own) >= float(info.tiny)) & (abs(own) < float(info.max))
    gains = _row_gains(values, own, normal)
    if len(gains) < _LEAST_ROWS or not _LEAST_ULPS * float(info.eps) < abs(gains.mean()) < 1:
        return False
    gain, scatter = gains.mean(), gains.std()
    seen = values[normal]
    if (abs(seen - (1 + gain) * own[normal]) > ulp(seen, tolerance.dtype)).any():
        return False
    # Where the reference errs alike in all rows, so would any other order.
    if not _row_gains(tolerance.truth, own, normal).std() > _RATIO * scatter:
        return False
    return not any(_is_like(_row_gains(x, own, normal), gains) for x in others)


def _is_like(theirs: Values, gains: Values) -> bool:
    """Whether another implementation's bias is about as large as the dump's, and as steady."""
    bias, gain = abs(theirs.mean()), abs(gains.mean())
    unsteadiness = max(gains.std() / gain, 0.1)
    return not (_RATIO * bias < gain or theirs.std() > _RATIO * unsteadiness * bias)


def _row_gains(values: Values, own: Values, usable: Values) -> Values:
    """Each row's mean ratio to the reference, less 1."""
    counts = usable.sum(axis=2)
    sums = np.divide(values, own, out=np.zeros_like(own), where=usable).sum(axis=2)
    gains: Values = sums[counts > 0] / counts[counts > 0] - 1
    return gains
