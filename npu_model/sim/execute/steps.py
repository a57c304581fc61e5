"""Cuts calls into the fixed-size steps that the interpreter runs."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.ir.arrays import Bools, Ints, distinct
from npu_model.ir.table import CallTable, Geometry
from npu_model.ir.tree import Op
from npu_model.isa.instruction import CALL, LANES, MATRIX, READ, REPEAT, Meaning, Parameter, move
from npu_model.isa.types import BLOCK_BYTES, FLOATS, FRACTAL, DType, unsigned
from npu_model.sim.memory_map import GUARD_BYTES, MemoryMap

# How a step reaches memory. STRIDED suits any call but a matrix product, which goes by TILE. The
# other two are faster: RUN for operands that are unbroken, and BLOCKS for moving whole blocks.
STRIDED, RUN, BLOCKS, TILE = range(4)
NARROW, WIDE = 128, 2048  # the usual widths of a step: in lanes, or words for RUN, or blocks
# The width of a TILE step is the fractals of the product that it computes, down and across. Each
# width takes a number of fractals of K at a time. The large one is about four times as fast.
SMALL_TILE, LARGE_TILE = 4, 8
TILE_DEPTHS = {SMALL_TILE: 1, LARGE_TILE: 4}
_FRACTAL_PRODUCTS_FOR_LARGE_TILES = 2**19  # From this many, they repay their compiling.
WORD_BYTES = 4
BLOCK_WORDS = BLOCK_BYTES // WORD_BYTES
MAX_NUMBERS = 4  # that one instruction's meaning can read
LEAST_PLACES = 3  # operands that every step has columns for
_MASK_WORDS = 4
HEAD_COLUMNS = 6 + _MASK_WORDS + MAX_NUMBERS  # those of a step before its places
MAX_WIDTH = 2**22  # lanes that a step can hold at once


class Kind(NamedTuple):
    """All that the interpreter compiles for. The rest of a step is data.

    `guarded` is the operand whose addresses depend on data, and so are checked as the step runs.
    With `coincides`, several lanes of the destination may have one address.
    """

    form: int
    width: int
    meaning: Meaning
    parameters: tuple[Parameter, ...]
    types: tuple[DType, ...]
    attributes: tuple[tuple[str, Any], ...] = ()
    numbers: tuple[str, ...] = ()
    guarded: int | None = None
    coincides: bool = False


class Place(NamedTuple):
    """An operand at flat byte addresses. Its positions are `repeat << lane_bits | lane`."""

    at: Any
    repeat_stride: Any
    lane_bits: Any
    lanes: Any
    stop: Any  # the position after its last element
    block_bits: Any
    block_stride: Any
    lane_stride: Any


class Step(NamedTuple):
    """Columns of steps, or the traced numbers of one. It covers the positions `first..stop`.

    In a TILE step those two are the fractals that are left, down and across. A guarded operand
    must stay within the flat addresses `low..high`, or `op` is noted as the call at fault.
    """

    kind: Any
    first: Any
    stop: Any
    op: Any
    low: Any
    high: Any
    mask: list[Any]
    numbers: list[Any]
    places: list[Place]

    @classmethod
    def of(cls, columns: Iterable[Any]) -> "Step":
        fields, size = iter(columns), len(Place._fields)
        kind, first, stop, op, low, high = itertools.islice(fields, 6)
        mask, numbers = (list(itertools.islice(fields, n)) for n in (_MASK_WORDS, MAX_NUMBERS))
        rest = list(fields)
        places = [Place(*rest[start : start + size]) for start in range(0, len(rest), size)]
        return cls(kind, first, stop, op, low, high, mask, numbers, places)


class Steps:
    """The steps of some rows, which must be in an order that they may run in.

    Args:
        table: The calls.
        rows: Those to run.
        kinds: Numbers the kinds of step, and gains those that are new.
        fast: Whether to use the forms that run faster, at the price of compiling more kinds.
        layout: Where the memories lie, if not as the table's program has them.

    Attributes:
        overruns: A message for each call that writes into the gap after a tensor in GM.
    """

    def __init__(
        self,
        table: CallTable,
        rows: Ints,
        kinds: dict[Kind, int],
        *,
        fast: bool,
        layout: MemoryMap | None = None,
    ) -> None:
        self.rows = len(rows)
        # Most rows recur unchanged in every tile, so each is worked out once.
        rows, self._row_number = table.alike(table.working(rows), lambda column: True)
        layout = layout or MemoryMap(table.recording)
        slots = range(max(len(table.recording.slots), LEAST_PLACES))
        self.overruns: list[str] = []
        operands = [_flat(table, slot, rows, layout, self.overruns) for slot in slots]
        shape = _shape_of(table, rows, operands, np.bincount(self._row_number), fast=fast)
        self._advance, self._is_tile, dst = shape.advance, shape.form == TILE, operands[0]

        examples, which = distinct(table.op[rows], shape.form, shape.width, shape.coincides)
        found = [
            _kind(table.op_at(rows[n]), shape.form[n], shape.width[n], bool(shape.coincides[n]))
            for n in examples
        ]
        kind = np.array([kinds.setdefault(each, len(kinds)) for each in found], int)[which]
        places = [_place(g, bits, shape.form) for g, bits in zip(operands, shape.bits, strict=True)]
        stop = np.select(
            [shape.form == RUN, self._is_tile, shape.flow == CALL, shape.flow == REPEAT],
            [dst.elements, dst.lanes // FRACTAL**2, shape.width, dst.repeats * shape.width],
            places[0].stop,
        )
        first = np.where(self._is_tile, dst.repeats, 0)
        masks = table.static(_mask_words, np.int64, rows).reshape(-1, _MASK_WORDS).T
        columns = [kind, first, stop, table.op[rows], *_bounds(table, rows, layout), *masks]
        columns += [*_numbers(table, rows), *itertools.chain(*places)]
        self._packed = np.stack(columns, axis=1).astype(np.int32)
        tiles = -(-first // self._advance) * -(-stop // self._advance)
        counts = np.where(self._is_tile, tiles, -(-stop // self._advance))
        self._starts = np.concatenate([[0], np.cumsum(counts[self._row_number])])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def packed(self, start: int, stop: int) -> npt.NDArray[np.int32]:
        """The steps `start..stop`, a row of numbers for each."""
        wanted = np.arange(start, min(stop, len(self)))
        row = np.searchsorted(self._starts, wanted, side="right") - 1
        owner, number = self._row_number[row], wanted - self._starts[row]
        packed = self._packed[owner]
        step, is_tile = Step.of(packed.T), self._is_tile[owner]
        lanes, tile = np.flatnonzero(~is_tile), np.flatnonzero(is_tile)
        advance = self._advance[owner[lanes]]
        step.first[lanes] = number[lanes] * advance
        step.stop[lanes] = np.minimum(step.stop[lanes], (number[lanes] + 1) * advance)

        c, a, b, *_ = step.places
        side = self._advance[owner[tile]]
        across = -(-step.stop[tile] // side)
        row, column = (side * x for x in np.divmod(number[tile], across))
        step.first[tile] -= row
        step.stop[tile] -= column
        c.at[tile] += row * c.repeat_stride[tile] + column * c.block_stride[tile]
        a.at[tile] += row * a.repeat_stride[tile]
        b.at[tile] += column * b.block_stride[tile]
        return packed


class _Shape(NamedTuple):
    """How each call is cut into steps."""

    form: Ints
    width: Ints
    advance: Ints  # positions from one step to the next
    flow: npt.NDArray[np.str_]
    bits: list[Ints]  # each operand's `lane_bits`
    coincides: Bools


def _shape_of(
    table: CallTable, rows: Ints, operands: list[Geometry], runs: Ints, *, fast: bool
) -> _Shape:
    """`runs` says how often each row is run."""
    dst, slots = operands[0], range(len(operands))
    flow = table.static(_flow, "U6", rows)
    indirect = np.array([table.of_operand(n, lambda _, p: p.indirect, rows=rows) for n in slots])
    plain = (flow == LANES) & ~indirect.any(axis=0) & table.static(_writes_one, rows=rows)
    parallel = plain & (table.static(lambda op: bool(op.path), rows=rows) | _independent(*operands))
    together = dst._replace(repeats=np.where(parallel, dst.repeats, 1))
    coincides = (flow != MATRIX) & ~_one_to_one(together)
    moves = table.static(_only_moves, rows=rows) & ~coincides
    # Only a STRIDED step checks its addresses as it runs.
    unguarded = parallel & table.static(lambda op: guarded_slot(op) is None, rows=rows)
    in_blocks = unguarded & moves & _in_whole_blocks(dst) & _in_whole_blocks(operands[1])
    in_runs = unguarded & fast & _in_runs(operands) & ~(in_blocks & (dst.size != WORD_BYTES))
    form = np.select([flow == MATRIX, in_runs, in_blocks], [TILE, RUN, BLOCKS], STRIDED)

    own_bits = [
        _bits(g.lanes // np.where(form == BLOCKS, np.maximum(g.block, 1), 1)) for g in operands
    ]
    needed = [np.where(flow == CALL, _bits(g.repeats), 0) for g in operands] + np.array(own_bits)
    window = np.maximum((needed * ~indirect).max(axis=0), _bits(NARROW))
    long = fast & (dst.elements > 4 * NARROW) & ((form == RUN) | ((form == STRIDED) & moves))
    width = np.where(parallel, np.where(long, WIDE, NARROW), 1 << window)
    shared_bits = np.where(flow == LANES, own_bits[0], window)
    bits = [np.where(flow == CALL, own, shared_bits) for own in own_bits]
    # A call that reads what it writes runs one repeat at a time, as the hardware does.
    advance = np.where(parallel | (flow == CALL), width, 1 << shared_bits)
    widest = np.maximum(np.max([g.size for g in operands], axis=0), WORD_BYTES)
    advance = np.where(form == RUN, width * WORD_BYTES // widest, advance)
    if (tiles := form == TILE).any():
        c, a = (g.take(tiles) for g in operands[:2])
        floats = table.of_operand(0, lambda o, _: o.dtype in FLOATS, rows=rows[tiles])
        width[tiles] = advance[tiles] = _tile_widths(c, a, runs[tiles], floats)
    for row in rows[width > MAX_WIDTH][:1]:
        op = table.op_at(row)
        raise ValueError(
            f"{op.call} at {op.line} is too large to execute: it works on more than "
            f"{MAX_WIDTH:,} lanes at once; split it"
        )
    return _Shape(form, width, advance, flow, bits, coincides)


def _tile_widths(c: Geometry, a: Geometry, runs: Ints, floats: Bools) -> Ints:
    """An integer sum saturates after each fractal of K, so only floats can take large tiles."""
    down, across = c.repeats, c.lanes // FRACTAL**2
    deep = a.lanes // np.maximum(a.block, 1)

    def products(width: int) -> Ints:
        """Of one fractal by another, counting those past the edges."""
        steps = -(-down // width) * -(-across // width) * -(-deep // TILE_DEPTHS[width])
        counts: Ints = steps * width**2 * TILE_DEPTHS[width]
        return counts

    suits = floats & (products(LARGE_TILE) <= 2 * products(SMALL_TILE))
    repays = (products(SMALL_TILE) * runs)[suits].sum() >= _FRACTAL_PRODUCTS_FOR_LARGE_TILES
    return np.where(suits & repays, LARGE_TILE, SMALL_TILE)


def _bits(count: Ints | int) -> Ints:
    """How many bits number that many things."""
    bits: Ints = np.ceil(np.log2(np.maximum(count, 1))).astype(np.int64)
    return bits


def _flow(op: Op) -> str:
    """Where an element stands for several lanes, the meaning needs a whole repeat at a time."""
    grouped = op.instruction.flow == LANES and any(o.group > 1 for o in op.operands)
    return REPEAT if grouped else op.instruction.flow


def _writes_one(op: Op) -> bool:
    return all(parameter.role == READ for parameter in op.instruction.parameters[1:])


def _only_moves(op: Op) -> bool:
    return op.instruction.meaning is move and len({o.dtype for o in op.operands}) == 1


def guarded_slot(op: Op) -> int | None:
    """The operand that is read at addresses that are data, or written as far as data decides."""
    for slot, operand in enumerate(op.operands):
        if op.instruction.parameters[slot].indirect or (op.writes(slot) and not operand.exact):
            return slot
    return None


def _bounds(table: CallTable, rows: Ints, layout: MemoryMap) -> Ints:
    """[2, rows]. Where the memory of each row's guarded operand starts and stops."""
    bounds = np.zeros((2, len(rows)), np.int64)
    for slot in {guarded_slot(op) for op in table.recording.ops}:
        if slot is not None:
            own = table.static(guarded_slot, object, rows) == slot
            low = layout.base(table, slot, rows[own])
            bounds[:, own] = low, low + layout.size(table, slot, rows[own])
    return bounds


