"""Accesses of the same bytes, one a write, that nothing puts in order."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.ir.arrays import Bools, Ints, combined, first_of_each
from npu_model.ir.recording import Recording
from npu_model.ir.table import CallTable, Geometry, core_name
from npu_model.ir.tree import Op
from npu_model.isa.cube import SMALL_MMAD_FRACTALS
from npu_model.isa.types import FLOATS, FRACTAL, PIPES, REGISTERS, UNITS, VECTOR_REGISTERS
from npu_model.sim.hazards.findings import ERROR, WARNING, Bytes, Hazard, Location
from npu_model.sim.hazards.operands import Operands
from npu_model.sim.hazards.ordering import Ordering
from npu_model.sim.hazards.segments import Conflicts, conflicts, segments_of
from npu_model.sim.hazards.tensors import Party
from npu_model.sim.links import Links
from npu_model.sim.memory_map import MemoryMap

_S, _V, _M = (PIPES.index(pipe) for pipe in ("S", "V", "M"))
_COPY_PIPES = [PIPES.index(pipe) for pipe in ("MTE2", "MTE3", "FIX")]


class Accesses(NamedTuple):
    """Segments in running order. `start` and `stop` are flat; `base` undoes that."""

    start: Ints
    stop: Ints
    base: Ints
    slot: Ints
    writes: Ints
    row: Ints
    op: Ints
    core: Ints
    elements: Ints

    def take(self, which: Ints | Bools) -> "Accesses":
        return Accesses._make(field[which] for field in self)


def accesses_of(operands: list[Operands], *, auto_sync: bool) -> Accesses:
    """All but those that cannot race: registers, read-only tensors, what auto_sync orders."""
    table, rows = operands[0].table, operands[0].rows
    written = {
        o.buffer for op in table.recording.ops for n, o in enumerate(op.operands) if op.writes(n)
    }
    pipe, chosen = table.pipe[rows], []
    for o in operands:

        def may_race(op: Op, slot: int = o.slot) -> bool:
            buffer = op.operands[slot].buffer if slot < len(op.operands) else None
            if buffer is None or buffer.memory in (REGISTERS, VECTOR_REGISTERS):
                return False
            if op.operands[0].buffer.role == "dump":
                return False
            if buffer.memory == "GM":
                return buffer in written
            return not (auto_sync and op.pipe == "S")

        chosen.append(o.used & table.static(may_race, rows=rows))
    # Only the first and the last of equal vector accesses matter while no other pipe steps in.
    repeatable = (pipe == _V) & auto_sync
    period = np.cumsum(np.logical_or.reduce(chosen) & ~repeatable)
    parts = []
    for o, wanted in zip(operands, chosen, strict=True):
        numbers = np.flatnonzero(wanted)
        g = o.geometry.take(numbers)
        g = g._replace(at=g.at + o.base[numbers])
        keep = _ends_of_each(combined(period[numbers], g.at, o.span[numbers], g.elements))
        keep |= ~(repeatable[numbers] & g.unbroken)
        parts.append(_segments(o, numbers[keep], g.take(keep)))
    turn, *fields = (np.concatenate(field) for field in zip(*parts, strict=True))
    found = Accesses._make(fields)
    # An instruction reads before it writes.
    return found.take(np.argsort(2 * turn + found.writes, kind="stable"))


def _ends_of_each(key: Ints) -> Bools:
    ends = np.zeros(len(key), bool)
    ends[np.unique(key, return_index=True)[1]] = True
    ends[len(key) - 1 - np.unique(key[::-1], return_index=True)[1]] = True
    return ends


def _segments(o: Operands, numbers: Ints, geometry: Geometry) -> tuple[Ints, ...]:
    """Each segment's place among the operands, then its fields of `Accesses`."""
    owner, start, stop = segments_of(geometry)
    turn, row = numbers[owner], o.rows[numbers[owner]]
    op, core = o.table.op[row].astype(np.int64), o.table.core[row].astype(np.int64)
    slot, writes = np.full(len(row), o.slot), o.writes[turn].astype(np.int64)
    return turn, start, stop, o.base[turn], slot, writes, row, op, core, geometry.elements[owner]


