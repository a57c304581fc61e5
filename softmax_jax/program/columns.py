"""The ARA templates: a tile is some columns of [R, A0], and each lane has a softmax of its own."""

import abc
import contextlib
import math

import numpy as np

from npu_model.ir.index import Int
from npu_model.tile import Tensor
from softmax_jax.program.template import (
    Level,
    Strip,
    TemplateProgram,
    add_up,
    apply,
    cut_up,
    far_pairs,
    fold,
    neighbours,
)
from softmax_jax.tiling.tiles import GROUP, LANES, power_of_two_below


class Columns(TemplateProgram):
    @abc.abstractmethod
    def tile(self, width: int, *, at: Int, out: Int) -> None:
        """One tile, whose first element is `at` in x and `out` in y."""

    def run(self, first: int, stop: int) -> None:
        across = self.tiling.tiles_across
        (head, start), (last, end) = divmod(first, across), divmod(stop, across)
        if head == last:
            self._tiles(head, start, end)
            return
        if start:
            self._tiles(head, start, across)
            head += 1
        for index in self.b.repeat(last - head):
            self._tiles(head + index, 0, across)
        self._tiles(last, 0, end)

    def _tiles(self, plane: Int, start: int, stop: int) -> None:
        size, tail = self.tiling.tile_len, self.tiling.tile_tail
        ragged = stop == self.tiling.tiles_across and tail < size
        at, out = (plane * self.tiling.r * pitch for pitch in (self.tiling.a0, self.y.pitch))
        for index in self.b.repeat(stop - ragged - start):
            left = (start + index) * size
            self.b.call(self.tile, size, at=at + left, out=out + left)
        if ragged:
            left = (stop - 1) * size
            self.b.call(self.tile, tail, at=at + left, out=out + left)

    def rows_in(
        self, at: Int, row: Int, rows: int, width: int
    ) -> contextlib.AbstractContextManager[Tensor]:
        a0 = self.tiling.a0
        return self.loaded(at + row * a0, width, rows, (self.tiling.tile_len, a0))

    def rows_out(
        self, out: Int, row: Int, rows: int, width: int
    ) -> contextlib.AbstractContextManager[Tensor]:
        return self.stored(out + row * self.y.pitch, width, rows, self.tiling.tile_len)

    def strip(self, tensor: Tensor, column: int) -> Strip:
        return Strip(tensor[column], self.tiling.tile_len)

    def one_row(self, name: str, column: int) -> Strip:
        return Strip(self.ub[name][column], 0)

    def output_pass(self, width: int, at: Int, out: Int) -> None:
        with self.b.stage("output"):
            for row, rows in self.bins():
                self.b.call(self._output_bin, rows, width, at=at, out=out, row=row)

    def _output_bin(self, rows: int, width: int, *, at: Int, out: Int, row: Int) -> None:
        with (
            self.rows_out(out, row, rows, width) as y,
            self.rows_in(at, row, rows, width) as x,
            self.b.routine(),
        ):
            for column, lanes in cut_up(width):
                peak, total = self.one_row("max", column), self.one_row("sum", column)
                self.outputs(self.strip(y, column), self.strip(x, column), peak, total, lanes, rows)


