"""The cube core's walk along K: GM to L1 by panels, L1 to L0 by steps, and one Mmad a step."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_model.arguments import ceil_div, round_up
from npu_model.ir.index import Int
from npu_model.isa.copy import MAX_UINT16
from npu_model.isa.cube import SMALL_MMAD_FRACTALS
from npu_model.isa.types import BLOCK_BYTES, FRACTAL
from npu_model.tile import Builder, Queue, Tensor
from streamk_jax.definition import Problem
from streamk_jax.tiling.schedulers import Span
from streamk_jax.tiling.tiles import SampleTiling, Tiling


class Loads(NamedTuple):
    """How another kernel's buffers differ from this one's. For timing: `check` does not apply."""

    in_fractals: str = ""  # the operands that lie in GM as NZ, with rows padded to whole fractals
    single_panel: bool = False
    warm: str = ""  # the operands that start in L2
    fetch_ahead: bool = False  # the next panel's load is issued before this panel's steps
    unit_flag: bool = False  # L0C passes to Fixpipe piece by piece, timed as if there were two


class _Operand(NamedTuple):
    tensor: Tensor
    k_is_rows: bool
    in_fractals: bool
    pitches: tuple[int, int]  # elements from one row to the next, and from one column
    panels: Queue
    steps: Queue

    def offset(self, side: Int, k: Int) -> Int:
        row, column = (k, side) if self.k_is_rows else (side, k)
        return row * self.pitches[0] + column * self.pitches[1]


class _Sum(NamedTuple):
    """An accumulator and its tile's size."""

    c: Tensor
    rows: int
    cols: int


class _Start(NamedTuple):
    """How an Mmad treats the accumulator."""

    init: bool = False
    bias: Tensor | None = None


