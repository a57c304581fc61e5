"""The vendor's precision standards, each under its own name.

One pass over the arrays gathers the sums, counts and maxima that all the standards need.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from npu_model.compare.metrics import (
    Floats,
    Values,
    as_arrays,
    blocks,
    float_info,
    is_float,
    other_bits,
    round_to,
    same_value,
    widen,
)


class _Limits(NamedTuple):
    """The constants of ops-test-kit and cann-bench for one output type."""

    mixed_rtol: float
    mixed_atol: float
    mixed_cap: float
    threshold: float
    small_value: float
    small_error: float
    cancellation: float
    close: float


_LIMITS = {
    "float16": _Limits(2**-9, 2**-9, 0.1, 2**-10, 2**-11, 2**-16, 2**-5, 1e-3),
    "bfloat16": _Limits(2**-6, 2**-6, 1.0, 2**-7, 2**-8, 2**-16, 2**-3, 1e-3),
    "float32": _Limits(2**-10, 2**-16, 0.01, 2**-13, 2**-14, 2**-30, 2**-8, 1e-4),
}
# Both tools fall back on float32's.
_LIMITS["float64"] = _LIMITS["float32"]


class _Errors:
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


class _Statistics:
    """Sums, and errors by region, by name. Names that start with "benchmark" are that array's."""

    def __init__(self, actual: Values, golden: Values, benchmark: Values | None) -> None:
        self.size, self.dtype = actual.size, actual.dtype
        self.limits = _LIMITS[actual.dtype.name]
        self.has_benchmark = benchmark is not None
        self.sums: dict[str, float] = collections.defaultdict(float)
        self.errors: dict[str, _Errors] = collections.defaultdict(_Errors)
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
        limits, (error, relative) = self.limits, _abs_and_relative(a, g)
        finite, same = np.isfinite(a) & np.isfinite(g), same_value(a, g)
        self.errors["finite"].add(error, relative, finite)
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
            error, relative = _abs_and_relative(values, g)
            self.errors[f"{who}large"].add(error, relative, finite & ~small)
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
                error, relative = _abs_and_relative(values, g)
                self.errors[f"{who}rounded"].add(error, relative, valid)
                self.errors[f"{who}normal"].add(error, relative, valid & ~small & ~cancelled)
                self._sum(f"{who}rounded small", small & (error > limits.small_error))
                self._sum(f"{who}cancelled", cancelled & (relative > 10 * limits.threshold))


def _abs_and_relative(values: Floats, golden: Floats) -> tuple[Floats, Floats]:
    error = abs(values - golden)
    return error, error / (abs(golden) + 1e-7)


class Verdict(NamedTuple):
    """`passed` is None where the standard does not apply. `detail` has the figures or the cause."""

    passed: bool | None
    detail: str

    def __bool__(self) -> bool:
        return bool(self.passed)


def verdicts(
    actual: ArrayLike, golden: ArrayLike, *, benchmark: ArrayLike | None = None
) -> dict[str, Verdict]:
    """Each vendor standard's verdict, by name, with the constants for the type of `actual`.

    Args:
        actual: The kernel's output, in the type that it wrote.
        golden: The right answer, usually in a wider type.
        benchmark: A second implementation in the kernel's precision. `cross_check` needs it, and
            `cann_bench` uses it if given.

    Example:
        >>> import numpy as np
        >>> found = verdicts(np.zeros(4096, np.float16), np.full(4096, 1 / 4096))
        >>> found["mixed"].passed, found["stat_rel_err"].passed, found["cross_check_l1"].passed
        (True, False, None)
    """
    more = {} if benchmark is None else {"benchmark": benchmark}
    a, g, *b = as_arrays(actual=actual, golden=golden, **more)
    if a.dtype.name in _LIMITS and a.size:
        stats = _Statistics(a, g, b[0] if b else None)
        found = {name: judge(stats) for name, judge in _JUDGES.items()}
    else:
        cause = f"has no limits for {a.dtype}" if a.size else "there are no values"
        found = dict.fromkeys(_JUDGES, Verdict(None, cause))
    return found | {"binary": _binary(a, g)}


def default_standard(found: Mapping[str, Verdict]) -> list[str]:
    """The one that ops-test-kit applies unless told otherwise, or none if that does not apply."""
    return [name for name in ("mixed", "binary") if found[name].passed is not None][:1]


def _non_finite(count: float) -> Verdict:
    return Verdict(False, f"NaN or infinity disagrees in {count:,.0f} values")


def _mixed(stats: _Statistics) -> Verdict:
    if count := stats.sums["non-finite"]:
        return _non_finite(count)
    share = (stats.size - stats.sums["outside mixed"]) / stats.size
    largest, cap = stats.errors["finite"].largest, stats.limits.mixed_cap
    return Verdict(
        share >= 0.99 and largest <= cap,
        f"{share:.2%} within tolerance (needs 99%), largest error {largest:.3g} (limit {cap:g})",
    )


def _relative(errors: _Errors, threshold: float) -> Verdict:
    return Verdict(
        errors.mere < threshold and errors.mare < 10 * threshold,
        f"MERE {errors.mere:.3g} (limit {threshold:.3g}), "
        f"MARE {errors.mare:.3g} (limit {10 * threshold:.3g})",
    )