def _kind(op: Op, form: int, width: int, coincides: bool) -> Kind:
    """It leaves out what makes no difference to the values, so that calls share their code."""
    row, moves = op.instruction, _only_moves(op)
    assert row.meaning is not None
    if form == BLOCKS:
        return Kind(BLOCKS, NARROW, move, (), ())
    masked = op.mask is not None
    parameters = tuple(
        Parameter("", p.role, masked=p.masked and masked, indirect=p.indirect)
        for p in row.parameters
    )
    types = tuple(
        unsigned(o.dtype) if moves or (row.keeps_bits and p.type == "T") else o.dtype
        for o, p in zip(op.operands, row.parameters, strict=True)
    )
    attributes = () if moves else op.attributes
    kind = Kind(int(form), int(width), row.meaning, parameters, types, attributes)
    numbers = () if moves else row.numbers
    return kind._replace(numbers=numbers, guarded=guarded_slot(op), coincides=coincides)


def _mask_words(op: Op) -> list[int]:
    return [(op.mask or 0) >> 32 * word & 0xFFFF_FFFF for word in range(_MASK_WORDS)]


def _numbers(table: CallTable, rows: Ints) -> Ints:
    """[MAX_NUMBERS, rows], in the order in which each row's instruction lists them."""
    numbers = np.zeros((MAX_NUMBERS, len(rows)), np.int64)
    for names in {op.instruction.numbers for op in table.recording.ops} - {()}:
        own = table.static(lambda op, names=names: op.instruction.numbers == names, rows=rows)  # type: ignore[misc]
        numbers[: len(names), own] = [table.column(name, rows[own]) for name in names]
    return numbers


