"""`Machine`: runs calls as they come, on memories that last from one batch of them to the next."""

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from npu_model.chips import Chip
from npu_model.ir.arrays import Ints
from npu_model.ir.expansion import Placement
from npu_model.ir.recording import Recording
from npu_model.ir.table import CallTable
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Body, Call, Op
from npu_model.isa.types import BLOCK_BYTES, REGISTER_BYTES, UNITS, VECTOR_REGISTERS
from npu_model.sim.execute import interpreter
from npu_model.sim.execute.executor import (
    MAX_MEMORY_BYTES,
    SPARE_BYTES,
    fault_of,
)
from npu_model.sim.execute.steps import (
    HEAD_COLUMNS,
    LEAST_PLACES,
    WORD_BYTES,
    Kind,
    Place,
    Step,
    Steps,
    executable,
    guarded_slot,
)
from npu_model.sim.memory_map import MemoryMap

REGISTER_FILE_BYTES = 2**18
Bytes = npt.NDArray[np.uint8]
Packed = npt.NDArray[np.int32]

# The interpreter is compiled for each size of memory, so most programs get this one.
_LEAST_MEMORY_BYTES = 2**26
# Kernels that round a matrix up to whole fractals read past its end, and do not use the excess.
_OVERREAD_BYTES = 2**16
_STEPS_AT_ONCE, _STEPS_IN_ONE_LOOP = 256, 2**13
# From this many rows, all kinds of step share one loop, which is compiled for the batch.
_ROWS_FOR_ONE_LOOP = 50_000
# From this many elements written, the faster forms of step repay their compiling.
_ELEMENTS_FOR_FAST_STEPS = 2_000_000
# Once this many batches have come, those of up to so many rows reuse each call's steps.
_BATCHES_BEFORE_REUSE, _MOST_ROWS_REUSED = 4, 128
_MOST_PLANS = 256

_MISPLACED = "an operand lies outside its memory, or starts in the middle of an element"
_COLUMNS = Step.of(range(HEAD_COLUMNS))
_ADDRESS_COLUMNS = slice(HEAD_COLUMNS, None, len(Place._fields))


class Rows(NamedTuple):
    """Runs of calls, in order. Variable `v` of row `r` is `values[start[r] + v]`."""

    call: Ints
    group: Ints
    start: Ints
    values: Ints

    def take(self, which: slice | Ints) -> "Rows":
        return Rows(self.call[which], self.group[which], self.start[which], self.values)


class _Address(NamedTuple):
    """One operand of a call, apart from its variables and its group."""

    at: int
    terms: list[tuple[int, int]]
    span: int
    base: int
    is_own: bool
    room: int


# A call with all that its steps depend on. Its addresses count only by alignment and overlap.
_Pattern = tuple[int | None, ...]
_Turn = tuple[Kind, Packed, int]  # a table of steps of one kind, and how many it holds


class _Plan(NamedTuple):
    """The steps of a batch, less its addresses: number `sources[n]` of those goes to `cells[n]`."""

    steps: Packed
    cells: Ints
    sources: Ints
    bounds: list[tuple[int, int, int]]


def _runs_of_a_kind(steps: Packed) -> list[tuple[int, int, int]]:
    """Each one's kind, first step and stop. None is longer than a table."""
    kind = steps[:, _COLUMNS.kind]
    edges = np.flatnonzero(np.diff(kind, prepend=-1, append=-1)).tolist()
    return [
        (int(kind[start]), first, min(first + _STEPS_AT_ONCE, stop))
        for start, stop in itertools.pairwise(edges)
        for first in range(start, stop, _STEPS_AT_ONCE)
    ]


