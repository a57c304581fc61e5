"""Checks of whole GM tensors, from the exact address ranges of the program's loops.

They take no sample, so they hold for a program of any length: bounds, bytes and cache lines that
cores share, atomic updates of bytes that nothing wrote, and outputs left unwritten.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npu_model.ir.arrays import Bools, Ints, combined, first_of_each, merged, overlapping_pairs
from npu_model.ir.footprints import Footprints, Ranges, footprints_of, ranges_of
from npu_model.ir.recording import Recording
from npu_model.ir.table import core_name
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Op
from npu_model.isa.instruction import AccessCost
from npu_model.isa.types import CACHE_LINE_BYTES
from npu_model.sim.hazards.findings import ERROR, WARNING, Bytes, Hazard, Location


class Party(NamedTuple):
    """All runs of one op on one core."""

    op: int
    core: int


class Clash(NamedTuple):
    """Two parties on different cores that touch the same bytes, or write to one cache line."""

    first: Party
    second: Party
    bytes: Bytes


def writes_gm(op: Op) -> bool:
    return op.gm_slot is not None and op.writes(op.gm_slot)


def is_scalar_store(op: Op) -> bool:
    """Whether it stores to GM through the data cache, which writes whole lines back."""
    return writes_gm(op) and isinstance(op.instruction.cost, AccessCost) and not op.bypasses_cache


class Tensors:
    def __init__(self, recording: Recording) -> None:
        self._recording, ops = recording, recording.ops
        self._writes = np.array([writes_gm(op) for op in ops], bool)
        self._scalar_stores = np.array([is_scalar_store(op) for op in ops], bool)
        self._atomic = np.array([bool(op.atomic) for op in ops], bool)
        self._ranges = functools.cache(lambda b: ranges_of(self._footprints[b], b.size_bytes))

    @functools.cached_property
    def _footprints(self) -> dict[Buffer, Footprints]:
        found, ops = footprints_of(self._recording), self._recording.ops
        buffers = [None if op.gm_slot is None else op.operands[op.gm_slot].buffer for op in ops]
        return {
            buffer: found.take(np.array([buffer is other for other in buffers], bool)[found.op])
            for buffer in self._recording.buffers
            if buffer.memory == "GM"
        }

    def _shared(self, wanted: Bools) -> Iterator[tuple[Buffer, Ranges]]:
        """The tensors that all cores see and that one of the `wanted` ops touches."""
        for buffer, found in self._footprints.items() if wanted.any() else ():
            if buffer.role not in ("private", "dump") and wanted[found.op].any():
                yield buffer, self._ranges(buffer)

    def location(self, party: Party) -> Location:
        recording = self._recording
        return Location.of_op(recording.ops[party.op], core_name(recording.chip, party.core))

    def out_of_bounds(self) -> Iterator[Hazard]:
        for buffer, f in self._footprints.items():
            wrong = f.take((f.start < 0) | (f.stop > buffer.size_bytes))
            for n, count in first_of_each(wrong.op):
                start, stop = int(wrong.start[n]), int(wrong.stop[n])
                start, stop = (
                    (start, min(stop, 0)) if start < 0 else (max(start, buffer.size_bytes), stop)
                )
                calls = (self.location(Party(wrong.op[n], wrong.core[n])),)
                where, writes = Bytes("GM", buffer.name, start, stop), self._writes[wrong.op[n]]
                yield outside(buffer, calls, where, count, writes=writes)

    def shared_bytes(self) -> Iterator[Clash]:
        """Those that one core writes and another reads or writes."""
        for buffer, ranges in self._shared(self._writes):
            pieces = ranges.pieces
            yield from _clashes(buffer, pieces, pieces.start, pieces.stop, self._writes)

    def shared_lines(self) -> Iterator[Clash]:
        """The cache lines that one core stores to through its scalar unit, and another writes."""
        for buffer, ranges in self._shared(self._scalar_stores):
            pieces, line = ranges.pieces.take(self._writes[ranges.pieces.op]), CACHE_LINE_BYTES
            start, stop = pieces.start // line * line, -(-pieces.stop // line) * line
            yield from _clashes(buffer, pieces, start, stop, self._scalar_stores)

    def updates_of_unwritten(self) -> Iterator[Hazard]:
        for buffer, ranges in self._shared(self._atomic):
            pieces = ranges.pieces.take(self._atomic[ranges.pieces.op])
            start, stop = _gaps(ranges, (self._writes & ~self._atomic)[ranges.pieces.op])
            gap = np.minimum(np.searchsorted(stop, pieces.start, side="right"), len(stop) - 1)
            if buffer.starts_written or not len(start):
                continue
            low, high = np.maximum(pieces.start, start[gap]), np.minimum(pieces.stop, stop[gap])
            wrong = np.flatnonzero(low < high)
            for n in (wrong[first] for first, _ in first_of_each(pieces.op[wrong])):
                where = Bytes("GM", buffer.name, int(low[n]), int(high[n]))
                yield update_of_unwritten(self.location(Party(pieces.op[n], pieces.core[n])), where)

    def unfinished_outputs(self) -> Iterator[Hazard]:
        for buffer in self._recording.buffers:
            if buffer.role == "output" and not buffer.starts_written:
                ranges = self._ranges(buffer)
                written = self._writes[ranges.pieces.op]
                if len(start := _gaps(ranges, written)[0]):
                    later = ranges.pieces.start[written & (ranges.pieces.start > start[0])]
                    stop = later.min(initial=buffer.size_bytes)
                    message = f"part of the output {buffer.name} is never written"
                    fix = "write it, or declare the tensor with input_output or zeroed=True"
                    gap = Bytes("GM", buffer.name, int(start[0]), int(stop))
                    yield Hazard("unwritten", WARNING, message, fix, (), gap)


def outside(
    buffer: Buffer, calls: tuple[Location], where: Bytes, count: int, *, writes: bool
) -> Hazard:
    verb, stop = "writes" if writes else "reads", buffer.at + buffer.size_bytes
    message = f"it {verb} outside {buffer.name}, which is bytes {buffer.at}..{stop}"
    fix = f"touch less, or make {buffer.name} larger"
    return Hazard("out-of-bounds", ERROR, message, fix, calls, where, count)


def update_of_unwritten(call: Location, where: Bytes) -> Hazard:
    message = f"{call.call} updates {where.buffer} atomically, but nothing wrote those bytes first"
    fix = "write them before any core's update, or declare an output that the host clears zeroed"
    return Hazard("unwritten", ERROR, message, fix, (call,), where)


def _gaps(ranges: Ranges, which: Bools) -> tuple[Ints, Ints]:
    """The parts of the windows that the chosen pieces leave uncovered."""
    pieces, far = ranges.pieces.take(which), np.iinfo(np.int64).max
    start, stop = merged(
        np.concatenate([pieces.start, [-far], ranges.window_stop]),
        np.concatenate([pieces.stop, ranges.window_start, [far]]),
    )
    return stop[:-1], start[1:]


def _clashes(
    buffer: Buffer, pieces: Footprints, start: Ints, stop: Ints, needed: Bools
) -> Iterator[Clash]:
    """Each pair of parties on different cores whose ranges meet, one with a `needed` op."""
    # Each party's own ranges are merged first, at addresses of its own.
    party, low = combined(pieces.op, pieces.core), start.min(initial=0)
    room = int(stop.max(initial=0) - low) + 1
    start, stop = merged(start - low + party * room, stop - low + party * room)
    example = np.zeros(party.max(initial=0) + 1, np.int64)
    example[party] = np.arange(len(party))
    op, core = pieces.op[example[start // room]], pieces.core[example[start // room]]
    start, stop = start % room + low, stop % room + low
    seen: set[tuple[Party, Party]] = set()
    for a, b in overlapping_pairs(start, stop):
        wanted = (core[a] != core[b]) & (needed[op[a]] | needed[op[b]])
        a, b = np.where(core[a] < core[b], [a, b], [b, a])[:, wanted]
        for n, _ in first_of_each(op[a], core[a], op[b], core[b]):
            first, second = (Party(int(op[x[n]]), int(core[x[n]])) for x in (a, b))
            if (first, second) not in seen:
                seen.add((first, second))
                both = [a[n], b[n]]
                where = Bytes("GM", buffer.name, int(start[both].max()), int(stop[both].min()))
                yield Clash(first, second, where)
