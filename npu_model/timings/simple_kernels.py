"""Tile programs for the rows of a table that no kernel package covers.

These are Add, Mul, ReLU and Cast, with one operand that may be broadcast, and the read-only kernel
of copy benchmarks. The vendor's tiling of the first four is unpublished. The rule here is that each
core takes an equal run of the output, in the largest tiles that can be double buffered in UB.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from npu_model.arguments import ceil_div, round_up, whole_number
from npu_model.chips import Chip
from npu_model.ir.index import Int
from npu_model.isa.types import BFLOAT16, BLOCK_BYTES, FLOAT32, FRACTAL, REPEAT_BYTES, as_dtype
from npu_model.sim.timing.sampled import BANK_BYTES
from npu_model.tile import Builder, Program, Tensor
from npu_model.tile.ragged import has_ragged_copies, rows_between_lines
from npu_model.timings.measurement import Measurement, sizes, type_of

_MIN_VALUES_PER_CORE = 1024
# Tiles are whole repeats of either width. Rows in a tile start on whole blocks of either.
_TILE_STEP, _ROW_STEP, _MAX_ROWS = 128, 16, 1024

_RESERVED_BYTES = 8192  # at the end of UB, which some calls take for themselves

_LOAD_TILE = (64, 512)


def program_for(row: Measurement, chip: Chip) -> Program:
    return _load_program(row, chip) if row.op == "load" else _elementwise_program(row, chip)


def _elementwise_program(row: Measurement, chip: Chip) -> Program:
    shapes = [sizes("each input", shape) for shape in row.shape.get("inputs", [])]
    if not 1 <= len(shapes) <= (2 if row.op in ("add", "mul") else 1):
        raise ValueError(f"{row.op} cannot take the inputs {row.shape.get('inputs')!r}")
    out = sizes("out", row.shape.get("out") or np.broadcast_shapes(*shapes))
    kernel = _Elementwise(Builder(chip), row, out, min(shapes, key=math.prod), len(shapes))
    wanted = row.cores or ceil_div(math.prod(out), _MIN_VALUES_PER_CORE)
    return kernel.record(min(wanted, chip.vector_cores))


def _second_operand(out: Sequence[int], shape: Sequence[int], inputs: int) -> tuple[str, int]:
    """Views the output as rows: whether the operand is a scalar, a row, a column or the whole.

    Also returns the length of those rows.
    """
    if inputs == 1 or math.prod(shape) == 1:
        return "scalar", 1
    if math.prod(shape) == math.prod(out):
        return "whole", 1
    pairs = [
        (o, s) for o, s in zip(out[::-1], [*shape[::-1], *[1] * len(out)], strict=False) if o > 1
    ]
    spread, length = pairs[0][1] == 1, 1
    for size, own in pairs:
        if (own == 1) != spread:
            break
        length *= size
    return "column" if spread else "row", length


class _Elementwise:
    """The buffers and queues of an elementwise kernel, and the loops that use them."""

    def __init__(
        self, b: Builder, row: Measurement, out: Sequence[int], second: Sequence[int], inputs: int
    ) -> None:
        self.b, self._op, params = b, row.op, row.params
        self._form, self._cols = _second_operand(out, second, inputs)
        self._rows, self._by_scalars = math.prod(out) // self._cols, bool(params.get("scalar_loop"))
        dtype, out_dtype = (
            as_dtype(type_of(name or row.dtype)) for name in (row.dtype, row.out_dtype)
        )
        l2, total = "bypass" if params.get("l2_bypass") else "cold", math.prod(out)
        other = {"scalar": 0, "whole": total, "row": self._cols, "column": self._rows}[self._form]
        self._x = b.input("x", total, dtype, l2=l2)
        self._other = b.input("other", other, dtype, l2=l2)
        self._y = b.output("y", total, out_dtype)
        widens = dtype != out_dtype or (dtype == BFLOAT16 and b.chip["bf16"] == "casts")
        self._widens = widens and row.op != "cast"
        depth = whole_number("buffers", params.get("buffers", 2), least=1, most=8)
        operands = 1 + (other > 0)
        each = depth * (operands * dtype.itemsize + out_dtype.itemsize) + 8 * self._widens
        room = (
            (b.chip.ub_bytes - BLOCK_BYTES * _MAX_ROWS - _RESERVED_BYTES)
            // each
            // _TILE_STEP
            * _TILE_STEP
        )
        (self._tile,) = sizes("tile_elems", [params.get("tile_elems", room)])
        self._tile = min(self._tile, b.chip.ub_bytes // each // _TILE_STEP * _TILE_STEP)
        size = round_up(self._tile, _ROW_STEP)
        ends: dict[str, Any] = {"producer": "MTE2", "consumer": "V", "depth": depth}
        self._loads = []
        for name in ("xs", "others")[:operands]:
            self._loads.append(b.queue(name, size, dtype, **ends))
            if params.get("bank_conflict_free"):
                # Pads up to the next bank, offset by half of the bank groups.
                gap = -depth * size * dtype.itemsize % BANK_BYTES - REPEAT_BYTES
                b.buffer(f"gap after {name}", max(gap, 0) // 4, FLOAT32)
        self._stores = b.queue("ys", size, out_dtype, producer="V", consumer="MTE3", depth=depth)
        self._wide = [b.buffer(f"wide {n}", size * self._widens, FLOAT32) for n in range(operands)]
        self._blocks = b.buffer("blocks", 8 * _MAX_ROWS * (self._form == "column"), FLOAT32)

    def record(self, cores: int) -> Program:
        flat = self._cols == 1
        step, row_bytes = _ROW_STEP if flat else 1, self._cols * self._y.dtype.itemsize
        piece = math.gcd(self._rows if flat else self._cols, self._tile)
        ragged = piece * self._y.dtype.itemsize % BLOCK_BYTES
        if ragged and not has_ragged_copies(self.b):
            # Rows then end in scalar stores, so no two cores may share a cache line.
            step = max(step, rows_between_lines(row_bytes))
        share = round_up(ceil_div(self._rows, cores), step)
        for core in range(ceil_div(self._rows, share)):
            with self.b.vector_core(core):
                count = min(share, self._rows - core * share)
                self.b.call(self._flat if flat else self._in_rows, count, first=core * share)
        return self.b.finish(name=self._op)

    def _flat(self, count: int, *, first: Int) -> None:
        for at, length in self.b.pieces(count, self._tile):
            with contextlib.ExitStack() as held:
                operands = [
                    held.enter_context(self._loaded(slot, tensor[first + at], 1, length))
                    for slot, tensor in enumerate((self._x, self._other)[: len(self._loads)])
                ]
                with self._stored(first + at, 1, length, operands[0]) as y:
                    self._compute(y, operands, length)

    def _in_rows(self, count: int, *, first: Int) -> None:
        b, cols = self.b, self._cols
        for left, width in b.pieces(cols, self._tile):
            pitch, by_column = round_up(width, _ROW_STEP), self._form == "column"
            for top, rows in b.pieces(count, min(max(self._tile // pitch, 1), _MAX_ROWS)):
                at = (first + top) * cols + left
                start, length = (first + top, rows) if by_column else (left, width)
                with (
                    self._loaded(0, self._x[at], rows, width) as x,
                    self._loaded(1, self._other[start], 1, length) as other,
                    self._stored(at, rows, width, x) as y,
                ):
                    if by_column:
                        self._with_column(y, x, other, rows, width)
                        continue
                    for index in b.repeat(rows):
                        self._compute(y[index * pitch], [x[index * pitch], other], width)

    def _with_column(self, y: Tensor, x: Tensor, column: Tensor, rows: int, width: int) -> None:
        b, size, pitch = self.b, x.dtype.itemsize, round_up(width, _ROW_STEP)
        b.brcb(blocks := self._blocks.reinterpret_cast(x.dtype), column, ceil_div(rows, 8))
        call, lanes = getattr(b, self._op), REPEAT_BYTES // size
        for index in b.repeat(rows):
            for first, count in b.pieces(width, lanes * 255):
                for at, mask, repeats in (
                    (0, lanes, count // lanes),
                    (count // lanes * lanes, count % lanes, 1),
                ):
                    start, value = index * pitch + first + at, blocks[index * BLOCK_BYTES // size]
                    form = {"block_strides": (1, 1, 0), "repeat_strides": (8, 8, 0)}
                    if mask and repeats:
                        call(y[start], x[start], value, mask, repeats=repeats, **form)

    def _compute(self, y: Tensor, operands: Sequence[Tensor], count: int) -> None:
        b = self.b
        if self._by_scalars:
            for index in b.repeat(count):
                left, right = (b.get_value(operands[n], index) for n in (0, -1))
                b.set_value(y, index, left * right if self._op == "mul" else left + right)
        elif self._op == "cast" and y.dtype.itemsize != operands[0].dtype.itemsize:
            b.cast(y, operands[0], count)
        elif self._op == "cast":
            b.data_copy(
                y.reinterpret_cast(operands[0].dtype), operands[0], round_up(count, _ROW_STEP)
            )
        elif self._op == "relu":
            b.maxs(y, operands[0], 0.0, count)
        elif len(operands) == 1:
            (b.muls if self._op == "mul" else b.adds)(y, operands[0], 2.0, count)
        else:
            (b.mul if self._op == "mul" else b.add)(y, operands[0], operands[1], count)

    @contextlib.contextmanager
    def _loaded(self, slot: int, source: Tensor, rows: int, cols: int) -> Iterator[Tensor]:
        queue, pitch = self._loads[slot], round_up(cols, _ROW_STEP)
        self.b.copy_rows(
            x := queue.alloc_tensor(), source, cols, rows=rows, pitches=(pitch, self._cols)
        )
        queue.en_que(x)
        queue.de_que()
        if self._widens and x.dtype != FLOAT32:
            self.b.cast(self._wide[slot], x, rows * pitch)
            yield self._wide[slot]
        else:
            yield x
        queue.free_tensor(x)

    @contextlib.contextmanager
    def _stored(self, at: Int, rows: int, cols: int, x: Tensor) -> Iterator[Tensor]:
        """Yields where to compute: over `x` if the result has yet to be narrowed."""
        y, pitch = self._stores.alloc_tensor(), round_up(cols, _ROW_STEP)
        narrows = self._widens and y.dtype != FLOAT32
        yield x if narrows else y
        if narrows:
            self.b.cast(y, x, rows * pitch)
        self._stores.en_que(y)
        self.b.copy_rows(
            self._y[at], self._stores.de_que(), cols, rows=rows, pitches=(self._cols, pitch)
        )
        self._stores.free_tensor(y)


def _load_program(row: Measurement, chip: Chip) -> Program:
    """Reads a matrix from GM tile by tile. Each core reads its share of the rows, or all."""
    b, params, to_l1 = Builder(chip), row.params, "l1" in row.kernel.lower()
    rows, cols = sizes("shape x", row.shape.get("x"), count=2)
    tall, wide = sizes("tile", params.get("tile", _LOAD_TILE), count=2)
    passes, slices = (
        whole_number(name, params.get(name, 1), least=1) for name in ("passes", "column_slices")
    )
    most = chip.cube_cores if to_l1 else chip.vector_cores
    cores, shared = min(row.cores or most, most), params.get("every_core_reads_all")
    # The vendor's benchmark of shared addresses turns L2 off.
    l2 = "bypass" if shared or params.get("l2_bypass") else "cold"
    x, pitch = b.input("x", (rows, cols), type_of(row.dtype), l2=l2), round_up(wide, FRACTAL)
    room = (round_up(tall, FRACTAL) if to_l1 else tall) * pitch
    tile = b.buffer("tile", room, x.dtype, memory="L1" if to_l1 else "UB")

    def block(height: int, width: int, *, at: Int) -> None:
        for down, count in b.pieces(height, tall):
            for across, length in b.pieces(width, wide):
                source = x[at + down * cols + across]
                if to_l1:
                    b.copy_matrix(tile, source, count, length, src_pitch=cols)
                else:
                    b.copy_rows(tile, source, length, rows=count, pitches=(pitch, cols))

    share = ceil_div(rows, cores)
    for core in range(cores):
        first = min(core * share, rows)
        spans = [(first, min(share, rows - first))]
        if shared:
            spans = [(first, rows - first), (0, first)] if shared == "rotated" else [(0, rows)]
        with b.cube_core(core) if to_l1 else b.vector_core(core):
            for left, width in b.pieces(cols, ceil_div(cols, slices)):
                for stage, count in (("first pass", 1), ("later passes", passes - 1)):
                    with b.stage(stage):
                        for _ in b.repeat(count):
                            for top, height in spans:
                                b.call(block, height, width, at=top * cols + left)
    return b.finish(name="load")
