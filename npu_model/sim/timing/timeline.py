"""When each instruction runs: turns a table into edges, scans them, and walks the critical path."""

import dataclasses
from collections.abc import Container, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from npu_model.chips import Chip
from npu_model.ir.arrays import NONE, Floats, Ints, earlier_with_same
from npu_model.ir.expansion import Expansion
from npu_model.ir.program import Program
from npu_model.ir.table import CallTable, expanded
from npu_model.isa.types import PIPES
from npu_model.progress import track
from npu_model.sim.links import link, require_progress
from npu_model.sim.support import require_supported
from npu_model.sim.timing import clocks
from npu_model.sim.timing.clocks import DONE, ISSUED, LEFT, node
from npu_model.sim.timing.constants import vector_of
from npu_model.sim.timing.costs import NO_LAUNCH, Constants, Costs, Tally, costs_of
from npu_model.sim.timing.extension import Shortening, Skips
from npu_model.sim.timing.features import Launch, profile_of

# Rows on one core after loops are shortened. Each takes about 400 bytes while it is timed.
MAX_TIMED = 8_000_000
_BATCH_ROWS = 250_000
_SCALAR_PIPE = PIPES.index("S")


@dataclasses.dataclass(frozen=True)
class Timeline:
    """A table with its times, in cycles from the launch."""

    table: CallTable
    classes: Floats  # as in `Tally`
    class_of_row: Ints
    costs: Costs
    skips: Skips
    edges: npt.NDArray[np.int32]
    weights: Floats
    times: Floats

    def time(self, which: int) -> Floats:
        return self.times[len(clocks.TIMES) + which :: len(clocks.TIMES)]

    @property
    def start(self) -> Floats:
        start: Floats = self.time(LEFT) - self.costs.busy
        return start

    def rows_of(self, group: int) -> slice:
        rows = np.flatnonzero(self.table.group == group)
        return slice(rows[0], rows[-1] + 1) if len(rows) else slice(0, 0)

    def finishes(self) -> dict[int, float]:
        """When each group's last instruction is done."""
        groups, done = self.table.groups, self.time(DONE)
        sizes = np.bincount(self.table.group, minlength=max(groups) + 1)[list(groups)]
        parts = np.split(done, np.cumsum(sizes)[:-1])
        return {
            group: float(part.max(initial=0)) for group, part in zip(groups, parts, strict=True)
        }

    def tally(self, counts: Costs, launch: Launch = NO_LAUNCH) -> Tally:
        """Gathers a count for each row and each of its costs."""
        totals = np.column_stack([np.bincount(self.class_of_row, count) for count in counts])
        used = totals.any(axis=1)
        return Tally(self.classes[used], totals[used].astype(np.float64), launch)

    def latency_shown(self) -> Floats:
        """The share of each row's latency that the next work of its pipe does not hide."""
        before = self.times[self.edges[:, clocks.PIPE_EDGE] + (DONE - LEFT)]
        alone = self.time(DONE) - np.maximum(self.start, before + self.weights[:, clocks.PIPE_EDGE])
        shown: Floats = (alone - self.costs.busy) / np.maximum(self.costs.latency, 1e-9)
        return np.clip(shown, 0, 1)

    def critical_path(self, group: int) -> Costs:
        """How often each of each row's costs lies on the path to a group's finish."""
        rows = self.rows_of(group)
        on_path = np.zeros(len(self.times), bool)
        parents, by_signal = self._parents()
        here = last = int(node(rows.start + self.time(DONE)[rows].argmax(), DONE))
        step = parents.item
        while here >= len(clocks.TIMES):
            on_path[here] = True
            here = step(here)
        issued, left, done = on_path.reshape(-1, len(clocks.TIMES))[1:].T
        own_latency = done & (parents[node(0, DONE) :: 3] == node(np.arange(len(done)), LEFT))
        # The kept iterations of a shortened loop stand for the skipped ones.
        counts = [x * self.table.weight for x in (issued, left, own_latency, left & by_signal)]
        counts[2] = self.skips.occurrences(own_latency, self.table.weight)
        total = sum(float(count @ cost) for count, cost in zip(counts, self.costs, strict=True))
        return Costs._make(count * (self.times[last] / total if total else 0) for count in counts)

    def _parents(self) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.bool_]]:
        """The node that decided each node's time, and the rows that a signal held up."""
        rows, edge = np.arange(len(self.table)), self.edges.T
        core, queue, pipe, signal = (self.times[edge[e]] + self.weights[:, e] for e in clocks.EDGES)
        by_signal = signal > np.maximum(self.time(ISSUED), pipe)
        before_done = edge[clocks.PIPE_EDGE] + (DONE - LEFT)
        parents = np.zeros((len(rows) + 1, len(clocks.TIMES)), np.int32)
        parents[1:, ISSUED] = np.where(
            core >= queue, edge[clocks.CORE_EDGE], edge[clocks.QUEUE_EDGE]
        )
        parents[1:, LEFT] = np.select(
            [by_signal, pipe > self.time(ISSUED)],
            [edge[clocks.SIGNAL_EDGE], edge[clocks.PIPE_EDGE]],
            node(rows, ISSUED),
        )
        own = self.time(LEFT) + self.costs.latency >= self.time(DONE)
        parents[1:, DONE] = np.where(own, node(rows, LEFT), before_done)
        return parents.ravel(), by_signal


