"""The program that stands for a matmul in a table of timings.

What a row says of its tiling is followed. For a library kernel, which says nothing, the rule is:
the vendor's Stream-K where its host code picks that, and otherwise the tile with which the
busiest core ends first, with both operands double buffered in as deep a panel as fits.

Other kernels deal whole tiles to the cores in orders of their own. Those change only the time.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from npu_model.arguments import ceil_div, round_up
from npu_model.chips import Chip, get_chip
from npu_model.isa.types import FRACTAL
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, sizes, type_of
from streamk_jax.definition import FusedProblem, Problem, check_types
from streamk_jax.program.build import record
from streamk_jax.program.product import Loads
from streamk_jax.tiling.host import host_tiling
from streamk_jax.tiling.schedulers import NO_SLOT, Item, Span
from streamk_jax.tiling.schedules import Schedule, schedule
from streamk_jax.tiling.tiles import Tiling, check_tiling

_LONGEST_SIDE, _DEEPEST_STEP, _STEPS_IN_PANEL = 256, 256, 4
_MOST_TILES = 2**18
_TILES = {"base_mnk": 3, "l1_mnk": 3, "base_mn": 2}


def program_for(row: Measurement, chip: Chip) -> Program:
    params, cores = row.params, min(row.cores or chip.cube_cores, chip.cube_cores)
    m, k, n = sizes("shape", [row.shape.get(name) for name in "mkn"])
    layout = params.get("b_layout", "kn")
    problem = (FusedProblem if row.op == "matmul_act" else Problem)(
        *(m, n, k, type_of(row.dtype)),
        trans_a=params.get("a_layout") == "km",
        trans_b=layout == "nk",
        hf32=row.dtype == "hf32",
        bias=bool(params.get("bias")),
        batch=row.shape.get("b"),
        out_dtype=type_of(row.out_dtype or row.dtype),
    )
    check_types(problem, chip)
    tiling = _tiling(row, problem, get_chip(chip, cube_cores=cores))
    check_tiling(problem, tiling, chip)
    if (tiles := schedule(m, n, 0, tiling=tiling, batch=problem.batch).tiles) > _MOST_TILES:
        raise ValueError(f"it has {tiles:,} tiles, and up to {_MOST_TILES:,} are modelled")
    # The 310P converts to fractals in software, so its library keeps tensors in that form.
    in_fractals = "ab" if chip.unified else "b" * (layout == "nz")
    unit_flag = bool(params.get("unit_flag", "core_mn" not in params and "l1" not in params))
    # Inside a model the previous operator has just written A, while B is a weight.
    small = problem.batches * m * k * problem.element_bytes <= chip.capacity("L2") // 4
    loads = Loads(
        in_fractals,
        single_panel="one base block" in str(params.get("l1")),
        warm="a" * (row.l2 == "in_model" and small),
        fetch_ahead="l1_mnk" in params,  # as CATLASS does
        unit_flag=unit_flag and not chip.unified,
    )
    return record(problem, chip, _plan(row, problem, tiling), loads=loads)


def _tiling(row: Measurement, problem: Problem, chip: Chip) -> Tiling:
    params, name, cores = row.params, row.kernel.lower(), chip.cube_cores
    if given := [sizes(key, params[key], count=n) for key, n in _TILES.items() if key in params]:
        rows, cols = (round_up(side, FRACTAL) for side in given[0][:2])
    elif "core_mn" in params or "data parallel" in name or "stream-k" in name:
        rows, cols = chip.capacity("L0C") // (4 * _LONGEST_SIDE), _LONGEST_SIDE
    elif vendors := host_tiling(problem, chip):
        return vendors
    else:
        rows, cols = _quickest_tile(problem, chip)
    tiling = Tiling(
        *(cores, rows, cols, *_depths(params, problem, chip, rows, cols)),
        scheduler="data_parallel",
        shuffle_k=params.get("k_order") == "rotated",
    )
    tiles = problem.batches * ceil_div(problem.m, rows) * ceil_div(problem.n, cols)
    if "stream-k" in name and tiles % cores:
        slices = ceil_div(problem.k, cores // (tiles % cores))
        return dataclasses.replace(tiling, scheduler="stream_k", single_core_k=slices)
    return tiling


def _quickest_tile(problem: Problem, chip: Chip) -> tuple[int, int]:
    # With work for several rounds, full tiles that keep rows on whole lines beat an even split.
    many_rounds = problem.batches * problem.m * problem.n >= chip.cube_cores * _LONGEST_SIDE**2

    def even_sides(size: int) -> set[int]:
        if many_rounds:
            return {
                min(round_up(size, FRACTAL), side) for side in (_LONGEST_SIDE // 2, _LONGEST_SIDE)
            }
        limits = range(FRACTAL, _LONGEST_SIDE + 1, FRACTAL)
        return {round_up(ceil_div(size, ceil_div(size, most)), FRACTAL) for most in limits}

    def busiest_core(tile: tuple[int, int]) -> tuple[float, int]:
        (rows, cols), size = tile, problem.element_bytes
        tiles = problem.batches * ceil_div(problem.m, rows) * ceil_div(problem.n, cols)
        cube, loads = rows * cols * size / (2 * FRACTAL**3), (rows + cols) * size / 128
        return ceil_div(tiles, chip.cube_cores) * (max(cube, loads) + loads / 2), rows

    room = min(chip.capacity("L0C"), chip.ub_bytes // 2 if chip.unified else chip.capacity("L0C"))
    tiles = itertools.product(even_sides(problem.m), even_sides(problem.n))
    return min((tile for tile in tiles if 4 * tile[0] * tile[1] <= room), key=busiest_core)


def _depths(
    params: Mapping[str, Any], problem: Problem, chip: Chip, rows: int, cols: int
) -> tuple[int, int, int]:
    """`base_k`, `single_core_k` and `k_l1`."""
    size = problem.element_bytes
    step = min(chip.capacity("L0A") // (2 * size * max(rows, cols)), _DEEPEST_STEP)
    step = 1 << (max(step, FRACTAL).bit_length() - 1)
    (step,) = sizes("the tile's k", params.get("base_mnk", [])[2:] or [params.get("l0_k", step)])
    if "l1_mnk" in params:
        return step, problem.k, sizes("l1_mnk", params["l1_mnk"])[-1]
    room = chip.capacity("L1") - 4 * cols * problem.bias
    steps, text = (
        min(room // (2 * size * (rows + cols) * step), _STEPS_IN_PANEL),
        str(params.get("l1")),
    )
    if depths := re.findall(r"depth_\w+ (\d+)", text):
        steps = min(map(int, depths)) // 2
    elif "one base block" in text:
        steps = 1
    elif text == "several blocks per load":
        steps = 2
    return step, problem.k, step * max(steps, 1)


def _plan(row: Measurement, problem: Problem, tiling: Tiling) -> Schedule:
    plan = schedule(problem.m, problem.n, problem.k, tiling=tiling, batch=problem.batch)
    if plan.split_tiles:
        return plan
    if "core_mn" in row.params:
        rows, cols = sizes("core_mn", row.params["core_mn"], count=2)
        if rows < min(tiling.base_m, problem.m) or cols < min(tiling.base_n, problem.n):
            raise ValueError(f"core_mn must hold a tile; got {rows} x {cols}")
        return in_blocks(plan, rows, cols)
    if "aswt" in row.kernel.lower():
        return sliding_window(plan)
    if "l1_mnk" in row.params:
        # CATLASS's examples band the longer side.
        swizzle = row.params.get("swizzle", [3, int(problem.m <= problem.n)])
        if not isinstance(swizzle, list) or len(swizzle) != 2:
            raise ValueError(f"swizzle must list a band and a direction; got {swizzle!r}")
        return swizzled(plan, sizes("swizzle", swizzle[:1])[0], swizzle[1])
    return plan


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
