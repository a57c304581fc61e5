"""Draws a core's pipes and its buffers over time."""

from collections.abc import Callable

import matplotlib
import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from npu_model.files import PathLike, atomic_writer, picture_format
from npu_model.ir.arrays import Bools, Floats, Ints, ragged_range
from npu_model.ir.table import core_name
from npu_model.isa.types import PIPES, VECTOR_UNITS
from npu_model.reports import wrapped
from npu_model.sim.hazards.operands import operands_of
from npu_model.sim.hazards.segments import conflicts, segments_of
from npu_model.sim.memory_map import MemoryMap
from npu_model.sim.timing.clocks import DONE, ISSUED, LEFT
from npu_model.sim.timing.estimate import Estimate, caveat_text
from npu_model.sim.timing.timeline import Timeline, Timer
from npu_model.sim.timing.trace import stage_spans

_ADDRESS_BINS, _TIME_BINS = _MAP_SHAPE = 600, 1600
_ROWS_DRAWN_WHOLE = 1_000_000
_LEAST_ROWS_SHOWN, _MOST_ROWS_SHOWN = 2000, 50_000
_MEMORIES_DRAWN = ("UB", "L1")
_EMPTY = -1

Grid = npt.NDArray[np.int64]


def save_figure(drawn: Callable[[], Figure], path: PathLike) -> None:
    """Writes the figure that `drawn` returns, whole or not at all."""
    suffix = picture_format(path)
    # Names of stages and buffers are the user's text, not TeX.
    with matplotlib.rc_context({"text.parse_math": False}), atomic_writer(path) as file:
        drawn().savefig(file, format=suffix, dpi=110)


def plot_timeline(estimate: Estimate, *, span_us: tuple[float, float] | None = None) -> Figure:
    """Draws the slowest core's first pass through its stages: pipes above, UB below.

    A core that writes nothing to UB, as in a plain matmul, has its L1 drawn instead.

    Args:
        estimate: As `npu_model.estimate` returns it.
        span_us: The modelled times after launch to draw from and to, in place of the first pass.

    Example:
        >>> from npu_model import estimate
        >>> from softmax_jax import Problem, build_program
        >>> program = build_program(Problem((8, 64), 1, "float16"), chip="950PR")
        >>> plot_timeline(estimate(program)).axes[1].get_xlabel()
        'modelled time after launch (us)'
    """
    program = estimate.program
    figure = Figure(figsize=(15, 9), layout="constrained")
    figure.suptitle(
        f"{program.name} on the {estimate.chip.name}: {estimate.time_us:,.1f} us, of which "
        f"{estimate.launch_us:,.1f} us is the launch\n{wrapped(caveat_text(estimate), columns=140)}"
    )
    if not estimate.core_time_us:
        figure.text(0.5, 0.5, "The program has no instructions.", ha="center")
        return figure
    group = max(estimate.core_time_us, key=estimate.core_time_us.__getitem__)
    recording = program.recording
    cluster = next(groups for groups in recording.clusters if group in groups)
    whole = recording.size(recording.whole, cluster) <= _ROWS_DRAWN_WHOLE
    timeline = Timer(program, estimate.chip, extend_loops=not whole).timeline(cluster)
    canvas = _Canvas(timeline, group, span_us and _in_cycles(span_us, estimate))
    note = "" if whole else "; hatched spans repeat what precedes them"
    begin_us, end_us = (cycles / estimate.chip.clock_mhz for cycles in (canvas.begin, canvas.end))
    colours = _colours(len(program.stages))
    panels = {f"Busy pipes of the slowest core, up to {end_us:,.1f} us{note}": canvas.pipes()}
    if memory := next(filter(canvas.writes_to, _MEMORIES_DRAWN), None):
        title = f"{memory}: data from its write to its last read, by the stage that wrote it"
        panels[title] = canvas.memory_map(memory)
    heights = (1, 2.2)[: len(panels)]
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, (grid, labels, edges)) in zip(column, panels.items(), strict=True):
        axes.set_title(title, loc="left")
        _show(axes, grid, labels, edges, colours, (begin_us, end_us))
        for begin, cycles in canvas.skipped():
            from_us, stop_us = (c / estimate.chip.clock_mhz for c in (begin, begin + cycles))
            axes.axvspan(from_us, stop_us, facecolor="none", edgecolor="0.7", hatch="//", lw=0)
        axes.set_xlim(begin_us, end_us)
    column[-1].set_xlabel("modelled time after launch (us)")
    handles = [Patch(color=colours(n), label=s or "-") for n, s in enumerate(program.stages)]
    figure.legend(handles=handles, title="stage", loc="outside right center")
    return figure


