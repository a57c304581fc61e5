"""`Machine`: runs calls as they come, on memories that last from one batch of them to the next."""

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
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
from npu_model.ir.tree import Body, Call, Op, Operand
from npu_model.isa import scalar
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
_STEPS_AT_ONCE, _STEPS_IN_ONE_LOOP = 256, 2**13
# From this many rows, all kinds of step share one loop, which is compiled for the batch.
_ROWS_FOR_ONE_LOOP = 50_000
# From this many elements written, the faster forms of step repay their compiling.
_ELEMENTS_FOR_FAST_STEPS = 2_000_000
# Once this many batches have come, those of up to so many rows reuse each call's steps.
_BATCHES_BEFORE_REUSE, _MOST_ROWS_REUSED = 4, 128

_MISPLACED = "an operand lies outside its memory, or starts in the middle of an element"
_COLUMNS = Step.of(range(HEAD_COLUMNS))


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
        self._layout = MemoryMap(empty)
        self._memory: Array | None = None
        self._size_bytes = 0
        self._kinds: dict[Kind, int] = {}
        self._batches = 0
        self._addresses: dict[int, list[_Address] | None] = {}
        self._reused: dict[object, Packed] = {}

    def add(self, buffer: Buffer) -> None:
        """Gives room to a buffer that all cores share. It starts unwritten."""
        self._layout.append(buffer)
        if (needed := self._layout.total_bytes + SPARE_BYTES) > MAX_MEMORY_BYTES:
            raise ValueError(
                f"the launch is too large to execute: it needs {needed:,} bytes of modelled "
                f"memory and the limit is {MAX_MEMORY_BYTES:,}; use a smaller problem"
            )

    def view(self, buffer: Buffer, core: int = 0) -> Bytes:
        """A shared buffer, or the memory of a core that `buffer` lies in, to read or to write.

        It is valid until the next `add`, `run` or `release`.
        """
        group, unit = divmod(core, UNITS)
        op = Op(scalar.GET_VALUE, "S", unit, operands=(Operand(buffer, buffer.dtype),))
        base, is_own, size = self._layout.place(op, 0)
        return self._bytes()[base + is_own * group * self._layout.group_bytes :][:size]

    def run(self, rows: Rows) -> None:
        self._batches += 1
        if not len(rows.call):
            return
        with jax.enable_x64(False):
            if self._batches > _BATCHES_BEFORE_REUSE and len(rows.call) <= _MOST_ROWS_REUSED:
                self._run_in_turn(list(self._reused_steps(rows)))
            elif len(rows.call) < _ROWS_FOR_ONE_LOOP:
                for part in self._new_steps(rows):
                    edges = np.flatnonzero(np.diff(part[:, _COLUMNS.kind])) + 1
                    self._run_in_turn(np.split(part, edges))
            else:
                self._run_in_one_loop(rows)
        if any(kind.guarded is not None for kind in self._kinds):
            self._note_fault()

    def release(self) -> None:
        """Gives up the memory, when no more is to be run or read."""
        self._memory = None
        self._reused.clear()

    def _words(self) -> Array:
        """The memory, made larger if buffers have been added that it has no room for."""
        needed, old = self._layout.total_bytes + SPARE_BYTES, self._memory
        if old is not None and self._size_bytes >= needed:
            return old
        self._size_bytes = max(1 << (needed - 1).bit_length(), _LEAST_MEMORY_BYTES)
        with jax.default_device(_device()):
            shape = self._size_bytes // WORD_BYTES
            self._memory = jnp.full(shape, interpreter.NO_FAULT, device=_device())
        if old is not None:
            self._bytes()[: old.nbytes] = np.asarray(old).view(np.uint8)
        return self._memory

    def _bytes(self) -> Bytes:
        # Nothing else holds this array, so it can be changed in place. Going through XLA for
        # each small change would take longer than the calls do.
        address = self._words().block_until_ready().unsafe_buffer_pointer()
        return np.frombuffer((ctypes.c_char * self._size_bytes).from_address(address), np.uint8)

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

    def _reused_steps(self, rows: Rows) -> Iterator[Packed]:
        """A call's steps depend on its addresses only through their alignment and overlap."""
        group_bytes, values = self._layout.group_bytes, rows.values.tolist()
        each = zip(rows.call.tolist(), rows.group.tolist(), rows.start.tolist(), strict=True)
        for row, (call, group, start) in enumerate(each):
            if call not in self._addresses:
                self._addresses[call] = self._addresses_of(rows.take(slice(row, row + 1)))
            addresses, flat, key = self._addresses[call], [], list[object]([call])
            for at, terms, span, base, is_own, room in addresses or ():
                at += sum(factor * values[start + variable] for variable, factor in terms)
                if addresses is None or not 0 <= at <= room - span:
                    addresses = None
                    break
                flat.append(at + base + is_own * group * group_bytes)
                apart = flat[-1] - flat[0]
                key += (at % REGISTER_BYTES, apart if -span < apart < addresses[0].span else None)
            if addresses is None:
                yield from self._new_steps(rows.take(slice(row, row + 1)))
                continue
            columns = slice(HEAD_COLUMNS, _width(len(flat)), len(Place._fields))
            if (steps := self._reused.get(tuple(key))) is None:
                if not (parts := list(self._new_steps(rows.take(slice(row, row + 1))))):
                    continue
                steps = self._reused[tuple(key)] = np.concatenate(parts)
                steps[:, columns] -= flat
            steps = steps.copy()
            steps[:, columns] += flat
            yield steps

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

    def _run_in_turn(self, parts: Sequence[Packed]) -> None:
        """Each part has one kind of step. That is compiled by itself, once for all programs."""
        kinds, memory = list(self._kinds), self._words()
        for number, alike in itertools.groupby(parts, lambda part: part[0, _COLUMNS.kind]):
            kind = kinds[number]
            width = _width(max(len(kind.parameters), LEAST_PLACES))
            steps = np.concatenate([part[:, :width] for part in alike])
            for first in range(0, len(steps), _STEPS_AT_ONCE):
                part, table = (
                    steps[first:][:_STEPS_AT_ONCE],
                    np.zeros((_STEPS_AT_ONCE, width), "i4"),
                )
                table[: len(part)] = part
                limits = _number(0), _number(len(part))
                memory = interpreter.run(
                    memory, table, *limits, kinds=(kind,), arithmetic=self._arithmetic
                )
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
