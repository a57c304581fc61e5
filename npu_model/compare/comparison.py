"""`report`: how far an array is from its golden, in ulps and by each vendor standard."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from npu_model.compare.metrics import (
    Values,
    as_arrays,
    blocks,
    index_of,
    nrmse,
    other_bits,
    round_to,
    same_value,
    ulp,
    widen,
)
from npu_model.compare.standards import Verdict, default_standard, verdicts
from npu_model.reports import Report, Section

_ULP_BOUNDS = (0.5, 1, 2, 4, 16, 256)
_WORDS = {True: "pass", False: "FAIL", None: "n/a"}


class Element(NamedTuple):
    """The two arrays' values at one index."""

    at: tuple[int, ...]
    actual: float
    golden: float

    def __str__(self) -> str:
        return f"{list(self.at)}: {self.actual:.9g} for {self.golden:.9g}"


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Comparison(Report):
    """The error of an array. An ulp is the spacing of the array's type at the golden value.

    Attributes:
        shape: The shape of both arrays.
        dtype: The name of the array's type.
        golden_dtype: The name of the golden's type.
        differing: How many values are not the golden rounded once to the array's type.
        non_finite: How many of those have a NaN or an infinity on either side. The means and
            maxima leave out all such places, and are NaN if that leaves nothing.
        nrmse: `rms(actual - golden) / rms(golden)`.
        max_abs_error: The largest `abs(actual - golden)`.
        max_ulp: The largest error in ulps.
        mean_ulp: The mean error in ulps.
        within_ulp: For each bound in ulps, the share of values within it.
        worst_ulp: Where `max_ulp` is, or the first of `non_finite`. None if there is no error.
        worst_abs: Where `max_abs_error` is.
        standards: Each vendor standard's verdict, by name.
    """

    shape: tuple[int, ...]
    dtype: str
    golden_dtype: str
    differing: int
    non_finite: int
    nrmse: float
    max_abs_error: float
    max_ulp: float
    mean_ulp: float
    within_ulp: dict[float, float]
    worst_ulp: Element | None
    worst_abs: Element | None
    standards: dict[str, Verdict]
    _all_standards: bool = False

    def with_all_standards(self) -> "Comparison":
        """The same comparison, which prints every vendor standard and not only the default."""
        return dataclasses.replace(self, _all_standards=True)

    def sections(self) -> list[Section]:
        verdict = [
            Section(f"{'Passes' if self.standards[name].passed else 'Fails'} {name}.")
            for name in default_standard(self.standards)
        ]
        return [*verdict, *self._details(list(self.standards) * self._all_standards)]

    def _details(self, standards: Sequence[str]) -> list[Section]:
        """The errors, and the verdicts of these standards or else of the default one."""
        size = math.prod(self.shape)
        lines = [
            f"{self.dtype} {list(self.shape)} against a {self.golden_dtype} golden",
            f"Not the correctly rounded value: {self.differing:,} of {size:,}",
            f"NRMSE {self.nrmse:.3g}; mean error {self.mean_ulp:.3g} ulp",
        ]
        if self.non_finite:
            lines.append(f"Wrong NaN or infinity: {self.non_finite:,}, first at {self.worst_ulp}")
        elif self.worst_ulp:
            lines.append(f"Most ulps: {self.max_ulp:.3g} at {self.worst_ulp}")
        if self.worst_abs:
            lines.append(f"Largest error: {self.max_abs_error:.3g} at {self.worst_abs}")
        shares = [
            (f"{bound:g}", f"{round(share * size):,}", f"{share:.2%}")
            for bound, share in self.within_ulp.items()
        ]
        rows = [
            (name, _WORDS[self.standards[name].passed], self.standards[name].detail)
            for name in standards or default_standard(self.standards) or self.standards
        ]
        return [
            Section("\n".join(lines)),
            Section("Error in ulps", ("at most", "values", "share"), shares),
            Section("Vendor standards", ("name", "verdict", "why"), rows, wraps=True),
        ]

    def to_dict(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if not name.startswith("_")} | {
            "within_ulp": {f"{bound:g}": share for bound, share in self.within_ulp.items()},
            "worst_ulp": self.worst_ulp and self.worst_ulp._asdict(),
            "worst_abs": self.worst_abs and self.worst_abs._asdict(),
            "standards": {name: verdict._asdict() for name, verdict in self.standards.items()},
        }