def _in_cycles(span_us: tuple[float, float], estimate: Estimate) -> tuple[float, float]:
    (begin, end), last = span_us, estimate.time_us - estimate.launch_us
    if not 0 <= begin < min(end, last):
        raise ValueError(
            f"the span must go forwards and begin before the kernel ends, {last:,.2f} us after "
            f"its launch; got {begin} to {end}"
        )
    return begin * estimate.chip.clock_mhz, min(end, last) * estimate.chip.clock_mhz


def _colours(count: int) -> ListedColormap:
    # Strong shades first, so that neighbouring stages differ in hue.
    order = [*range(0, 20, 2), *range(1, 20, 2)]
    palette = matplotlib.colormaps["tab20"]
    return ListedColormap([palette(order[n % len(order)]) for n in range(max(count, 1))])


def _show(
    axes: Axes,
    grid: Grid,
    labels: list[str],
    edges: Floats,
    colours: ListedColormap,
    span_us: tuple[float, float],
) -> None:
    axes.imshow(
        np.ma.masked_equal(grid, _EMPTY),
        cmap=colours,
        vmin=-0.5,
        vmax=colours.N - 0.5,
        aspect="auto",
        interpolation="nearest",
        extent=(*span_us, len(grid), 0),
    )
    axes.set_yticks((edges[:-1] + edges[1:]) / 2, labels, fontsize=9)
    axes.hlines(edges, *span_us, color="0.35", linewidth=0.6)