class Timer:
    """Times one program on one chip, a batch of independent cores at a time."""

    def __init__(self, program: Program, chip: Chip, *, extend_loops: bool = True) -> None:
        require_supported(program, chip)
        recording = program.recording
        self._recording, self._chip = recording, chip
        self._shortening = Shortening(chip["queue_depth"]) if extend_loops else None
        recording.require_size(self._expansion(), MAX_TIMED, "time")
        self.profile = profile_of(recording, chip)
        self._constants = Constants(np, vector_of(chip))

    @property
    def rows(self) -> int:
        return self._recording.size(self._expansion())

    def timelines(self, only: Container[int] | None = None) -> Iterator[Timeline]:
        batches = self._recording.batches(self._expansion(), _BATCH_ROWS, only)
        for groups in track(batches, "Timing"):
            yield self.timeline(groups)

    def timeline(self, groups: Sequence[int]) -> Timeline:
        while True:
            timeline = self._scanned(expanded(self._recording, groups, self._expansion()))
            unsettled = timeline.skips.unsettled(float(timeline.times.max()))
            if not (unsettled and self._shortening):
                return timeline
            self._shortening.lengthen(unsettled)
            self._recording.require_size(self._expansion(), MAX_TIMED, "time")

    def _expansion(self) -> Expansion:
        return self._shortening.expansion() if self._shortening else Expansion()

    def _scanned(self, table: CallTable) -> Timeline:
        links = link(table)
        require_progress(table, links)
        classes, class_of_row = self.profile.classes(table)
        costs = Costs._make(cost[class_of_row] for cost in costs_of(classes, self._constants))
        edges = _edges(table, links.source, self._chip["queue_depth"])
        weights = np.zeros((len(table), len(clocks.EDGES) + 3))
        for column, cost in enumerate((costs.signal, *costs[:3]), start=clocks.SIGNAL_EDGE):
            weights[:, column] = cost
        skips = Skips(table, edges)
        times = _scan_in_order(edges, weights, links.order)
        # Each pass settles one more level of nesting, from the inside out.
        for _ in range(2 * skips.depth + 2):
            if not skips.update(times, weights):
                break
            times = _scan_in_order(edges, weights, links.order)
        return Timeline(table, classes, class_of_row, costs, skips, edges, weights, times)


def _edges(table: CallTable, source: Ints, queue_depth: int) -> npt.NDArray[np.int32]:
    (on_core,) = earlier_with_same(table.core.astype(np.int16), 1)
    on_pipe, ahead_in_queue = earlier_with_same(table.core_pipe, 1, queue_depth)
    # What a call does on the side, such as its padding, takes no place in the queue.
    aside = table.static(lambda op: bool(op.operands) and not (op.listed or op.timed))
    if aside.any():
        queue = np.where(aside, table.core_pipe.max() + 1, table.core_pipe)
        ahead_in_queue = np.where(aside, NONE, earlier_with_same(queue, queue_depth)[0])
    on_scalar_unit = table.pipe == _SCALAR_PIPE
    edges = np.empty((len(table), len(clocks.EDGES)), np.int32)
    # The scalar unit moves on once a call is queued, but it runs its own instructions itself.
    edges[:, clocks.CORE_EDGE] = node(on_core, np.where(on_scalar_unit[on_core], LEFT, ISSUED))
    edges[:, clocks.QUEUE_EDGE] = node(np.where(on_scalar_unit, NONE, ahead_in_queue), LEFT)
    edges[:, clocks.PIPE_EDGE] = node(on_pipe, LEFT)
    edges[:, clocks.SIGNAL_EDGE] = node(source, DONE)
    return edges


def _scan_in_order(edges: npt.NDArray[np.int32], weights: Floats, order: Ints | None) -> Floats:
    if order is None:
        return clocks.scan(edges, weights)
    place = np.full(len(order) + 1, NONE)
    place[order + 1] = np.arange(len(order))
    moved = node(place[:, None], np.array(clocks.TIMES)).ravel()
    ordered = moved.astype(np.int32).take(edges.take(order, axis=0))
    return clocks.scan(ordered, weights.take(order, axis=0)).take(moved)