def table_of(chip: Chip, calls: Sequence[Call], rows: Rows) -> CallTable:
    """Some rows as a table, whose `recording` holds just the calls that they use."""
    used, call = np.unique(rows.call, return_inverse=True)
    body = Body(calls[number] for number in used.tolist())
    recording = _recording(chip, {0: body})
    order = np.argsort(call, kind="stable")
    placements = []
    for number, own in enumerate(np.split(order, np.flatnonzero(np.diff(call[order])) + 1)):
        if variables := {term.variable for term in body.calls[number].terms}:
            bound = {variable: rows.values[rows.start[own] + variable] for variable in variables}
            placements.append(Placement(number, own, bound))
    groups, weight = tuple(np.unique(rows.group).tolist()), np.ones(len(call))
    return CallTable(
        recording, groups, rows.group.astype(np.int32), call.astype(np.int32), weight, placements
    )


def _width(places: int) -> int:
    return HEAD_COLUMNS + places * len(Place._fields)


def _recording(chip: Chip, streams: dict[int, Body]) -> Recording:
    return Recording("launch", chip, False, 1, (), {}, {}, np.zeros(0, np.uint8), streams)


@functools.cache
def _device() -> jax.Device:
    # Reading a result back is free only on the host.
    return jax.devices("cpu")[0]


@functools.cache
def _number(value: int) -> Array:
    number: Array = jax.device_put(np.int32(value), _device())
    return number


