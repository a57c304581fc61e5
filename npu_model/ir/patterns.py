"""A program's accesses of GM as nested strided patterns, found without expanding regular loops.

Time is counted in the bytes that a core has moved so far. A size that changes with a loop index
is taken at the loop's middle iteration.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_model.ir.arrays import NONE, Floats, Ints
from npu_model.ir.index import Index, Int
from npu_model.ir.recording import Recording
from npu_model.ir.tree import Block, Body, Loop
from npu_model.isa.types import UNITS

STRIDE, COUNT, STEP = range(3)
Typical = Mapping[int, int]
_FIELDS = ("at", "repeats", "lanes", "repeat_stride")


@dataclasses.dataclass(frozen=True)
class Patterns:
    """Pattern i touches `length` bytes at `start + sum(index * stride)` over its axes' indices.

    It does so at `time + sum(index * step)`.
    """

    op: Ints
    writes: Ints
    start: Ints
    length: Ints
    time: Floats
    axes: Floats  # [patterns, axes, (STRIDE, COUNT, STEP)]
    factors: dict[int, Ints]  # how `start` changes with each free loop variable

    def take(self, which: Ints) -> "Patterns":
        fields = (self.op, self.writes, self.start, self.length)
        factors = {variable: factor[which] for variable, factor in self.factors.items()}
        op, writes, start, length = (field[which] for field in fields)
        return Patterns(op, writes, start, length, self.time[which], self.axes[which], factors)


class _Part(NamedTuple):
    patterns: Patterns
    volume: Floats  # the bytes that each unit moves


def patterns_of(recording: Recording) -> Patterns:
    """The patterns of all cores, on one clock: the bytes that all have moved, each at its pace."""
    finder = _Finder(recording)
    parts = [finder.of_body(body, {}) for body in recording.streams.values()]
    total, paced = sum(part.volume.sum() for part in parts), []
    for patterns, volume in parts:
        pace = total / volume[finder.unit[patterns.op]]
        axes = patterns.axes.copy()
        axes[..., STEP] *= pace[:, None]
        paced.append(dataclasses.replace(patterns, time=patterns.time * pace, axes=axes))
    return _joined(paced)


class _Finder:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._known: dict[tuple[Body, tuple[int, ...]], _Part] = {}
        traits = [
            (op.unit, NONE, 0, 0)
            if (slot := op.gm_slot) is None or not op.runs
            else (op.unit, slot, op.writes(slot), op.operands[slot].dtype.itemsize)
            for op in recording.ops
        ]
        self.unit, self._slot, self._writes, self._size = np.array(traits, np.int64).T

    def of_body(self, body: Body, typical: Typical) -> _Part:
        key = (body, tuple(typical.get(v, 0) for v in sorted(body.sizing)))
        if key not in self._known:
            volume, found = np.zeros(UNITS), []
            for part in body.parts:
                if isinstance(part, range):
                    parts = self._of_calls(body, part, typical)
                else:
                    parts = self._of_nested(part, typical)
                for patterns, moved in parts:
                    time = patterns.time + volume[self.unit[patterns.op]]
                    found.append(dataclasses.replace(patterns, time=time))
                    volume = volume + moved
            self._known[key] = _Part(_joined(found), volume)
        return self._known[key]

    def _of_nested(self, node: Loop | Block, typical: Typical) -> list[_Part]:
        if isinstance(node, Block):
            values = {variable: _at(value, typical) for variable, value in node.bound.items()}
            patterns, volume = self.of_body(node.body, {**typical, **values})
            return [_Part(_in_block(patterns, node.bound), volume)] if volume.any() else []
        if (count := _at(node.count, typical)) < 1:
            return []
        middle = count // 2
        values = {v: middle if t is None else int(t[middle]) for v, t in node.bound.items()}
        patterns, volume = self.of_body(node.body, {**typical, **values})
        step = volume[self.unit[patterns.op]]
        return [_Part(_looped(patterns, node, count, step), volume * count)] if volume.any() else []

    def _of_calls(self, body: Body, part: range, typical: Typical) -> list[_Part]:
        recording = self._recording
        calls = recording.first_call[body] + np.arange(part.start, part.stop)
        calls = calls[self._slot[recording.op_of_call[calls]] != NONE]
        if not len(calls):
            return []
        op = recording.op_of_call[calls].astype(np.int64)
        numbers = np.zeros((len(_FIELDS), len(calls)), np.int64)
        factors: dict[int, Ints] = collections.defaultdict(lambda: np.zeros(len(calls), np.int64))
        for n, (number, slot) in enumerate(zip(calls.tolist(), self._slot[op], strict=True)):
            for place, field in enumerate(_FIELDS):
                value = recording.calls[number].number((slot, field))
                numbers[place, n] = _at(value, {} if field == "at" else typical)
                if field == "at" and isinstance(value, Index):
                    for variable, factor in value.terms.items():
                        factors[variable][n] = factor
        start, rows, lanes, pitch = numbers
        rows, length = np.maximum(rows, 0), np.maximum(lanes, 0) * self._size[op]
        moved = (rows * length)[:, None] * (self.unit[op][:, None] == np.arange(UNITS))
        time = (np.cumsum(moved, axis=0) - moved)[np.arange(len(op)), self.unit[op]]
        rows, length = np.where(
            pitch <= length, [np.ones_like(rows), rows * length], [rows, length]
        )
        axes = np.stack([pitch, rows, length], axis=1)[:, None].astype(np.float64)
        patterns = Patterns(op, self._writes[op], start, length, time * 1.0, axes, dict(factors))
        return [_Part(patterns.take(np.flatnonzero(rows * length)), moved.sum(axis=0) * 1.0)]


def _at(value: Int, typical: Typical) -> int:
    if not isinstance(value, Index):
        return value
    return value.constant + sum(f * typical.get(v, 0) for v, f in value.terms.items())


def _in_block(patterns: Patterns, bound: Mapping[int, Int]) -> Patterns:
    start, factors = patterns.start, {v: f for v, f in patterns.factors.items() if v not in bound}
    for variable in patterns.factors.keys() & bound.keys():
        value, factor = bound[variable], patterns.factors[variable]
        start = start + factor * _at(value, {})
        for outer, scale in value.terms.items() if isinstance(value, Index) else ():
            factors[outer] = factors.get(outer, 0) + factor * scale
    return dataclasses.replace(patterns, start=start, factors=factors)


def _looped(patterns: Patterns, loop: Loop, count: int, step: Floats) -> Patterns:
    """One more axis if the loop's addresses advance evenly, and otherwise a copy for each turn."""
    own = [(patterns.factors[v], table) for v, table in loop.bound.items() if v in patterns.factors]
    factors = {v: factor for v, factor in patterns.factors.items() if v not in loop.bound}
    patterns = dataclasses.replace(patterns, factors=factors)
    if any(table is not None and np.diff(table, 2).any() for _, table in own):
        turn, which = np.divmod(np.arange(count * len(step)), len(step))
        moved = sum(f[which] * (turn if table is None else table[turn]) for f, table in own)
        patterns = patterns.take(which)
        time = patterns.time + turn * step[which]
        return dataclasses.replace(patterns, start=patterns.start + moved, time=time)
    start, stride = patterns.start, np.zeros(len(step))
    for factor, table in own:
        first, second = (0, 1) if table is None else table[[0, min(1, count - 1)]]
        start, stride = start + factor * first, stride + factor * (second - first)
    axis = np.stack([stride, np.full(len(step), count), step], axis=1)[:, None]
    return dataclasses.replace(patterns, start=start, axes=np.concatenate([patterns.axes, axis], 1))


def _joined(parts: Sequence[Patterns]) -> Patterns:
    if len(parts) == 1:
        return parts[0]
    edges = np.cumsum([0, *(len(part.op) for part in parts)])
    axes = np.zeros((edges[-1], max((part.axes.shape[1] for part in parts), default=0), 3))
    axes[..., COUNT] = 1
    factors = {v: np.zeros(edges[-1], np.int64) for part in parts for v in part.factors}
    for part, first, last in zip(parts, edges, edges[1:], strict=False):
        axes[first:last, : part.axes.shape[1]] = part.axes
        for variable, factor in part.factors.items():
            factors[variable][first:last] = factor
    op, writes, start, length, time = (
        np.concatenate([edges[:0], *(getattr(part, name) for part in parts)])
        for name in ("op", "writes", "start", "length", "time")
    )
    return Patterns(op, writes, start, length, time.astype(np.float64), axes, factors)
