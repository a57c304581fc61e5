"""The vector side: rows of sums come into UB, are added, cast and activated, and go to GM."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_model.arguments import ceil_div, round_up
from npu_model.ir.index import Int
from npu_model.isa.types import BFLOAT16, BLOCK_BYTES, FLOAT32, FRACTAL
from npu_model.tile import Builder, Tensor
from streamk_jax.definition import FusedProblem, Problem

_MOST_IN_A_SLAB = 8192
_SLABS_IN_UB = 7


class Rows(NamedTuple):
    """Rows of a tensor in GM. `padded` ones have room to be written in whole blocks."""

    tensor: Tensor
    pitch: int
    padded: bool = False

    def row(self, index: Int) -> "Rows":
        return self.from_element(index * self.pitch)

    def from_element(self, at: Int) -> "Rows":
        return self._replace(tensor=self.tensor[at])


class Epilogue:
    """Works through a tile in slabs of whole rows. `activate` is false for a plain sum."""

    def __init__(self, b: Builder, problem: Problem, widest: int) -> None:
        self.b = b
        self._cast_first = isinstance(problem, FusedProblem) and problem.cast_first
        if isinstance(problem, FusedProblem):
            self._slope = b.argument("negative_slope", problem.negative_slope)
        room = min(_MOST_IN_A_SLAB, b.chip.ub_bytes // (4 * _SLABS_IN_UB))
        # A unified core takes results from L0C by whole fractals.
        least = round_up(widest, FRACTAL) * (FRACTAL if b.chip.unified else 1)
        self._size = size = max(room - room % FRACTAL, least)
        self._loads = b.queue("loads", size, FLOAT32, producer="MTE2", consumer="V", depth=2)
        self._stores = b.queue("stores", size, FLOAT32, producer="V", consumer="MTE3", depth=2)
        self._sum = b.buffer("sum", size, FLOAT32)
        self._fractals = b.buffer("fractals", size * b.chip.unified, FLOAT32)

    def from_gm(
        self,
        dst: Rows,
        src: Rows,
        rows: int,
        cols: int,
        *,
        activate: bool,
        others: Sequence[int] = (),
    ) -> None:
        """Finishes rows of `src`, after adding those at the offsets `others` from it, in order."""
        b = self.b
        for first, height in self._slabs(rows, cols):
            count, own = height * round_up(cols, FRACTAL), src.row(first)
            with self._loaded(own, height, cols) as values:
                if not others:
                    self._finish(dst.row(first), values, height, cols, activate)
                    continue
                b.data_copy(self._sum, values, count)
            for (offset,) in b.each((offset,) for offset in others):
                with self._loaded(own.from_element(offset), height, cols) as values:
                    b.add(self._sum, self._sum, values, count)
            self._finish(dst.row(first), self._sum, height, cols, activate)

    def from_l0c(self, dst: Rows, c: Tensor, rows: int, cols: int, *, activate: bool) -> None:
        """On a unified core: fractals to UB, rearranged into rows, and finished."""
        b, down, across = self.b, ceil_div(rows, FRACTAL), ceil_div(cols, FRACTAL)
        blocks = FRACTAL * FLOAT32.itemsize // BLOCK_BYTES
        for first, height in self._slabs(rows, cols, FRACTAL):
            tall = ceil_div(height, FRACTAL)
            strips = {"block_count": across, "block_len": tall, "src_stride": down - tall}
            b.data_copy(self._fractals, c[first * FRACTAL], **strips)
            lines = {
                "block_count": height,
                "block_len": blocks,
                "dst_stride": (across - 1) * blocks,
            }
            for strip in b.repeat(across):
                source = self._fractals[strip * tall * FRACTAL**2]
                b.data_copy(self._sum[strip * FRACTAL], source, **lines)
            self._finish(dst.row(first), self._sum, height, cols, activate)

    def from_zeros(self, dst: Rows, rows: int, cols: int, *, activate: bool) -> None:
        for first, height in self._slabs(rows, cols):
            self.b.duplicate(self._sum, 0.0, height * round_up(cols, FRACTAL))
            self._finish(dst.row(first), self._sum, height, cols, activate)

    def _slabs(self, rows: int, cols: int, step: int = 1) -> Iterator[tuple[Int, int]]:
        height = self._size // round_up(cols, FRACTAL) // step * step
        return self.b.pieces(rows, height)

    @contextlib.contextmanager
    def _loaded(self, src: Rows, rows: int, cols: int) -> Iterator[Tensor]:
        values = self._loads.alloc_tensor().reinterpret_cast(src.tensor.dtype)
        pitches = round_up(cols, FRACTAL), src.pitch
        self.b.copy_rows(values, src.tensor, cols, rows=rows, pitches=pitches)
        self._loads.en_que(values)
        self._loads.de_que()
        yield values
        self._loads.free_tensor(values)

    def _finish(self, dst: Rows, values: Tensor, rows: int, cols: int, activate: bool) -> None:
        pitch = round_up(cols, FRACTAL)
        result = self._stores.alloc_tensor().reinterpret_cast(dst.tensor.dtype)
        if activate:
            self._activate(result, values, rows * pitch)
        elif result.dtype == values.dtype:
            self.b.data_copy(result, values, rows * pitch)
        else:
            self.b.cast(result, values, rows * pitch)
        self._stores.en_que(result)
        self._stores.de_que()
        count = round_up(cols, BLOCK_BYTES // result.dtype.itemsize) if dst.padded else cols
        self.b.copy_rows(dst.tensor, result, count, rows=rows, pitches=(dst.pitch, pitch))
        self._stores.free_tensor(result)

    def _activate(self, result: Tensor, values: Tensor, count: int) -> None:
        b = self.b
        if self._cast_first and values.dtype != result.dtype:
            b.cast(result, values, count)
            values = result
        if values.dtype == BFLOAT16:
            b.cast(self._sum, values, count)
            values = self._sum
        if values.dtype == result.dtype:
            b.leaky_relu(result, values, self._slope, count)
        else:
            b.leaky_relu(self._sum, values, self._slope, count)
            b.cast(result, self._sum, count)
