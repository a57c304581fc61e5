"""Draws a core's pipes and its UB over time."""

import os
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from npu_model.files import atomic_writer, require_writable
from npu_model.sim.clocks import DONE, ISSUED, LEFT
from npu_model.sim.estimate import Estimate
from npu_model.sim.timing import Timeline, Timer
from npu_model.sim.trace import stage_spans
from npu_model.tile import Program, isa
from npu_model.tile.expansion import Floats, ragged_range
from npu_model.tile.index import Ints
from npu_model.tile.table import core_name
from npu_model.tile.tree import OPERANDS

FORMATS = ("png", "svg", "pdf")

_TIME_BINS, _ADDRESS_BINS = 1600, 600
_ROWS_DRAWN_WHOLE = 1_000_000
_LEAST_ROWS_SHOWN, _MOST_ROWS_SHOWN = 2000, 400_000
_EMPTY = -1

Grid = npt.NDArray[np.int64]


def picture_format(path: str | os.PathLike[str]) -> str:
    require_writable(path)
    if (suffix := Path(path).suffix.lower().lstrip(".")) not in FORMATS:
        raise ValueError(f"a plot's file must end in .{', .'.join(FORMATS)}; got {path}")
    return suffix


def save_plot(estimate: Estimate, path: str | os.PathLike[str]) -> None:
    suffix = picture_format(path)
    # Names of stages and buffers are the user's text, not TeX.
    with matplotlib.rc_context({"text.parse_math": False}), atomic_writer(path) as file:
        draw(estimate).savefig(file, format=suffix, dpi=110)


def draw(estimate: Estimate) -> Figure:
    """The slowest core's first pass through its stages: pipes above, UB below."""
    program = estimate.program
    figure = Figure(figsize=(15, 9), layout="constrained")
    title = f"{program.name} on the {estimate.chip.name}: {estimate.time_us:,.1f} us"
    figure.suptitle(f"{title} ({estimate.caveat})")
    if not estimate.core_time_us:
        figure.text(0.5, 0.5, "The program has no instructions.", ha="center")
        return figure
    group = max(estimate.core_time_us, key=estimate.core_time_us.__getitem__)
    cluster = next(groups for groups in program.clusters if group in groups)
    whole = program.size(program.whole, cluster) <= _ROWS_DRAWN_WHOLE
    canvas = _Canvas(Timer(program, estimate.chip, extend_loops=not whole).timeline(cluster), group)
    pipes, memory = figure.subplots(2, sharex=True, height_ratios=(1, 2.2))
    end_us = canvas.end / estimate.chip.clock_mhz
    colours = _colours(len(program.stages))
    for axes, (grid, labels, edges) in ((pipes, canvas.pipes()), (memory, canvas.ub_map())):
        _show(axes, grid, labels, edges, colours, end_us)
        for begin, cycles in canvas.skipped():
            begin_us, stop_us = (c / estimate.chip.clock_mhz for c in (begin, begin + cycles))
            axes.axvspan(begin_us, stop_us, facecolor="none", edgecolor="0.7", hatch="//", lw=0)
        axes.set_xlim(0, end_us)
    note = "" if whole else "; hatched spans repeat what precedes them"
    pipes.set_title(
        f"Busy pipes in the first {end_us:,.1f} us of the slowest core{note}", loc="left"
    )
    memory.set_title(
        "UB: data from its write to its last read, by the stage that wrote it", loc="left"
    )
    memory.set_xlabel("modelled time after launch (us)")
    handles = [Patch(color=colours(n), label=s or "-") for n, s in enumerate(program.stages)]
    figure.legend(handles=handles, title="stage", loc="outside right center")
    return figure


def _colours(count: int) -> ListedColormap:
    # Strong shades first, so that neighbouring stages differ in hue.
    order = [*range(0, 20, 2), *range(1, 20, 2)]
    palette = matplotlib.colormaps["tab20"]
    return ListedColormap([palette(order[n % len(order)]) for n in range(max(count, 1))])


def _show(
    axes: Axes, grid: Grid, labels: list[str], edges: Floats, colours: ListedColormap, end_us: float
) -> None:
    axes.imshow(
        np.ma.masked_equal(grid, _EMPTY),
        cmap=colours,
        vmin=-0.5,
        vmax=colours.N - 0.5,
        aspect="auto",
        interpolation="nearest",
        extent=(0, end_us, len(grid), 0),
    )
    axes.set_yticks((edges[:-1] + edges[1:]) / 2, labels, fontsize=9)
    axes.hlines(edges, 0, end_us, color="0.35", linewidth=0.6)


