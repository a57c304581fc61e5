"""Follows never-written data through a program, to see whether any of it reaches an output.

Reading such data is common and harmless, as in the padding of a tail, so only arrival counts.
"""

from collections.abc import Iterator

import numpy as np

from npu_model.sim.hazards.findings import ERROR, WARNING, Bytes, Hazard, Location
from npu_model.sim.hazards.operands import Operands, unknown_gathers
from npu_model.sim.hazards.races import Accesses
from npu_model.sim.hazards.segments import merged
from npu_model.sim.memory_map import CELL_BYTES, GUARD_BYTES, MemoryMap
from npu_model.tile.index import Ints
from npu_model.tile.table import Bools, Geometry
from npu_model.tile.tensor import BLOCK_BYTES, FRACTAL

# A GM tensor larger than this is taken to be written, and is judged as it is stored to.
MAX_FOLLOWED_BYTES = 2**28


class _Region:
    """One memory or tensor: which cells are bad, and the first read that each came from."""

    def __init__(self, size_bytes: int, *, bad: bool) -> None:
        self.flags = bytearray([bad]) * ((size_bytes + GUARD_BYTES) // CELL_BYTES + 1)
        self.bad = np.frombuffer(self.flags, bool)
        self.origin = np.zeros(len(self.flags), np.int32)  # counted from 1; 0 if not read yet


class Follower:
    """Keeps GM's state from one batch of cores to the next."""

    def __init__(self, layout: MemoryMap, *, all_calls: bool) -> None:
        self._layout = layout
        self._reads: list[tuple[Location, Bytes]] = []
        self._stores: list[tuple[Location, Bytes, int, Ints, int]] = []
        # Calls that were not checked may have written the workspace.
        self._regions = {
            at: _Region(buffer.size_bytes, bad=True)
            for buffer, at in layout.shared.items()
            if buffer.role == "workspace" and all_calls and buffer.size_bytes <= MAX_FOLLOWED_BYTES
        }

    def follow(self, operands: list[Operands]) -> None:
        regions, dst = self._regions, operands[0]
        for o in operands:
            on_chip = o.used & ~o.where("GM", "REG")
            for base, first in zip(*np.unique(o.base[on_chip], return_index=True), strict=True):
                regions.setdefault(int(base), _Region(o.region_bytes[on_chip][first], bad=True))
        used = [o.used for o in operands]
        used[1] = used[1] & ~unknown_gathers(operands[1])
        columns = [
            column.tolist()
            for o, wanted in zip(operands, used, strict=True)
            for column in (
                np.where(wanted, o.base, -1),
                o.geometry.at // CELL_BYTES,
                (o.geometry.at + o.span) // CELL_BYTES,
            )
        ]
        reads_dst = dst.table.static(lambda site: site.instruction.reads_dst, rows=dst.rows)
        simple = (dst.geometry.unbroken & ~reads_dst).tolist()

        def touches_bad(base: int, start: int, stop: int) -> bool:
            return base in regions and regions[base].flags.find(1, start, stop) >= 0

        for n, (d, d0, d1, a, a0, a1, b, b0, b1) in enumerate(zip(*columns, strict=True)):
            if touches_bad(a, a0, a1) or touches_bad(b, b0, b1):
                self._propagate(operands, used, n)
            elif touches_bad(d, d0, d1):
                if simple[n]:
                    regions[d].bad[d0:d1] = False
                else:
                    self._propagate(operands, used, n)
        self._regions = {at: r for at, r in regions.items() if at < self._layout.shared_bytes}

    def _propagate(self, operands: list[Operands], used: list[Bools], n: int) -> None:
        dst = operands[0]
        call = dst.table.site_at(dst.rows[n]).instruction
        if not dst.used[n]:
            return
        shape = dst.geometry.take(n)
        origins = np.zeros(shape.elements, np.int32)
        for o in operands[0 if call.reads_dst else 1 :]:
            if used[o.slot][n] and o.base[n] in self._regions:
                np.maximum(
                    origins, _spread(call.flow, o, n, self._origins(o, n), shape), out=origins
                )
        base, cells = int(dst.base[n]), dst.cells(n)
        if origins.any() and dst.buffer(n).role == "output":
            where = cells[origins > 0]
            stored = dst.bytes(n, where.min() * CELL_BYTES, (where.max() + 1) * CELL_BYTES)
            store = Location.of_row(dst.table, dst.rows[n])
            self._stores.append((store, stored, base, where, int(origins[origins > 0].min())))
        if (
            origins.any()
            and base not in self._regions
            and dst.region_bytes[n] <= MAX_FOLLOWED_BYTES
        ):
            self._regions[base] = _Region(dst.region_bytes[n], bad=False)
        if region := self._regions.get(base):
            region.bad[cells], region.origin[cells] = origins[:, None] > 0, origins[:, None]

    def _origins(self, o: Operands, n: int) -> Ints:
        """For each element that an operand reads: 0 if it is good, else the read it stems from."""
        region, cells = self._regions[int(o.base[n])], o.cells(n)
        bad, origin = region.bad[cells], region.origin[cells]
        if (fresh := bad & (origin == 0)).any():
            start, stop = cells[fresh].min() * CELL_BYTES, (cells[fresh].max() + 1) * CELL_BYTES
            self._reads.append((Location.of_row(o.table, o.rows[n]), o.bytes(n, start, stop)))
            origin[fresh] = len(self._reads)
        origins: Ints = np.where(bad, origin, 0).max(axis=1)
        return origins

    def hazards(self) -> Iterator[Hazard]:
        for store, stored, base, cells, origin in self._stores:
            if base not in self._regions or self._regions[base].bad[cells].any():
                read, unwritten = self._reads[origin - 1]
                message = f"{read.call} reads bytes that nothing wrote, and they reach {stored}"
                fix = "write or clear those bytes first"
                yield Hazard("unwritten", ERROR, message, fix, (read, store), unwritten)


def _spread(flow: str, o: Operands, n: int, origins: Ints, dst: Geometry) -> Ints:
    """The origin that each element of the result takes from one operand."""
    if flow == "repeat":
        by_repeat: Ints = origins.reshape(dst.repeats, -1).max(axis=1)
        return by_repeat
    if flow != "matrix" or o.slot == 0:
        return origins
    # Axes: fractals down, fractals across, then rows and columns within one. B's are transposed.
    depth = BLOCK_BYTES // int(o.geometry.size[n])
    fractals = origins.reshape(o.geometry.repeats[n], -1, FRACTAL, depth)
    last = fractals[:, -1] if o.slot == 1 else fractals[-1]
    last[..., (o.table.column("immediate", o.rows[n : n + 1])[0] - 1) % depth + 1 :] = 0
    if o.slot == 1:
        lines = fractals.max(axis=(1, 3))[:, None, :, None]
    else:
        lines = fractals.max(axis=(0, 3))[None, :, None, :]
    return np.broadcast_to(
        lines, (int(dst.repeats), int(dst.lanes) // FRACTAL**2, FRACTAL, FRACTAL)
    ).ravel()


def unfinished_outputs(shared: Accesses, layout: MemoryMap) -> Iterator[Hazard]:
    for buffer, at in layout.shared.items():
        stores = shared.take((shared.base == at) & (shared.slot == 0))
        start, stop = merged(stores.start - at, stores.stop - at)
        gap_start, gap_stop = np.append(0, stop), np.append(start, buffer.size_bytes)
        gaps = np.flatnonzero(np.minimum(gap_stop, buffer.size_bytes) > gap_start)
        if buffer.role == "output" and len(gaps):
            message = f"part of the output {buffer.name} is never written"
            fix = "write it, or tell callers that it keeps its old contents"
            gap = Bytes("GM", buffer.name, int(gap_start[gaps[0]]), int(gap_stop[gaps[0]]))
            yield Hazard("unwritten", WARNING, message, fix, (), gap, len(gaps))
