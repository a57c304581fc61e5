"""Integer results: how a `Kernel`'s are judged, and what commonly goes wrong in a quantisation."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from npu_model.compare.metrics import is_float, widen
from npu_model.diagnosis.dumped import DumpedArray
from npu_model.diagnosis.report import Cause
from npu_model.diagnosis.tolerance import (
    HUGE,
    VALUE_LIMIT,
    Deviation,
    Sample,
    Tolerance,
    span_maxima,
    span_sums,
)
from npu_model.kernel.guide import Values

# A dump may be off by one this many times as often as the reference is, and at least this often.
_RATE_MARGIN, _LEAST_RATE = 4.0, 2e-4
# How much further than half a step from its unrounded value an integer may be, at least.
_LEAST_EXCESS = 0.01
# Fewer values than this could fit a cause by chance.
_LEAST_VALUES = 8
# A fitted offset counts as a given one if it is within this many steps.
_NEAR = 0.15


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class IntegerTolerance(Tolerance):
    """A value near a tie may round either way, so a few may be off by one.

    Attributes:
        unrounded: The definition's values, which may have fractions.
        reach: How far a value may be from that.
        rate: The share of values that may be off.
    """

    unrounded: Values
    reach: float
    rate: float

    def deviation(self, observed: Values, excused: Values | bool = False) -> Deviation:
        off = self.numbers & (observed != self.truth) & (observed != self.reference)
        errors = np.where(off, self.errors(observed, self.truth, self.sigma), 0)
        far = off & ~(abs(observed - self.unrounded) <= self.reach)
        steps = np.fmin(abs(observed - self.truth), HUGE)
        errors = np.where(far, np.copysign(VALUE_LIMIT * (1 + steps), errors), errors)
        near, counts = span_sums(off & ~far), span_sums(self.numbers)
        by_span = near / _most(self.rate * counts, 6)
        overall = (near > 0) * (near * (by_span <= 1)).sum() / _most(self.rate * counts.sum(), 1)
        by_value = span_maxima(np.where(far, 1 + steps, 0))
        return Deviation(errors, np.maximum(by_value, np.maximum(by_span, overall)))


def _most(expected: Any, spare: int) -> Any:
    """A count of rare events that chance does not exceed."""
    return expected + 5 * np.sqrt(expected) + spare


@dataclasses.dataclass(eq=False)
class IntegerArray(DumpedArray):
    """A dump of a `Kernel`'s result whose reference holds integers."""

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64)

    @functools.cached_property
    def own_tolerance(self) -> Tolerance:
        own, judged = self.reference.dtype, self.rows(self.judged)
        low, high = (0, 1) if own.kind == "b" else (np.iinfo(own).min, np.iinfo(own).max)
        samples = [(x.values, x.truth.clip(low, high)) for x in self._samples("reference")]
        values, unrounded = samples[0]
        rate = np.mean([(x != np.rint(truth))[judged].mean() for x, truth in samples])
        worst = max(np.nan_to_num(abs(x - truth)[judged]).max() for x, truth in samples)
        if (unrounded != np.rint(unrounded)).any():
            reach = 0.5 + max(_RATE_MARGIN * (worst - 0.5), _LEAST_EXCESS)
        else:
            inputs = self.runs.guide.inputs.values()
            rounds = any(is_float(np.asarray(x).dtype) for x in inputs)
            reach = max(worst, float(rounds))
        return IntegerTolerance(
            Sample(values, np.rint(unrounded), 1.0),
            self.dtype,
            judged,
            1.0,
            variance=1 / 12 + rate,
            unrounded=unrounded,
            reach=reach,
            rate=max(_RATE_MARGIN * float(rate), _LEAST_RATE),
        )

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        return self.own_tolerance


class _Fit(NamedTuple):
    """`observed - truth = gain * truth + outwards * sign(truth) + offset`, in steps."""

    gain: float
    outwards: float
    offset: float
    gain_is_clear: bool


def _inner(array: DumpedArray) -> Values:
    """The values that neither the dump nor the truth can have saturated."""
    inner = array.tolerance.numbers.copy()
    for x in (array.values, array.tolerance.truth):
        judged = x[array.tolerance.numbers]
        inner &= (judged.min() < x) & (x < judged.max())
    return inner