def _excess(table: CallTable, slot: int, rows: Ints, layout: MemoryMap, g: Geometry) -> Ints:
    """By how many bytes an operand passes the end of its memory or tensor."""
    known = table.of_operand(slot, lambda o, _: o.exact, rows=rows) & (g.elements > 0)
    excess: Ints = (g.at + g.span - layout.size(table, slot, rows)) * known
    return excess


def _faults(
    table: CallTable, slot: int, rows: Ints, layout: MemoryMap, g: Geometry
) -> dict[str, Bools]:
    """Each reason why an operand cannot be executed, with the rows that it holds for."""
    writes = table.static(lambda op: op.writes(slot), rows=rows)
    in_gm = table.of_operand(slot, lambda operand, _: operand.buffer.memory == "GM", rows=rows)
    allowed = np.select([writes & ~in_gm, ~writes & in_gm], [0, layout.overread_bytes], GUARD_BYTES)
    outside = (g.at < 0) | (_excess(table, slot, rows, layout, g) > allowed)
    used = g.elements > 0
    return {
        "lies outside the memory or tensor that it addresses": outside & used,
        "starts in the middle of an element": (g.at % np.maximum(g.size, 1) != 0) & used,
    }


def executable(table: CallTable, rows: Ints, layout: MemoryMap) -> Bools:
    """Whether each row's operands lie where `Steps` accepts them."""
    fine = np.ones(len(rows), bool)
    for slot in table.recording.slots:
        for wrong in _faults(table, slot, rows, layout, table.geometry(slot, rows)).values():
            fine &= ~wrong
    return fine


