"""`calibrate`: a chip whose constants are fitted to timings, and how well they carry over."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from npu_model.chips import Chip, get_chip
from npu_model.chips.catalog import shipped
from npu_model.files import PathLike
from npu_model.progress import track
from npu_model.reports import Report, Section, counted, wrapped
from npu_model.sim.timing.ranges import Modelled, range_factors
from npu_model.timings.fitting import Surrogate, TimedRow, fit, fitted_names
from npu_model.timings.measurement import Measurement, chip_named
from npu_model.timings.own_kernels import Build, Kernels, builders_of
from npu_model.timings.prediction_report import error_text, errors_of, reasons_list
from npu_model.timings.programs import by_launch, median_of, modelled, rows_of

MAX_ROWS = 2000
_ROUNDS, _SETTLED = 5, 0.002
_FOLDS = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Calibration(Report):
    """A fit. The ratios are predicted over measured, one for each of `rows`.

    Attributes:
        start: The chip that it started from.
        chip: The fitted one.
        rows: The rows that it used.
        skipped: Each other row, with the reason.
        before: The ratios with the starting constants.
        after: Those with the fitted ones.
        left_out: Those with constants that were fitted without the row's source, or, if there is
            only one source, without a fifth of the rows.
        estimates: The left-out predictions themselves.
    """

    start: Chip
    chip: Chip
    rows: tuple[Measurement, ...]
    skipped: tuple[tuple[Measurement, str], ...]
    before: tuple[float, ...]
    after: tuple[float, ...]
    left_out: tuple[float, ...]
    estimates: tuple[Modelled, ...]

    @property
    def _errors(self) -> dict[str, tuple[float, ...]]:
        return {
            "before the fit": self.before,
            "after the fit": self.after,
            "when left out of the fit": self.left_out,
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "chip": self.chip.name,
            "constants": {name: self.chip[name] for name in fitted_names(self.start)},
            "rows": [
                {
                    "id": row.id,
                    "ratio_before": before,
                    "ratio_after": after,
                    "ratio_left_out": left_out,
                }
                for row, before, after, left_out in zip(
                    self.rows, *self._errors.values(), strict=True
                )
            ],
            "skipped": [{"id": row.id, "reason": reason} for row, reason in self.skipped],
        }

    def sections(self, full: bool = False) -> list[Section]:
        """The answer, then the tables. `full` adds the constants, and every row not used."""
        before, unseen = errors_of(self.before)[0], errors_of(self.left_out)[0]
        verdict = (
            "That is worse than before, so keep the chip as it was, or add more timings."
            if unseen > before
            else ""
        )
        answer = wrapped(
            f"The fitted {self.chip.name} has a median error of {unseen:.1%} on launches that were "
            f"left out of the fit. Before the fit, the error was {before:.1%}.",
            verdict,
        )
        errors = [(name, *error_text(ratios)) for name, ratios in self._errors.items()]
        title = f"Error on {counted(len(self.rows), 'distinct launch', 'distinct launches')}"
        constants = [
            (name, f"{self.start[name]:.4g}", f"{self.chip[name]:.4g}")
            for name in (fitted_names(self.start) if full else ())
        ]
        return [
            Section(answer),
            Section(title, ("", "median", "90th percentile", "worst"), errors),
            *reasons_list("Rows that were not used", self.skipped, full),
            Section(
                f"Constants of the {self.chip.name}", ("constant", "before", "fitted"), constants
            ),
        ]


def calibrate(
    chip: Chip | str,
    measurements: Iterable[Measurement] | PathLike,
    *,
    kernels: Kernels | None = None,
    l2: str | None = None,
) -> Chip:
    """`chip` with its launch and memory constants fitted to timings.

    Each constant is held near its present value, the more loosely the better the model fits. With
    20 rows or more, the chip's likely ranges are set from rows left out in turn.

    Args:
        chip: Where to start. Rows that name no chip are taken to be from it. Rows from other
            chips of its family are used too, with those chips' clocks and sizes.
        measurements: The path of a table, such as an `op_summary.csv`, or rows read from one.
            Rows of the same launch count as one, with their median time.
        kernels: Kernels of your own, each under the `op` of its rows.
        l2: "cold", "warm" or "in_model", in place of what each row says.

    Returns:
        The fitted chip. `npu_model.save_chip` keeps it.

    Raises:
        ValueError: If no row can be used, or there are over 2,000 different launches.
    """
    return calibration_of(chip, measurements, kernels=kernels, l2=l2).chip


def calibration_of(
    chip: Chip | str,
    measurements: Iterable[Measurement] | PathLike,
    *,
    kernels: Kernels | None = None,
    l2: str | None = None,
    fold_of: Callable[[Measurement], Hashable] = lambda row: row.source,
) -> Calibration:
    """`fold_of` says which rows are left out together."""
    start = get_chip(chip)
    cases, skipped = _cases(start, rows_of(measurements, l2), builders_of(kernels))
    constants = {name: start[name] for name in fitted_names(start)}
    before = ratios = _ratios(cases, constants)
    for _ in range(_ROUNDS):
        constants = fit(cases, start)
        surrogate = Surrogate(cases, list(constants))
        (expected,) = surrogate.times(np.array([list(constants.values())])) / surrogate.measured
        ratios = _ratios(cases, constants)
        if np.abs(np.array(ratios) / expected[: len(cases)] - 1).mean() < _SETTLED:
            break
    estimates = _left_out(cases, start, [fold_of(case.row) for case in cases])
    measured = [case.measured_us for case in cases]
    left_out = tuple(each.time_us / time for each, time in zip(estimates, measured, strict=True))
    constants |= range_factors(start, estimates, measured)
    fitted = start.with_fitted(constants, f"calibrate, on {len(cases)} timings")
    rows = tuple(case.row for case in cases)
    return Calibration(start, fitted, rows, tuple(skipped), before, ratios, left_out, estimates)


def _cases(
    chip: Chip, rows: Sequence[Measurement], builders: Mapping[str, Build]
) -> tuple[list[TimedRow], list[tuple[Measurement, str]]]:
    cases: list[TimedRow] = []
    skipped: list[tuple[Measurement, str]] = []
    for alike in track(by_launch(rows), "Building"):
        try:
            cases.append(_case(chip, median_of(alike), builders))
        except (ValueError, TypeError) as error:
            skipped += [(row, str(error)) for row in alike]
        if len(cases) > MAX_ROWS:
            raise ValueError(f"calibrate takes up to {MAX_ROWS:,} different launches; use fewer")
    if not cases:
        why = f"; row {skipped[0][0].id}: {skipped[0][1]}" if skipped else ""
        raise ValueError(f"none of the {len(rows)} rows can calibrate the {chip.name}{why}")
    return cases, skipped


def _case(chip: Chip, row: Measurement, builders: Mapping[str, Build]) -> TimedRow:
    if not row.time_us:
        raise ValueError(row.flaw or "it has no measured time")
    own = chip if not row.chip or shipped(row.chip) == shipped(chip.name) else chip_named(row.chip)
    if own.family != chip.family:
        raise ValueError(f"it is from the {own.family} family")
    return TimedRow(row, *modelled(row, own, builders))


def _ratios(cases: Sequence[TimedRow], constants: Mapping[str, float]) -> tuple[float, ...]:
    return tuple(case.time_us(constants) / case.measured_us for case in track(cases, "Timing"))


def _left_out(
    cases: Sequence[TimedRow], start: Chip, folds: Sequence[Hashable]
) -> tuple[Modelled, ...]:
    if len(set(folds)) == 1:
        folds = [number % _FOLDS for number in range(len(cases))]
    fits = {
        fold: fit([case for case, own in zip(cases, folds, strict=True) if own != fold], start)
        for fold in track(dict.fromkeys(folds), "Validating")
    }
    pairs = list(zip(cases, folds, strict=True))
    return tuple(
        Modelled(case.time_us(fits[fold]), case.scalar_share)
        for case, fold in track(pairs, "Timing")
    )
