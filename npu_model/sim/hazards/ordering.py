"""Happens-before, by a vector clock for each pipe of each core."""

import numpy as np

from npu_model.ir.arrays import NONE, Bools, Ints, last_before
from npu_model.ir.table import CallTable
from npu_model.isa.types import PIPES, UNITS
from npu_model.sim.links import Links

MAX_CLOCK_ENTRIES = 2**28


class Ordering:
    """Says whether one row is complete before another starts, whatever the pipes' speeds.

    A clock holds, for each pipe, the last row known to be complete. Only a wait or a barrier
    changes it. A row knows what its own pipe knows, and what the scalar unit that issued it knew.
    """

    def __init__(self, table: CallTable, links: Links, order: Ints, *, auto_sync: bool) -> None:
        self._position = np.full(len(table), NONE)
        self._position[order] = np.arange(len(order))
        pipes = table.core_pipe.astype(np.int64)
        local = pipes % (UNITS * len(PIPES)) if len(table.recording.clusters) > 1 else pipes
        used, self._column = np.unique(local, return_inverse=True)

        # With auto_sync the vector pipe is in order with itself, barrier or not.
        idle = table.static(lambda op: auto_sync and op.drains == "V" == op.pipe)
        waits = order[(links.source[order] != NONE) & ~idle[order]]
        if len(waits) * len(used) > MAX_CLOCK_ENTRIES:
            raise ValueError(
                f"{table.recording.name} is too large to check: {len(waits):,} waits across "
                f"{len(used)} pipes exceed the limit of {MAX_CLOCK_ENTRIES:,} for their product"
            )
        # Clock 0 knows nothing; clock k is the one that the k-th wait leaves behind.
        clock_of = np.zeros(len(table) + 1, np.int64)
        clock_of[waits] = np.arange(1, len(waits) + 1)
        waiting_pipes = np.where(clock_of[:-1] > 0, pipes, NONE)
        rows, issuer = np.arange(len(table)), table.core * len(PIPES) + PIPES.index("S")
        before = clock_of[last_before(waiting_pipes, pipes, rows)]
        self._own = np.where(clock_of[:-1] > 0, clock_of[:-1], before)
        self._issuer = clock_of[last_before(waiting_pipes, issuer, rows)]

        sources = links.source[waits]
        known = (before[waits], self._issuer[waits], self._own[sources], self._issuer[sources])
        stops_issue = table.static(
            lambda op: bool(op.signal and op.signal.crosses_cores and op.pipe == "S"),
            rows=waits,
        )
        self._clocks = np.full((len(waits) + 1, len(used)), NONE, np.int32)
        self._advance(np.stack(known, axis=1), sources, np.where(stops_issue, waits, sources))

    def _advance(self, known: Ints, *completed: Ints) -> None:
        clocks = self._clocks
        facts = [
            x.tolist() for rows in completed for x in (self._column[rows], self._position[rows])
        ]
        for k, (earlier, pipe, row, other_pipe, other_row) in enumerate(
            zip(known, *facts, strict=True), start=1
        ):
            clock = clocks[k]
            np.maximum.reduce(clocks.take(earlier, axis=0), out=clock)
            clock[pipe] = max(clock.item(pipe), row)
            clock[other_pipe] = max(clock.item(other_pipe), other_row)

    def holds(self, earlier: Ints, later: Ints) -> Bools:
        """For pairs of rows in one cluster."""
        pipe = self._column[earlier]
        seen = np.maximum(
            self._clocks[self._own[later], pipe], self._clocks[self._issuer[later], pipe]
        )
        ordered: Bools = seen >= self._position[earlier]
        return ordered
