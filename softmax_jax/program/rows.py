"""The AR templates, for an axis whose values lie side by side."""

import math
from collections.abc import Callable, Iterator

from npu_model.arguments import ceil_div
from npu_model.ir.index import Int
from npu_model.isa.rearrange import BRCB
from npu_model.isa.types import BFLOAT16, BLOCK_BYTES, FRACTAL, MAX_REPEATS
from npu_model.tile import Builder, Tensor
from softmax_jax.definition import Problem
from softmax_jax.program.template import (
    Strip,
    TemplateProgram,
    add_up,
    along_row,
    apply,
    cut_up,
    far_pairs,
)
from softmax_jax.tiling.host import BATCH_FLOATS, spare_bytes
from softmax_jax.tiling.tiles import LANES, LIBRARY_GROUP, Tiling, power_of_two_below

_BLOCK = BLOCK_BYTES // 4


class Rows(TemplateProgram):
    """Sums and maxima across the lanes of a register, and back to every lane."""

    values_per_register = LANES

    def __init__(self, b: Builder, problem: Problem, tiling: Tiling) -> None:
        super().__init__(b, problem, tiling)
        self.by_lane, self.peak, self.total, self.single = (
            b.vector_registers(name, LANES, "float32")
            for name in ("by lane", "peak", "total", "single")
        )

    def start_max(self) -> None:
        self.b.duplicate(self.by_lane, -math.inf, LANES)

    def raise_max(self, x: Tensor, count: int) -> None:
        for start, lanes, rows in along_row(count):
            self.take_max(Strip(self.by_lane, 0), Strip(x[start], LANES), lanes, rows)

    def finish_max(self, dst: Tensor) -> None:
        # The 310P cannot leave the index out. It goes in `dst[1]`, which nothing uses.
        order = "value_index" if self.b.chip.family == "310P" else "value"
        self.b.whole_reduce_max(dst, self.by_lane, LANES, order=order)

    def spread(self, dst: Tensor, value: Tensor) -> Strip:
        b = self.b
        if BRCB.reserved_ub.get(b.chip.family, 0) <= spare_bytes(self.tiling, b.chip):
            b.brcb(dst, value, 1)
        else:  # The buffers lie where Brcb would keep its scratch.
            b.flag("V", "S")
            b.duplicate(dst, b.get_value(value), _BLOCK)
        return Strip(dst, 0, spread=True)


