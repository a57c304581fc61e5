"""Extends settled loops, so that most of their iterations are never expanded.

A uniform loop is cut short, and the time of its skipped iterations is added to every edge that
leaves it. Timing is max-plus linear, so if over the last kept iterations every clock that leaves
the loop advanced by between a and b an iteration, it does so for ever after. We take b, and
(b - a) times the skipped iterations bounds the error. Loops with a large bound run for longer.
"""

import math

import numpy as np
import numpy.typing as npt

from npu_model.ir.arrays import Bools, Floats, Ints, combined, ragged_range
from npu_model.ir.expansion import Expansion, window_of
from npu_model.ir.table import CallTable
from npu_model.ir.tree import Loop
from npu_model.sim.timing import clocks

TOLERANCE = 0.004
_ROWS_WORTH_KEEPING = 2048


class Shortening:
    """How many iterations of each loop to keep."""

    def __init__(self, queue_depth: int) -> None:
        self._queue_depth = queue_depth
        self._kept: dict[Loop, int] = {}

    def expansion(self) -> Expansion:
        return Expansion(self._keep)

    def lengthen(self, loops: list[Loop]) -> None:
        for loop in loops:
            self._kept[loop] *= 4

    def _keep(self, loop: Loop) -> int:
        if loop not in self._kept:
            # A loop settles only once its pipes' queues have had time to fill.
            rows = loop.body.pipe_calls
            fewest = min(
                (n for (_, pipe), n in rows.items() if n and pipe != "S"), default=math.inf
            )
            filling = math.ceil(1.5 * self._queue_depth / fewest)
            affordable = _ROWS_WORTH_KEEPING // max(rows.total(), 1)
            self._kept[loop] = max(2, min(max(filling, 4), affordable))
        return self._kept[loop]


class Skips:
    """The shortened loops of a table, and the edges that leave them."""

    def __init__(self, table: CallTable, edges: npt.NDArray[np.int32]) -> None:
        self.loops = [cuts.loop for cuts in table.cuts for _ in cuts.starts]
        self.starts, self.ends, kept, self.skipped = (
            np.concatenate([np.zeros(0, np.int64), *(cuts[field] for cuts in table.cuts)])
            for field in range(1, 5)
        )
        self._window = window_of(kept)
        self._stride = (self.ends - self.starts) // np.maximum(kept, 1) * self._window
        self._group = table.group[np.minimum(self.starts, len(table) - 1)]
        self.cycles: Floats = np.zeros(len(self.loops))
        self._error: Floats = np.zeros(len(self.loops))
        self._reach: Floats = np.ones(len(self.loops))  # how often a loop's error is multiplied
        self.depth = 0
        if self.loops:
            self._find_leaving_edges(table, edges)

    def _find_leaving_edges(self, table: CallTable, edges: npt.NDArray[np.int32]) -> None:
        # Both have one more entry, for "no loop"; `inside` is indexed by a node's row + 1.
        inside = np.full(len(table) + 1, -1, np.int32)
        ends = np.append(self.ends, len(table)).astype(np.int32)
        parent, depth = np.full(len(ends), -1), np.zeros(len(ends), int)
        first = 0
        for cuts in table.cuts:
            numbers = np.arange(first, first := first + len(cuts.starts))
            parent[numbers] = inside[np.minimum(cuts.starts + 1, len(table))]
            depth[numbers] = depth[parent[numbers]] + 1
            self._inherit_reach(numbers[parent[numbers] >= 0], parent)
            owner, offset = ragged_range(cuts.ends - cuts.starts)
            inside[cuts.starts[owner] + offset + 1] = numbers[owner]
        self.depth = int(depth.max())
        end_of_node = np.repeat(ends[inside], len(clocks.TIMES))
        edge = np.flatnonzero(end_of_node[edges] <= np.arange(len(table), dtype=np.int32)[:, None])
        loop = inside[edges.ravel()[edge] // len(clocks.TIMES)]
        found = []
        while len(edge):
            found.append((edge, loop))
            loop = parent[loop]
            leaves = ends[loop] <= edge // len(clocks.EDGES)
            edge, loop = edge[leaves], loop[leaves]
        edge, self._loop = (np.concatenate(part) for part in zip(*found, strict=True))
        self._target: tuple[Ints, Ints] = np.divmod(edge, len(clocks.EDGES))
        self._node = edges.ravel()[edge]

    def _inherit_reach(self, inner: Ints, parent: Ints) -> None:
        """An outer loop's rate spans two windows, and its skipped iterations repeat any error."""
        outer = parent[inner]
        measured = self.starts[inner] >= self.ends[outer] - 2 * self._stride[outer]
        repeats = 1 + measured * self.skipped[outer] / self._window[outer]
        self._reach[inner] = self._reach[outer] * repeats

    def update(self, times: Floats, weights: Floats) -> bool:
        """Measures each loop's rate in `times` and puts it on the edges. Says if any changed."""
        if not self.loops:
            return False
        before = self._node - self._stride[self._loop] * len(clocks.TIMES)
        measurable = before >= clocks.node(self.starts[self._loop], 0)
        loop = self._loop[measurable]
        rates = (times[self._node[measurable]] - times[before[measurable]]) / self._window[loop]
        fastest, slowest = np.full(len(self.loops), np.inf), np.zeros(len(self.loops))
        np.minimum.at(fastest, loop, rates)
        np.maximum.at(slowest, loop, rates)
        self._error = np.maximum(slowest - fastest, 0) * self.skipped * self._reach
        cycles = slowest * self.skipped
        if np.allclose(cycles, self.cycles, rtol=1e-9, atol=1e-6):
            return False
        np.add.at(weights, self._target, (cycles - self.cycles)[self._loop])
        self.cycles = cycles
        return True

    def occurrences(self, happens: Bools, weight: Floats) -> Floats:
        """How many real times each row stands for, where something happens only in some rows.

        What happens in just one of a loop's kept iterations is its end, and does not recur.
        """
        counts, rows = happens * weight, np.flatnonzero(happens)
        first, last = np.searchsorted(rows, self.starts), np.searchsorted(rows, self.ends)
        loop, place = ragged_range(last - first)
        row = rows[first[loop] + place]
        in_body = (row - self.starts[loop]) % (self._stride // self._window)[loop]
        alike = combined(loop, in_body)
        once = (np.bincount(alike)[alike] == 1) & (row >= (self.ends - self._stride)[loop])
        np.divide.at(counts, row[once], (1 + self.skipped / self._window)[loop[once]])
        return counts

    def unsettled(self, total_cycles: float) -> list[Loop]:
        """The loops to lengthen, if some core's error bound is over the tolerance."""
        allowed = TOLERANCE * total_cycles
        error_of_group = np.bincount(self._group, self._error)
        uncertain: dict[Loop, float] = {}
        for number in np.flatnonzero((error_of_group[self._group] > allowed) & (self._error > 0)):
            loop = self.loops[number]
            uncertain[loop] = uncertain.get(loop, 0) + self._error[number]
        worst = max(uncertain.values(), default=0)
        return [loop for loop, error in uncertain.items() if error >= worst / 8]
