"""Judges the clashes between cores that address ranges show, by the order that flags give them."""

from collections.abc import Iterable, Iterator

import numpy as np

from npu_model.ir.arrays import Ints, distinct
from npu_model.ir.recording import Recording
from npu_model.ir.table import CallTable
from npu_model.isa.types import CACHE_LINE_BYTES, UNITS
from npu_model.sim.hazards.findings import ERROR, WARNING, Hazard
from npu_model.sim.hazards.ordering import Ordering
from npu_model.sim.hazards.races import race
from npu_model.sim.hazards.tensors import Clash, Party, Tensors, is_scalar_store, writes_gm


class Phases:
    """When each party first and last runs in one table, which holds every loop's two ends."""

    def __init__(self, table: CallTable, ordering: Ordering) -> None:
        self._ordering = ordering
        rows = np.flatnonzero(
            table.static(lambda op: op.gm_slot is not None or op.instruction.flushes)
        )
        first, which = distinct(table.op[rows], table.core[rows])
        last = np.zeros(len(first), np.int64)
        last[which] = rows
        parties = map(Party, table.op[last].tolist(), table.core[last].tolist())
        self._ends = dict(
            zip(parties, zip(rows[first].tolist(), last.tolist(), strict=True), strict=True)
        )
        self._flushes = np.flatnonzero(table.static(lambda op: op.instruction.flushes))
        self._core = table.core

    def _holds(self, earlier: Ints | int, later: int) -> bool:
        rows = np.atleast_1d(earlier)
        return bool(self._ordering.holds(rows, np.full(len(rows), later)).any())

    def all_before(self, a: Party, b: Party) -> bool:
        return self._holds(self._ends[a][1], self._ends[b][0])

    def any_before(self, a: Party, b: Party) -> bool:
        return self._holds(self._ends[a][0], self._ends[b][1])

    def flushed_before(self, a: Party, b: Party) -> bool:
        """Whether a's core writes its cache back after a's first run, and before b's last."""
        own = (self._core[self._flushes] == a.core) & (self._flushes > self._ends[a][0])
        return self._holds(self._flushes[own], self._ends[b][1])


class ClashJudge:
    """Holds each clash until the batch that has both its cores is checked.

    `of_bytes` says whether to judge shared bytes too, as a program that is sampled needs.
    """

    def __init__(self, recording: Recording, tensors: Tensors, *, of_bytes: bool) -> None:
        self._recording, self._tensors = recording, tensors
        self._bytes = list(tensors.shared_bytes()) if of_bytes else []
        self._lines = list(tensors.shared_lines())

    def between_clusters(self) -> Iterator[Hazard]:
        """Cores that never signal each other are in no order at all."""
        for clash in self._bytes:
            if not self._can_signal(clash):
                yield from self._race(clash)
        yield from (self._shared_line(c) for c in self._lines if not self._can_signal(c))

    def within(
        self, table: CallTable, ordering: Ordering, sampled: set[frozenset[Party]]
    ) -> Iterator[Hazard]:
        """`sampled` lists the pairs whose runs meet in `table`, and so were judged one by one."""
        in_bytes, in_lines = (list(self._in(table, x)) for x in (self._bytes, self._lines))
        if not (in_bytes or in_lines):
            return
        phases = Phases(table, ordering)
        for clash in in_bytes:
            a, b, _ = clash
            if not (phases.any_before(a, b) or phases.any_before(b, a)):
                yield from self._race(clash) if frozenset((a, b)) not in sampled else ()
            elif not (phases.all_before(a, b) or phases.all_before(b, a)):
                yield from self._undecided(clash) if frozenset((a, b)) not in sampled else ()
        for clash in in_lines:
            if not any(self._line_is_safe(phases, *pair) for pair in (clash[:2], clash[1::-1])):
                yield self._shared_line(clash)

    def _line_is_safe(self, phases: Phases, a: Party, b: Party) -> bool:
        if is_scalar_store(self._recording.ops[a.op]):
            return phases.flushed_before(a, b)
        return phases.all_before(a, b)

    def _can_signal(self, clash: Clash) -> bool:
        one_group = clash.first.core // UNITS == clash.second.core // UNITS
        return one_group or len(self._recording.clusters) == 1

    def _in(self, table: CallTable, clashes: Iterable[Clash]) -> Iterator[Clash]:
        return (c for c in clashes if self._can_signal(c) and c.first.core // UNITS in table.groups)

    def _race(self, clash: Clash) -> Iterator[Hazard]:
        first, second = (self._recording.ops[party.op] for party in clash[:2])
        calls = self._tensors.location(clash.first), self._tensors.location(clash.second)
        writes = writes_gm(first), writes_gm(second)
        return race(self._recording.chip, (first, second), calls, writes, clash.bytes)

    def _undecided(self, clash: Clash) -> Iterator[Hazard]:
        for hazard in self._race(clash):
            message = (
                "two cores touch these bytes in iterations that were not sampled; flags order "
                "some of their calls, and whether they order these is not known"
            )
            fix = "check a smaller problem, in which every call is checked"
            yield (
                hazard
                if hazard.severity == WARNING
                else Hazard("undecided", WARNING, message, fix, hazard.calls, clash.bytes)
            )

    def _shared_line(self, clash: Clash) -> Hazard:
        calls = self._tensors.location(clash.first), self._tensors.location(clash.second)
        message = (
            f"a scalar store reaches GM as a whole {CACHE_LINE_BYTES}-byte cache line, and another "
            "core writes to the same line, so one of the two can be lost"
        )
        fix = "give each core whole lines, or gather the values in UB and copy them out"
        line = clash.bytes._replace(stop=clash.bytes.start + CACHE_LINE_BYTES)
        return Hazard("shared-cache-line", ERROR, message, fix, calls, line)