class FullLoadRows(Rows):
    """AR FullLoad: whole rows are in UB, so x is read once."""

    def run(self, first: int, stop: int) -> None:
        for start, rows in self.b.pieces(stop - first, self.tiling.tile_len):
            self.b.call(self._tile, rows, top=first + start)

    def _tile(self, rows: int, *, top: Int) -> None:
        b, r, pitch, work = self.b, self.tiling.r, self.tiling.r_aligned, self.ub["work"]
        with b.stage("exponentials"), self.loaded(top * r, r, rows, (pitch, r)) as x, b.routine():
            for row in b.repeat(rows):
                self._exponentials(x[row * pitch], work[row * pitch])
        with b.stage("output"), self.stored(top * self.y.pitch, r, rows, pitch) as y, b.routine():
            for row in b.repeat(rows):
                e = work[row * pitch]
                with b.stage("sum"):
                    self._sum(e)
                total = self.spread(self.total, self.single)
                for start, lanes, count in along_row(r):
                    target = Strip(y[row * pitch + start], LANES)
                    self.quotients(target, Strip(e[start], LANES), total, lanes, count)

    def _exponentials(self, x: Tensor, e: Tensor) -> None:
        self.start_max()
        self.raise_max(x, self.tiling.r)
        self.finish_max(self.single)
        peak = self.spread(self.peak, self.single)
        for start, lanes, rows in along_row(self.tiling.r):
            self.exponentials(Strip(e[start], LANES), Strip(x[start], LANES), peak, lanes, rows)

    def _sum(self, e: Tensor) -> None:
        """Leaves the sum in `single`: a fold, then each register's lanes, and so again."""
        b, count = self.b, self.tiling.r
        while count > LANES:
            main = power_of_two_below(count)
            _fold(self, self.values, e, count, main)
            e = self.ub["register_sums"] if main > LANES else self.single
            b.whole_reduce_sum(e, self.values, LANES, main // LANES)
            count = main // LANES
        if e is not self.single:
            b.whole_reduce_sum(self.single, e, count)


class BatchedRows(TemplateProgram):
    """AR FullLoad for short rows on a chip without routines: a call's repeats run down the rows.

    Each row goes through the same operations as in `FullLoadRows`, so the bits are the same.
    """

    values_per_register = LANES

    def __init__(self, b: Builder, problem: Problem, tiling: Tiling) -> None:
        super().__init__(b, problem, tiling)
        self._wide, self._sums, self._single, self._blocks = (
            b.buffer(name, count, "float32") for name, count in BATCH_FLOATS.items()
        )
        self._main = max(power_of_two_below(tiling.r), LANES)

    def run(self, first: int, stop: int) -> None:
        for start, rows in self.b.pieces(stop - first, self.tiling.tile_len):
            self.b.call(self._tile, rows, top=first + start)

    def _tile(self, rows: int, *, top: Int) -> None:
        b, r, pitch, work = self.b, self.tiling.r, self.tiling.r_aligned, self.ub["work"]
        batch = BATCH_FLOATS["wide"] // self._main
        with b.stage("exponentials"), self.loaded(top * r, r, rows, (pitch, r)) as x:
            for row, count in b.pieces(rows, batch):
                self._exponentials(x[row * pitch], work[row * pitch], count)
        with b.stage("output"), self.stored(top * self.y.pitch, r, rows, pitch) as y:
            for row, count in b.pieces(rows, batch):
                e = work[row * pitch]
                with b.stage("sum"):
                    self._sum(e, count)
                narrows = y.dtype != e.dtype
                quotients = e if narrows else y[row * pitch]
                self._across(b.div, count, quotients, e, self._spread(count, 1))
                if narrows:
                    self._across(b.cast, count, y[row * pitch], e)

    def _exponentials(self, x: Tensor, e: Tensor, rows: int) -> None:
        b, by_lane = self.b, Strip(self._wide, LANES)
        if x.dtype != e.dtype:
            self._across(b.cast, rows, e, x)
            x = e
        apply(b.duplicate, LANES, rows, by_lane, scalar=-math.inf)
        self._across(b.max, rows, by_lane, x, by_lane)
        # The 310P cannot leave the index out.
        order, step = ("value_index", 2) if b.chip.family == "310P" else ("value", 1)
        b.whole_reduce_max(self._single, self._wide, LANES, rows, order=order)
        self._across(b.sub, rows, e, x, self._spread(rows, step))
        self._across(b.exp, rows, e, e)

    def _sum(self, e: Tensor, rows: int) -> None:
        """Leaves each row's sum in `single`: a fold, each register's lanes, then those sums."""
        b, r, pitch, main = self.b, self.tiling.r, self.tiling.r_aligned, self._main
        if r <= LANES:
            b.whole_reduce_sum(self._single, e, r, rows, src_repeat_stride=pitch // _BLOCK)
            return
        for start in range(0, main, LANES):
            folded, own = Strip(self._wide[start], main), Strip(e[start], pitch)
            if (paired := min(r - main - start, LANES)) < LANES:
                self.move(folded, own, LANES, rows)
            if paired > 0:
                apply(b.add, paired, rows, folded, own, Strip(e[main + start], pitch))
            dst, step = (self._sums[start // LANES], _BLOCK) if main > LANES else (self._single, 1)
            strides = {"dst_repeat_stride": step, "src_repeat_stride": main // _BLOCK}
            b.whole_reduce_sum(dst, folded.tensor, LANES, rows, **strides)
        if main > LANES:
            b.whole_reduce_sum(self._single, self._sums, main // LANES, rows, src_repeat_stride=1)

    def _spread(self, rows: int, step: int) -> Strip:
        """Every `step`th value of `single`, on all lanes of its row."""
        self.b.brcb(self._blocks, self._single, ceil_div(rows * step, _BLOCK))
        return Strip(self._blocks, step * _BLOCK, spread=True)

    def _across(self, call: Callable[..., None], rows: int, *operands: Tensor | Strip) -> None:
        """A call for each register's width of the rows. An operand that is a strip stays put."""
        pitch = self.tiling.r_aligned
        for start, lanes in self.b.pieces(self.tiling.r, LANES):
            strips = (x if isinstance(x, Strip) else Strip(x[start], pitch) for x in operands)
            apply(call, lanes, rows, *strips)


class RecomputeRows(Rows):
    """AR Recompute: ARA Recompute's three passes, on one row in long contiguous bins."""

    x_depth = 3

    def run(self, first: int, stop: int) -> None:
        for index in self.b.repeat(stop - first):
            self.b.call(self._row, row=first + index)

    def _row(self, *, row: Int) -> None:
        b, cache, at = self.b, Strip(self.ub["cache"], _BLOCK), row * self.tiling.r
        with b.stage("max"):
            with b.routine():
                self.start_max()
            for first, count in self.bins():
                with self.loaded(at + first, count, 1, (0, 0)) as x, b.routine():
                    self.raise_max(x, count)
            with b.routine():
                self.finish_max(self.ub["max"])
                peak = self.spread(self.peak, self.ub["max"])
        with b.stage("sum"):
            for first, count, fold_count, slot in self.main_bins():
                b.call(self._sum_bin, count, fold_count, at=at + first, slot=slot)
            b.data_copy(self.ub["sum"], cache.row(self.tiling.cache_slots - 1).tensor, _BLOCK)
        with b.stage("output"):
            for first, count in self.bins():
                with (
                    self.stored(row * self.y.pitch + first, count, 1, 0) as y,
                    self.loaded(at + first, count, 1, (0, 0)) as x,
                    b.routine(),
                ):
                    total = self.spread(self.total, self.ub["sum"])
                    for start, lanes, rows in along_row(count):
                        strips = Strip(y[start], LANES), Strip(x[start], LANES)
                        self.outputs(*strips, peak, total, lanes, rows)

    def _sum_bin(self, count: int, fold_count: int, *, at: Int, slot: Int) -> None:
        work, peak = self.ub["work"], Strip(self.peak, 0, spread=True)
        for step, first, length in (
            (self.exponentials, at, count),
            (self.add_exponentials, at + self.tiling.main_bins * count, fold_count),
        )[: 1 + (fold_count > 0)]:
            with self.loaded(first, length, 1, (0, 0)) as x, self.b.routine():
                for start, lanes, rows in along_row(length):
                    step(Strip(work[start], LANES), Strip(x[start], LANES), peak, lanes, rows)
        with self.b.routine():
            self._library_sum(work, count)
            self.update_cache(Strip(self.ub["cache"], _BLOCK), Strip(self.single, 0), slot, 1)

    def _library_sum(self, e: Tensor, count: int) -> None:
        """The toolkit's ReduceSum, into `single`: a fold, the registers, and then the lanes."""
        if count > LANES:
            main = 1 << (count.bit_length() - 1)
            for start, lanes, rows in along_row(count - main):
                strips = (Strip(e[start + offset], LANES) for offset in (0, 0, main))
                apply(self.b.add, lanes, rows, *strips)
            levels, registers, pitch = [], main // LANES, 1
            while count % _BLOCK == 0 and registers >= LIBRARY_GROUP:
                registers //= LIBRARY_GROUP
                levels += far_pairs(LIBRARY_GROUP, groups=registers, pitch=pitch)
                pitch *= LIBRARY_GROUP
            levels += far_pairs(registers, pitch=pitch)
            add_up(self, Strip(self.by_lane, 0), Strip(e, LANES), levels, LANES)
            e, count = self.by_lane, LANES
        self.b.whole_reduce_sum(self.single, e, count)


class SmallRows(TemplateProgram):
    """AR small R: a tile of rows is transposed on the way in and out, to give each a lane."""

    def run(self, first: int, stop: int) -> None:
        size, r, tail = self.tiling.tile_len, self.tiling.r, self.tiling.tile_tail
        ragged = stop == self.tiling.work_items and tail < size
        for index in self.b.repeat(stop - ragged - first):
            self.b.call(self._tile, size, at=(first + index) * size * r)
        if ragged:
            self.b.call(self._tile, tail, at=(stop - 1) * size * r)

    def _tile(self, width: int, *, at: Int) -> None:
        b, r, size, pitch = self.b, self.tiling.r, self.tiling.tile_len, self.tiling.r_aligned
        e, total = self.ub["work"], self.ub["sum"]
        turned = e[size * pitch].reinterpret_cast(self.y.tensor.dtype)
        peak = self.registers.row(r)._replace(pitch=0)
        with b.stage("exponentials"):
            x = self.x_queue.alloc_tensor()
            b.data_copy_transposed(x, self.x[at], width, r, dst_pitch=size)
            self.x_queue.en_que(x)
            self.x_queue.de_que()
            with b.routine():
                for column, lanes in self._registers_across(width):
                    b.duplicate(peak.tensor, -math.inf, lanes)
                    self.take_max(peak, Strip(x[column], size), lanes, r)
                    self.exponentials(
                        Strip(e[column], size), Strip(x[column], size), peak, lanes, r
                    )
            self.x_queue.free_tensor(x)
        with b.stage("sum"), b.routine():
            for column, lanes in self._registers_across(width):
                strips = Strip(total[column], 0), Strip(e[column], size)
                add_up(self, *strips, far_pairs(r), lanes)
        with b.stage("output"), self.stored(at, r, width, pitch) as y:
            with b.routine():
                for column, lanes in self._registers_across(width):
                    strips = Strip(turned[column], size), Strip(e[column], size)
                    self.quotients(*strips, Strip(total[column], 0), lanes, r)
            self._transpose(y, turned, width)

    def _registers_across(self, width: int) -> Iterator[tuple[Int, int]]:
        for start, lanes, count in along_row(width):
            for index in self.b.repeat(count):
                yield start + index * LANES, lanes

    def _transpose(self, y: Tensor, turned: Tensor, width: int) -> None:
        size, pitch = self.tiling.tile_len, self.tiling.r_aligned
        block = BLOCK_BYTES // y.dtype.itemsize
        if y.dtype == BFLOAT16:  # which only the 950 transposes as such
            y, turned = y.reinterpret_cast("uint16"), turned.reinterpret_cast("uint16")
        steps = FRACTAL * pitch // block, FRACTAL // block
        for row in range(0, pitch, block):
            for first, repeats in cut_up(ceil_div(width, FRACTAL), MAX_REPEATS):
                self.b.trans_data_to_5hd(
                    y[first * FRACTAL * pitch + row],
                    turned[row * size + first * FRACTAL],
                    repeats,
                    row_strides=(pitch // block, size // block),
                    repeat_strides=steps if repeats > 1 else (0, 0),
                )


def _fold(t: TemplateProgram, dst: Tensor, src: Tensor, count: int, main: int) -> None:
    """`dst` becomes the first `main` values of `src`, with the rest added to the first of them."""
    paired = (count - main) // LANES * LANES
    t.move(Strip(dst[paired], LANES), Strip(src[paired], LANES), LANES, (main - paired) // LANES)
    for start, lanes, rows in along_row(count - main):
        strips = (Strip(tensor, LANES) for tensor in (dst[start], src[start], src[main + start]))
        apply(t.b.add, lanes, rows, *strips)
