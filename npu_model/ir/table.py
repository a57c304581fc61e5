"""`CallTable`: a program as rows, one for each run of a call, in each core's program order."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.chips import Chip
from npu_model.ir.arrays import Bools, Floats, Ints, distinct
from npu_model.ir.expansion import Cuts, Expansion, Placement, keep_one
from npu_model.ir.recording import Recording
from npu_model.ir.tree import ELEMENTS, GEOMETRY, Column, Op, Operand
from npu_model.isa.copy import FILLED
from npu_model.isa.instruction import Parameter
from npu_model.isa.types import PIPES, UNITS

MAX_COUNTED = 16_000_000
_ROWS_AT_ONCE = 2_000_000

Rows = Ints | slice  # some rows by number, or ALL
ALL = slice(None)


class Geometry(NamedTuple):
    """One operand of many rows, as in `Access`. `elements` may leave the last repeat short."""

    at: Ints
    repeats: Ints
    lanes: Ints
    repeat_stride: Ints
    block: Ints
    block_stride: Ints
    lane_stride: Ints
    elements: Ints
    size: Ints  # bytes in an element; 0 where a row has no such operand
    low_holes: Ints  # a bit for each of the first 64 lanes that a bit mask leaves out
    high_holes: Ints  # the same for the next 64

    def take(self, rows: Any) -> "Geometry":
        return Geometry(*(field[rows] for field in self))

    @property
    def span(self) -> Ints:
        """Bytes from the start to the last one touched, gaps included."""
        block = np.maximum(self.block, 1)

        def reach(lanes: Ints) -> Ints:
            blocks, lane = np.divmod(lanes - 1, block)
            last = blocks * self.block_stride + lane * self.lane_stride
            whole = (blocks - 1) * self.block_stride + (block - 1) * self.lane_stride
            return np.where(blocks > 0, np.maximum(last, whole), last)

        start = (self.repeats - 1) * self.repeat_stride
        last = start + reach(self.elements - (self.repeats - 1) * self.lanes)
        before = np.where(self.repeats > 1, start - self.repeat_stride + reach(self.lanes), 0)
        return np.where(self.elements > 0, np.maximum(last, before) + self.size, 0)

    @property
    def span_of_repeat(self) -> Ints:
        lanes = np.minimum(self.lanes, self.elements)
        return self._replace(repeats=np.ones_like(lanes), elements=lanes).span

    @property
    def has_holes(self) -> Bools:
        holes: Bools = (self.low_holes | self.high_holes) != 0
        return holes

    @property
    def unbroken(self) -> Bools:
        """Whether the elements follow each other in memory, in the order of their lanes."""
        unbroken: Bools = (self.elements <= 1) | (
            (self.lane_stride == self.size)
            & ((self.block_stride == self.block * self.size) | (self.lanes <= self.block))
            & ((self.repeat_stride == self.lanes * self.size) | (self.repeats == 1))
            & ~self.has_holes
        )
        return unbroken

    def in_use(self, row: int) -> Ints:
        """Those of one row's elements that its mask selects, numbered by repeat and lane."""
        numbers: Ints = np.arange(self.elements[row])
        if not (self.low_holes[row] or self.high_holes[row]):
            return numbers
        lane = numbers % self.lanes[row]
        holes = np.where(lane < 64, self.low_holes[row], self.high_holes[row])
        return np.compress((holes >> lane % 64) & 1 == 0, numbers)

    def addresses(self, row: int) -> Ints:
        """The byte address of each element of one row that is `in_use`."""
        repeat, lane = np.divmod(self.in_use(row), max(self.lanes[row], 1))
        block, within = np.divmod(lane, max(self.block[row], 1))
        offsets = repeat * self.repeat_stride[row] + block * self.block_stride[row]
        addresses: Ints = self.at[row] + offsets + within * self.lane_stride[row]
        return addresses


