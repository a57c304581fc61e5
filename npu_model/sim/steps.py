"""Cuts instructions into the fixed-size steps that the interpreter runs."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.sim.memory_map import CELL_BYTES, GUARD_BYTES, MemoryMap
from npu_model.tile import isa, meanings
from npu_model.tile.expansion import ragged_range
from npu_model.tile.index import Ints
from npu_model.tile.meanings import Meaning
from npu_model.tile.table import Bools, Geometry, Table
from npu_model.tile.tensor import BFLOAT16, BLOCK_BYTES, FLOAT16, FRACTAL, INT32
from npu_model.tile.tree import OPERANDS, Site

# Kinds of step. NARROW can do any repeat; the others are faster for the work that suits them.
NARROW, WIDE, BLOCKS, CELLS, MMAD, STOP = range(6)
LANES = {NARROW: 128, WIDE: 2048, BLOCKS: 256, CELLS: 2048}
MMAD_FRACTALS = 4  # a step computes this many fractals of the result, down and across
BLOCK_CELLS = BLOCK_BYTES // CELL_BYTES

# How a step reads and writes an operand. RAW ones keep their bits.
RAW32, RAW16, HALF, BRAIN = range(4)

# Meanings that treat every lane alike and that long calls use. They are numbered first.
WIDE_MEANINGS = (meanings.move, meanings.add, meanings.sub, meanings.mul, meanings.exp)
_ALL_MEANINGS = [m for i in isa.INSTRUCTIONS for m in (i.meaning, i.integer_meaning) if m]
MEANINGS: tuple[Meaning, ...] = tuple(dict.fromkeys([*WIDE_MEANINGS, *_ALL_MEANINGS]))


class Place(NamedTuple):
    """An operand in flat 16-bit cells, with its block size as a power of two."""

    at: Ints
    repeat_stride: Ints
    block_bits: Ints
    block_stride: Ints
    lane_stride: Ints
    format: Ints


class Head(NamedTuple):
    """A step covers positions `first..stop`, where a position is `repeat << lane_bits | lane`.

    For MMAD, `first` and `stop` are the fractals left down and across, `lanes` those in depth,
    and `immediate` says whether to accumulate.
    """

    kind: Ints
    meaning: Ints
    first: Ints
    stop: Ints
    lane_bits: Ints
    lanes: Ints
    immediate: Ints
    special: Ints


GATHERS, REDUCES = 1, 2
WIDTH = len(Head._fields) + len(OPERANDS) * len(Place._fields)


class Steps:
    """The steps of some rows, which must be in an order that they may run in."""

    def __init__(self, table: Table, rows: Ints, memory: MemoryMap) -> None:
        rows = table.working(rows)
        operands = [_flat(table, name, rows, memory) for name in OPERANDS]
        flow = table.static(lambda site: site.instruction.flow, "U6", rows)
        gathers, reduces, matrix = flow == "gather", flow == "repeat", flow == "matrix"
        meaning = table.static(_meaning, np.int64, rows)
        formats = table.static(_formats, np.int64, rows).T
        immediate = table.column("immediate", rows)
        operands[1].at[gathers] = (memory.base(table, "src0", rows) + immediate)[gathers]
        immediate[matrix] = table.static(lambda s: s.instruction.reads_dst, bool, rows[matrix])

        shape = Geometry(*np.where(reduces, operands[1], operands[0]))
        parallel = ~(gathers | reduces) & _free_of_overlap(*operands)
        copies = (meaning == MEANINGS.index(meanings.move)) & (formats[0] == formats[1]) & ~gathers
        bulk = table.static(lambda site: site.instruction.cost == "copy", bool, rows)
        long = shape.elements > LANES[NARROW]
        kind = np.select(
            [
                matrix,
                copies & (parallel | bulk) & _in_whole_blocks(operands[0], operands[1]),
                copies & (parallel | bulk) & long & (shape.size == CELL_BYTES),
                long & (parallel | bulk) & (meaning < len(WIDE_MEANINGS)),
            ],
            [MMAD, BLOCKS, CELLS, WIDE],
            NARROW,
        )
        places = [_place(g, f, kind == BLOCKS) for g, f in zip(operands, formats, strict=True)]
        per_block = np.where(kind == BLOCKS, shape.block, 1)
        lanes, elements = shape.lanes // per_block, shape.elements // per_block
        lane_bits = np.ceil(np.log2(lanes)).astype(np.int64)
        stop = ((shape.repeats - 1) << lane_bits) + elements - (shape.repeats - 1) * lanes
        self._width = np.array([LANES.get(k, 0) for k in range(STOP)])[kind]
        # A call that reads what it writes runs one repeat at a time, as the hardware does.
        self._width = np.where(parallel | bulk, self._width, 1 << lane_bits)
        self._matrix, self._depth = matrix, operands[1].lanes // FRACTAL**2
        self._down, self._across = shape.repeats, shape.lanes // FRACTAL**2
        tiles = -(-self._down // MMAD_FRACTALS) * -(-self._across // MMAD_FRACTALS)
        self.counts: Ints = np.where(matrix, tiles, -(-stop // np.maximum(self._width, 1)))
        special = gathers * GATHERS + reduces * REDUCES
        self._head = Head(kind, meaning, stop * 0, stop, lane_bits, lanes, immediate, special)
        self._places = places

    def packed(self, part: slice) -> npt.NDArray[np.int32]:
        """[steps, WIDTH] for a slice of the instructions."""
        owner, number = ragged_range(self.counts[part])
        owner += part.start
        head = Head(*(field[owner] for field in self._head))
        dst, left, right = (Place(*(field[owner] for field in place)) for place in self._places)
        head.first[:] = number * self._width[owner]
        np.minimum(head.stop, head.first + self._width[owner], out=head.stop)

        tile = np.flatnonzero(self._matrix[owner])
        down, across, depth = (x[owner[tile]] for x in (self._down, self._across, self._depth))
        row, column = (
            MMAD_FRACTALS * x for x in np.divmod(number[tile], -(-across // MMAD_FRACTALS))
        )
        head.first[tile], head.stop[tile], head.lanes[tile] = down - row, across - column, depth
        dst.at[tile] += row * dst.repeat_stride[tile] + column * dst.block_stride[tile]
        left.at[tile] += row * left.repeat_stride[tile]
        right.at[tile] += column * right.block_stride[tile]
        return np.stack([*head, *dst, *left, *right], axis=1, dtype=np.int32, casting="unsafe")


def _flat(table: Table, operand: str, rows: Ints, memory: MemoryMap) -> Geometry:
    geometry = table.geometry(operand, rows)
    beyond = geometry.at + geometry.span > memory.size(table, operand, rows) + GUARD_BYTES
    for row in rows[(geometry.elements > 0) & ((geometry.at < 0) | beyond)][:1]:
        site = table.site_at(row)
        raise ValueError(
            f"{site.call} at {site.line} cannot be executed: its {operand} lies outside the "
            "memory or tensor that it addresses; check() gives the bytes"
        )
    return geometry._replace(at=geometry.at + memory.base(table, operand, rows))


def _meaning(site: Site) -> int:
    dst, call = site.operands[0], site.instruction
    meaning = call.integer_meaning if dst and dst.dtype == INT32 else call.meaning
    return MEANINGS.index(meaning) if meaning else 0


def _formats(site: Site) -> list[int]:
    types = [operand and operand.dtype for operand in site.operands]
    raw = site.instruction.meaning is meanings.move and types[0] == types[1]
    narrow = {FLOAT16: RAW16 if raw else HALF, BFLOAT16: RAW16 if raw else BRAIN}
    return [narrow.get(dtype, RAW32) for dtype in types]  # type: ignore[arg-type]


def _free_of_overlap(dst: Geometry, *sources: Geometry) -> Bools:
    """Whether the repeats may run together: none touches what another one writes."""
    span = dst.span
    one = dst._replace(repeats=np.ones_like(span), elements=np.minimum(dst.lanes, dst.elements))
    free: Bools = dst.repeat_stride >= one.span
    # Transposes interleave their repeats, but never write a byte twice.
    free |= (dst.lanes == FRACTAL**2) & (dst.repeat_stride > 0)
    for source in sources:
        apart = (source.at >= dst.at + span) | (source.at + source.span <= dst.at)
        free &= apart | (np.array(source) == np.array(dst)).all(axis=0)
    return free | (dst.repeats == 1)


def _in_whole_blocks(*operands: Geometry) -> Bools:
    """Whether a move is made of aligned 32-byte blocks, which are far cheaper than lanes."""
    tests = [
        (g.lane_stride == g.size)
        & (g.block * g.size == BLOCK_BYTES)
        & ((g.at | g.repeat_stride | g.block_stride) % BLOCK_BYTES == 0)
        & ((g.lanes * g.size | g.elements * g.size) % BLOCK_BYTES == 0)
        for g in operands
    ]
    return np.logical_and.reduce(tests)  # type: ignore[no-any-return]


def _place(geometry: Geometry, formats: Ints, in_blocks: Bools) -> Place:
    unit = np.where(in_blocks, BLOCK_BYTES, CELL_BYTES)
    block_bits = np.where(in_blocks, 0, np.log2(np.maximum(geometry.block, 1))).astype(np.int64)
    at, repeat_stride, block_stride, lane_stride = (
        field // unit
        for field in (geometry.at, geometry.repeat_stride, geometry.block_stride, geometry.lane_stride)
    )
    return Place(at, repeat_stride, block_bits, block_stride, lane_stride, formats)
