"""Loads a flat list of calls in bulk, and a pass that folds it into loops.

Folding loses nothing. It looks for a stretch in which the same ops recur with one period, and
makes that a loop. A number that does not advance evenly over the iterations becomes a listed one.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_model.ir.arrays import Ints
from npu_model.ir.expansion import Expansion
from npu_model.ir.index import new_variable
from npu_model.ir.recording import Recording
from npu_model.ir.table import expanded
from npu_model.ir.tree import Body, Call, Column, Loop, Node, Op, Streams, Term, is_shape

_PERIODS_TRIED = 8
# Shorter stretches stay as they are: a loop costs its readers more than a few calls do.
_LEAST_SAVED = 8


class FlatCalls(NamedTuple):
    """Calls in program order, as columns.

    Attributes:
        ops: The distinct ops.
        op: Each call's index into `ops`.
        group: Each call's group of cores.
        columns: The calls' numbers. A call's entry is unused where its op lacks the column.
    """

    ops: Sequence[Op]
    op: Ints
    group: Ints
    columns: Mapping[Column, Ints]


def flattened(recording: Recording) -> FlatCalls:
    """A program with every loop unrolled."""
    table = expanded(recording, list(recording.streams), Expansion())
    names = dict.fromkeys(name for op in recording.ops for name in op.columns)
    op, group = table.op.astype(np.int64), table.group.astype(np.int64)
    return FlatCalls(recording.ops, op, group, {name: table.column(name) for name in names})


def fold(calls: FlatCalls) -> Streams:
    """Each group's calls, in as few loops as can be found."""
    if not len(calls.op):
        return {}
    folder, streams = _Folder(calls), {}
    for group in np.unique(calls.group).tolist():
        rows = np.flatnonzero(calls.group == group)
        streams[group] = Body(folder.nodes(rows, np.zeros(len(rows), np.int64)))
    return streams


class _Folder:
    """Works from the outside in. A loop's body is its first iteration, with terms added."""

    def __init__(self, calls: FlatCalls) -> None:
        self._ops, self._op = calls.ops, calls.op
        self._sized = calls.op.copy()  # a hash of each call's op and sizes
        example = np.zeros(len(calls.ops), np.int64)
        example[calls.op] = np.arange(len(calls.op))
        factors = np.random.default_rng(0).integers(2**62, size=len(calls.columns))
        # Most columns are the same in all calls of an op. Only the others are kept for each call.
        fixed, varying = dict[Column, list[int]](), dict[Column, Ints]()
        for factor, (name, values) in zip(factors, calls.columns.items(), strict=True):
            kept = values * np.array([name in op.columns for op in calls.ops], bool)[calls.op]
            if (kept == kept[example][calls.op]).all():
                fixed[name] = kept[example].tolist()
                continue
            varying[name] = kept
            if is_shape(name):
                self._sized += kept * factor
        self._names = list(varying)
        self._numbers = np.array([*varying.values()], np.int64).reshape(-1, len(calls.op)).T
        self._fixed = [[each[n] for each in fixed.values()] for n in range(len(calls.ops))]
        names = [*varying, *fixed]
        self._places = [[names.index(name) for name in op.columns] for op in calls.ops]
        # Sets of terms, by number. Calls can share a loop only if their outer terms are the same.
        self._terms: list[tuple[Term, ...]] = [()]
        self._term_numbers = {self._terms[0]: 0}

    def nodes(self, rows: Ints, terms: Ints) -> Iterator[Node]:
        # Iterations of one size are tried first, since only such a loop can be extended in time.
        for kinds in (self._sized, self._op) if len(rows) > _LEAST_SAVED else ():
            period, stretches = _repetitions(kinds[rows] + (terms << 32))
            if stretches:
                done = 0
                for start, count in stretches:
                    yield from self.nodes(rows[done:start], terms[done:start])
                    done = start + count * period
                    yield self._loop(
                        rows[start:done].reshape(count, period), terms[start:][:period]
                    )
                yield from self.nodes(rows[done:], terms[done:])
                return
        for op, numbers, own in zip(
            self._op[rows].tolist(), self._numbers[rows].tolist(), terms.tolist(), strict=True
        ):
            numbers += self._fixed[op]
            yield Call(self._ops[op], tuple(numbers[n] for n in self._places[op]), self._terms[own])

    def _loop(self, rows: Ints, outer: Ints) -> Loop:
        """`rows` is [iterations, calls]."""
        change = self._numbers[rows] - self._numbers[rows[0]]
        even = (change == change[1] * np.arange(len(rows))[:, None, None]).all(axis=0)
        counter, listed = new_variable(), dict[bytes, int]()
        bound: dict[int, Ints | None] = {counter: None}
        added: dict[int, list[Term]] = {}
        for call, place in np.argwhere(change.any(axis=0)).tolist():
            variable, factor = counter, int(change[1, call, place])
            if not even[call, place]:
                values, factor = change[:, call, place].copy(), 1
                variable = listed.setdefault(values.tobytes(), new_variable())
                bound[variable] = values
            added.setdefault(call, []).append(Term(self._names[place], variable, factor))
        terms = outer.copy()
        for call, new in added.items():
            own = (*self._terms[outer[call]], *new)
            terms[call] = self._term_numbers.setdefault(own, len(self._terms))
            if terms[call] == len(self._terms):
                self._terms.append(own)
        return Loop(len(rows), bound, Body(self.nodes(rows[0], terms)))


def _repetitions(symbols: Ints) -> tuple[int, list[tuple[int, int]]]:
    """The period that saves most symbols, and the start and count of each stretch that has it."""
    found = {period: list(_stretches(symbols, period)) for period in _likely_periods(symbols)}
    best = max(found, key=lambda p: p * sum(count - 1 for _, count in found[p]), default=0)
    return best, found.get(best, [])


def _likely_periods(symbols: Ints) -> list[int]:
    """The shifts under which most symbols meet their like, by the autocorrelation."""
    distinct, which = np.unique(symbols, return_inverse=True)
    phases = np.exp(2j * np.pi * np.random.default_rng(0).random(len(distinct)))[which]
    spectrum = np.fft.fft(phases, 2 << len(symbols).bit_length())
    matches = np.fft.ifft(abs(spectrum) ** 2).real[1 : len(symbols) // 2 + 1].round(3)
    periods: list[int] = (np.argsort(-matches, kind="stable")[:_PERIODS_TRIED] + 1).tolist()
    return periods


def _stretches(symbols: Ints, period: int) -> Iterator[tuple[int, int]]:
    same = np.concatenate([[False], symbols[period:] == symbols[:-period], [False]])
    edges = np.flatnonzero(np.diff(same)).reshape(-1, 2)
    done = 0
    for first, last in edges[np.diff(edges)[:, 0] >= max(period, _LEAST_SAVED)].tolist():
        start = max(first, done)
        if (count := (last - start) // period + 1) > 1:
            yield start, count
            done = start + count * period
