"""What `predict` returns, and the parts of its report that `calibrate` shares."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.cells import set_cell_size

from npu_model.reports import Report, Section, columns_of, counted, first_items, first_rows, wrapped
from npu_model.sim.timing.estimate import pipe_text
from npu_model.timings.measurement import Measurement
from npu_model.timings.programs import by_launch, median_of

_LAUNCHES_SHOWN, _OPS_SHOWN, _REASONS_SHOWN = 10, 5, 4
_LONGEST_NAME = 24
# For each word of a row's `caveat`: its mark in the table, and what that means.
_MARKS = {
    "uncalibrated": ("*", "uncalibrated: no such kernel was timed on this chip to fit the model."),
    "what-if": ("+", "a what-if: the modelled program is a port of a kernel for another chip."),
}


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A row's modelled time, or None and the reason. `pipes_us` has the pipes that it measured."""

    row: Measurement
    time_us: float | None = None
    range: tuple[float, float] | None = None
    launch_us: float | None = None
    pipes_us: dict[str, float] = dataclasses.field(default_factory=dict)
    caveat: str = ""
    reason: str = ""
    assumed: str = ""  # of the chip

    @property
    def ratio(self) -> float | None:
        """Predicted over measured."""
        return self.time_us / self.row.time_us if self.time_us and self.row.time_us else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.row.id,
            "op": self.row.op,
            "predicted_us": self.time_us,
            "measured_us": self.row.time_us,
            "range": self.range,
            "launch_us": self.launch_us,
            "pipes": {
                pipe: {"predicted_us": time, "measured_us": self.row.pipes_us[pipe]}
                for pipe, time in self.pipes_us.items()
            },
            "caveat": self.caveat or None,
            "reason": self.reason or None,
        }


@dataclasses.dataclass(frozen=True, repr=False)
class Predictions(Report):
    rows: tuple[Prediction, ...]

    @property
    def ratios_by_op(self) -> dict[str, list[float]]:
        ratios: dict[str, list[float]] = {}
        for each in self.rows:
            for op in (each.row.op, "all") if each.ratio else ():
                ratios.setdefault(op, []).append(each.ratio or 0)
        return dict(sorted(ratios.items(), key=lambda item: item[0] == "all"))

    @property
    def modelled_share(self) -> float | None:
        """The share of the measured time that is in modelled rows; None if no row has a time."""
        total = sum(each.row.time_us or 0 for each in self.rows)
        return 1 - sum(self._unmodelled_us().values()) / total if total else None

    def _unmodelled_us(self) -> dict[str, float]:
        times: dict[str, float] = collections.defaultdict(float)
        for each in self.rows:
            if each.time_us is None and each.row.time_us:
                times[each.row.op] += each.row.time_us
        return dict(sorted(times.items(), key=lambda item: -item[1]))

    def to_dict(self) -> dict[str, Any]:
        errors = {
            op: {
                "rows": len(ratios),
                **dict(zip(("median", "p90", "worst"), errors_of(ratios), strict=True)),
            }
            for op, ratios in self.ratios_by_op.items()
        }
        return {
            "rows": [each.to_dict() for each in self.rows],
            "relative_errors": errors,
            "modelled_share": self.modelled_share,
            "unmodelled_us": self._unmodelled_us(),
        }

    def sections(self, full: bool = False) -> list[Section]:
        """The answer, then the tables: every row if `full`, and else what fits a screen."""
        return _sections(self, full)


class _Launch(NamedTuple):
    """The rows of one launch, which a profile repeats for every layer and step."""

    prediction: Prediction  # with the rows' median time
    runs: int


def _sections(result: Predictions, full: bool) -> list[Section]:
    first = {id(each.row): each for each in result.rows}
    launches = [
        _Launch(dataclasses.replace(first[id(rows[0])], row=median_of(rows)), len(rows))
        for rows in by_launch(each.row for each in result.rows)
    ]
    errors = [(op, str(len(x)), *error_text(x)) for op, x in result.ratios_by_op.items()]
    skipped = [(each.row, each.reason) for each in result.rows if each.reason]
    return [
        Section(_totals(result)),
        *_times([each for each in launches if each.prediction.range], full),
        Section(
            "Error by operator",
            ("op", "rows", "median", "90th percentile", "worst"),
            first_rows(errors if full else errors[:-1], None if full else _OPS_SHOWN),
        ),
        *reasons_list("Not modelled", skipped, full),
        *[_pipes(launches)] * full,
    ]