class RecomputeColumns(Columns):
    """ARA Recompute: three passes over the bins, for the maximum, the sum and the output."""

    def tile(self, width: int, *, at: Int, out: Int) -> None:
        b, size = self.b, self.tiling.tile_len
        with b.stage("max"):
            with b.routine():
                b.duplicate(self.ub["max"], -math.inf, width)
            for row, rows in self.bins():
                b.call(self._max_bin, rows, width, at=at, row=row)
        with b.stage("sum"):
            for row, rows, fold_rows, slot in self.main_bins():
                b.call(self._sum_bin, rows, fold_rows, width, at=at, row=row, slot=slot)
            result = self.ub["cache"][(self.tiling.cache_slots - 1) * size]
            b.data_copy(self.ub["sum"], result, size)
        self.output_pass(width, at, out)

    def _max_bin(self, rows: int, width: int, *, at: Int, row: Int) -> None:
        with self.rows_in(at, row, rows, width) as x, self.b.routine():
            for column, lanes in cut_up(width):
                self.take_max(self.one_row("max", column), self.strip(x, column), lanes, rows)

    def _sum_bin(
        self, rows: int, fold_rows: int, width: int, *, at: Int, row: Int, slot: Int
    ) -> None:
        borrowed = self.y_queue.alloc_tensor()
        e, partner = borrowed.reinterpret_cast("float32"), self.tiling.main_bins * rows
        for step, first, count in (
            (self.exponentials, row, rows),
            (self.add_exponentials, row + partner, fold_rows),
        )[: 1 + (fold_rows > 0)]:
            with self.rows_in(at, first, count, width) as x, self.b.routine():
                for column, lanes in cut_up(width):
                    peak = self.one_row("max", column)
                    step(self.strip(e, column), self.strip(x, column), peak, lanes, count)
        self._nlast(e, rows)
        self.y_queue.free_tensor(borrowed)
        with self.b.routine():
            for column, lanes in cut_up(self.tiling.tile_len):
                cache = self.strip(self.ub["cache"], column)
                self.update_cache(cache, self.one_row("temp", column), slot, lanes)

    def _nlast(self, e: Tensor, rows: int) -> None:
        """Like the kernel, it sums all of a tile's columns, stale ones in a tail included."""
        if rows > GROUP:
            main = power_of_two_below(rows)
            levels = fold(rows, main) + far_pairs(GROUP, groups=main // GROUP)
            self._sum_rows(self.ub["group_sums"], e, levels)
            e, rows = self.ub["group_sums"], main // GROUP
        self._sum_rows(self.ub["temp"], e, far_pairs(rows))

    def _sum_rows(self, dst: Tensor, src: Tensor, levels: list[Level]) -> None:
        with self.b.routine():
            for column, lanes in cut_up(self.tiling.tile_len):
                add_up(self, self.strip(dst, column), self.strip(src, column), levels, lanes)


class FullLoadColumns(Columns):
    """ARA FullLoad: all of R is in UB, so x is read once."""

    def tile(self, width: int, *, at: Int, out: Int) -> None:
        b, r, work = self.b, self.tiling.r, self.ub["work"]
        peak = self.registers.row(r)._replace(pitch=0)
        with b.stage("exponentials"), self.rows_in(at, 0, r, width) as x, b.routine():
            for column, lanes in cut_up(width):
                b.duplicate(peak.tensor, -math.inf, lanes)
                self.take_max(peak, self.strip(x, column), lanes, r)
                self.exponentials(self.strip(work, column), self.strip(x, column), peak, lanes, r)
        main = power_of_two_below(r)
        levels = fold(r, main) + neighbours(max(main, 1))
        with b.stage("sum"), b.routine():
            for column, lanes in cut_up(width):
                add_up(self, self.one_row("sum", column), self.strip(work, column), levels, lanes)
        with b.stage("output"), self.rows_out(out, 0, r, width) as y, b.routine():
            for column, lanes in cut_up(width):
                total = self.one_row("sum", column)
                self.quotients(self.strip(y, column), self.strip(work, column), total, lanes, r)


class OnlineColumns(Columns):
    """ARA Online, from its formulas alone: the sum is rescaled whenever the maximum rises."""

    def tile(self, width: int, *, at: Int, out: Int) -> None:
        b = self.b
        with b.stage("max and sum"):
            with b.routine():
                # From -inf, a leading bin of -inf would give NaN.
                b.duplicate(self.ub["max"], float(np.finfo(np.float32).min), width)
                b.duplicate(self.ub["sum"], 0.0, width)
            for row, rows in self.bins():
                with self.rows_in(at, row, rows, width) as x, b.routine():
                    for column, lanes in cut_up(width):
                        self._take_bin(self.strip(x, column), column, lanes, rows)
        self.output_pass(width, at, out)

    def _take_bin(self, x: Strip, column: int, lanes: int, rows: int) -> None:
        b, peak, total = self.b, self.one_row("max", column), self.one_row("sum", column)
        scale, bin_sum = Strip(self.values[rows * LANES], 0), Strip(self.values, 0)
        self.move(scale, peak, lanes)
        self.take_max(peak, x, lanes, rows)
        apply(b.sub, lanes, 1, scale, scale, peak)
        apply(b.exp, lanes, 1, scale, scale)
        apply(b.mul, lanes, 1, scale, total, scale)
        self.exponentials(self.registers, x, peak, lanes, rows)
        apply(b.add, lanes, rows - 1, bin_sum, self.registers.row(1), bin_sum)
        apply(b.add, lanes, 1, total, scale, bin_sum)
