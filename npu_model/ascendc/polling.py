"""Finds loops in which a core polls GM for another core's write, and turns them into signals.

Read as plain accesses, such a loop races with the write. It is really a wait, which also orders
whatever the two cores do before and after it. A line counts as polling if some core was seen to
spin there: it read one word again and again, and did no other work, until another core wrote it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.chips import Chip
from npu_model.ir.arrays import NONE, combined, earlier_with_same
from npu_model.ir.table import core_name
from npu_model.ir.tree import Call, Op, Signal
from npu_model.isa import scalar, sync
from npu_model.isa.types import UNITS
from npu_model.sim.execute.stepping import Rows, table_of
from npu_model.sim.hazards.findings import ERROR, Hazard, Location
from npu_model.sim.hazards.tensors import writes_gm

_FIRST_SIGNAL = 2**30  # above the ids of IBSet's signals


class Poll(NamedTuple):
    """A line that polls. It is stale if it would keep reading its own data cache."""

    call: Location
    is_stale: bool

    @property
    def note(self) -> str:
        return (
            f"{self.call.line} polls GM. It is checked and timed as a wait for the other core's "
            "write."
        )

    def hazards(self) -> Iterator[Hazard]:
        message = "it polls GM through the data cache, so it may never see the other core's write"
        fix = "call DataCacheCleanAndInvalid before each read, or use ReadGmByPassDCache"
        if self.is_stale:
            yield Hazard("stale-cache", ERROR, message, fix, (self.call,))


def with_polls_as_waits(
    chip: Chip, calls: list[Call], rows: Rows
) -> tuple[list[Call], Rows, list[Poll]]:
    """`rows` are in the order in which they ran."""
    ops = [call.op for call in calls]
    shared = {_buffer(op) for op in ops if _reads_word(op)}
    shared &= {_buffer(op) for op in ops if writes_gm(op)}
    if not shared:
        return calls, rows, []
    words = _Words(chip, calls, rows, [_buffer(op) in shared for op in ops])
    spins = {ops[rows.call[read]].line: (read, again) for read, again in words.spins()}
    if not spins:
        return calls, rows, []
    polls = np.flatnonzero(
        np.array([_reads_word(op) and op.line in spins for op in ops])[rows.call]
    )
    # A signal's set goes just after the write, and its wait replaces the first poll to see it.
    seen = dict[tuple[int, int], int]()
    for poll in polls.tolist():
        for write in words.writes_before(poll):
            seen.setdefault((write, words.core[poll]), poll)
    added, places = list[Call](), list[int]()
    for number, ((write, _), poll) in enumerate(seen.items()):
        signal = Signal("polled", _FIRST_SIGNAL + number, mode=0)
        added.append(_set(ops[rows.call[write]], signal))
        added.append(_wait(ops[rows.call[poll]], signal, int(words.core[write])))
        places += write, poll
    kept = np.delete(np.arange(len(rows.call)), polls)
    place = np.concatenate([kept, np.array(places, np.int64)])
    call = np.concatenate([rows.call[kept], len(calls) + np.arange(len(added))])
    joined = rows.take(place)._replace(call=call).take(np.argsort(place, kind="stable"))
    return [*calls, *added], joined, [words.poll(*spin) for spin in spins.values()]


def _buffer(op: Op) -> object:
    return None if op.gm_slot is None else op.operands[op.gm_slot].buffer


def _reads_word(op: Op) -> bool:
    return op.instruction is scalar.GET_VALUE and op.gm_slot is not None


def _set(write: Op, signal: Signal) -> Call:
    labels = write.pipe, write.unit, write.stage, write.line
    return Call(
        Op(sync.CROSS_CORE_SET_FLAG, *labels, signal=signal, listed=False, part_of=write.call)
    )


def _wait(poll: Op, signal: Signal, sender: int) -> Call:
    labels, attributes = (
        (poll.pipe, poll.unit, poll.stage, poll.line),
        (("sender", divmod(sender, UNITS)),),
    )
    return Call(
        Op(
            sync.CROSS_CORE_WAIT_FLAG,
            *labels,
            attributes=attributes,
            signal=signal,
            part_of=poll.call,
        )
    )


class _Words:
    """The scalar reads of GM in a launch, and the writes to the same tensors."""

    def __init__(self, chip: Chip, calls: list[Call], rows: Rows, shared: list[bool]) -> None:
        self._chip, self._ops, self._call = chip, [call.op for call in calls], rows.call
        self.core = rows.group * UNITS + self._each(lambda op: op.unit or 0)
        watched = np.array(shared)[rows.call]
        self._reads = np.flatnonzero(watched & self._each(_reads_word))
        self._writes = np.flatnonzero(watched & self._each(writes_gm))
        self._read = table_of(chip, calls, rows.take(self._reads)).geometry(1)
        self._written = table_of(chip, calls, rows.take(self._writes)).geometry(0)
        self._write_stops = self._written.at + self._written.span

    def _each(self, read: Callable[[Op], int]) -> npt.NDArray[Any]:
        return np.array([read(op) for op in self._ops])[self._call]

    def spins(self) -> Iterator[tuple[int, int]]:
        """Pairs of reads with no work of their core between them, but another's write."""
        works = self._each(lambda op: not _may_be_in_a_spin(op))
        by_core = np.argsort(self.core, kind="stable")
        work_done = np.empty(len(works), np.int64)
        work_done[by_core] = np.cumsum(works[by_core])
        reads = self._reads
        alike = combined(self._call[reads], self.core[reads], self._read.at, work_done[reads])
        (previous,) = earlier_with_same(alike, 1)
        writes_so_far = np.searchsorted(self._writes, reads)
        for n in np.flatnonzero((previous != NONE) & (writes_so_far > writes_so_far[previous])):
            if max(self.writes_before(reads[n]), default=NONE) > reads[previous[n]]:
                yield int(reads[previous[n]]), int(reads[n])

    def writes_before(self, read: int) -> list[int]:
        """Each other core's last write to the word that a row reads."""
        at, buffer = self._read.at[np.searchsorted(self._reads, read)], _buffer(self._op(read))
        near = (self._writes < read) & (self._written.at <= at) & (at < self._write_stops)
        last = {}
        for n in np.flatnonzero(near & (self.core[self._writes] != self.core[read])).tolist():
            row, within = int(self._writes[n]), at - self._written.addresses(n)
            if (
                _buffer(self._op(row)) == buffer
                and ((within >= 0) & (within < self._written.size[n])).any()
            ):
                last[self.core[row]] = row
        return list(last.values())

    def poll(self, read: int, again: int) -> Poll:
        op, core = self._op(read), self.core[read]
        between = np.unique(self._call[read:again][self.core[read:again] == core])
        cleans = any(self._ops[call].instruction.flushes for call in between)
        call = Location.of_op(op, core_name(self._chip, core))
        return Poll(call, is_stale=not (cleans or op.bypasses_cache))

    def _op(self, row: int) -> Op:
        return self._ops[int(self._call[row])]


def _may_be_in_a_spin(op: Op) -> bool:
    is_local = not (op.operands or (op.signal and op.signal.crosses_cores))
    return is_local or _reads_word(op) or op.instruction.flushes
