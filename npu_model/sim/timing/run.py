"""`Run`: a program timed on all its cores, with its critical path and its pipes as tallies."""

import collections
import functools
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.ir.arrays import Ints
from npu_model.ir.program import Program
from npu_model.ir.recording import Recording
from npu_model.ir.tree import Block, Body, Loop, is_shape
from npu_model.isa.types import PIPES
from npu_model.sim.timing.costs import (
    Costs,
    Tally,
    constants_of,
    empty_tally,
    launch_us,
    summed,
    total_us,
)
from npu_model.sim.timing.timeline import Timeline, Timer


class Slowest(NamedTuple):
    timeline: Timeline
    group: int


class Run:
    """Times a program. With `pipes`, it also tallies how long each of those is at work.

    `launch` replaces fields of the program's own `Launch`.
    """

    def __init__(
        self,
        program: Program,
        chip: Chip,
        *,
        extend_loops: bool = True,
        pipes: tuple[str, ...] = (),
        launch: Mapping[str, float] = MappingProxyType({}),
    ) -> None:
        recording = program.recording
        timer = Timer(program, chip, extend_loops=extend_loops)
        self.chip, self.profile, self.slowest = chip, timer.profile, None
        groups = recording.streams
        timed_as = _same_work(recording) if extend_loops else {g: g for g in groups}
        copies = np.bincount(list(timed_as.values()), minlength=1)
        cycles: dict[int, float] = {}
        self._at_work: dict[str, list[Tally]] = collections.defaultdict(list)
        self._cores: dict[str, float] = collections.defaultdict(float)
        for timeline in timer.timelines(only=set(timed_as.values())):
            finishes = timeline.finishes()
            last = max(finishes, key=finishes.__getitem__)
            if finishes[last] > max(cycles.values(), default=0):
                self.slowest = Slowest(timeline, last)
            cycles |= finishes
            for pipe in pipes:
                self._add_pipe(timeline, pipe, copies[timeline.table.group])
        self._launch, constants = self.profile.launch._replace(**launch), constants_of(chip)
        self.launch_us = float(launch_us(self._launch, constants))
        self.core_time_us = {
            g: float(total_us(cycles[timed_as[g]], self._launch, constants)) for g in groups
        }
        self.time_us = max(self.core_time_us.values(), default=self.launch_us)

    @functools.cached_property
    def path_counts(self) -> Costs:
        assert self.slowest is not None
        return self.slowest.timeline.critical_path(self.slowest.group)

    @functools.cached_property
    def path(self) -> Tally:
        if self.slowest is None:
            return empty_tally(self._launch)
        return self.slowest.timeline.tally(self.path_counts, self._launch)

    @property
    def scalar_share(self) -> float:
        """The share of the critical path that goes on scalar work and on issuing calls."""
        if self.slowest is None:
            return 0.0
        (timeline, group), counts = self.slowest, self.path_counts
        own = counts.busy * (timeline.table.pipe == PIPES.index("S"))
        cycles = counts.issue @ timeline.costs.issue + own @ timeline.costs.busy
        return float(cycles / timeline.finishes()[group])

    def at_work(self, pipe: str) -> Tally:
        """A profiler's figure: from each call's start to its results, on a mean core."""
        total = summed(self._at_work[pipe])
        return total._replace(counts=total.counts / max(self._cores[pipe], 1))

    def _add_pipe(self, timeline: Timeline, pipe: str, copies: Ints) -> None:
        table, costs = timeline.table, timeline.costs
        own = (table.pipe == PIPES.index(pipe)) & (costs.busy > 0)
        weight, nothing = table.weight * copies, np.zeros(len(table))
        issued = weight if pipe == "S" else nothing
        counts = Costs(issued, own * weight, own * weight * timeline.latency_shown(), nothing)
        self._at_work[pipe].append(timeline.tally(counts))
        _, first = np.unique(table.core[own | (issued > 0)], return_index=True)
        self._cores[pipe] += float(copies[own | (issued > 0)][first].sum())


def _same_work(recording: Recording) -> dict[int, int]:
    """For each group, the first whose calls differ from its own in addresses at most.

    Such groups take the same time, unless all cores signal one another.
    """
    if len(recording.clusters) < len(recording.streams):
        return {group: group for group in recording.streams}
    columns = [values for name, values in recording.columns.items() if is_shape(name)]
    work = np.column_stack([recording.op_of_call, *columns])
    numbers: dict[Hashable, int] = {}

    def of_part(body: Body, part: range | Loop | Block) -> Hashable:
        if isinstance(part, range):
            first, calls = recording.first_call[body], body.calls[part.start : part.stop]
            terms = [
                (n, t) for n, call in enumerate(calls) for t in call.terms if is_shape(t.column)
            ]
            return work[first + part.start : first + part.stop].tobytes(), tuple(terms)
        sizing = [(v, part.bound[v]) for v in sorted(part.body.sizing & part.bound.keys())]
        values = [(v, x.tobytes() if isinstance(x, np.ndarray) else repr(x)) for v, x in sizing]
        return of_body(part.body), isinstance(part, Loop) and repr(part.count), tuple(values)

    @functools.cache
    def of_body(body: Body) -> int:
        return numbers.setdefault(tuple(of_part(body, part) for part in body.parts), len(numbers))

    first: dict[int, int] = {}
    return {g: first.setdefault(of_body(body), g) for g, body in recording.streams.items()}