@dataclasses.dataclass(eq=False, repr=False)
class CallTable:
    """The rows of some groups of cores, one group after another. Columns are made on demand.

    Attributes:
        groups: Each is a unified core, or a cube core with its vector cores.
        group: Each row's group.
        call: Each row's index into `recording.calls`.
        weight: How many real rows each stands for, where loops were shortened.
        placements: The loop variables of the rows that have any.
        cuts: The loops that were shortened.
    """

    recording: Recording
    groups: tuple[int, ...]
    group: npt.NDArray[np.int32]
    call: npt.NDArray[np.int32]
    weight: Floats
    placements: Sequence[Placement]
    cuts: Sequence[Cuts] = ()

    def __len__(self) -> int:
        return len(self.call)

    @functools.cached_property
    def op(self) -> npt.NDArray[np.int32]:
        """Each row's index into `recording.ops`."""
        return self.recording.op_of_call[self.call]

    def op_at(self, row: int | np.integer[Any]) -> Op:
        return self.recording.ops[int(self.op[row])]

    def static(
        self, read: Callable[[Op], Any], dtype: npt.DTypeLike = bool, rows: Rows = ALL
    ) -> npt.NDArray[Any]:
        """`read(op)` for each row."""
        return np.array([read(op) for op in self.recording.ops], dtype)[self.op[rows]]

    def of_operand(
        self,
        slot: int,
        read: Callable[[Operand, Parameter], Any],
        dtype: npt.DTypeLike = bool,
        rows: Rows = ALL,
    ) -> npt.NDArray[Any]:
        """`read(operand, parameter)` for each row, and 0 for a row without that operand."""

        def of_op(op: Op) -> Any:
            present = slot < len(op.operands)
            return read(op.operands[slot], op.instruction.parameters[slot]) if present else 0

        return self.static(of_op, dtype, rows)

    @functools.cached_property
    def core(self) -> npt.NDArray[np.int32]:
        """`3 * group + unit`."""
        units = self.static(lambda op: op.unit, np.int32)
        core: npt.NDArray[np.int32] = self.group * np.int32(UNITS) + units
        return core

    @functools.cached_property
    def pipe(self) -> npt.NDArray[np.int32]:
        """An index into `PIPES`."""
        return self.static(lambda op: PIPES.index(op.pipe), np.int32)

    @functools.cached_property
    def core_pipe(self) -> npt.NDArray[np.int16]:
        """One number for each pipe of each core."""
        return (self.core * len(PIPES) + self.pipe).astype(np.int16)

    def column(self, name: Column, rows: Rows = ALL) -> Ints:
        """One of the calls' numbers, with the loop variables filled in."""
        values: Ints = self.recording.columns[name][self.call[rows]]
        if name not in self._terms:
            return values
        if name not in self._changes:
            change = self._changes[name] = np.zeros(len(self), np.int64)
            for placed, factor, variable in self._terms[name]:
                change[placed] += factor * variable
        return values + self._changes[name][rows]

    @functools.cached_property
    def _terms(self) -> dict[Column, list[tuple[Ints, int, Ints]]]:
        terms = collections.defaultdict(list)
        for call, rows, bound in self.placements:
            for column, variable, factor in self.recording.calls[call].terms:
                terms[column].append((rows, factor, bound[variable]))
        return terms

    @functools.cached_property
    def _changes(self) -> dict[Column, Ints]:
        return {}

    def extent(self, slot: int, rows: Rows = ALL) -> tuple[Ints, Ints, Ints]:
        """An operand's repeats, lanes and elements."""
        count = self.column(ELEMENTS, rows)
        if slot in self._grouped_slots:
            count = -(
                -count // np.maximum(self.of_operand(slot, lambda o, _: o.group, int, rows), 1)
            )
        repeats, lanes = (np.maximum(self.column((slot, f), rows), 0) for f in GEOMETRY[1:3])
        if any(FILLED in op.fields for op in self.recording.ops):
            completes = self.static(lambda op: FILLED in op.fields, rows=rows)
            lanes = np.where(completes, -self.column(FILLED, rows) % np.maximum(lanes, 1), lanes)
        elements = repeats * lanes
        counted = np.flatnonzero((repeats == 0) & (lanes > 0) & (count > 0))
        elements[counted] = count[counted]
        repeats[counted] = -(-count[counted] // lanes[counted])
        return repeats, lanes, elements

    @functools.cached_property
    def _grouped_slots(self) -> set[int]:
        return {n for op in self.recording.ops for n, o in enumerate(op.operands) if o.group > 1}

    def geometry(self, slot: int, rows: Rows = ALL) -> Geometry:
        repeats, lanes, elements = self.extent(slot, rows)
        at, *strides = (self.column((slot, field), rows) for field in ("at", *GEOMETRY[3:]))
        size = self.of_operand(slot, lambda operand, _: operand.dtype.itemsize, np.int64, rows)
        holes = np.zeros((2, len(at)), np.int64)
        if any(op.mask is not None for op in self.recording.ops):
            holes = self.static(lambda op: _holes(op, slot), np.uint64, rows).astype(np.int64).T
        return Geometry._make([at, repeats, lanes, *strides, elements, size, *holes])

    def working(self, rows: Ints) -> Ints:
        """Those of `rows` that change memory."""
        rows = rows[self.static(lambda op: op.runs and bool(op.operands), bool, rows)]
        return np.compress(self.extent(0, rows)[2] > 0, rows)

    def alike(self, rows: Ints, matters: Callable[[Column], bool]) -> tuple[Ints, Ints]:
        """Sorts rows into sets of one call, group and value of each column that `matters`.

        Returns one row of each set, and for each of `rows`, which set it is in.
        """
        key, taken = self.call.astype(np.int64), len(self.recording.calls)
        for call, placed, bound in self.placements:
            terms = self.recording.calls[call].terms
            if variables := {term.variable for term in terms if matters(term.column)}:
                first, number = distinct(*(bound[variable] for variable in variables))
                key[placed], taken = taken + number, taken + len(first)
        key = key[rows] + np.searchsorted(self.groups, self.group[rows]) * taken
        if taken * len(self.groups) > 8 * len(self):
            _, first, which = np.unique(key, return_index=True, return_inverse=True)
            return rows[first], which
        example = np.full(taken * len(self.groups), -1)
        example[key] = rows
        return example[example >= 0], (np.cumsum(example >= 0) - 1)[key]


def _holes(op: Op, slot: int) -> tuple[int, int]:
    if op.mask is None or slot >= len(op.operands) or not op.instruction.parameters[slot].masked:
        return 0, 0
    high, low = divmod(~op.mask & ((1 << op.mask.bit_length()) - 1), 2**64)
    return low, high


def expanded(recording: Recording, groups: Sequence[int], expansion: Expansion) -> CallTable:
    """The table of some groups. It uses up `expansion`."""
    bodies = [recording.streams[group] for group in groups]
    call, weight = expansion.place(bodies, recording.first_call)
    group = np.repeat(np.array(groups, np.int32), [expansion.size(body) for body in bodies])
    recording.expanded_rows += len(call)
    return CallTable(
        recording, tuple(groups), group, call, weight, expansion.placements, expansion.cuts
    )


def condensed(recording: Recording) -> Iterator[CallTable]:
    """Tables with one iteration of each uniform loop, whose weights give exact totals."""
    sizes = Expansion(keep_one)
    recording.require_size(sizes, MAX_COUNTED, "count")
    for groups in recording.batches(sizes, _ROWS_AT_ONCE):
        yield expanded(recording, groups, Expansion(keep_one))


def core_name(chip: Chip, core: int | np.integer[Any]) -> str:
    """The name of a value of `CallTable.core`."""
    group, unit = divmod(int(core), UNITS)
    if chip.unified:
        return f"core {group}"
    return f"vector core {2 * group + unit - 1}" if unit else f"cube core {group}"