def report(
    actual: ArrayLike, golden: ArrayLike, *, benchmark: ArrayLike | None = None
) -> Comparison:
    """Error statistics in ulps, the worst elements, and each vendor standard's verdict.

    NaN equals NaN, and an infinity equals any golden that rounds to it. Empty arrays have no error.

    Args:
        actual: The kernel's output, in the type that it wrote.
        golden: The right answer, of the same shape and usually of a wider type.
        benchmark: A second implementation in the kernel's precision. The `cross_check` standards
            need it, and `cann_bench` uses it if given.

    Example:
        >>> found = report(np.float16([1, 2.004]), [1.0, 2.0])
        >>> found.max_ulp, found.worst_ulp.at, found.standards["mixed"].passed
        (2.0, (1,), True)
    """
    a, g = as_arrays(actual=actual, golden=golden)
    scan = _Scan()
    for block in blocks(a, g):
        scan.add(*block)

    def element(flat_index: int | None) -> Element | None:
        if flat_index is None:
            return None
        at = index_of(flat_index, a.shape)
        return Element(at, float(a[at]), float(g[at]))

    shares = scan.within / a.size if a.size else np.ones(len(_ULP_BOUNDS))
    figures: dict[str, Any] = {
        "nrmse": scan.nrmse(a, g),
        "max_abs_error": scan.largest.value,
        "max_ulp": scan.most_ulps.value,
        "mean_ulp": scan.ulp_sum / max(scan.finite, 1),
    }
    if scan.non_finite and not scan.finite:
        # Zeros would read as a perfect result.
        figures = dict.fromkeys(figures, math.nan)
    return Comparison(
        shape=a.shape,
        dtype=a.dtype.name,
        golden_dtype=g.dtype.name,
        differing=scan.differing,
        non_finite=scan.non_finite,
        **figures,
        within_ulp=dict(zip(_ULP_BOUNDS, shares.tolist(), strict=True)),
        worst_ulp=element(scan.first_non_finite.at if scan.non_finite else scan.most_ulps.at),
        worst_abs=element(scan.largest.at),
        standards=verdicts(a, g, benchmark=benchmark),
    )


@dataclasses.dataclass
class _Peak:
    """The largest value seen so far, and its flat index."""

    value: float = 0.0
    at: int | None = None

    def add(self, values: Values, start: int) -> None:
        if values[top := int(values.argmax())] > self.value:
            self.value, self.at = float(values[top]), start + top


class _Scan:
    """Gathers a report's statistics block by block."""

    def __init__(self) -> None:
        self.seen = self.finite = self.differing = self.non_finite = 0
        self.ulp_sum = 0.0
        self.within = np.zeros(len(_ULP_BOUNDS), np.int64)
        self.largest, self.most_ulps, self.first_non_finite = _Peak(), _Peak(), _Peak()

    def add(self, actual: Values, golden: Values) -> None:
        a, g = widen(actual), widen(golden)
        rounded = round_to(g, actual.dtype)
        finite = np.isfinite(a) & np.isfinite(g)
        wrong = ~finite & ~same_value(a, rounded)
        with np.errstate(all="ignore"):
            error = np.where(finite, abs(a - g), 0)
            ulps = error / ulp(g, actual.dtype)
        # Past 2^53, float64 cannot tell two integers apart.
        expected = golden if golden.dtype == actual.dtype else rounded
        self.differing += int(other_bits(actual, expected).sum())
        self.non_finite += int(wrong.sum())
        self.finite += int(finite.sum())
        self.ulp_sum += float(ulps.sum())
        self.within += [np.count_nonzero((ulps <= bound) & ~wrong) for bound in _ULP_BOUNDS]
        self.largest.add(error, self.seen)
        self.most_ulps.add(ulps, self.seen)
        self.first_non_finite.add(wrong, self.seen)
        self.seen += a.size

    def nrmse(self, actual: Values, golden: Values) -> float:
        if self.finite == self.seen:
            return nrmse(actual, golden)
        finite = np.isfinite(actual) & np.isfinite(golden)
        return nrmse(actual[finite], golden[finite])
