"""The operands of a table's working rows, as the checks need them."""

from typing import NamedTuple

import numpy as np

from npu_model.sim.hazards.findings import Bytes
from npu_model.sim.memory_map import CELL_BYTES, GUARD_BYTES, MemoryMap
from npu_model.tile.index import Ints
from npu_model.tile.table import Bools, Geometry, Table
from npu_model.tile.tensor import Buffer
from npu_model.tile.tree import OPERANDS


class Operands(NamedTuple):
    """One operand of each of `rows`. `base` makes its addresses flat, and names its memory."""

    table: Table
    slot: int
    rows: Ints
    geometry: Geometry
    span: Ints
    base: Ints
    region_bytes: Ints
    used: Bools  # present, not empty, and within its memory

    def buffer(self, number: int) -> Buffer:
        operand = self.table.site_at(self.rows[number]).operands[self.slot]
        assert operand is not None
        return operand.buffer

    def bytes(self, number: int, start: int | None = None, stop: int | None = None) -> Bytes:
        at, buffer = int(self.geometry.at[number]), self.buffer(number)
        start, stop = at if start is None else start, stop or at + self.span[number]
        return Bytes(buffer.memory, buffer.name, int(start), int(stop))

    def cells(self, number: int) -> Ints:
        """[elements, cells in an element], the 16-bit cells within its memory."""
        first = self.geometry.addresses(number) // CELL_BYTES
        return first[:, None] + np.arange(self.geometry.size[number] // CELL_BYTES)

    def where(self, *memories: str) -> Bools:
        slot = self.slot
        found: Bools = self.table.static(
            lambda site: bool((o := site.operands[slot]) and o.buffer.memory in memories),
            rows=self.rows,
        )
        return found


def operands_of(table: Table, order: Ints, layout: MemoryMap) -> list[Operands]:
    """dst, src0 and src1, for the rows of `order` that touch memory."""
    rows, found = table.working(order), []
    for slot, name in enumerate(OPERANDS):
        geometry, size = table.geometry(name, rows), layout.size(table, name, rows)
        span, base = geometry.span, layout.base(table, name, rows)
        used = (span > 0) & (geometry.at >= 0) & (geometry.at + span <= size + GUARD_BYTES)
        found.append(Operands(table, slot, rows, geometry, span, base, size, used))
    return found


def unknown_gathers(source: Operands) -> Bools:
    """The gathers that promised no stride, so that their source stands for a whole buffer."""
    gathers = source.table.static(lambda site: site.instruction.flow == "gather", rows=source.rows)
    unknown: Bools = gathers & (source.table.column("src0_repeats", source.rows) > 0)
    return unknown