def _conflicts(recording: Recording, accesses: Accesses, start: Ints) -> Iterator[Conflicts]:
    """Pairs of accesses that, if all are in order, put every two that may not race in order."""
    stop = start + accesses.stop - accesses.start
    atomic = np.array([bool(op.atomic) for op in recording.ops], bool)[accesses.op]
    atomic &= accesses.writes > 0
    # Atomic updates need no order among themselves, so towards plain writes they are like reads.
    yield from conflicts(start, stop, (accesses.writes > 0) & ~atomic)
    updated = np.isin(accesses.base, accesses.base[atomic])
    reads = updated & (accesses.writes == 0)
    cores = np.unique(accesses.core[atomic]) if reads.any() else ()
    for chosen in [atomic, *(reads | (atomic & (accesses.core == core)) for core in cores)]:
        own = np.flatnonzero(chosen)
        for found in conflicts(start[own], stop[own], atomic[own]) if len(own) else ():
            yield found._replace(earlier=own[found.earlier], later=own[found.later])


def races_within_clusters(
    table: CallTable,
    accesses: Accesses,
    ordering: Ordering,
    met: set[frozenset[Party]],
    *,
    auto_sync: bool,
) -> Iterator[Hazard]:
    """It adds to `met` the parties on different cores whose accesses it has compared."""
    # Moving each cluster to addresses of its own keeps it from meeting the others in GM.
    apart = _cluster(table.recording, accesses) << 48
    for found in _conflicts(table.recording, accesses, accesses.start + apart):
        first, second = accesses.row[found.earlier], accesses.row[found.later]
        pipe, across = table.pipe[first], table.core[first] != table.core[second]
        unsafe = np.isin(pipe, _COPY_PIPES) & (accesses.writes[found.earlier] > 0)
        unsafe |= (pipe == _V) & (not auto_sync)
        unsafe |= (pipe == _M) & (accesses.elements[found.later] < SMALL_MMAD_FRACTALS * FRACTAL**2)
        suspect = (first != second) & (unsafe | (table.core_pipe[first] != table.core_pipe[second]))
        if auto_sync:
            suspect &= (pipe != _S) | across
        parties = [x[rows[across]] for rows in (first, second) for x in (table.op, table.core)]
        for n, _ in first_of_each(*parties):
            ends = [int(x[n]) for x in parties]
            met.add(frozenset((Party(*ends[:2]), Party(*ends[2:]))))
        pairs = np.flatnonzero(suspect)
        pairs = pairs[~ordering.holds(first[pairs], second[pairs])]
        yield from _hazards(table.recording, accesses, Conflicts._make(x[pairs] for x in found))


def with_automatic_flags(operands: list[Operands], links: Links) -> Links:
    """`links`, with each scalar access of UB waiting for the last access that it conflicts with.

    The compiler puts a flag there. It holds up the scalar unit, and so every later call too.
    """
    table, accesses = operands[0].table, accesses_of(operands, auto_sync=False)
    in_ub = np.zeros(len(accesses.row), bool)
    for slot in table.recording.slots:
        uses_ub = table.of_operand(slot, lambda o, _: o.buffer.memory == "UB", rows=accesses.row)
        in_ub |= uses_ub & (accesses.slot == slot)
    accesses, source = accesses.take(in_ub), links.source.copy()
    for found in conflicts(accesses.start, accesses.stop, accesses.writes > 0):
        first, second = accesses.row[found.earlier], accesses.row[found.later]
        waits = (table.pipe[first] != _S) & (table.pipe[second] == _S)
        waits &= table.core[first] == table.core[second]
        np.maximum.at(source, second[waits], first[waits])
    return links._replace(source=source)


def races_between_clusters(recording: Recording, shared: Accesses) -> Iterator[Hazard]:
    """Cores that never signal each other are in no order at all."""
    cluster = _cluster(recording, shared)
    for found in _conflicts(recording, shared, shared.start):
        across = cluster[found.earlier] != cluster[found.later]
        yield from _hazards(recording, shared, Conflicts._make(x[across] for x in found))


