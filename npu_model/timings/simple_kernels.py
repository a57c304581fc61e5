"""The programs that stand for Add, Mul, ReLU and Cast, with one operand that may be broadcast.

The vendor's tiling is unpublished. The rule here is that each core takes an equal part of the
output, in the largest tiles that can be double buffered in UB. The 310P copies whole blocks only,
so there the tensors are padded to whole blocks, and so are long rows.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from npu_model.arguments import ceil_div, round_up, whole_number
from npu_model.chips import Chip
from npu_model.ir.index import Int
from npu_model.isa.types import (
    BFLOAT16,
    BLOCK_BYTES,
    FLOAT32,
    MAX_REPEAT_STRIDE,
    MAX_REPEATS,
    REPEAT_BYTES,
    as_dtype,
)
from npu_model.sim.timing.sampled import BANK_BYTES
from npu_model.tile import Builder, Program, Tensor
from npu_model.tile.ragged import has_ragged_copies, rows_between_lines
from npu_model.timings.measurement import Measurement, sizes, type_of

_MIN_VALUES_PER_CORE = 1024
# Tiles are whole repeats of either width. Rows in a tile start on whole blocks of either.
_TILE_STEP, _ROW_STEP, _MAX_ROWS = 128, 16, 1024

_RESERVED_BYTES = 8192  # at the end of UB, which some calls take for themselves
# Ragged rows up to this long stay packed in UB, and a Gather lays the other operand out to match.
_MAX_PACKED_ROW, _PACKED_TILE = 256, 4096
_MIN_RUN = 256  # elements of a row that one core takes


def program_for(row: Measurement, chip: Chip) -> Program:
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
        self._packed = 1 < self._cols <= _MAX_PACKED_ROW and self._cols % _ROW_STEP > 0
        if not has_ragged_copies(b):
            if self._cols == 1 or self._packed:
                self._rows = round_up(self._rows, _ROW_STEP)
            else:
                self._cols = round_up(self._cols, _ROW_STEP)
        dtype, out_dtype = (
            as_dtype(type_of(name or row.dtype)) for name in (row.dtype, row.out_dtype)
        )
        l2, total = "bypass" if params.get("l2_bypass") else "cold", self._rows * self._cols
        other = {"scalar": 0, "whole": total, "row": self._cols, "column": self._rows}[self._form]
        other += _ROW_STEP * (self._form == "column" and not has_ragged_copies(b))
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
        if self._packed:
            rows = min(self._tile, _PACKED_TILE) // self._cols // _ROW_STEP * _ROW_STEP
            self._tile = max(rows, _ROW_STEP) * self._cols
            self._table = b.input("offsets", self._tile, "uint32")
            self._offsets = b.buffer("offsets in UB", self._tile, "uint32")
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
        spread = self._tile if self._packed else 8 * _MAX_ROWS * (self._form == "column")
        self._spread = b.buffer("spread", spread, FLOAT32)

    def record(self, cores: int) -> Program:
        b, flat = self.b, self._cols == 1 or self._packed
        # Few rows, or very long ones, are cut between cores too.
        across = 1 if flat else min(max(cores // self._rows, self._cols // self._tile, 1), cores)
        step, row_bytes = _ROW_STEP if flat else 1, self._cols * self._y.dtype.itemsize
        if self._tile % _ROW_STEP and not has_ragged_copies(b):
            # Tiles then end in scalar stores, so no two cores may share a cache line.
            step, across = max(step, rows_between_lines(row_bytes)), 1
        share = round_up(ceil_div(self._rows, cores // across), step)
        width = round_up(ceil_div(self._cols, across), _MIN_RUN)
        corners = itertools.product(range(0, self._rows, share), range(0, self._cols, width))
        for core, (top, left) in enumerate(corners):
            rows, cols = min(share, self._rows - top), min(width, self._cols - left)
            with b.vector_core(core):
                if flat:
                    b.call(self._packed_rows if self._packed else self._flat, rows, first=top)
                else:
                    b.call(self._in_rows, rows, cols, first=top, corner=left)
        return b.finish(name=self._op)

    def _flat(self, count: int, *, first: Int) -> None:
        for at, length in self.b.pieces(count, self._tile):
            with contextlib.ExitStack() as held:
                operands = [
                    held.enter_context(self._loaded(slot, tensor[first + at], 1, length))
                    for slot, tensor in enumerate((self._x, self._other)[: len(self._loads)])
                ]
                with self._stored(first + at, 1, length, operands[0]) as y:
                    self._compute(y, operands, length)

    def _packed_rows(self, count: int, *, first: Int) -> None:
        """The input `offsets` holds, for each element of a tile, its place in the other operand."""
        b, cols, by_column = self.b, self._cols, self._form == "column"
        spread = self._spread.reinterpret_cast(FLOAT32 if self._widens else self._x.dtype)
        b.data_copy(self._offsets, self._table, self._tile)
        b.flag("MTE2", "V")
        if not by_column:
            with self._loaded(1, self._other, 1, cols) as other:
                b.gather(spread, other, self._offsets, 0, self._tile)
        for top, rows in b.pieces(count, self._tile // cols):
            at, length = (first + top) * cols, rows * cols
            if by_column:
                with self._loaded(1, self._other[first + top], 1, rows) as other:
                    b.gather(spread, other, self._offsets, 0, length)
            with self._loaded(0, self._x[at], 1, length) as x, self._stored(at, 1, length, x) as y:
                self._compute(y, [x, spread], length)

    def _in_rows(self, count: int, cols: int, *, first: Int, corner: Int) -> None:
        b, by_column = self.b, self._form == "column"
        for left, width in b.pieces(cols, self._tile):
            most = min(max(self._tile // round_up(width, _ROW_STEP), 1), _MAX_ROWS)
            with contextlib.ExitStack() as held:
                if not by_column:
                    other = held.enter_context(
                        self._loaded(1, self._other[corner + left], 1, width)
                    )
                for top, rows in b.pieces(count, most):
                    at = (first + top) * self._cols + corner + left
                    if by_column:
                        length = rows if has_ragged_copies(b) else round_up(rows, _ROW_STEP)
                        with self._loaded(1, self._other[first + top], 1, length) as column:
                            other = self._spread.reinterpret_cast(column.dtype)
                            b.brcb(other, column, ceil_div(rows, 8))
                    with (
                        self._loaded(0, self._x[at], rows, width) as x,
                        self._stored(at, rows, width, x) as y,
                    ):
                        self._broadcast(y, x, other, rows, width)

    def _broadcast(self, y: Tensor, x: Tensor, other: Tensor, rows: int, width: int) -> None:
        """`other` is one row, or a block for each row. Repeats run along the tile's longer side."""
        b, size, pitch = self.b, x.dtype.itemsize, round_up(width, _ROW_STEP)
        lanes, block, by_column = REPEAT_BYTES // size, BLOCK_BYTES // size, self._form == "column"

        def call(top: Int, left: Int, mask: int, repeats: int, steps: tuple[int, int]) -> None:
            at, value = top * pitch + left, other[top * block if by_column else left]
            getattr(b, self._op)(
                *(y[at], x[at], value, mask),
                repeats=repeats,
                block_strides=(1, 1, int(not by_column)),
                repeat_strides=(steps[0], *steps),
            )

        if pitch // block <= MAX_REPEAT_STRIDE and width < rows * lanes:
            for top, count in b.pieces(rows, MAX_REPEATS):
                for left, mask in b.pieces(width, lanes):
                    call(top, left, mask, count, (pitch // block, int(by_column)))
            return
        for top in b.repeat(rows):
            for first, count in b.pieces(width // lanes, MAX_REPEATS):
                call(top, first * lanes, lanes, count, (8, 0 if by_column else 8))
            if rest := width % lanes:
                call(top, width - rest, rest, 1, (0, 0))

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