def _flat(
    table: CallTable, slot: int, rows: Ints, layout: MemoryMap, overruns: list[str]
) -> Geometry:
    """An operand at flat addresses. One that cannot be executed is an error."""
    geometry = table.geometry(slot, rows)
    for reason, wrong in _faults(table, slot, rows, layout, geometry).items():
        for row in rows[wrong][:1]:
            op = table.op_at(row)
            raise ValueError(
                f"{op.call} at {op.line} cannot be executed: its "
                f"{op.instruction.parameters[slot].name} {reason}; check() gives the bytes"
            )
    excess = _excess(table, slot, rows, layout, geometry)
    spilling = table.static(lambda op: op.writes(slot), rows=rows) & (excess > 0)
    for number in np.unique(table.op[rows[spilling]]):
        op, most = table.recording.ops[number], excess[table.op[rows] == number].max()
        overruns.append(
            f"{op.call} at {op.line} writes {most} bytes past the end of "
            f"{op.operands[slot].buffer.name}. They are in no output here; on a chip they land on "
            "whatever follows it"
        )
    return geometry._replace(at=geometry.at + layout.base(table, slot, rows))


def _independent(dst: Geometry, *sources: Geometry) -> Bools:
    """Whether the repeats may run together: none touches what another one writes."""
    span = dst.span
    free: Bools = (dst.repeat_stride >= dst.span_of_repeat) | (dst.repeats == 1)
    for source in sources:
        apart = (source.at >= dst.at + span) | (source.at + source.span <= dst.at)
        free &= apart | (np.array(source) == np.array(dst)).all(axis=0)
    # One step reads all its lanes before it writes any.
    free |= (dst.repeats == 1) & (dst.elements <= NARROW)
    return free


