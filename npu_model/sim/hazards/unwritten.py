"""Follows never-written data through a program, to see whether any of it reaches an output.

Reading such data is common and harmless, as in the padding of a tail, so only arrival counts. It is
followed bit by bit where bits stay apart, as the mask of a comparison has a bit for each lane.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.ir.arrays import Ints
from npu_model.ir.recording import Recording
from npu_model.ir.tree import Op
from npu_model.isa.instruction import CALL, LANES, MATRIX, READ, WRITE, move
from npu_model.isa.types import BLOCK_BYTES, FRACTAL, REGISTERS
from npu_model.sim.hazards.findings import ERROR, Bytes, Hazard, Location
from npu_model.sim.hazards.operands import Operands
from npu_model.sim.hazards.tensors import update_of_unwritten, writes_gm
from npu_model.sim.memory_map import GUARD_BYTES, MemoryMap

# A GM tensor larger than this is taken to be written, and is judged as it is stored to.
MAX_FOLLOWED_BYTES = 2**28

_EVERY_BIT = ~np.uint64(0)


class _Taint(NamedTuple):
    """For each element of an operand: the read that it stems from, and its bad bits; 0 if good."""

    origins: Ints
    bits: npt.NDArray[np.uint64]

    @classmethod
    def whole(cls, origins: npt.NDArray[Any]) -> "_Taint":
        return cls(origins, (origins > 0) * _EVERY_BIT)


class _Region:
    """One memory or tensor: which cells are tainted, and the first read that each came from."""

    def __init__(self, cells: int, cell_bytes: int, *, tainted: bool) -> None:
        self.flags = bytearray([tainted]) * cells
        self.tainted = np.frombuffer(self.flags, bool)
        self.origin = np.zeros(cells, np.int32)  # counted from 1; 0 if not read yet
        self.good_bits = np.zeros(cells, f"u{cell_bytes}")  # of a tainted cell


class TaintTracker:
    """Marks data that nothing wrote, and all that is made from it.

    It keeps GM's state from one batch of cores to the next. An operand whose elements depend on
    data is not followed: as a source it counts as written, and as a destination it is cleared.
    """

    def __init__(self, recording: Recording, layout: MemoryMap, *, all_calls: bool) -> None:
        self._layout = layout
        sizes = (operand.dtype.itemsize for op in recording.ops for operand in op.operands)
        self._cell_bytes = min(sizes, default=1)
        self._reads: list[tuple[Location, Bytes]] = []
        self._stores: list[tuple[Location, Bytes, int, Ints, int]] = []
        self._updates: list[Hazard] = []
        read = {
            op.operands[slot].buffer
            for op in recording.ops
            if (slot := op.gm_slot) is not None and (op.atomic or not writes_gm(op))
        }
        # Calls that were not checked may have written GM.
        self._regions = {
            at: self._region(buffer.size_bytes, tainted=True)
            for buffer, at in layout.shared.items()
            if buffer in read and not buffer.starts_written
            if all_calls and buffer.size_bytes <= MAX_FOLLOWED_BYTES
        }

    def _region(self, size_bytes: int, *, tainted: bool) -> _Region:
        cells = (size_bytes + GUARD_BYTES) // self._cell_bytes + 1
        return _Region(cells, self._cell_bytes, tainted=tainted)

    def follow(self, operands: list[Operands]) -> None:
        regions, dst, cell = self._regions, operands[0], self._cell_bytes
        for o in operands:
            on_chip = o.used & ~o.where("GM", REGISTERS)
            for base, first in zip(*np.unique(o.base[on_chip], return_index=True), strict=True):
                if base not in regions:
                    regions[int(base)] = self._region(o.region_bytes[on_chip][first], tainted=True)
        extents = [
            zip(
                np.where(o.used & (o.exact | o.writes), o.base, -1).tolist(),
                (o.geometry.at // cell).tolist(),
                ((o.geometry.at + o.span) // cell).tolist(),
                strict=True,
            )
            for o in operands
        ]
        overwritten = (dst.geometry.unbroken & ~dst.reads).tolist()
        for n, (first, *others) in enumerate(zip(*extents, strict=True)):
            # Nearly every call touches nothing tainted, and is passed over here.
            for base, start, stop in others:
                if base in regions and regions[base].flags.find(1, start, stop) >= 0:
                    self._propagate(operands, n)
                    break
            else:
                base, start, stop = first
                if base in regions and regions[base].flags.find(1, start, stop) >= 0:
                    if overwritten[n]:
                        regions[base].tainted[start:stop] = False
                    else:
                        self._propagate(operands, n)
        self._regions = {at: r for at, r in regions.items() if at < self._layout.shared_bytes}

    def _propagate(self, operands: list[Operands], n: int) -> None:
        op = operands[0].table.op_at(operands[0].rows[n])
        own = [o for o in operands[: len(op.operands)] if o.used[n]]
        if op.atomic and own and own[0].slot == 0:
            self._check_update(own[0], n)
        sources = [
            (o, self._taint(o, n))
            for o in own
            if o.parameter(n).role != WRITE and op.operands[o.slot].exact
            if o.base[n] in self._regions
        ]
        for dst in (o for o in own if o.parameter(n).role != READ):
            origins = np.zeros(dst.geometry.elements[n], np.int32)
            bits, used = np.zeros(len(origins), np.uint64), dst.geometry.in_use(n)
            for source, found in sources if op.operands[dst.slot].exact else ():
                taken = _spread(source, dst, n, found)
                np.maximum(origins, taken.origins, out=origins)
                bits |= taken.bits
            self._store(dst, n, _Taint(origins[used], bits[used]))

    def _check_update(self, dst: Operands, n: int) -> None:
        """Reports an atomic update of unwritten bytes there and then, and only once."""
        cells = dst.cells(n, self._cell_bytes)
        if region := self._regions.get(int(dst.base[n])):
            if len(cells := cells[region.tainted[cells] & (region.origin[cells] == 0)]):
                call = Location.of_row(dst.table, dst.rows[n])
                self._updates.append(update_of_unwritten(call, self._bytes(dst, n, cells)))
            region.tainted[cells] = False

    def _store(self, dst: Operands, n: int, taint: _Taint) -> None:
        base, cells = int(dst.base[n]), dst.cells(n, self._cell_bytes)
        bad = taint.bits.astype(f"u{dst.geometry.size[n]}")[:, None].view(f"u{self._cell_bytes}")
        origins = (bad > 0) * taint.origins[:, None]
        if origins.any():
            if dst.buffer(n).role in ("output", "input_output"):
                store, where = Location.of_row(dst.table, dst.rows[n]), cells[origins > 0]
                first = int(origins[origins > 0].min())
                self._stores.append((store, self._bytes(dst, n, where), base, where, first))
            if base not in self._regions and dst.region_bytes[n] <= MAX_FOLLOWED_BYTES:
                self._regions[base] = self._region(dst.region_bytes[n], tainted=False)
        if region := self._regions.get(base):
            region.tainted[cells], region.origin[cells] = origins > 0, origins
            region.good_bits[cells] = ~bad

    def _taint(self, o: Operands, n: int) -> _Taint:
        region, cells = self._regions[int(o.base[n])], o.cells(n, self._cell_bytes)
        tainted, origin = region.tainted[cells], region.origin[cells]
        if (fresh := tainted & (origin == 0)).any():
            read = Location.of_row(o.table, o.rows[n])
            self._reads.append((read, self._bytes(o, n, cells[fresh])))
            origin[fresh] = len(self._reads)
        count, used = o.geometry.elements[n], o.geometry.in_use(n)
        taint = _Taint(np.zeros(count, np.int64), np.zeros(count, np.uint64))
        taint.origins[used] = np.where(tainted, origin, 0).max(axis=1)
        taint.bits[used] = (tainted * ~region.good_bits[cells]).view(f"u{o.geometry.size[n]}")[:, 0]
        return taint

    def _bytes(self, o: Operands, n: int, cells: Ints) -> Bytes:
        return o.bytes(n, cells.min() * self._cell_bytes, (cells.max() + 1) * self._cell_bytes)

    def hazards(self) -> Iterator[Hazard]:
        yield from self._updates
        for store, stored, base, cells, origin in self._stores:
            if base not in self._regions or self._regions[base].tainted[cells].any():
                read, unwritten = self._reads[origin - 1]
                message = f"{read.call} reads bytes that nothing wrote, and they reach {stored}"
                fix = "write or clear those bytes first"
                yield Hazard("unwritten", ERROR, message, fix, (read, store), unwritten)


def _spread(source: Operands, dst: Operands, n: int, taint: _Taint) -> _Taint:
    """What each element of a result takes from one operand."""
    op, s, d = dst.table.op_at(dst.rows[n]), source.geometry.take(n), dst.geometry.take(n)
    flow, groups = op.instruction.flow, [op.operands[o.slot].group for o in (source, dst)]
    if source is dst or (flow == LANES and groups == [1, 1]):
        return _within_lanes(op, source.slot, dst.slot, taint)
    if flow == MATRIX:
        return _Taint.whole(_through_product(source, dst, n, taint.origins))
    if flow == CALL or s.repeats != d.repeats:
        return _Taint.whole(np.full(d.elements, taint.origins.max()))
    origins, bits = (
        np.pad(each, (0, int(s.repeats * s.lanes) - len(each))).reshape(s.repeats, -1)
        for each in taint
    )
    if flow != LANES:
        return _Taint.whole(np.repeat(origins.max(axis=1), d.lanes)[: d.elements])
    # An element that stands for a group of lanes has a bit for each, lowest first.
    source_bits, dst_bits = (np.uint64(1) << np.arange(each, dtype=np.uint64) for each in groups)
    is_bad = bits[..., None] & (source_bits if groups[0] > 1 else _EVERY_BIT) > 0
    by_lane = (is_bad * origins[..., None]).reshape(s.repeats, -1)[:, : d.lanes * groups[1]]
    by_lane = np.pad(by_lane, ((0, 0), (0, d.lanes * groups[1] - by_lane.shape[1])))
    by_lane = by_lane.reshape(-1, groups[1])[: d.elements]
    if groups[1] == 1:
        return _Taint.whole(by_lane[:, 0])
    return _Taint(by_lane.max(axis=1), ((by_lane > 0) * dst_bits).sum(axis=1))


def _within_lanes(op: Op, source: int, dst: int, taint: _Taint) -> _Taint:
    row, dtype = op.instruction, op.operands[dst].dtype
    if op.operands[source].dtype == dtype and not op.atomic:
        if row.keeps_bits or row.meaning is move:
            return taint
        if row.carries and dtype.kind in "iu":
            return taint._replace(bits=taint.bits | -taint.bits)  # from the lowest bad bit up
    return _Taint.whole(taint.origins)


def _through_product(factor: Operands, c: Operands, n: int, origins: Ints) -> Ints:
    # Axes: fractals down, fractals across, then rows and columns within one. B's are transposed.
    depth, is_left = BLOCK_BYTES // int(factor.geometry.size[n]), factor.slot == 1
    # A vector has one row where a matrix has 16.
    height = int(factor.geometry.block[n]) // depth
    fractals = origins.reshape(factor.geometry.repeats[n], -1, height, depth)
    last = fractals[:, -1] if is_left else fractals[-1]
    last[..., (factor.table.column("k", factor.rows[n : n + 1])[0] - 1) % depth + 1 :] = 0
    if is_left:
        lines = fractals.max(axis=(1, 3))[:, None, :, None]
    else:
        lines = fractals.max(axis=(0, 3))[None, :, None, :]
    down, across = c.geometry.repeats[n], c.geometry.lanes[n] // FRACTAL**2
    return np.broadcast_to(lines, (down, across, FRACTAL, FRACTAL)).ravel()