class Product:
    """The inputs and the cube's buffers, each doubled where two fit."""

    def __init__(self, b: Builder, problem: Problem, tiling: Tiling, loads: Loads) -> None:
        self.b, self.problem, self.tiling = b, problem, tiling
        size, m, n, k = problem.element_bytes, problem.m, problem.n, problem.k
        sides = round_up(min(tiling.base_m, m), FRACTAL), round_up(min(tiling.base_n, n), FRACTAL)
        self._block = BLOCK_BYTES // size
        panel = round_up(min(tiling.k_l1, k), FRACTAL)
        step = round_up(min(tiling.base_k, tiling.k_l1, k), self._block)
        in_l1 = 4 * sides[1] * problem.bias
        twice = 2 * sum(sides) * panel * size + in_l1 <= b.chip.capacity("L1")
        twice &= not loads.single_panel
        ahead = loads.fetch_ahead and twice and tiling.base_k % self._block == 0
        self._sweep = self._sweep_ahead if ahead else self._sweep_in_turn

        padding = tiling.padding if isinstance(tiling, SampleTiling) else (0, 0)

        def operand(name: str, side: int, most: int, k_is_rows: bool) -> _Operand:
            rows, cols = (k, side + padding[name == "b"]) if k_is_rows else (side, k)
            shape: tuple[int, ...] = (rows, cols)
            l2 = "warm" if name in loads.warm else "cold"
            pitches, l0 = (cols, 1), f"L0{name.upper()}"
            if name in loads.in_fractals:
                shape = (ceil_div(cols, self._block), round_up(rows, FRACTAL), self._block)
                pitches = (self._block, shape[1])
            return _Operand(
                b.input(name, (*batch_axis(problem), *shape), problem.dtype, l2=l2),
                k_is_rows,
                name in loads.in_fractals,
                pitches,
                self._queue(f"{name} panels", most * panel, "L1", ("MTE2", "MTE1"), 1 + twice),
                self._queue(f"{name} steps", most * step, l0, ("MTE1", "M")),
            )

        self._operands = (
            operand("a", m, sides[0], problem.trans_a),
            operand("b", n, sides[1], not problem.trans_b),
        )
        reader = "V" if b.chip.unified else "FIX"
        tile = sides[0] * sides[1]
        self._sums = (
            b.queue(
                "tile", tile, "float32", producer="M", consumer=reader, depth=2, memory="L0C", at=0
            )
            if loads.unit_flag
            else self._queue("c tiles", tile, "L0C", ("M", reader), 0, "float32")
        )
        self.bias = b.input("bias", n, "float32") if problem.bias else None
        route = [("UB", "V")] if b.chip.unified else [("L1", "MTE1"), ("BT", "M")]
        self._bias_route = [
            self._queue(f"bias in {memory}", sides[1], memory, (source, target), 1, "float32")
            for (memory, target), source in zip(route, ("MTE2", "MTE1"), strict=False)
            if problem.bias
        ]

    def offsets(self, batch: int, row: int, col: int, k: int) -> tuple[int, int]:
        """Where an item starts in A and in B."""
        a, b = (
            batch * math.prod(o.tensor.buffer.shape[1:]) + int(o.offset(side, k))
            for o, side in zip(self._operands, (row, col), strict=True)
        )
        return a, b

    def advanced(self, at: tuple[Int, Int], k: Int) -> tuple[Int, Int]:
        """Places in A and B, `k` further along their sum."""
        return at[0] + self._operands[0].offset(0, k), at[1] + self._operands[1].offset(0, k)

    @contextlib.contextmanager
    def summed(
        self, rows: int, cols: int, sweeps: Sequence[Span], at: tuple[Int, Int], bias_at: Int | None
    ) -> Iterator[Tensor]:
        """A tile's sum over some ranges of k, in L0C for as long as the context lasts."""
        with self.b.stage("partials"):
            total = _Sum(self._sums.alloc_tensor(), rows, cols)
            start = _Start(init=True) if bias_at is None else self._from_bias(total, bias_at)
            for sweep in sweeps:
                self._sweep(total, sweep, at, start)
                if start.bias:
                    self._bias_route[-1].free_tensor(start.bias)
                start = _Start()
            self._sums.en_que(total.c)
        with self.b.stage("store"):
            yield self._sums.de_que()
            self._sums.free_tensor(total.c)

    def _sweep_in_turn(self, total: _Sum, sweep: Span, at: tuple[Int, Int], start: _Start) -> None:
        for first, length, how in self._cut(sweep, self.tiling.k_l1, start):
            a, b = self.advanced(at, first)
            self.b.call(self._panel, total, length, how, a=a, b=b)

    def _sweep_ahead(self, total: _Sum, sweep: Span, at: tuple[Int, Int], start: _Start) -> None:
        """Issued after the steps, a load would wait until they had room in their pipe's queue."""
        size, (a, b) = min(self.tiling.k_l1, sweep.length), self.advanced(at, sweep.start)
        if not size:
            return
        self.b.call(self._fetch, total, size, a=a, b=b)
        later = Span(sweep.start + size, sweep.length - size)
        for first, length, how in self._cut(later, size, start):
            a, b = self.advanced(at, first)
            self.b.call(self._fetch, total, length, a=a, b=b)
            self.b.call(self._multiply, total, size, how)
        last = (sweep.length - 1) % size + 1
        self.b.call(self._multiply, total, last, _Start() if later.length else start)

    def _from_bias(self, total: _Sum, at: Int) -> _Start:
        b, (arrival, *onward) = self.b, self._bias_route
        assert self.bias is not None
        b.copy_rows(bias := arrival.alloc_tensor(), self.bias[at], total.cols, pitches=(0, 0))
        arrival.en_que(bias)
        arrival.de_que()
        if not onward:
            b.broadcast_vec_to_mm(total.c, bias, total.rows, total.cols)
            b.flag("V", "M")
            arrival.free_tensor(bias)
            return _Start()
        b.data_copy(table := onward[0].alloc_tensor(), bias, round_up(total.cols, FRACTAL))
        arrival.free_tensor(bias)
        onward[0].en_que(table)
        return _Start(init=True, bias=onward[0].de_que())

    def _cut(self, span: Span, size: int, start: _Start) -> Iterator[tuple[Int, int, _Start]]:
        """The pieces of a range of k, as a loop between a first one and a short last one."""
        peeled = min(size, span.length) if start.init else 0
        if peeled:
            yield span.start, peeled, start
        for first, length in self.b.pieces(span.length - peeled, size):
            yield span.start + peeled + first, length, _Start()

    def _panel(self, total: _Sum, length: int, start: _Start, *, a: Int, b: Int) -> None:
        base_k = self.tiling.base_k
        if base_k % self._block and length > base_k:
            # A step must start on a block of L1, so each is a panel of its own.
            for first, size, how in self._cut(Span(0, length), base_k, start):
                left, right = self.advanced((a, b), first)
                self._panel(total, size, how, a=left, b=right)
            return
        panels = []
        for operand, side, at in zip(self._operands, total[1:], (a, b), strict=True):
            self._fetch_one(operand, side, length, at)
            panels.append(operand.panels.de_que())
        self._steps(total, panels, length, start)

    def _fetch(self, total: _Sum, length: int, *, a: Int, b: Int) -> None:
        for operand, side, at in zip(self._operands, total[1:], (a, b), strict=True):
            self._fetch_one(operand, side, length, at)

    def _fetch_one(self, operand: _Operand, side: int, length: int, at: Int) -> None:
        shape = (length, side) if operand.k_is_rows else (side, length)
        self._load(panel := operand.panels.alloc_tensor(), operand, at, *shape)
        operand.panels.en_que(panel)

    def _multiply(self, total: _Sum, length: int, start: _Start) -> None:
        self._steps(total, [operand.panels.de_que() for operand in self._operands], length, start)

    def _steps(self, total: _Sum, panels: Sequence[Tensor], length: int, start: _Start) -> None:
        for first, size, how in self._cut(Span(0, length), self.tiling.base_k, start):
            self.b.call(self._step, total, tuple(panels), length, size, how, first=first)
        for operand, panel in zip(self._operands, panels, strict=True):
            operand.panels.free_tensor(panel)

    def _load(self, panel: Tensor, operand: _Operand, at: Int, rows: int, cols: int) -> None:
        source, (row_pitch, height) = operand.tensor[at], operand.pitches
        if not operand.in_fractals:
            self.b.copy_matrix(panel, source, rows, cols, src_pitch=row_pitch)
            return
        strips, tall = ceil_div(cols, self._block), round_up(rows, FRACTAL)
        if (gap := height - tall) <= MAX_UINT16:
            self.b.data_copy(panel, source, block_count=strips, block_len=tall, src_stride=gap)
            return
        for strip in self.b.repeat(strips):
            to, start = strip * tall * self._block, strip * height * self._block
            self.b.data_copy(panel[to], source[start], block_len=tall)

    def _step(
        self,
        total: _Sum,
        panels: Sequence[Tensor],
        length: int,
        k: int,
        start: _Start,
        *,
        first: Int,
    ) -> None:
        b, (c, rows, cols), loaded = self.b, total, []
        for operand, side, panel in zip(self._operands, (rows, cols), panels, strict=True):
            turned, step = operand.k_is_rows, operand.steps.alloc_tensor()
            source = panel[first * (self._block if turned else round_up(side, FRACTAL))]
            b.load_matrix(
                step, source, side, k, src_rows=length if turned else side, transpose=turned
            )
            operand.steps.en_que(step)
            loaded.append(operand.steps.de_que())
        left, right = loaded
        # With m = 1 the chip would read A as a plain vector, and it lies in fractals.
        m = max(rows, 2)
        b.mmad(c, left, right, m, cols, k, init=start.init, bias=start.bias, hf32=self.problem.hf32)
        if ceil_div(rows, FRACTAL) * ceil_div(cols, FRACTAL) < SMALL_MMAD_FRACTALS:
            b.pipe_barrier("M")
        for operand, step in zip(self._operands, loaded, strict=True):
            operand.steps.free_tensor(step)

    def _queue(
        self,
        name: str,
        count: int,
        memory: str,
        pipes: tuple[str, str],
        depth: int = 0,
        dtype: str = "",
    ) -> Queue:
        size = count * (4 if dtype == "float32" else self.problem.element_bytes)
        depth = depth or 1 + (2 * size <= self.b.chip.capacity(memory))
        (source, target), dtype = pipes, dtype or self.problem.dtype
        return self.b.queue(
            name, count, dtype, producer=source, consumer=target, depth=depth, memory=memory
        )


def batch_axis(problem: Problem) -> tuple[int, ...]:
    return () if problem.batch is None else (problem.batch,)