def _stat_rel_err(stats: _Statistics) -> Verdict:
    if count := stats.sums["non-finite"]:
        return _non_finite(count)
    return _relative(stats.errors["finite"], stats.limits.threshold)


def _ratios(stats: _Statistics, region: str, **limits: float) -> Verdict:
    ours, theirs = stats.errors[region], stats.errors[f"benchmark {region}"]
    if not math.isfinite(theirs.mare):
        return Verdict(False, "the benchmark is not finite")
    floor = stats.limits.small_value
    ratios = {name: getattr(ours, name) / max(getattr(theirs, name), floor) for name in limits}
    detail = ", ".join(f"{n.upper()} ratio {ratios[n]:.3g} (limit {limits[n]:g})" for n in limits)
    # Without this, a ratio under 1 would suggest that the output is better than the benchmark.
    if raised := [name.upper() for name in limits if getattr(theirs, name) < floor]:
        detail += f"; benchmark's {' and '.join(raised)} floored at {floor:.2g}"
    return Verdict(all(ratios[name] <= limit for name, limit in limits.items()), detail)


def _bad_counts(stats: _Statistics, region: str, words: str) -> Verdict:
    count, limit = stats.sums[region], 2 * max(stats.sums[f"benchmark {region}"], 1)
    return Verdict(count <= limit, f"{count:,.0f} bad {words} (limit {limit:,.0f})")


def _all_of(main: Verdict, *others: Verdict) -> Verdict:
    """The first part that fails, or else the main one."""
    return next((part for part in (main, *others) if not part.passed), main)


def _cross_check(mare: float, mean: float, stats: _Statistics) -> Verdict:
    if stats.dtype.name == "float64":
        return Verdict(None, "has no limits for float64")
    if not stats.has_benchmark:
        return Verdict(None, "needs a benchmark")
    if count := stats.sums["unexcused"]:
        return _non_finite(count)
    return _all_of(
        _ratios(stats, "large", mare=mare, mere=mean, rmse=mean),
        _bad_counts(stats, "small", "small values"),
    )


def _cann_bench(stats: _Statistics) -> Verdict:
    if count := stats.sums["rounded non-finite"]:
        return _non_finite(count)
    threshold, normal = stats.limits.threshold, stats.errors["normal"]
    if overall := _relative(stats.errors["rounded"], threshold):
        return overall
    if stats.has_benchmark:
        main = _relative(normal, threshold) or _ratios(stats, "normal", mare=5, mere=1.5)
    else:
        limit = 10 * threshold
        main = Verdict(normal.mare <= limit, f"MARE {normal.mare:.3g} (limit {limit:.3g})")
    return _all_of(
        main._replace(detail=f"normal values: {main.detail}"),
        _bad_counts(stats, "rounded small", "small values"),
        _bad_counts(stats, "cancelled", "cancelled values"),
    )


def _share_outside(stats: _Statistics, name: str, allowed: float) -> Verdict:
    share = stats.sums[f"outside {name}"] / stats.size
    return Verdict(share <= allowed, f"{share:.3%} outside tolerance (limit {allowed:.2%})")


def _matmul_sample(stats: _Statistics) -> Verdict:
    if stats.dtype.name != "float32":
        return Verdict(None, "is for float32")
    return _share_outside(stats, "sample", 1e-4)


def _cosine_of(stats: _Statistics) -> float:
    norms = math.sqrt(stats.sums["a a"]) * math.sqrt(stats.sums["g g"])
    return stats.sums["a g"] / norms if norms else math.nan


def _cosine(stats: _Statistics) -> Verdict:
    cosine = _cosine_of(stats)
    if math.isnan(cosine):
        return Verdict(False, "an array is all zeros or not finite, so there is no cosine")
    return Verdict(1 - cosine <= 0.01, f"cosine {cosine:.6f} (needs 0.99)")


def _msprobe(stats: _Statistics) -> Verdict:
    cosine, largest = _cosine_of(stats), stats.errors["finite"].largest
    if stats.sums["a a"] == stats.sums["g g"] == 0:
        cosine = 1.0
    if math.isnan(cosine):
        return Verdict(None, _cosine(stats).detail)
    failed = (cosine < 0.99 and largest > 0.001) or cosine < 0.9 or largest > 1
    return Verdict(not failed, f"Cosine {cosine:.6f}, MaxAbsErr {largest:.3g}")


def _binary(actual: Values, golden: Values) -> Verdict:
    if actual.dtype != golden.dtype and (is_float(actual.dtype) or is_float(golden.dtype)):
        return Verdict(None, f"needs a golden of type {actual.dtype}")
    count = sum(int(other_bits(*block).sum()) for block in blocks(actual, golden))
    return Verdict(count == 0, f"{count:,} values differ")


_JUDGES: dict[str, Callable[[_Statistics], Verdict]] = {
    "mixed": _mixed,
    "stat_rel_err": _stat_rel_err,
    "cross_check_l0": functools.partial(_cross_check, 10, 2),
    "cross_check_l1": functools.partial(_cross_check, 5, 1.5),
    "cross_check_l2": functools.partial(_cross_check, 2, 1.2),
    "close": lambda stats: _share_outside(stats, "close", stats.limits.close),
    "cosine": _cosine,
    "cann_bench": _cann_bench,
    "msprobe": _msprobe,
    "matmul_sample": _matmul_sample,
}