def in_shared_memory(accesses: Accesses, layout: MemoryMap) -> Accesses:
    shared = accesses.take(accesses.base < layout.shared_bytes)
    key = combined(shared.start, shared.stop, shared.writes, shared.core, shared.op)
    return shared.take(np.sort(np.unique(key, return_index=True)[1]))


def _cluster(recording: Recording, accesses: Accesses) -> Ints:
    return accesses.core // UNITS * (len(recording.clusters) > 1)


def _hazards(recording: Recording, accesses: Accesses, found: Conflicts) -> Iterator[Hazard]:
    pairs = [
        index for index, _ in first_of_each(accesses.row[found.earlier], accesses.row[found.later])
    ]
    earlier, later = (accesses.take(side[pairs]) for side in found[:2])
    same_core = (earlier.core == later.core).astype(np.int64)
    for n, count in first_of_each(earlier.op, later.op, earlier.slot, later.slot, same_core):
        ops = recording.ops[earlier.op[n]], recording.ops[later.op[n]]
        first, second = (
            Location.of_op(op, core_name(recording.chip, side.core[n]))
            for op, side in zip(ops, (earlier, later), strict=True)
        )
        buffer = ops[1].operands[later.slot[n]].buffer
        start = max(earlier.start[n], later.start[n]) - later.base[n]
        stop = min(earlier.stop[n], later.stop[n]) - later.base[n]
        where = Bytes(buffer.memory, buffer.name, int(start), int(stop))
        # By line, since one call in the source can be several ops once its loop is unrolled.
        alike = np.array([(op.call, op.line) == (ops[1].call, ops[1].line) for op in recording.ops])
        own = alike[accesses.op] & (accesses.core == later.core[n])
        again = bool(same_core[n] and (accesses.row[own] <= earlier.row[n]).any())
        writes = bool(earlier.writes[n]), bool(later.writes[n])
        yield from race(recording.chip, ops, (first, second), writes, where, count, again=again)


def race(
    chip: Chip,
    ops: tuple[Op, Op],
    calls: tuple[Location, Location],
    writes: tuple[bool, bool],
    where: Bytes,
    count: int = 1,
    *,
    again: bool = False,
) -> Iterator[Hazard]:
    """The finding, if any, for two accesses that nothing puts in order."""
    first, second = calls
    if all(writes) and ops[0].atomic and ops[0].atomic == ops[1].atomic:
        rounds = ops[0].atomic == "add" and ops[0].operands[0].dtype in FLOATS
        if rounds and first.core != second.core:
            message = (
                "several cores add to these bytes atomically, so the order of the sum is free and "
                "its last bits can differ from run to run"
            )
            fix = "if the bits must repeat, give each core a workspace and add those up in order"
            yield Hazard("atomic-order", WARNING, message, fix, calls, where, count)
        return
    verbs = ["write" if each else "read" for each in writes]
    waiter = f"{second.call}, when it runs again," if again else second.call
    yield Hazard(
        kind=f"{verbs[1]}-after-{verbs[0]}",
        # The scalar unit issues the later call itself, so only the documents object.
        severity=WARNING if first.pipe == "S" and first.core == second.core else ERROR,
        message=f"nothing makes {waiter} wait for the {verbs[0]} of {first.call}",
        fix=_fix(chip, first, second),
        calls=calls,
        bytes=where,
        count=count,
    )


def _fix(chip: Chip, first: Location, second: Location) -> str:
    if first.core != second.core:
        if not chip["cross_core_modes"]:
            return "keep the cores to bytes of their own, or put sync_all between the two calls"
        return (
            f"keep the cores to bytes of their own, or put cross_core_set_flag on {first.pipe} "
            "after the first call and cross_core_wait_flag before the second"
        )
    if first.pipe == second.pipe:
        return f'pipe_barrier("{first.pipe}") between them'
    return f'flag("{first.pipe}", "{second.pipe}") between them ({first.pipe}_{second.pipe})'