def _one_to_one(g: Geometry) -> Bools:
    """Whether each stride clears all that the smaller ones reach, so that no two lanes meet."""
    lanes, block = np.minimum(g.lanes, g.elements), np.maximum(g.block, 1)
    counts = np.array([np.minimum(lanes, block), -(-lanes // block), g.repeats])
    strides = np.abs([g.lane_stride, g.block_stride, g.repeat_stride])
    order = np.argsort(strides, axis=0)
    counts, strides = (np.take_along_axis(each, order, axis=0) for each in (counts, strides))
    reaches = np.maximum(counts - 1, 0) * strides
    clear = (counts <= 1) | (strides >= np.cumsum(reaches, axis=0) - reaches + g.size)
    distinct_lanes: Bools = clear.all(axis=0) | g.unbroken
    return distinct_lanes


def _in_runs(operands: list[Geometry]) -> Bools:
    """Whether each operand starts on a word, and is unbroken or, as a source, a single value."""
    suits: Bools = operands[0].unbroken
    for g in operands:
        suits &= (g.unbroken | (g.span <= g.size)) & (g.at % WORD_BYTES == 0)
    return suits


def _in_whole_blocks(g: Geometry) -> Bools:
    """Whether an operand is made of whole 32-byte blocks, which are far cheaper than lanes."""
    whole: Bools = (
        (g.lane_stride == g.size)
        & (g.block * g.size == BLOCK_BYTES)
        & ((g.at | g.repeat_stride | g.block_stride) % WORD_BYTES == 0)
        & ((g.lanes * g.size | g.elements * g.size) % BLOCK_BYTES == 0)
        & ~g.has_holes
    )
    return whole


def _place(g: Geometry, lane_bits: Ints, form: Ints) -> Place:
    block = np.maximum(g.block, 1)
    per_position = np.where(form == BLOCKS, block, 1)
    lanes, elements = g.lanes // per_position, g.elements // per_position
    stop = ((g.repeats - 1) << lane_bits) + elements - (g.repeats - 1) * lanes
    # In a run, a lane stride of 0 marks one value that every lane sees.
    single = np.where((g.span <= g.size) & (g.elements > 1), 0, g.size)
    lane_stride = np.where(form == RUN, single, g.lane_stride)
    block_bits = _bits(block // per_position)
    return Place(
        g.at, g.repeat_stride, lane_bits, lanes, stop, block_bits, g.block_stride, lane_stride
    )