def _totals(result: Predictions) -> str:
    count = sum(each.time_us is not None for each in result.rows)
    text = f"Modelled {count:,} of {counted(len(result.rows), 'row')}."
    if both := [each for each in result.rows if each.ratio]:
        total = sum(each.row.time_us or 0 for each in result.rows)
        measured = sum(each.row.time_us or 0 for each in both)
        median, high, _ = error_text(result.ratios_by_op["all"])
        text += (
            f" They take {measured / total:.1%} of the measured time: {_us(measured)} us, against "
            f"{_us(sum(each.time_us or 0 for each in both))} us predicted."
            f" The median error is {median}, and 90% of the rows are within {high}."
        )
    assumed = dict.fromkeys(each.assumed for each in result.rows if each.assumed)
    return wrapped(text, *(f"The chip is the {chip}." for chip in assumed))


def _times(launches: Sequence[_Launch], full: bool) -> list[Section]:
    def total_us(each: _Launch) -> float:
        return each.runs * (each.prediction.row.time_us or each.prediction.time_us or 0)

    title = "Times in us"
    if not full and len(launches) > _LAUNCHES_SHOWN:
        title += f", for the {_LAUNCHES_SHOWN} of {len(launches):,} launches with the most time"
        launches = sorted(launches, key=total_us, reverse=True)[:_LAUNCHES_SHOWN]
    if any(each.runs > 1 for each in launches):
        title += ". Repeated launches show their median"
    words = [each.prediction.caveat.split(", ") for each in launches]
    rows = [
        (
            *(_name(each.row.id, full), each.row.op, f"{runs:,}", _us(each.time_us)),
            *[_us(each.launch_us)] * full,
            " to ".join(map(_us, each.range or ())),
            *(_us(each.row.time_us), f"{each.ratio:.2f}" if each.ratio else "-"),
            "".join(mark for word, (mark, _) in _MARKS.items() if word in own),
        )
        for (each, runs), own in zip(launches, words, strict=True)
    ]
    header = (
        "row",
        "op",
        "runs",
        "predicted",
        *["launch"] * full,
        "likely",
        "measured",
        "ratio",
        "",
    )
    keys = [" ".join(_MARKS[word]) for word in _MARKS if any(word in own for own in words)]
    return [Section(wrapped(title), header, rows), *[Section(wrapped(*keys))] * bool(keys)]


def _pipes(launches: Sequence[_Launch]) -> Section:
    rows = [
        (each.row.id, pipe_text(pipe), _us(time), _us(each.row.pipes_us[pipe]))
        for each, _ in launches
        for pipe, time in each.pipes_us.items()
    ]
    title = "Pipes in us. The measured time of a copy pipe or the scalar pipe includes its waiting"
    return Section(title, ("row", "pipe", "predicted", "measured"), rows)


def reasons_list(
    title: str, skipped: Sequence[tuple[Measurement, str]], full: bool
) -> list[Section]:
    """Rows that could not be used, grouped by reason, with the longest measured time first."""
    groups: dict[object, list[tuple[Measurement, str]]] = {}
    for row, reason in skipped:
        key = row.op, reason if full else re.sub(r"\d+", "", reason)
        groups.setdefault(key, []).append((row, reason))
    timed = [(sum(row.time_us or 0 for row, _ in group), group) for group in groups.values()]
    lines = [
        f"- {row.op or 'no op'} (row {_name(row.id, full)}{f' and {len(more):,} more' * bool(more)}"
        f"{f', {_us(time)} us' * bool(time)}): {reason}"
        for time, ((row, reason), *more) in sorted(timed, key=lambda each: -each[0])
    ]
    shown = first_items(lines, None if full else _REASONS_SHOWN)
    return [Section(wrapped(f"{title}:", *shown, indent="  "))] if lines else []


def _name(name: str, full: bool) -> str:
    """A profile's names can be long paths, which differ at their ends."""
    if full or columns_of(name) <= _LONGEST_NAME:
        return name
    return f"...{set_cell_size(name[::-1], _LONGEST_NAME - 3)[::-1].lstrip()}"


def _us(time: float | None) -> str:
    return "-" if time is None else f"{time:,.1f}"


def errors_of(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The median, the 90th percentile and the largest of `|ratio - 1|`."""
    median, high, worst = np.quantile(np.abs(np.array(ratios) - 1), [0.5, 0.9, 1]).tolist()
    return median, high, worst


def error_text(ratios: Sequence[float]) -> list[str]:
    return [f"{error:.1%}" for error in errors_of(ratios)]
