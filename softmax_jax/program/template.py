"""What the templates' programs share: their buffers, the order of their bins, and sum trees.

Their vector calls work on strips: rows of at most one register each, at a fixed pitch. A sum tree
is listed as levels of paired rows, and then run as such calls.
"""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npu_model.arguments import ceil_div, round_up
from npu_model.ir.index import Index, Int
from npu_model.isa.types import BLOCK_BYTES, CACHE_LINE_BYTES, MAX_REPEAT_STRIDE, MAX_REPEATS
from npu_model.tile import Builder, Tensor
from npu_model.tile.ragged import RaggedOutput, has_ragged_copies
from softmax_jax.definition import Problem
from softmax_jax.tiling.tiles import LANES, Tiling, power_of_two_below

_LONG_ROW_BYTES = 4096

Level = list[tuple[int, int]]
"""The second row of each pair is added to the first."""


class Strip(NamedTuple):
    """Rows `pitch` elements apart; 0 gives one row throughout. `spread` repeats its first block."""

    tensor: Tensor
    pitch: int
    spread: bool = False

    def row(self, index: Int) -> "Strip":
        return self._replace(tensor=self.tensor[index * self.pitch])


def apply(
    call: Callable[..., None], lanes: int, rows: Int, *strips: Strip, scalar: float | None = None
) -> None:
    """One repeat of `call` for each row, on `lanes` values. The destination comes first."""
    steps = [strip.pitch * strip.tensor.dtype.itemsize // BLOCK_BYTES for strip in strips]
    gaps = [int(not strip.spread) for strip in strips]
    numbers = () if scalar is None else (scalar,)
    b: Builder = call.__self__  # type: ignore[attr-defined]
    runs: Iterable[tuple[Int, Int]]
    if max(steps) > MAX_REPEAT_STRIDE and not b.chip["vector_registers"]:
        # The stride does not fit its field, so each row gets a call of its own.
        runs, steps = ((row, 1) for row in b.repeat(rows)), [0] * len(steps)
    else:
        runs = [(0, rows)] if isinstance(rows, Index) else cut_up(rows, MAX_REPEATS)
    for first, repeats in runs:
        tensors = (strip.row(first).tensor for strip in strips)
        call(*tensors, *numbers, lanes, repeats=repeats, repeat_strides=steps, block_strides=gaps)


def cut_up(count: int, most: int = LANES) -> Iterator[tuple[int, int]]:
    """The start and the length of each part of at most `most`, as plain numbers."""
    return ((start, min(most, count - start)) for start in range(0, count, most))


def along_row(count: int) -> Iterator[tuple[int, int, int]]:
    """A contiguous row as its whole registers and its tail: each one's start, lanes and rows."""
    whole, rest = divmod(count, LANES)
    if whole:
        yield 0, LANES, whole
    if rest:
        yield whole * LANES, rest, 1


def _cores_share_lines(tiling: Tiling) -> bool:
    """False if each core's part of y is one run of bytes that starts on a cache line."""
    across = 1 if tiling.by_rows else tiling.tiles_across
    planes, rest = divmod(tiling.items_per_core, across)
    size_bytes = planes * tiling.r * tiling.a0 * tiling.y_bytes
    return tiling.block_dim > 1 and (rest > 0 or size_bytes % CACHE_LINE_BYTES > 0)


class TemplateProgram(abc.ABC):
    """One template's UB, laid out as its tiling says. `run` records one core's share of work."""

    x_depth = 2
    values_per_register = 1  # of one softmax

    def __init__(self, b: Builder, problem: Problem, tiling: Tiling) -> None:
        self.b, self.tiling = b, tiling
        self.x = b.input("x", problem.shape, problem.x_dtype)
        y = b.output("y", problem.shape, problem.y_dtype)
        columns = tiling.r if tiling.by_rows else tiling.a0
        # For short rows, a second pass is also quicker than scalar stores at the end of each.
        short = BLOCK_BYTES < columns * tiling.y_bytes < _LONG_ROW_BYTES
        self.y = RaggedOutput(b, y, columns, shared=short or _cores_share_lines(tiling))
        sizes = dict(tiling.buffer_bytes)
        x_count = sizes.pop("x_queue") // (self.x_depth * tiling.x_bytes)
        y_count = self.y.stored_width(sizes.pop("y_queue") // (2 * tiling.y_bytes))
        self.x_queue = b.queue(
            "x_queue", x_count, self.x.dtype, producer="MTE2", consumer="V", depth=self.x_depth
        )
        self.y_queue = b.queue("y_queue", y_count, y.dtype, producer="V", consumer="MTE3", depth=2)
        self.ub = {name: b.buffer(name, size // 4, "float32") for name, size in sizes.items()}
        # Room for a bin, and one register more.
        registers = ceil_div(tiling.bin_size, self.values_per_register) + 1
        self.values = b.vector_registers("values", registers * LANES, "float32")

    @abc.abstractmethod
    def run(self, first: int, stop: int) -> None:
        """Records the work items `first..stop`."""

    @contextlib.contextmanager
    def loaded(self, at: Int, count: int, rows: int, pitches: tuple[int, int]) -> Iterator[Tensor]:
        """Rows of x in a buffer of their queue, for as long as the context lasts."""
        b, x, block = self.b, self.x_queue.alloc_tensor(), BLOCK_BYTES // self.tiling.x_bytes
        done = 0
        if count % block and rows > 1 and not has_ragged_copies(b):
            # Rows go in whole blocks, but for the last ones, after which x may end.
            done = max(rows - ceil_div(-count % block, pitches[1]), 0)
            b.copy_rows(x, self.x[at], round_up(count, block), rows=done, pitches=pitches)
        rest = x[done * pitches[0]], self.x[at + done * pitches[1]]
        b.copy_rows(*rest, count, rows=rows - done, pitches=pitches)
        self.x_queue.en_que(x)
        yield self.x_queue.de_que()
        self.x_queue.free_tensor(x)

    @contextlib.contextmanager
    def stored(self, at: Int, count: int, rows: int, pitch: int) -> Iterator[Tensor]:
        """A buffer to fill with rows, which go to `y.tensor[at]` when the context ends."""
        yield (y := self.y_queue.alloc_tensor())
        self.y_queue.en_que(y)
        count, pitches = self.y.stored_width(count), (self.y.pitch, pitch)
        self.b.copy_rows(
            self.y.tensor[at], self.y_queue.de_que(), count, rows=rows, pitches=pitches
        )
        self.y_queue.free_tensor(y)

    def bins(self) -> Iterator[tuple[Int, int]]:
        """Each bin's first row and its length, in order."""
        return self.b.pieces(self.tiling.r, self.tiling.bin_size)

    def main_bins(self) -> Iterator[tuple[Int, int, int, Int]]:
        """Each main bin's first row, its length, its fold bin's length, and its cache slot."""
        size, r, main = self.tiling.bin_size, self.tiling.r, self.tiling.main_bins
        if not main:
            yield 0, r, 0, 0
            return
        whole, rest = divmod(r - main * size, size)
        index = np.arange(main)
        # The slot is the number of trailing one bits in the bin's index. It changes a bin's time
        # by a few cycles in thousands, so the bins are timed as alike.
        table = np.stack([index * size, np.bitwise_count(index & ~(index + 1))], axis=1)
        unpaired = whole + (rest > 0)
        for start, stop, fold in ((0, whole, size), (whole, unpaired, rest), (unpaired, main, 0)):
            for row, slot in self.b.each(table[start:stop], alike=True):
                yield row, size, fold, slot

    def update_cache(self, cache: Strip, partial: Strip, slot: Int, lanes: int) -> None:
        """Adds the cache's rows before `slot` to a bin's sum, in order, and stores it there."""
        running = Strip(self.values, 0)
        self.move(running, partial, lanes)
        apply(self.b.add, lanes, slot, running, cache, running)
        self.move(cache.row(slot), running, lanes)

    def move(self, dst: Strip, src: Strip, lanes: int, rows: int = 1) -> None:
        if "copy" in self.b.chip["missing_calls"]:
            apply(self.b.adds, lanes, rows, dst, src, scalar=0.0)
        else:
            apply(self.b.copy, lanes, rows, dst, src)

    def widened(self, x: Strip, lanes: int, rows: int) -> Strip:
        if x.tensor.dtype == np.float32:
            return x
        apply(self.b.cast, lanes, rows, self.registers, x)
        return self.registers

    def take_max(self, peak: Strip, x: Strip, lanes: int, rows: int) -> None:
        """Raises the one row of `peak` to the largest of `rows` rows."""
        apply(self.b.max, lanes, rows, peak, self.widened(x, lanes, rows), peak)

    def exponentials(self, e: Strip, x: Strip, peak: Strip, lanes: int, rows: int) -> None:
        apply(self.b.sub, lanes, rows, self.registers, self.widened(x, lanes, rows), peak)
        apply(self.b.exp, lanes, rows, e, self.registers)

    def add_exponentials(self, e: Strip, x: Strip, peak: Strip, lanes: int, rows: int) -> None:
        self.exponentials(self.registers, x, peak, lanes, rows)
        apply(self.b.add, lanes, rows, e, e, self.registers)

    def quotients(self, y: Strip, e: Strip, total: Strip, lanes: int, rows: int) -> None:
        if y.tensor.dtype == np.float32:
            apply(self.b.div, lanes, rows, y, e, total)
            return
        apply(self.b.div, lanes, rows, self.registers, e, total)
        apply(self.b.cast, lanes, rows, y, self.registers)

    def outputs(self, y: Strip, x: Strip, peak: Strip, total: Strip, lanes: int, rows: int) -> None:
        self.exponentials(self.registers, x, peak, lanes, rows)
        self.quotients(y, self.registers, total, lanes, rows)

    @property
    def registers(self) -> Strip:
        return Strip(self.values, LANES)


def fold(count: int, main: int) -> list[Level]:
    return [[(row, main + row) for row in range(count - main)]] if 0 < main < count else []


def far_pairs(count: int, *, groups: int = 1, pitch: int = 1) -> list[Level]:
    """Sums each of `groups` runs of `count` rows, which lie `pitch` apart, into its first."""
    levels, size = [], count
    while half := power_of_two_below(count):
        rows = [g * size + row for row in range(count - half) for g in range(groups)]
        levels.append([(row * pitch, (row + half) * pitch) for row in rows])
        count = half
    return levels


def neighbours(count: int) -> list[Level]:
    distances = (1 << level for level in range((count - 1).bit_length()))
    return [[(row, row + d) for row in range(0, count - d, 2 * d)] for d in distances]


def add_up(t: TemplateProgram, dst: Strip, src: Strip, levels: Sequence[Level], lanes: int) -> None:
    """Runs a tree in registers. The sums of its last level go to the rows of `dst`, in order."""
    if not levels:
        t.move(dst, src, lanes)
    summed: set[int] = set()
    for depth, level in enumerate(levels, start=1):
        additions = [
            (
                (dst, place) if depth == len(levels) else (t.registers, pair[0]),
                *((t.registers if row in summed else src, row) for row in pair),
            )
            for place, pair in enumerate(level)
        ]
        for rows, strips in _evenly_spaced(additions):
            apply(t.b.add, lanes, rows, *strips)
        summed.update(row for row, _ in level)


def _evenly_spaced(
    additions: Sequence[Sequence[tuple[Strip, int]]],
) -> Iterator[tuple[int, list[Strip]]]:
    """Joins additions whose operands advance by fixed steps into one call's repeats."""
    steps = [
        [b - a for (s, a), (other, b) in zip(*pair, strict=True) if s is other and b > a]
        for pair in itertools.pairwise([[(s.tensor, row) for s, row in x] for x in additions])
    ]
    first = 0
    while first < len(additions):
        count, step = 1, [1, 1, 1]
        if first < len(steps) and len(steps[first]) == len(step):
            step = steps[first]
            count += len(list(itertools.takewhile(step.__eq__, steps[first:])))
        operands = zip(additions[first], step, strict=True)
        yield count, [Strip(s.row(row).tensor, s.pitch * by) for (s, row), by in operands]
        first += count