def _fit(array: DumpedArray) -> _Fit | None:
    """None unless it accounts for every value, to within the two roundings."""
    tolerance = array.tolerance
    inner = _inner(array)
    if inner.sum() < 4 * _LEAST_VALUES:
        return None
    truth, sigma = tolerance.truth[inner], tolerance.sigma[inner]
    errors = array.values[inner] - truth
    signs = np.sign(truth) * (truth.min() < 0 < truth.max())
    terms = np.stack([truth, signs, np.ones_like(truth)], axis=1)
    solution = np.linalg.lstsq(terms, errors)[0]
    left, (gain, outwards, offset) = errors - terms @ solution, solution.tolist()
    if (abs(left) > (1 + abs(1 + gain)) / 2 + 4 * sigma).any():
        return None
    is_clear = abs(gain) * truth.std() > max(0.02, 8 * left.std() / np.sqrt(len(truth)))
    return _Fit(gain, outwards, offset, bool(is_clear))


def wrong_saturation(array: DumpedArray) -> Cause | None:
    numbers, wrong = array.tolerance.numbers, array.wrong_values
    truth, seen = array.tolerance.truth, array.values
    low, high, least, most = (f(x[numbers]) for x in (truth, seen) for f in (np.min, np.max))
    if not np.isfinite(most - least) or least == most or high - low < _LEAST_VALUES - 1:
        return None
    ranges = f"at {least:.0f} and {most:.0f}, and the reference at {low:.0f} and {high:.0f}"
    at_ends = numbers & ((truth == low) | (truth == high))
    is_clipped = (seen == truth.clip(least, most))[wrong].all()
    if is_clipped or (at_ends[wrong].all() and ((seen < low) | (seen > high))[wrong].all()):
        return Cause("wrong_saturation", f"the dump's values end {ranges}")
    if (
        at_ends[wrong].all()
        and wrong.sum() > 1
        and abs(seen - truth)[wrong].max() > (high - low) / 2
    ):
        text = f"values beyond {low:.0f} and {high:.0f} wrap around, where they should saturate"
        return Cause("wrong_saturation", text)
    return None


def wrong_rounding(array: DumpedArray) -> Cause | None:
    truth, seen = (x[array.wrong_values] for x in (array.tolerance.truth, array.values))
    steps, away = seen - truth, np.sign(truth + seen)
    if len(steps) < _LEAST_VALUES or (abs(steps) != 1).mean() > 0.02:
        return None
    ties = {
        "ties away from zero, and the reference rounds them to even": (away, truth),
        "ties up, and the reference rounds them to even": (1, truth),
        "ties to even, and the reference rounds them away from zero": (-away, seen),
        "ties to even, and the reference rounds them up": (-1, seen),
    }
    modes = {
        "towards zero (it truncates)": (-0.5, 0),
        "down": (0, -0.5),
        "up": (0, 0.5),
        "away from zero": (0.5, 0),
    }
    found = [x for x, (step, even) in ties.items() if ((steps == step) & (even % 2 == 0)).all()]
    if (fit := _fit(array)) and abs(fit.gain) * abs(truth).max() < 0.5:
        found += [
            f"{mode}, compared with the reference"
            for mode, (outwards, offset) in modes.items()
            if max(abs(fit.outwards - outwards), abs(fit.offset - offset)) < _NEAR
        ]
    return Cause("wrong_rounding_mode", f"the dump rounds {found[0]}", True) if found else None


def wrong_scale(array: DumpedArray) -> Cause | None:
    """One factor or offset for the whole array."""
    if not (fit := _fit(array)) or abs(fit.outwards) > 2 * _NEAR * max(1 + fit.gain, 1):
        return None
    shifted = f"{fit.offset:+.0f}" if abs(fit.offset) > 1 - _NEAR else ""
    if fit.gain_is_clear and fit.gain > -1:
        text = f"the dump is the reference times {1 + fit.gain:.4g} {shifted}"
        return Cause("wrong_scale", text.strip())
    if shifted and not fit.gain_is_clear:
        return Cause("wrong_offset", f"every value is off by {shifted}, as from a wrong zero point")
    return None


def wrong_scales(array: DumpedArray) -> Cause | None:
    """A factor for each row or each column."""
    inner = _inner(array)
    truth, seen = (np.where(inner, widen(x), 0) for x in (array.tolerance.truth, array.values))
    for word, axis in (("row", 2), ("column", 1)):
        products, squares = ((x * truth).sum(axis, keepdims=True) for x in (seen, truth))
        factors = np.divide(products, squares, out=np.ones_like(squares), where=squares > 0)
        left = seen - factors * truth
        fits = (abs(left) <= (1 + factors) / 2 + 4 * array.tolerance.sigma).all()
        explains = np.linalg.norm(left) < np.linalg.norm(seen - truth) / 2
        if fits and explains and factors.min() > 0 and truth.shape[axis] >= _LEAST_VALUES:
            return Cause(
                "wrong_scale",
                f"each {word} is the reference's times a factor of its own, from "
                f"{factors.min():.4g} to {factors.max():.4g}",
            )
    return None