class _Canvas:
    """Turns the first rows of one group into grids of stage numbers, time running across."""

    def __init__(self, timeline: Timeline, group: int) -> None:
        self._timeline, self._table = timeline, timeline.table
        self._program: Program = timeline.table.program
        rows = np.flatnonzero(self._table.group == group)
        self._rows = self._first_pass(rows)[:_MOST_ROWS_SHOWN]
        self.end = max(float(timeline.time(DONE)[self._rows].max()), 1.0)
        stages = {stage: number for number, stage in enumerate(self._program.stages)}
        self._stage = self._table.static(lambda site: stages.get(site.stage, _EMPTY), int)

    def _first_pass(self, rows: Ints) -> Ints:
        spans = [part for part, *_ in stage_spans(self._timeline, rows)]
        stages = [self._table.site_at(part[0]).stage for part in spans]
        for part, stage in zip(spans, stages, strict=True):
            if stage == self._program.stages[0] and part[0] - rows[0] >= _LEAST_ROWS_SHOWN:
                return rows[rows < part[0]]
        return rows

    def _bins(self, cycles: Floats) -> Ints:
        bins: Ints = np.clip(cycles / self.end * _TIME_BINS, 0, _TIME_BINS - 1).astype(np.int64)
        return bins

    def skipped(self) -> list[tuple[float, float]]:
        skips = self._timeline.skips
        shown = np.isin(skips.ends - 1, self._rows) & (skips.cycles > self.end / 200)
        begins = self._timeline.time(ISSUED)[skips.ends[shown] - 1]
        return list(zip(begins.tolist(), skips.cycles[shown].tolist(), strict=True))

    def pipes(self) -> tuple[Grid, list[str], Floats]:
        timeline, rows = self._timeline, self._rows
        issuing, working = rows[timeline.costs.issue[rows] > 0], rows[timeline.costs.busy[rows] > 0]
        issued = timeline.time(ISSUED)[issuing]
        row = np.concatenate([issuing, working])
        lane = np.concatenate(
            [self._table.core[issuing] * len(isa.PIPES), self._table.lane[working]]
        )
        begin = self._bins(
            np.concatenate([issued - timeline.costs.issue[issuing], timeline.start[working]])
        )
        stop = self._bins(np.concatenate([issued, timeline.time(LEFT)[working]]))
        lanes, line = np.unique(lane, return_inverse=True)
        owner, offset = ragged_range(stop - begin + 1)
        grid = np.full((max(len(lanes), 1), _TIME_BINS), _EMPTY)
        grid[line[owner], begin[owner] + offset] = self._stage[row[owner]]
        chip, labels = self._program.chip, []
        for core, pipe in zip(*np.divmod(lanes, len(isa.PIPES)), strict=True):
            labels.append(("" if chip.unified else f"{core_name(chip, core)}: ") + isa.PIPES[pipe])
        return grid, labels, np.arange(len(lanes) + 1.0)

    def ub_map(self) -> tuple[Grid, list[str], Floats]:
        """Each buffer is as tall as the root of its size, so that small ones can be seen."""
        addresses, labels = [0], []
        for buffer in sorted(self._program.buffers, key=lambda buffer: buffer.at):
            if buffer.memory == "UB" and buffer.at >= addresses[-1] and buffer.size_bytes:
                addresses.append(buffer.at + buffer.size_bytes)
                labels.append(f"{buffer.name} @{buffer.at}")
        heights = np.sqrt(np.diff(addresses))
        edges = np.append(0, np.cumsum(np.maximum(heights, heights.sum() / 35)))
        edges *= _ADDRESS_BINS / max(edges[-1], 1)
        writer, read = np.full((2, _ADDRESS_BINS, _TIME_BINS), _EMPTY)
        for slot in range(len(OPERANDS)):
            row, line = self._touched(slot, addresses, edges)
            time = self._bins(self._timeline.time(LEFT)[row] if slot else self._timeline.start[row])
            (read if slot else writer)[line, time] = self._stage[row]
        return _live(writer, read != _EMPTY), labels, edges

    def _touched(self, slot: int, addresses: list[int], edges: Floats) -> tuple[Ints, Ints]:
        """Pairs of a row and a line of the map that one of its operands covers."""

        def in_ub(site: Any) -> bool:
            return bool(site.operands[slot] and site.operands[slot].buffer.memory == "UB")

        rows = self._table.working(self._rows)
        rows = rows[self._table.static(in_ub, rows=rows)]
        # A group's two vector cores have a UB each; this is the first one's that works.
        rows = rows[
            self._table.core[rows]
            <= self._table.core[rows[self._table.pipe[rows] == 1]].min(initial=2**30)
        ]
        geometry = self._table.geometry(OPERANDS[slot], rows)
        top, bottom = (
            np.minimum(np.interp(at, addresses, edges), _ADDRESS_BINS - 1).astype(np.int64)
            for at in (geometry.at, geometry.at + geometry.span - 1)
        )
        owner, offset = ragged_range(bottom - top + 1)
        return rows[owner], top[owner] + offset


def _live(writer: Grid, read: npt.NDArray[np.bool_]) -> Grid:
    """The last writer of each cell, for as long as a read of its data is still to come."""
    time, written = np.arange(writer.shape[1]), writer != _EMPTY

    def next_time(events: npt.NDArray[np.bool_]) -> Grid:
        return np.minimum.accumulate(np.where(events, time, len(time))[:, ::-1], axis=1)[:, ::-1]

    last_write = np.maximum.accumulate(np.where(written, time, 0), axis=1)
    alive = written | (next_time(read) <= np.minimum(next_time(written), len(time) - 1))
    return np.where(alive, np.take_along_axis(writer, last_write, axis=1), _EMPTY)
