"""What `tune` needs: the tilings to rank, a sample of each one's work, and what does not fit."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from npu_model.arguments import ceil_div
from npu_model.chips import Chip, get_chip
from npu_model.isa.types import FRACTAL
from npu_model.kernel import Misfit, Sample
from streamk_jax.definition import Problem
from streamk_jax.tiling.host import (
    DEFAULT_CHIP,
    SIDES,
    default_tiling,
    in_slices,
    own_tiling,
    tile_count,
    under_scheduler,
    unsplit_tilings,
)
from streamk_jax.tiling.schedulers import Scheduler
from streamk_jax.tiling.schedules import schedule
from streamk_jax.tiling.tiles import SCHEDULERS, SampleTiling, Tiling, check_tiling, overflow

# A search tries these too: they can fill a last round of tiles that the others leave half empty.
MORE_SIDES = (320, 224, 192, 160, 96)
# Under this many multiply-adds the launch takes much of the time, and a coarse search will do.
# A thin product waits for its loads, so it counts as if m and n were at least 128.
LARGE_PRODUCT = 2**30
# A tile is offered while it makes at most this many times the largest tile's number of tiles.
MAX_TILE_RATIO = 4
# Each size of a tiling, and the size of the problem past which it gains nothing.
_BOUNDS = {"base_m": "m", "base_n": "n", "base_k": "k", "k_l1": "k"}
# With more rounds of tiles the cores' shares are as good as even, and listing them takes long.
_MOST_ROUNDS_LISTED = 256
# Rows of a multiple of this many values start on a 512-byte line, in any type.
_ALIGNED_VALUES = 256


def tilings(problem: Problem, chip: Chip | str = DEFAULT_CHIP) -> Iterator[Tiling]:
    """The default tiling, a sound one for each other scheduler, then other tiles and splits."""
    chip, default = get_chip(chip), default_tiling(problem, chip)
    yield default
    seen = {default}
    usual = (own_tiling(problem, chip, name) for name in SCHEDULERS if name != default.scheduler)
    for tiling in itertools.chain(usual, _other_tilings(problem, chip)):
        if tiling not in seen:
            seen.add(tiling)
            yield tiling


def _other_tilings(problem: Problem, chip: Chip) -> Iterator[Tiling]:
    """Each tile that is not far too small, under each scheduler that then splits something."""
    large = problem.batches * max(problem.m, 128) * max(problem.n, 128) * problem.k >= LARGE_PRODUCT
    sides = (*SIDES, *MORE_SIDES) if large else SIDES
    fitting = list(dict.fromkeys(unsplit_tilings(problem, chip, sides)))
    fewest = min(tile_count(problem, tiling) for tiling in fitting)
    if large:
        fitting += [other for tiling in fitting for other in _with_other_depths(tiling)]
    for unsplit in fitting:
        if tile_count(problem, unsplit) > max(MAX_TILE_RATIO * fewest, 2 * chip.cube_cores):
            continue
        yield (whole := under_scheduler("data_parallel", problem, unsplit))
        if large:
            # These change which loads meet in L2, even where nothing is split.
            yield dataclasses.replace(whole, shuffle_k=True)
            yield under_scheduler("catlass", problem, unsplit)
        splits = (
            under_scheduler(name, problem, unsplit)
            for name in SCHEDULERS
            if name != "data_parallel"
        )
        for tiling in itertools.chain(*map(functools.partial(_with_fewer_slices, problem), splits)):
            plan = Scheduler(problem.m, problem.n, problem.k, problem.batches, tiling)
            if plan.item_count > plan.tiles:
                yield tiling


def _with_other_depths(tiling: Tiling) -> Iterator[Tiling]:
    """Half the panel, which starts sooner and deals out more evenly, and then a shorter step."""
    step, steps = tiling.base_k, tiling.k_l1 // tiling.base_k
    if steps > 1:
        yield dataclasses.replace(tiling, k_l1=steps // 2 * step)
    if step > FRACTAL:
        shorter = 1 << (step - 1).bit_length() - 1
        panel = 1 << tiling.k_l1.bit_length() - 1
        yield dataclasses.replace(tiling, base_k=shorter, k_l1=panel)


def _with_fewer_slices(problem: Problem, tiling: Tiling) -> Iterator[Tiling]:
    """`tiling`, then with half as many slices of K each time: they cost less to add up."""
    yield tiling
    slices = ceil_div(problem.k, tiling.single_core_k)
    while (slices := slices // 2) > 1:
        yield in_slices(tiling, problem.k, slices)


def sample(problem: Problem, chip: Chip, tiling: Tiling) -> Sample:
    """One whole tile on one core. Raises if the tiling does not fit."""
    check_tiling(problem, tiling, chip)
    plan = schedule(problem.m, problem.n, problem.k, tiling=tiling, batch=problem.batch)
    m, n, k = min(problem.m, tiling.base_m), min(problem.n, tiling.base_n), max(problem.k, 1)
    total = problem.batches * problem.m * problem.n * problem.k / max(m * n * k, 1)
    busiest = total / tiling.cores
    if 0 < plan.item_count <= _MOST_ROUNDS_LISTED * tiling.cores:
        items = plan.table
        busiest = np.bincount(items.core, items.rows / m * items.cols / n * items.k_len / k).max()
    sizes = tiling.base_m, tiling.base_n, tiling.base_k, k, tiling.k_l1
    padding = _padding(problem.m, m), _padding(problem.n, n)
    return Sample(
        dataclasses.replace(problem, m=m, n=n, batch=None),
        SampleTiling(1, *sizes, scheduler="data_parallel", padding=padding),
        busiest=float(busiest),
        total=total,
    )


def _padding(whole: int, side: int) -> int:
    """What makes a tile's rows start at the same kinds of address as the whole operand's do."""
    alignment = math.gcd(whole, _ALIGNED_VALUES)
    return alignment if alignment < math.gcd(side, _ALIGNED_VALUES) else 0


def misfits(problem: Problem, chip: Chip) -> Iterator[Misfit]:
    """Where each size of the default tiling, doubled again and again, outgrows a memory."""
    default = default_tiling(problem, chip)
    for name, bound in _BOUNDS.items():
        sizes = (getattr(default, name) << power for power in itertools.count(1))
        for size in itertools.takewhile(max(getattr(problem, bound), 1).__ge__, sizes):
            if reason := overflow(problem, dataclasses.replace(default, **{name: size}), chip):
                yield Misfit({name: size}, reason)
                break
