"""`predict`: the model's time for each row of a table, beside the measured one."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from npu_model.chips import Chip, get_chip
from npu_model.chips.catalog import chip_text, part_names
from npu_model.files import PathLike
from npu_model.isa.types import PIPES
from npu_model.progress import track
from npu_model.reports import Report, Section
from npu_model.sim.timing.costs import constants_of
from npu_model.sim.timing.estimate import pipe_text
from npu_model.sim.timing.ranges import CAVEATS, Modelled
from npu_model.timings.measurement import Measurement
from npu_model.timings.own_kernels import Build, Kernels, builders_of
from npu_model.timings.programs import (
    by_launch,
    launch_key,
    median_of,
    modelled,
    rows_of,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADER = ("row", "op", "predicted", "of it, launch", "likely range", "measured", "ratio", "model")

_OPS_SHOWN = 10
_BAND = 1.25  # the plot shades ratios within this factor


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

    def sections(self) -> list[Section]:
        launches = self._by_launch()
        times = [
            (
                *(label, each.row.op, _us(each.time_us), _us(each.launch_us)),
                " to ".join(map(_us, each.range)),
                *(_us(each.row.time_us), f"{each.ratio:.2f}" if each.ratio else "-", each.caveat),
            )
            for label, each in launches
            if each.range
        ]
        pipes = [
            (label, pipe_text(pipe), _us(time), _us(each.row.pipes_us[pipe]))
            for label, each in launches
            for pipe, time in each.pipes_us.items()
        ]
        reasons = [(label, each.row.op, each.reason) for label, each in launches if each.reason]
        errors = [(op, str(len(x)), *error_text(x)) for op, x in self.ratios_by_op.items()]
        caveats = {word for each in self.rows for word in each.caveat.split(", ")}
        assumed = dict.fromkeys(each.assumed for each in self.rows if each.assumed)
        return [
            Section("Times in us", _HEADER, times),
            *(Section(f"{word}: {CAVEATS[word]}.") for word in CAVEATS if word in caveats),
            *(Section(f"The chip is the {text}.") for text in assumed),
            Section(
                "Pipes in us. A measured copy or scalar pipe includes its waiting",
                ("row", "pipe", "predicted", "measured"),
                pipes,
            ),
            Section("Not modelled", ("row", "op", "reason"), reasons),
            Section("Error, as |ratio - 1|", ("op", "rows", "median", "90th", "worst"), errors),
            *self._totals(),
        ]

    def _totals(self) -> list[Section]:
        count = sum(each.time_us is not None for each in self.rows)
        text = f"Modelled {count} of {len(self.rows)} rows."
        if not (total := sum(each.row.time_us or 0 for each in self.rows)):
            return [Section(text)]
        both = [(each.row.time_us or 0, each.time_us or 0) for each in self.rows if each.ratio]
        measured, predicted = (sum(pair[side] for pair in both) for side in (0, 1))
        rest = [(op, _us(x), f"{x / total:.1%}") for op, x in self._unmodelled_us().items()]
        return [
            Section(
                "The longest of what is not modelled", ("op", "us", "share"), rest[:_OPS_SHOWN]
            ),
            Section(
                f"{text} They take {measured / total:.1%} of the measured time: "
                f"{_us(measured)} us, against {_us(predicted)} predicted."
            ),
        ]

    def _by_launch(self) -> list[tuple[str, Prediction]]:
        """A profile repeats each launch for every layer and step; the tables show it once."""
        first = {id(each.row): each for each in self.rows}
        return [
            (
                rows[0].id + (f" (median of {len(rows)})" if len(rows) > 1 else ""),
                dataclasses.replace(first[id(rows[0])], row=median_of(rows)),
            )
            for rows in by_launch(each.row for each in self.rows)
        ]


def predict(
    measurements: Iterable[Measurement] | PathLike,
    *,
    chip: Chip | str | None = None,
    kernels: Kernels | None = None,
    l2: str | None = None,
) -> Predictions:
    """Models each row of a table. One that cannot be modelled keeps its place, with the reason.

    Args:
        measurements: The path of a table, or rows read from one. Times may be missing.
        chip: The chip for every row; None for the one that each row names.
        kernels: Kernels of your own, each under the `op` of its rows.
        l2: "cold", "warm" or "in_model", in place of what each row says.
    """
    chip, known, builders = None if chip is None else get_chip(chip), {}, builders_of(kernels)
    predictions = []
    for row in track(rows_of(measurements, l2), "Predicting"):
        key = launch_key(row)
        if key not in known:
            try:
                known[key] = _predicted(row, chip, builders)
            except (ValueError, TypeError) as error:
                known[key] = Prediction(row, reason=str(error))
        predictions.append(dataclasses.replace(known[key], row=row))
    return Predictions(tuple(predictions))


def _predicted(row: Measurement, chip: Chip | None, builders: Mapping[str, Build]) -> Prediction:
    chip, parts = modelled(row, chip, builders)
    pipes, constants = tuple(pipe for pipe in PIPES if pipe in row.pipes_us), constants_of(chip)
    runs = [part.run(chip, pipes) for part in parts]
    times = [
        [run.time_us, run.launch_us, *(run.at_work(pipe).time_us(constants) for pipe in pipes)]
        for run in runs
    ]
    time_us, launch_us, *by_pipe = np.dot([part.weight for part in parts], times).tolist()
    result = Modelled(time_us, runs[-1].scalar_share)
    return Prediction(
        row,
        time_us,
        result.likely_range(chip),
        launch_us,
        dict(zip(pipes, by_pipe, strict=True)),
        result.caveat(chip, what_if=parts[-1].program.what_if),
        assumed=chip_text(get_chip(chip.name)) if chip.name in part_names() else "",
    )


def _us(time: float | None) -> str:
    return "-" if time is None else f"{time:,.1f}"


def errors_of(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The median, the 90th percentile and the largest of `|ratio - 1|`."""
    median, high, worst = np.quantile(np.abs(np.array(ratios) - 1), [0.5, 0.9, 1]).tolist()
    return median, high, worst


def error_text(ratios: Sequence[float]) -> list[str]:
    return [f"{error:.1%}" for error in errors_of(ratios)]


def save_predictions(predictions: Predictions, path: PathLike) -> None:
    """Draws predicted against measured times."""
    from npu_model.plots import save_figure

    save_figure(lambda: _drawn(predictions), path)


def _drawn(predictions: Predictions) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6.5), layout="constrained")
    axes, pairs = figure.subplots(), [each for each in predictions.rows if each.ratio]
    axes.set(xlabel="measured, us", ylabel="predicted, us", title="The model against timings")
    if not pairs:
        axes.text(0.5, 0.5, "No row has both a measured and a predicted time.", ha="center")
        return figure
    times = np.array([(each.row.time_us, each.time_us) for each in pairs], np.float64)
    ends, ops = np.array([times.min() / 2, times.max() * 2]), np.array([x.row.op for x in pairs])
    axes.fill_between(ends, ends / _BAND, ends * _BAND, color="0.9", label="within a quarter")
    axes.loglog(ends, ends, color="0.5", linewidth=0.8)
    for op in dict.fromkeys(ops.tolist()):
        axes.scatter(times[ops == op, 0], times[ops == op, 1], s=14, label=op)
    # Pictures are drawn with TeX off, which the default labels of a log axis need.
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.10g}")
        axis.set_minor_formatter("")
    axes.legend()
    return figure