class Machine:
    """The memories of some groups of cores, and the buffers that they share.

    A call that leaves its memory is noted in `faults`, and the rest go on.

    Attributes:
        calls: What `Rows.call` counts. The caller adds to it.
        faults: Why an op could not be executed.
    """

    def __init__(self, chip: Chip, groups: int) -> None:
        self.calls: list[Call] = []
        self.faults: dict[Op, str] = {}
        self.groups, self._chip, self._arithmetic = groups, chip, chip.arithmetic
        empty = dataclasses.replace(
            _recording(chip, dict.fromkeys(range(groups), Body(()))),
            buffers=(Buffer("padding", VECTOR_REGISTERS, BLOCK_BYTES),),
            registers=np.zeros(REGISTER_FILE_BYTES, np.uint8),
        )
        self._layout = MemoryMap(empty, _OVERREAD_BYTES)
        self._memory: Array | None = None
        self._size_bytes = 0
        self._kinds: dict[Kind, int] = {}
        self._batches = 0
        self._addresses: dict[int, list[_Address] | None] = {}
        self._steps: dict[_Pattern, Packed] = {}
        self._plans: dict[tuple[_Pattern, ...], _Plan] = {}
        self._view: Bytes | None = None
        self._regions: dict[tuple[Buffer, int], slice] = {}

    def add(self, buffer: Buffer) -> None:
        """Gives room to a buffer that all cores share. It starts unwritten."""
        self._layout.append(buffer)
        self._view = None
        if (needed := self._layout.total_bytes + SPARE_BYTES) > MAX_MEMORY_BYTES:
            raise ValueError(
                f"the launch is too large to execute: it needs {needed:,} bytes of modelled "
                f"memory and the limit is {MAX_MEMORY_BYTES:,}; use a smaller problem"
            )

    def view(self, buffer: Buffer, core: int = 0) -> Bytes:
        """A shared buffer, or the memory of a core that `buffer` lies in, to read or to write.

        It is valid until the next `add`, `run` or `release`.
        """
        if (buffer, core) not in self._regions:
            group, unit = divmod(core, UNITS)
            base, is_own, size = self._layout.place_of(buffer, unit)
            start = base + is_own * group * self._layout.group_bytes
            self._regions[buffer, core] = slice(start, start + size)
        return self._bytes()[self._regions[buffer, core]]

    def run(self, rows: Rows) -> None:
        self._batches += 1
        if not len(rows.call):
            return
        is_short = self._batches > _BATCHES_BEFORE_REUSE and len(rows.call) <= _MOST_ROWS_REUSED
        with jax.enable_x64(False):
            if is_short and (placed := self._placed(rows)):
                self._run_in_turn(self._reused_turns(rows, *placed))
            elif len(rows.call) < _ROWS_FOR_ONE_LOOP:
                for part in self._new_steps(rows):
                    self._run_in_turn(self._turns(part))
            else:
                self._run_in_one_loop(rows)
        self._view = None
        if any(kind.guarded is not None for kind in self._kinds):
            self._note_fault()

    def release(self) -> None:
        """Gives up the memory, when no more is to be run or read."""
        self._memory = self._view = None
        self._steps.clear()
        self._plans.clear()

    def _words(self) -> Array:
        """The memory, made larger if buffers have been added that it has no room for."""
        needed, old = self._layout.total_bytes + SPARE_BYTES, self._memory
        if old is not None and self._size_bytes >= needed:
            return old
        self._size_bytes = max(1 << (needed - 1).bit_length(), _LEAST_MEMORY_BYTES)
        with jax.default_device(_device()):
            shape = self._size_bytes // WORD_BYTES
            self._memory = jnp.full(shape, interpreter.NO_FAULT, device=_device())
        self._view = None
        if old is not None:
            self._bytes()[: old.nbytes] = np.asarray(old).view(np.uint8)
        return self._memory

    def _bytes(self) -> Bytes:
        # Nothing else holds this array, so it can be changed in place. Going through XLA for
        # each small change would take longer than the calls do.
        if self._view is None:
            address = self._words().block_until_ready().unsafe_buffer_pointer()
            held = (ctypes.c_char * self._size_bytes).from_address(address)
            self._view = np.frombuffer(memoryview(held), np.uint8)
        return self._view

    def _new_steps(self, rows: Rows) -> Iterator[Packed]:
        table = table_of(self._chip, self.calls, rows)
        order, layout = np.arange(len(table)), self._layout
        fast = len(table) >= _ROWS_FOR_ONE_LOOP or bool(
            table.extent(0)[2].sum() >= _ELEMENTS_FOR_FAST_STEPS
        )
        try:
            steps = Steps(table, order, self._kinds, fast=fast, layout=layout)
        except ValueError:
            fine = executable(table, order, layout)
            for op in np.unique(table.op[~fine]):
                self.faults[table.recording.ops[op]] = _MISPLACED
            steps = Steps(table, order[fine], self._kinds, fast=fast, layout=layout)
        # A fault names its call by our number for it.
        call_of_op = np.zeros(len(table.recording.ops), np.int32)
        call_of_op[table.op] = rows.call
        for first in range(0, len(steps), _STEPS_IN_ONE_LOOP):
            part = steps.packed(first, first + _STEPS_IN_ONE_LOOP)
            part[:, _COLUMNS.op] = call_of_op[part[:, _COLUMNS.op]]
            yield part

    def _placed(self, rows: Rows) -> tuple[list[_Pattern], list[list[int]]] | None:
        """Each row's pattern and flat addresses; None if one of them lies outside its memory."""
        patterns, places, values = [], [], rows.values.tolist()
        each = zip(rows.call.tolist(), rows.group.tolist(), rows.start.tolist(), strict=True)
        for row, (call, group, start) in enumerate(each):
            if call not in self._addresses:
                self._addresses[call] = self._addresses_of(rows.take(slice(row, row + 1)))
            addresses, flat, pattern = self._addresses[call], [], list[int | None]([call])
            if addresses is None:
                pattern += (group, *(values[start + t.variable] for t in self.calls[call].terms))
            for at, terms, span, base, is_own, room in addresses or ():
                for variable, factor in terms:
                    at += factor * values[start + variable]
                if not 0 <= at <= room - span:
                    return None
                flat.append(at + base + is_own * group * self._layout.group_bytes)
                apart = flat[-1] - flat[0]
                overlaps = addresses and -span < apart < addresses[0].span
                pattern += (at % REGISTER_BYTES, apart if overlaps else None)
            patterns.append(tuple(pattern))
            places.append(flat)
        return patterns, places

    def _reused_turns(
        self, rows: Rows, patterns: list[_Pattern], places: list[list[int]]
    ) -> Iterator[_Turn]:
        if (key := tuple(patterns)) not in self._plans:
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = self._plan(rows, patterns, places)
        steps, cells, sources, bounds = self._plans[key]
        steps = steps.copy()
        steps.ravel()[cells] += np.array([0, *itertools.chain(*places)], np.int32)[sources]
        return self._turns(steps, bounds)

    def _plan(self, rows: Rows, patterns: list[_Pattern], places: list[list[int]]) -> _Plan:
        parts, sources, taken = [], [], 1
        for row, (pattern, flat) in enumerate(zip(patterns, places, strict=True)):
            if pattern not in self._steps:
                made = list(self._new_steps(rows.take(slice(row, row + 1))))
                steps = np.concatenate(made) if made else np.zeros((0, _width(len(flat))), np.int32)
                steps[:, _ADDRESS_COLUMNS][:, : len(flat)] -= np.array(flat, np.int32)
                self._steps[pattern] = steps
            parts.append(self._steps[pattern])
            sources.append(range(taken, taken := taken + len(flat)))
        width = max(_width(LEAST_PLACES), *(part.shape[1] for part in parts))
        steps = np.zeros((sum(map(len, parts)), width), np.int32)
        source, done = np.zeros(steps.shape, np.int64), 0
        for part, own in zip(parts, sources, strict=True):
            steps[done : done + len(part), : part.shape[1]] = part
            source[done : (done := done + len(part)), _ADDRESS_COLUMNS][:, : len(own)] = own
        return _Plan(steps, np.flatnonzero(source), source[source > 0], _runs_of_a_kind(steps))

    def _addresses_of(self, row: Rows) -> list[_Address] | None:
        """None for a call whose steps have more in them that varies than its addresses."""
        op, numbers, terms = self.calls[row.call[0]]
        varying = {term.column for term in terms}
        if guarded_slot(op) is not None or not varying.isdisjoint(op.instruction.numbers):
            return None
        if any(isinstance(column, tuple) and column[1] != "at" for column in varying):
            return None
        table = table_of(self._chip, self.calls, row)
        return [
            _Address(
                numbers[op.columns.index((slot, "at"))],
                [(term.variable, term.factor) for term in terms if term.column == (slot, "at")],
                int(table.geometry(slot).span[0]),
                *self._layout.place(op, slot),
            )
            for slot in range(len(op.operands))
        ]

    def _turns(self, steps: Packed, bounds: Sequence[tuple[int, int, int]] = ()) -> Iterator[_Turn]:
        kinds = list(self._kinds)
        for number, first, stop in bounds or _runs_of_a_kind(steps):
            width = _width(max(len(kinds[number].parameters), LEAST_PLACES))
            table = np.zeros((_STEPS_AT_ONCE, width), np.int32)
            table[: stop - first] = steps[first:stop, :width]
            yield kinds[number], table, stop - first

    def _run_in_turn(self, turns: Iterable[_Turn]) -> None:
        """Each kind of step is compiled by itself, once for all programs."""
        memory, arithmetic = self._words(), self._arithmetic
        for kind, table, count in turns:
            limits = _number(0), _number(count)
            memory = interpreter.run(memory, table, *limits, kinds=(kind,), arithmetic=arithmetic)
        self._memory = memory

    def _run_in_one_loop(self, rows: Rows) -> None:
        for part in self._new_steps(rows):
            table = np.pad(part, ((0, _STEPS_IN_ONE_LOOP - len(part)), (0, 0)))
            limits, kinds = (_number(0), _number(len(part))), tuple(self._kinds)
            self._memory = interpreter.run(
                self._words(), table, *limits, kinds=kinds, arithmetic=self._arithmetic
            ).block_until_ready()

    def _note_fault(self) -> None:
        note = self._bytes().view(np.int32)[-interpreter.FAULT_WORDS :]
        call, at = note.tolist()
        if call >= 0:
            self.faults.setdefault(self.calls[call].op, fault_of(self.calls[call].op, at))
            note[:] = -1
