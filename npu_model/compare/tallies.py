"""Gathers, in one pass, the sums, counts and maxima on which the vendor's standards rest."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from npu_model.compare.arrays import Floats, Values, blocks, float_info, round_to, same_value, widen


class Limits(NamedTuple):
    """The constants of ops-test-kit and cann-bench for one output type."""

    mixed_rtol: float
    mixed_atol: float
    mixed_cap: float
    threshold: float
    small_value: float
    small_error: float
    cancellation: float
    close: float


LIMITS = {
    "float16": Limits(2**-9, 2**-9, 0.1, 2**-10, 2**-11, 2**-16, 2**-5, 1e-3),
    "bfloat16": Limits(2**-6, 2**-6, 1.0, 2**-7, 2**-8, 2**-16, 2**-3, 1e-3),
    "float32": Limits(2**-10, 2**-16, 0.01, 2**-13, 2**-14, 2**-30, 2**-8, 1e-4),
}
# Both tools fall back on float32's.
LIMITS["float64"] = LIMITS["float32"]


class Spread:
    """The errors over one region. An empty region has none."""

    def __init__(self) -> None:
        self.count = 0
        self.mare = self.largest = self._relative = self._squares = 0.0

    def add(self, error: Floats, relative: Floats, region: Values) -> None:
        error, relative = error[region], relative[region]
        self.count += error.size
        self.mare = float(relative.max(initial=self.mare))
        self.largest = float(error.max(initial=self.largest))
        self._relative += float(relative.sum())
        self._squares += float(np.square(error).sum())

    @property
    def mere(self) -> float:
        return self._relative / max(self.count, 1)

    @property
    def rmse(self) -> float:
        return math.sqrt(self._squares / max(self.count, 1))


class Tally:
    """`sums` and `spreads` by name. A name that starts with "benchmark" is about that array."""

    def __init__(self, actual: Values, golden: Values, benchmark: Values | None) -> None:
        self.size, self.dtype = actual.size, actual.dtype
        self.limits = LIMITS[actual.dtype.name]
        self.has_benchmark = benchmark is not None
        self.sums: dict[str, float] = collections.defaultdict(float)
        self.spreads: dict[str, Spread] = collections.defaultdict(Spread)
        with np.errstate(all="ignore"):
            for block in blocks(actual, golden, *([] if benchmark is None else [benchmark])):
                a, g, *b = map(widen, block)
                self._add_pair(a, g)
                self._add_cann_bench(a, g, *b)
                if b:
                    self._add_cross_check(a, g, *b)

    def _sum(self, name: str, values: Any) -> None:
        self.sums[name] += float(values.sum())

    def _add_pair(self, a: Floats, g: Floats) -> None:
        limits, (error, relative) = self.limits, _errors(a, g)
        finite, same = np.isfinite(a) & np.isfinite(g), same_value(a, g)
        self.spreads["finite"].add(error, relative, finite)
        self._sum("non-finite", ~finite & ~same)
        for name, atol, rtol in (
            ("mixed", limits.mixed_atol, limits.mixed_rtol),
            ("close", 1e-8, limits.close),
            ("sample", 1e-9, 1e-6),
        ):
            self._sum(f"outside {name}", ~same & ~(finite & (error <= atol + rtol * abs(g))))
        for name, products in (("a g", a * g), ("a a", a * a), ("g g", g * g)):
            self._sum(name, products)

    def _add_cross_check(self, a: Floats, g: Floats, b: Floats) -> None:
        finite = np.isfinite(a) & np.isfinite(g) & np.isfinite(b)
        excused = same_value(a, b) | (~np.isfinite(g) & same_value(a, g))
        self._sum("unexcused", ~finite & ~excused)
        small = abs(g) < self.limits.small_value
        for who, values in (("", a), ("benchmark ", b)):
            error, relative = _errors(values, g)
            self.spreads[f"{who}large"].add(error, relative, finite & ~small)
            self._sum(f"{who}small", finite & small & (error > self.limits.small_error))

    def _add_cann_bench(self, a: Floats, g: Floats, b: Floats | None = None) -> None:
        limits, g = self.limits, round_to(g, self.dtype)
        both_infinite = np.isinf(a) & np.isinf(g)
        self._sum("rounded non-finite", (np.isnan(a) != np.isnan(g)) | (both_infinite & (a != g)))
        valid = ~(np.isnan(a) | np.isnan(g) | both_infinite)
        top = float(float_info(self.dtype).max)
        a, g = a.clip(-top, top), g.clip(-top, top)
        small = valid & (abs(g) < limits.small_value)
        cancelled = valid & ~small & (np.maximum(abs(a), abs(g)) < limits.cancellation)
        for who, values in (("", a), ("benchmark ", b)):
            if values is not None:
                error, relative = _errors(values, g)
                self.spreads[f"{who}rounded"].add(error, relative, valid)
                self.spreads[f"{who}normal"].add(error, relative, valid & ~small & ~cancelled)
                self._sum(f"{who}rounded small", small & (error > limits.small_error))
                self._sum(f"{who}cancelled", cancelled & (relative > 10 * limits.threshold))


def _errors(values: Floats, golden: Floats) -> tuple[Floats, Floats]:
    error = abs(values - golden)
    return error, error / (abs(golden) + 1e-7)
