"""`predict`: the model's time for each row of a table, beside the measured one."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from npu_model.chips import Chip, get_chip
from npu_model.chips.catalog import chip_text, part_names
from npu_model.files import PathLike
from npu_model.isa.types import PIPES
from npu_model.progress import track
from npu_model.sim.timing.costs import constants_of
from npu_model.sim.timing.ranges import Modelled
from npu_model.timings.measurement import Measurement
from npu_model.timings.own_kernels import Build, Kernels, builders_of
from npu_model.timings.prediction_report import Prediction, Predictions
from npu_model.timings.programs import launch_key, modelled, rows_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BAND = 1.25  # the plot shades ratios within this factor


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
