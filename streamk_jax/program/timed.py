"""The program that stands for a matmul in a table of timings.

What a row says of its tiling is followed. For a library kernel, which says nothing, the rule is:
the vendor's Stream-K where its host code picks that, and otherwise the tile with which the
busiest core ends first, with both operands double buffered in as deep a panel as fits.
"""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

from npu_model.arguments import ceil_div, one_of, round_up
from npu_model.chips import Chip, get_chip
from npu_model.isa.copy import MAX_UINT16
from npu_model.isa.types import FRACTAL
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, sizes, type_of
from streamk_jax.definition import FusedProblem, Problem, check_types
from streamk_jax.program.build import record
from streamk_jax.program.orders import in_blocks, sliding_window, swizzled
from streamk_jax.program.product import Loads
from streamk_jax.program.resident import with_resident_panel
from streamk_jax.tiling.host import host_tiling
from streamk_jax.tiling.schedules import Schedule, schedule
from streamk_jax.tiling.tiles import Tiling, check_tiling

_LONGEST_SIDE, _DEEPEST_STEP, _STEPS_IN_PANEL = 256, 256, 4
_MOST_TILES = 2**18
_TILES = {"base_mnk": 3, "l1_mnk": 3, "base_mn": 2}
# The library first converts an operand to fractals if its rows are no multiple of this many bytes.
# Assumed: only if that saves reading at least so many bytes of them again.
_ALIGNED_ROW_BYTES, _WORTH_CONVERTING_BYTES = 256, 2**22
# For choosing a tile: the bytes that a core loads in a cycle, and the cycles of its shortest row.
_LOAD_RATE, _ROW_CYCLES = 96, 4
_SPLIT_K_CYCLES = 12_000  # for the cores to meet and add their partial sums