class _Canvas:
    """Turns the first rows of one group into grids of stage numbers, time running across."""

    def __init__(self, timeline: Timeline, group: int, span: tuple[float, float] | None) -> None:
        self._timeline, self._table = timeline, timeline.table
        self._recording = timeline.table.recording
        rows = np.flatnonzero(self._table.group == group)
        self._rows = (
            self._around(rows, *span) if span else self._first_pass(rows)[:_MOST_ROWS_SHOWN]
        )
        # A group's two vector cores have a UB each; the first one's is drawn.
        first = self._table.static(lambda op: op.unit != VECTOR_UNITS[1], rows=self._rows)
        self._operands = operands_of(self._table, self._rows[first], MemoryMap(self._recording))
        last = max(float(timeline.time(DONE)[self._rows].max()), 1.0)
        self.begin: float = span[0] if span else 0
        self.end: float = span[1] if span else last
        stages = {stage: number for number, stage in enumerate(self._recording.stages)}
        self._stage = self._table.static(lambda op: stages.get(op.stage, _EMPTY), int)

    def _first_pass(self, rows: Ints) -> Ints:
        spans = [part for part, *_ in stage_spans(self._timeline, rows)]
        stages = [self._table.op_at(part[0]).stage for part in spans]
        for part, stage in zip(spans, stages, strict=True):
            if stage == self._recording.stages[0] and part[0] - rows[0] >= _LEAST_ROWS_SHOWN:
                return rows[: int(part[0] - rows[0])]
        return rows

    def _around(self, rows: Ints, begin: float, end: float) -> Ints:
        """The rows of a span, and some on either side whose data lives into it."""
        timeline = self._timeline
        issued = timeline.time(ISSUED)[rows] - timeline.costs.issue[rows]
        inside = (timeline.time(DONE)[rows] >= begin) & (issued <= end)
        near = np.cumsum(np.pad(inside, (_LEAST_ROWS_SHOWN + 1, _LEAST_ROWS_SHOWN)))
        around: Ints = rows[near[2 * _LEAST_ROWS_SHOWN + 1 :] > near[: len(rows)]]
        return around if len(around) else rows[-1:]

    def _bins(self, cycles: Floats) -> Ints:
        share = (cycles - self.begin) / (self.end - self.begin)
        bins: Ints = np.clip(share * _TIME_BINS, 0, _TIME_BINS - 1).astype(np.int64)
        return bins

    def _shows(self, begin: Floats, stop: Floats) -> Bools:
        return (stop >= self.begin) & (begin <= self.end)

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
        track = np.concatenate(
            [self._table.core[issuing] * len(PIPES), self._table.core_pipe[working]]
        )
        since = np.concatenate([issued - timeline.costs.issue[issuing], timeline.start[working]])
        until = np.concatenate([issued, timeline.time(LEFT)[working]])
        begin, stop = self._bins(since), self._bins(until)
        tracks, line = np.unique(track, return_inverse=True)
        owner, offset = ragged_range((stop - begin + 1) * self._shows(since, until))
        grid = np.full((max(len(tracks), 1), _TIME_BINS), _EMPTY)
        grid[line[owner], begin[owner] + offset] = self._stage[row[owner]]
        chip, labels = self._recording.chip, []
        for core, pipe in zip(*np.divmod(tracks, len(PIPES)), strict=True):
            labels.append(("" if chip.unified else f"{core_name(chip, core)}: ") + PIPES[pipe])
        return grid, labels, np.arange(len(tracks) + 1.0)

    def writes_to(self, memory: str) -> bool:
        return any((o.used & o.writes & o.where(memory)).any() for o in self._operands)

    def memory_map(self, memory: str) -> tuple[Grid, list[str], Floats]:
        """Each buffer is as tall as the root of its size, so that small ones can be seen."""
        addresses, labels = [0], []
        for buffer in sorted(self._recording.buffers, key=lambda buffer: buffer.at):
            if buffer.memory == memory and buffer.at >= addresses[-1] and buffer.size_bytes:
                addresses.append(buffer.at + buffer.size_bytes)
                labels.append(f"{buffer.name} @{buffer.at}")
        heights = np.sqrt(np.diff(addresses))
        edges = np.append(0, np.cumsum(np.maximum(heights, heights.sum() / 22)))
        edges *= _ADDRESS_BINS / max(edges[-1], 1)
        writer, start, stop, until = self._lifetimes(memory)
        top, bottom = (
            np.minimum(np.interp(at, addresses, edges), _ADDRESS_BINS - 1).astype(np.int64)
            for at in (start, stop - 1)
        )
        since, grid = self._bins(self._timeline.start[writer]), np.full(_MAP_SHAPE, _EMPTY)
        patches = np.stack([since, self._stage[writer], top, bottom + 1, self._bins(until) + 1], 1)
        patches = patches[self._shows(self._timeline.start[writer], until)]
        for begin, stage, high, low, end in np.unique(patches, axis=0).tolist():
            grid[high:low, begin:end] = stage
        return grid, labels, edges

    def _lifetimes(self, memory: str) -> tuple[Ints, Ints, Ints, Floats]:
        """Each piece that a row writes: the row, its bytes, and when it is last read."""
        table, left = self._table, self._timeline.time(LEFT)
        parts = []
        for o in reversed(self._operands):
            numbers = np.flatnonzero(o.used & o.where(memory))
            owner, start, stop = segments_of(o.geometry.take(numbers))
            parts.append((o.rows[numbers[owner]], start, stop, o.writes[numbers[owner]]))
        row, start, stop, writes = (np.concatenate(field) for field in zip(*parts, strict=True))
        order = np.argsort(row, kind="stable")
        row, start, stop, writes = row[order], start[order], stop[order], writes[order]
        until = left[row]
        accumulates = table.static(lambda op: op.instruction.reads_dst, rows=row)
        pieces = [(row[writes], start[writes], stop[writes], until[writes])]
        for found in conflicts(start, stop, writes):
            read = writes[found.earlier] & (~writes | accumulates)[found.later]
            earlier, later, low, high = (field[read] for field in found)
            pieces.append((row[earlier], low, high, until[later]))
        writer, low, high, last = (np.concatenate(field) for field in zip(*pieces, strict=True))
        return writer, low, high, last
