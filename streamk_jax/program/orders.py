"""The orders in which other kernels deal whole tiles to the cores. They change only the time."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from npu_model.arguments import ceil_div, round_up
from npu_model.isa.types import FRACTAL
from streamk_jax.tiling.schedulers import NO_SLOT, Item, Span
from streamk_jax.tiling.schedules import Schedule


class Tile(NamedTuple):
    batch: int
    rows: Span
    cols: Span


@dataclasses.dataclass(frozen=True, repr=False)
class Dealt(Schedule):
    """A data-parallel schedule that runs listed blocks of tiles, dealt to the cores in turn."""

    blocks: tuple[tuple[Tile, ...], ...]

    @functools.cached_property
    def by_core(self) -> tuple[tuple[Item[int], ...], ...]:
        cores = self.tiling.cores
        return tuple(
            tuple(self._item(tile, core) for block in self.blocks[core::cores] for tile in block)
            for core in range(cores)
        )

    def _item(self, tile: Tile, core: int) -> Item[int]:
        batch, (row, rows), (col, cols) = tile
        place = row // self.tiling.base_m, col // self.tiling.base_n
        return Item(False, *place, 0, rows, cols, self.k, batch, row, col, 0, core, NO_SLOT, 0)


def in_blocks(plan: Schedule, block_m: int, block_n: int) -> Dealt:
    """The Matmul API's order: a core takes a block of the result, and goes down its columns."""
    blocks = (
        tuple(
            Tile(batch, rows, cols)
            for cols in wide.cut(plan.tiling.base_n)
            for rows in tall.cut(plan.tiling.base_m)
        )
        for batch in range(plan.batches)
        for wide in Span(0, plan.n).cut(block_n)
        for tall in Span(0, plan.m).cut(block_m)
    )
    return Dealt(plan.m, plan.n, plan.k, plan.batches, plan.tiling, tuple(blocks))


def swizzled(plan: Schedule, band: int, direction: int) -> Dealt:
    """CATLASS's order: bands of rows (direction 0) or of columns (1), every other one backwards."""
    sides = Span(0, plan.m).cut(plan.tiling.base_m), Span(0, plan.n).cut(plan.tiling.base_n)
    banded, along = sides[::-1] if direction else sides
    tiles = [
        Tile(batch, *((other, own) if direction else (own, other)))
        for batch, first in itertools.product(range(plan.batches), range(0, len(banded), band))
        for other in (along[::-1] if first // band % 2 else along)
        for own in banded[first : first + band]
    ]
    return _one_by_one(plan, tiles)


def sliding_window(plan: Schedule) -> Dealt:
    """CATLASS's ASWT: the Z-scan, with a last round that is halved until half the cores work."""
    tiles = [
        Tile(item.batch_index, Span(item.row_start, item.rows), Span(item.col_start, item.cols))
        for item in plan.items
    ]
    whole = len(tiles) - len(tiles) % plan.tiling.cores
    last = tiles[whole:]
    # With less than one round, the published times show no split.
    while whole and 0 < 2 * len(last) < plan.tiling.cores:
        if len(halves := [half for tile in last for half in _halves(tile)]) == len(last):
            break
        last = halves
    return _one_by_one(plan, tiles[:whole] + last)


def _halves(tile: Tile) -> list[Tile]:
    name, span = max(("rows", tile.rows), ("cols", tile.cols), key=lambda side: side[1].length)
    halves = span.cut(round_up(ceil_div(span.length, 2), FRACTAL))
    return [tile._replace(rows=x) if name == "rows" else tile._replace(cols=x) for x in halves]


def _one_by_one(plan: Schedule, tiles: Sequence[Tile]) -> Dealt:
    blocks = tuple((tile,) for tile in tiles)
    return Dealt(plan.m, plan.n, plan.k, plan.batches, plan.tiling, blocks)
