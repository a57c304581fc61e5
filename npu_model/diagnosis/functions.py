"""The error to expect of a plain function's results.

Nothing is known here about the function, or about how a kernel divides its work. So it is run in
float64 with a random error at every operation, and the scatter of those runs is the tolerance.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from npu_model.compare.metrics import is_float, round_to, same_value, ulp, widen
from npu_model.diagnosis.dumped import DumpedArray
from npu_model.diagnosis.groups import GroupTests
from npu_model.diagnosis.runs import Results, Runs, on_host
from npu_model.diagnosis.tolerance import (
    HUGE,
    VALUE_LIMIT,
    Deviation,
    Sample,
    Tolerance,
    span_maxima,
    span_means,
)
from npu_model.kernel import FunctionKernel
from npu_model.kernel.guide import Arrays, Values
from npu_model.precision.emulation.noisy import Noise, NoisyFunction
from npu_model.precision.functions import results_by_name

AS_WRITTEN = Noise()
EXACTLY = Noise(amplitude=0.0)
# The seeds that give each value's expected error, and those that set the limits of groups.
_SCATTER_SEEDS, _LIMIT_SEEDS = range(16), range(16, 24)
# Runs with errors this many times too large show which steps a correct result may jump to.
_AMPLIFIED = 5.0
# The second, longer search is made only if the first explains most of the jumps.
_SEARCHES = (16, 96)
# If one run is this many rms errors off, it has jumped, and that jump is the expected error.
_JUMP = 2.7
# Any value may be off by this share: four fp32 ulps.
_ALLOWANCE = 4 * 2.0**-23
# Runs with at most this many values are kept.
_SMALL = 2**17


@dataclasses.dataclass(eq=False)
class FunctionRuns(Runs):
    """Also gives runs with random errors, and keeps the tolerances that follow from them."""

    tolerances: dict[Any, "NoisyTolerance"] = dataclasses.field(default_factory=dict)
    _noisy: dict[Noise, Results] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def function(self) -> NoisyFunction:
        assert isinstance(self.kernel, FunctionKernel)
        return NoisyFunction(self.kernel.function, self.guide.inputs)

    def float64(self, inputs: Arrays) -> Results:
        return self.under(EXACTLY) if inputs is self.guide.inputs else super().float64(inputs)

    def under(self, noise: Noise) -> Results:
        if (results := self._noisy.get(noise)) is None:
            results = on_host(results_by_name(self.function(noise)))
            if sum(x.size for x in results.values()) <= _SMALL and noise.site < 0:
                self._noisy[noise] = results
        return results


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class NoisyTolerance(Tolerance):
    """Judges each value by its own expected error, and then the groups of values.

    Attributes:
        shape: The array's own.
        written: The function's result with every operation rounded as it is written.
        run: Gives the array under a `Noise`, in the layout of rows.
        noise: The errors that are allowed.
        function: For its properties.
        integers: Whether the array holds integers.
    """

    shape: tuple[int, ...]
    written: Values
    run: Callable[[Noise], Values]
    noise: Noise
    function: NoisyFunction
    integers: bool
    _ranges: dict[int, tuple[Values, Values]] = dataclasses.field(default_factory=dict)

    def _runs(self, seeds: range, **changes: Any) -> Iterator[Values]:
        for seed in seeds:
            yield self.in_range(self.run(self.noise._replace(seed=seed, **changes)))

    @functools.cached_property
    def sigma(self) -> Values:
        squares, largest = np.zeros((2, *self.truth.shape))
        for values in self._runs(_SCATTER_SEEDS):
            square = np.nan_to_num(np.square(values - self.truth))
            squares, largest = squares + square / len(_SCATTER_SEEDS), np.maximum(largest, square)
        if self.function.has_jumps:
            squares = np.where(largest > _JUMP**2 * squares, largest, squares)
        if self.integers:
            return np.asarray(np.sqrt(squares + 1 / 12))
        # An equivalent formula may cancel where this one does not. Masks such as -1e30 would
        # swamp their span, so its typical size is a mean of logarithms.
        size = np.where(self.live & np.isfinite(self.own.truth), abs(self.truth), 0)
        least = 2.0**-24 * np.minimum(np.sqrt(span_means(size**2)), _typical(size))
        sigma: Values = np.fmax(np.sqrt(squares + least**2), self.rounding_of(self.truth))
        return sigma

    @functools.cached_property
    def _groups(self) -> GroupTests:
        def errors(values: Values) -> Values:
            stored = values if self.integers else round_to(values, self.dtype)
            return np.where(np.isnan(values), 0, self.errors(stored, self.truth, self.sigma))

        # Real rounding has biases that random errors lack, as when 1 + x loses a tiny x.
        written = errors(self.written)
        written = np.where(abs(written) > VALUE_LIMIT, 0, written)
        correct = (x for part in ([written], map(errors, self._runs(_LIMIT_SEEDS))) for x in part)
        return GroupTests(self.shape, self.truth, self.numbers, correct)

    def _range(self, runs: int) -> tuple[Values, Values]:
        """The lowest and the highest that each value is in runs with amplified errors."""
        if runs not in self._ranges:
            low = high = self.truth
            for values in self._runs(range(runs), amplitude=_AMPLIFIED, reorders=True):
                low, high = np.fmin(low, values), np.fmax(high, values)
            slack = 0 if self.integers else ulp(np.fmax(-low, high), self.dtype) + self.allowance
            self._ranges[runs] = low - slack, high + slack
        return self._ranges[runs]

    def _unreachable(self, observed: Values, far: Values) -> Values:
        """Those of the `far` values that no jump explains."""
        left = far
        for runs in _SEARCHES if self.function.has_jumps else ():
            if not left.any() or (left is not far and left.sum() > 8 + far.sum() / 4):
                break
            low, high = self._range(runs)
            left = far & ~((low <= observed) & (observed <= high))
        if self.integers and self.function.has_ties and not _repeated(self.truth).any():
            # Equal keys may change places, but each of their indices must still come once.
            left = left | (far & _repeated(observed))
        return left

    def deviation(self, observed: Values, excused: Values | bool = False) -> Deviation:
        errors = self.errors(observed, self.truth, self.sigma)
        # The function may overflow or underflow as it is written, and so may a kernel.
        as_written = same_value(observed, self.written)
        far = errors != 0 if self.integers else abs(errors) > VALUE_LIMIT
        wrong = self._unreachable(self.in_range(observed), far & ~as_written)
        if self.integers:
            steps = np.fmin(abs(observed - self.truth), HUGE)
            errors = np.where(wrong, np.copysign(VALUE_LIMIT * (1 + steps), errors), errors)
            # Single steps stay, since the groups show whether there are too many of them.
            far &= (steps > 1) | self.function.has_ties
        errors = np.where(far & ~wrong, 0, errors)
        # A cast that saturates turns NaN into 0.
        hidden = self.judged & np.isnan(self.truth) & np.isfinite(observed) & (observed != 0)
        errors = np.where(hidden & ~as_written, HUGE, errors)
        by_value = abs(errors) / VALUE_LIMIT
        by_group = self._groups.scores(np.where(by_value > 1, 0, errors))
        return Deviation(errors, span_maxima(np.maximum(by_value, by_group)))


def _typical(size: Values) -> Values:
    """A size that the smaller nonzero values of each span come near, but for a factor of 2^16."""
    logs = np.log2(size, out=np.zeros_like(size), where=size > 0)
    typical: Values = 2.0 ** (16 + span_means(logs) / np.maximum(span_means(size > 0), 1e-9))
    return typical


def _repeated(rows: Values) -> Values:
    """The values that occur more than once in their row."""
    order = np.argsort(rows, axis=2)
    same = np.diff(np.take_along_axis(rows, order, 2)) == 0
    edge = np.zeros((*rows.shape[:2], 1), bool)
    twice = np.concatenate([same, edge], 2) | np.concatenate([edge, same], 2)
    repeated: Values = np.take_along_axis(twice, np.argsort(order, axis=2), 2)
    return repeated


@dataclasses.dataclass(eq=False)
class FunctionArray(DumpedArray):
    """A dump of one of a plain function's results."""

    runs: FunctionRuns

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if not is_float(self.reference.dtype):
            return np.dtype(np.float64)
        narrow = self.stored.itemsize == 2
        return self.stored.dtype if narrow else self.reference.dtype

    @functools.cached_property
    def own_tolerance(self) -> Tolerance:
        return self.tolerance_under(AS_WRITTEN)

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        return self.own_tolerance

    @functools.cached_property
    def _saturated(self) -> Values | bool:
        return False

    def tolerance_under(self, noise: Noise) -> NoisyTolerance:
        runs, name, shape = self.runs, self.name, self.stored.shape
        key = name, noise, self.dtype, self.resolution, np.packbits(self.judged).tobytes()
        if key not in runs.tolerances:
            truth = widen(self.rows(runs.of("truth")[name]))
            integers = not is_float(self.reference.dtype)
            allowance = np.nan_to_num(abs(truth), posinf=0) * (0 if integers else _ALLOWANCE)
            runs.tolerances[key] = NoisyTolerance(
                Sample(truth, truth, 1.0),
                self.dtype,
                self.rows(self.judged),
                1.0,
                allowance=allowance + self.resolution,
                shape=shape,
                written=self.wide_rows(self.reference),
                run=lambda each: widen(runs.under(each)[name]).reshape(truth.shape),
                noise=noise,
                function=runs.function,
                integers=integers,
            )
        return runs.tolerances[key]
