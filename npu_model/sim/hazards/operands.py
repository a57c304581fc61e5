"""The operands of a table's working rows, as the checks need them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.ir.arrays import Bools, Ints
from npu_model.ir.table import CallTable, Geometry
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Operand
from npu_model.isa.instruction import READ, WRITE, Parameter
from npu_model.sim.hazards.findings import Bytes
from npu_model.sim.memory_map import GUARD_BYTES, MemoryMap


class Operands(NamedTuple):
    """One operand of each of `rows`. `base` makes its addresses flat, and names its memory."""

    table: CallTable
    slot: int
    rows: Ints
    geometry: Geometry
    span: Ints
    base: Ints
    region_bytes: Ints
    used: Bools  # present, not empty, and within its memory

    def static(
        self, read: Callable[[Operand, Parameter], Any], dtype: npt.DTypeLike = bool
    ) -> npt.NDArray[Any]:
        """`read(operand, parameter)` for each row that has this operand, and 0 for the others."""
        return self.table.of_operand(self.slot, read, dtype, self.rows)

    @property
    def reads(self) -> Bools:
        return self.static(lambda _, parameter: parameter.role != WRITE)

    @property
    def writes(self) -> Bools:
        return self.static(lambda _, parameter: parameter.role != READ)

    @property
    def exact(self) -> Bools:
        return self.static(lambda operand, _: operand.exact)

    def where(self, *memories: str) -> Bools:
        return self.static(lambda operand, _: operand.buffer.memory in memories)

    def buffer(self, number: int) -> Buffer:
        return self.table.op_at(self.rows[number]).operands[self.slot].buffer

    def parameter(self, number: int) -> Parameter:
        return self.table.op_at(self.rows[number]).instruction.parameters[self.slot]

    def bytes(self, number: int, start: int | None = None, stop: int | None = None) -> Bytes:
        at, buffer = int(self.geometry.at[number]), self.buffer(number)
        start, stop = at if start is None else start, stop or at + self.span[number]
        return Bytes(buffer.memory, buffer.name, int(start), int(stop))

    def cells(self, number: int, cell_bytes: int) -> Ints:
        """[elements in use, cells in an element], with its memory cut into cells of that size."""
        first = self.geometry.addresses(number) // cell_bytes
        return first[:, None] + np.arange(self.geometry.size[number] // cell_bytes)


def operands_of(table: CallTable, order: Ints, layout: MemoryMap) -> list[Operands]:
    """The operands in each slot, for the rows of `order` that touch memory."""
    rows, found = table.working(order), []
    for slot in table.recording.slots:
        geometry, size = table.geometry(slot, rows), layout.size(table, slot, rows)
        span, base = geometry.span, layout.base(table, slot, rows)
        used = (span > 0) & (geometry.at >= 0) & (geometry.at + span <= size + GUARD_BYTES)
        found.append(Operands(table, slot, rows, geometry, span, base, size, used))
    return found
