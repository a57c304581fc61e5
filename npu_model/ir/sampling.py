"""Finds the n-th run of a call without expanding the loops around it.

A sample taken by position is the same however the calls were rolled into loops, so anything that
is estimated from it depends on the calls alone.
"""

import functools
from collections.abc import Iterator

import numpy as np

from npu_model.ir.arrays import NONE, Ints, distinct
from npu_model.ir.expansion import (
    Bound,
    Placement,
    Worklist,
    bound_in_block,
    bound_in_loop,
    iterations_of,
)
from npu_model.ir.index import evaluate, variables
from npu_model.ir.recording import Recording
from npu_model.ir.table import CallTable
from npu_model.ir.tree import Block, Body, Loop


class Sampler:
    """Each op belongs to one series, or to none. A series' runs are numbered in each group."""

    def __init__(self, recording: Recording, series_of_op: Ints) -> None:
        self._recording, self._count = recording, int(series_of_op.max(initial=NONE)) + 1
        self._series_of_call = series_of_op[recording.op_of_call]
        self._members = functools.cache(self._find_members)
        self._present = functools.cache(self._holds_any)
        self._fixed = functools.cache(self._count_fixed)

    def totals(self) -> Ints:
        """[groups, series]: how many runs each has."""
        return np.array([self._fixed(body) for body in self._recording.streams.values()], np.int64)

    def table(self, group: Ints, series: Ints, position: Ints) -> CallTable:
        """The runs at these positions, which must exist, in the order given."""
        call, placements = np.empty(len(group), np.int32), list[Placement]()
        pending = Worklist()
        for number, body in self._recording.streams.items():
            rows = np.flatnonzero(group == number)
            pending.add(body, rows, position[rows], {})
        for body, all_rows, places, outer in pending:
            for part, rows, place, bound in self._by_part(body, series, all_rows, places, outer):
                if isinstance(part, Block):
                    pending.add(part.body, rows, place, bound_in_block(part, bound, len(rows)))
                elif isinstance(part, Loop):
                    iteration, place = self._iteration_at(part, series[rows], place, bound)
                    inner = bound_in_loop(part, bound, np.arange(len(rows)), iteration)
                    pending.add(part.body, rows, place, inner)
                else:
                    members, counts = self._members(body, part)
                    found = call[rows] = members[(np.cumsum(counts) - counts)[series[rows]] + place]
                    for number in set(found.tolist()) if bound else ():
                        own = np.flatnonzero(found == number)
                        placements.append(Placement(number, rows[own], _taken(bound, own)))
        groups, weight = tuple(self._recording.streams), np.ones(len(call))
        return CallTable(self._recording, groups, group.astype(np.int32), call, weight, placements)

    def _by_part(
        self, body: Body, series: Ints, rows: Ints, position: Ints, bound: Bound
    ) -> Iterator[tuple[range | Loop | Block, Ints, Ints, Bound]]:
        """Each part of a body that holds some of the positions, and the positions within it."""
        parts = [part for part in body.parts if self._present(body, part)]
        for part in parts[:-1]:
            size = self._in_part(body, part, series[rows], bound)
            here, later = np.flatnonzero(position < size), np.flatnonzero(position >= size)
            if len(here):
                yield part, rows[here], position[here], _taken(bound, here)
            rows, position, bound = rows[later], (position - size)[later], _taken(bound, later)
        if len(rows):
            yield parts[-1], rows, position, bound

    def _find_members(self, body: Body, part: range) -> tuple[Ints, Ints]:
        """The calls of a range that are in a series, sorted by series, and how many each has."""
        calls = self._recording.first_call[body] + np.arange(part.start, part.stop)
        calls = calls[self._series_of_call[calls] != NONE]
        series = self._series_of_call[calls]
        return calls[np.argsort(series, kind="stable")], np.bincount(series, None, self._count)

    def _count_fixed(self, body: Body) -> Ints:
        """Runs in each series, for a body whose loops do not depend on outer variables."""
        any_value = dict.fromkeys(body.free, np.zeros(self._count, np.int64))
        return self._in_body(body, np.arange(self._count), any_value)

    def _holds_any(self, body: Body, part: range | Loop | Block) -> bool:
        if isinstance(part, range):
            return bool(len(self._members(body, part)[0]))
        return any(self._present(part.body, inner) for inner in part.body.parts)

    def _in_body(self, body: Body, series: Ints, bound: Bound) -> Ints:
        """For each instance of a body, the runs of that instance's series in it."""
        sizes = np.zeros(len(series), np.int64)
        for part in body.parts:
            if self._present(body, part):
                sizes += self._in_part(body, part, series, bound)
        return sizes

    def _in_part(self, body: Body, part: range | Loop | Block, series: Ints, bound: Bound) -> Ints:
        if isinstance(part, range):
            return self._members(body, part)[1][series]
        if isinstance(part, Block):
            if not part.body.counting:
                return self._fixed(part.body)[series]
            return self._in_body(part.body, series, bound_in_block(part, bound, len(series)))
        if not part.body.counting:
            counts = np.maximum(evaluate(part.count, bound, len(series)), 0)
            return counts * self._fixed(part.body)[series]
        first, last, ends = self._iteration_ends(part, series, bound)
        sizes: Ints = ends[last] - ends[first]
        return sizes

    def _iteration_at(
        self, loop: Loop, series: Ints, position: Ints, bound: Bound
    ) -> tuple[Ints, Ints]:
        """The iteration that holds each position, and the position within it."""
        if not loop.body.counting:
            return np.divmod(position, self._fixed(loop.body)[series])
        first, _, ends = self._iteration_ends(loop, series, bound)
        found = np.searchsorted(ends, ends[first] + position, side="right") - 1
        return found - first, ends[first] + position - ends[found]

    def _iteration_ends(self, loop: Loop, series: Ints, bound: Bound) -> tuple[Ints, Ints, Ints]:
        """A running sum of runs over iterations, and where each instance's start and stop in it."""
        sizing = (loop.body.counting - loop.bound.keys()) | variables(loop.count)
        examples, which = distinct(series, *(bound[variable] for variable in sizing))
        outer = _taken(bound, examples)
        counts = np.maximum(evaluate(loop.count, outer, len(examples)), 0)
        owner, iteration = iterations_of(counts)
        inner = bound_in_loop(loop, outer, owner, iteration)
        ends = np.append(0, np.cumsum(self._in_body(loop.body, series[examples][owner], inner)))
        stops = np.cumsum(counts)
        return (stops - counts)[which], stops[which], ends


def _taken(bound: Bound, instances: Ints) -> Bound:
    return {variable: values[instances] for variable, values in bound.items()}