def steps_of(row: Measurement, chip: Chip) -> list[Measurement]:
    """What runs in turn: perhaps copies of the operands as fractals, then the product."""
    if row.params.get("split_k"):
        sums = {"inputs": [[row.shape.get("m"), row.shape.get("n")]]}
        cast = Measurement(op="cast", dtype="f32", out_dtype=row.out_dtype or row.dtype, shape=sums)
        return [cast, row]  # The cast comes after, but the order changes no time.
    if chip.family != "A2" or row.params.keys() & {*_TILES, "core_mn"}:
        return [row]
    problem, params, copies = _problem(row), dict(row.params), []
    m, n, k, size = problem.m, problem.n, problem.k, problem.element_bytes
    for name, side, other, inner in (
        ("a_layout", m, n, m if problem.trans_a else k),
        ("b_layout", n, m, k if problem.trans_b else n),
    ):
        count = problem.batches * side * k
        again = count * size * ((other - 1) // _LONGEST_SIDE)
        ragged = inner * size > _ALIGNED_ROW_BYTES and inner * size % _ALIGNED_ROW_BYTES
        pays = inner > MAX_UINT16 or (ragged and again >= _WORTH_CONVERTING_BYTES)
        if pays and params.get(name) != "nz":
            copies.append(Measurement(op="cast", dtype=row.dtype, shape={"inputs": [[count]]}))
            params[name] = "nz"
    return [*copies, dataclasses.replace(row, params=params)]


def _problem(row: Measurement) -> Problem:
    m, k, n = sizes("shape", [row.shape.get(name) for name in "mkn"])
    params = row.params
    return (FusedProblem if row.op == "matmul_act" else Problem)(
        *(m, n, k, type_of(row.dtype)),
        trans_a=one_of("a_layout", params.get("a_layout", "mk"), ("mk", "km", "nz")) == "km",
        trans_b=one_of("b_layout", params.get("b_layout", "kn"), ("kn", "nk", "nz")) == "nk",
        hf32=row.dtype == "hf32",
        bias=bool(params.get("bias")),
        batch=row.shape.get("b"),
        out_dtype=type_of(row.out_dtype or row.dtype),
    )


def program_for(row: Measurement, chip: Chip) -> Program:
    params, cores = row.params, min(row.cores or chip.cube_cores, chip.cube_cores)
    problem = _problem(row)
    if chip.unified:  # Its results stay in fractals too.
        problem = dataclasses.replace(problem, n=round_up(problem.n, FRACTAL))
    check_types(problem, chip)
    # The 310P converts to fractals in software, so its library keeps tensors in that form.
    in_fractals = "".join(x for x in "ab" if chip.unified or params.get(f"{x}_layout") == "nz")
    tiling = _tiling(row, problem, get_chip(chip, cube_cores=cores), in_fractals)
    check_tiling(problem, tiling, chip)
    tiles = schedule(problem.m, problem.n, 0, tiling=tiling, batch=problem.batch).tiles
    if tiles > _MOST_TILES:
        raise ValueError(f"it has {tiles:,} tiles, and up to {_MOST_TILES:,} are modelled")
    if split := params.get("split_k"):
        if not str(split).startswith("in core") or "l1_mnk" not in params or in_fractals:
            raise ValueError(f"of split_k, only 'in core' with l1_mnk is modelled; got {split!r}")
        return with_resident_panel(problem, chip, tiling)
    # The vendor's Matmul API does neither of these by default, and its other kernels do both.
    by_api = "core_mn" in params or "l1" in params
    unit_flag, ahead = (bool(params.get(key, not by_api)) for key in ("unit_flag", "fetch_ahead"))
    loads = Loads(
        in_fractals,
        single_panel="one base block" in str(params.get("l1")),
        # In a model, earlier operators have just written these. A single B is a weight.
        warm=("ab" if problem.batch else "a") * (chip["l2_start"] == "in_model"),
        fetch_ahead=ahead,
        unit_flag=unit_flag and not chip.unified,
    )
    return record(problem, chip, _plan(row, problem, tiling), loads=loads)


def _tiling(row: Measurement, problem: Problem, chip: Chip, in_fractals: str) -> Tiling:
    params, name, cores = row.params, row.kernel.lower(), chip.cube_cores
    splits = "stream-k" in name
    if given := [sizes(key, params[key], count=n) for key, n in _TILES.items() if key in params]:
        rows, cols = (round_up(side, FRACTAL) for side in given[0][:2])
    elif "core_mn" in params or "data parallel" in name or "stream-k" in name:
        rows, cols = chip.capacity("L0C") // (4 * _LONGEST_SIDE), _LONGEST_SIDE
    elif vendors := host_tiling(problem, chip):
        return vendors
    else:
        rows, cols, splits = _quickest_tile(problem, chip, in_fractals)
    tiling = Tiling(
        *(cores, rows, cols, *_depths(params, problem, chip, rows, cols)),
        scheduler="data_parallel",
        shuffle_k=params.get("k_order") == "rotated",
    )
    tiles = problem.batches * ceil_div(problem.m, rows) * ceil_div(problem.n, cols)
    if splits and tiles % cores:
        length = round_up(ceil_div(problem.k, cores // (tiles % cores)), tiling.base_k)
        return dataclasses.replace(tiling, scheduler="stream_k", single_core_k=length)
    return tiling


def _quickest_tile(problem: Problem, chip: Chip, in_fractals: str) -> tuple[int, int, bool]:
    """Its rows and columns, and whether cores that would be idle take slices of K."""
    # With work for several rounds, large tiles that keep rows on whole lines beat an even split.
    many_rounds = problem.batches * problem.m * problem.n >= chip.cube_cores * _LONGEST_SIDE**2
    # Whether the tile's side, and not k, is the length of an operand's rows in GM.
    in_rows = (
        problem.trans_a and "a" not in in_fractals,
        not (problem.trans_b or "b" in in_fractals),
    )

    def sides(size: int, whole_lines: bool) -> set[int]:
        least = _LONGEST_SIDE // 2 if many_rounds else FRACTAL
        limits = range(least, _LONGEST_SIDE + 1, FRACTAL)
        if whole_lines:
            return {min(round_up(size, FRACTAL), x) for x in limits if x.bit_count() == 1}
        return {round_up(ceil_div(size, ceil_div(size, most)), FRACTAL) for most in limits}

    def busiest_core(choice: tuple[int, int, bool]) -> tuple[float, int, int]:
        (rows, cols, splits), size = choice, problem.element_bytes
        tiles = problem.batches * ceil_div(problem.m, rows) * ceil_div(problem.n, cols)
        cube = rows * cols * size / (2 * FRACTAL**3)
        loads = sum(
            max(side * size / _LOAD_RATE, _ROW_CYCLES * along_rows)
            for side, along_rows in zip((rows, cols), in_rows, strict=True)
        )
        slices = max(chip.cube_cores // tiles, 1) if splits else 1
        depth = ceil_div(tiles, chip.cube_cores) * problem.k / slices
        return depth * (max(cube, loads) + loads / 2) + splits * _SPLIT_K_CYCLES, -cols, rows

    rows, cols = sides(problem.m, in_rows[0]), sides(problem.n, in_rows[1] or many_rounds)
    choices = itertools.product(rows, cols, {False, not chip.unified})
    return min((x for x in choices if 4 * x[0] * x[1] <= chip.capacity("L0C")), key=busiest_core)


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
