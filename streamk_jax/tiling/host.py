"""Which tiling a problem gets: the vendor's where its host code picks one, or else our own."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from npu_model.arguments import ceil_div, round_up
from npu_model.chips import Chip, get_chip
from npu_model.isa.types import FRACTAL
from streamk_jax.definition import Problem, check_problem, check_types
from streamk_jax.tiling.tiles import Tiling, overflow

DEFAULT_CHIP = "950PR"
SIDES = (256, 128, 64, 32, 16)
MAX_BASE_K = 256
MAX_STEPS_IN_PANEL = 4
TILE = 256
HALF_L0_BYTES = 32768
# Below this many bytes in an operand's panel, the host looks for a longer one.
SMALL_PANEL_BYTES = 49152
LONG_FLOAT32_SLICE = 2048
MAX_BATCHED_FLOAT32_K = 2_000_000


def default_tiling(problem: Problem, chip: Chip | str = DEFAULT_CHIP) -> Tiling:
    """The vendor's Stream-K tiling where the vendor picks one, and otherwise data-parallel.

    On the 950 that is `host_tiling`. On A2 and A3 it is CATLASS's Stream-K, for K above 3072
    and between one and eight rounds of tiles whose last fills under 80% of the cores. The
    data-parallel tiling is this library's own: the tile with which the busiest core ends first.

    Args:
        problem: The sizes and types.
        chip: A chip or its name.

    Returns:
        A tiling that fits the chip, with room for two buffers in L1, L0A and L0B.

    Raises:
        TypeError: If the chip lacks one of the problem's types.

    Example:
        >>> [default_tiling(Problem(1024, 1536, k, "float16"), "910B3").scheduler
        ...  for k in (1024, 4096)]
        ['data_parallel', 'catlass']
    """
    check_problem(problem)
    chip = get_chip(chip)
    check_types(problem, chip)
    vendors = host_tiling(problem, chip)
    if vendors is not None and not overflow(problem, vendors, chip):
        return vendors
    if chip.family == "A2" and problem.k > 3072:
        catlass = own_tiling(problem, chip, "catlass")
        rounds, last = divmod(tile_count(problem, catlass), catlass.cores)
        if 1 <= rounds < 8 and 0 < last < 0.8 * catlass.cores:
            return catlass
    return own_tiling(problem, chip, "data_parallel")


def own_tiling(problem: Problem, chip: Chip, scheduler: str) -> Tiling:
    fitting = list(unsplit_tilings(problem, chip))
    if not fitting:
        raise ValueError(f"no tile fits the {chip.name}'s L0 and L1; give it larger memories")
    if scheduler == "data_parallel":
        best = min(fitting, key=lambda tiling: _busiest_core_cycles(problem, tiling, chip))
    else:
        # A K split keeps the cores busy, so the tile can be the one that loads least.
        best = max(fitting, key=lambda tiling: tiling.base_m * tiling.base_n)
    return under_scheduler(scheduler, problem, best)


def under_scheduler(scheduler: str, problem: Problem, unsplit: Tiling) -> Tiling:
    """A data-parallel tiling's tile, with the K split that gives all cores work."""
    tiles, cores, k = tile_count(problem, unsplit), unsplit.cores, max(problem.k, 1)
    tiling = dataclasses.replace(unsplit, scheduler=scheduler, shuffle_k=scheduler == "catlass")
    if scheduler == "data_parallel":
        return dataclasses.replace(tiling, cores=max(1, min(cores, tiles)))
    if scheduler == "stream_k":
        return in_slices(tiling, k, cores // (tiles % cores or cores))
    if scheduler == "fixed_split_k":
        return in_slices(tiling, k, max(2, cores // max(tiles, 1)))
    steps_for_a_core = max(1, tiles * k // cores // tiling.base_k)
    return dataclasses.replace(tiling, k_l1=min(tiling.k_l1, steps_for_a_core * tiling.base_k))


def in_slices(tiling: Tiling, k: int, slices: int) -> Tiling:
    length = min(round_up(ceil_div(k, slices), FRACTAL), k)
    return dataclasses.replace(tiling, single_core_k=length)


def unsplit_tilings(problem: Problem, chip: Chip, most: Sequence[int] = SIDES) -> Iterator[Tiling]:
    """Data-parallel tilings that leave room for double buffering, larger and wider ones first."""
    size, k = problem.element_bytes, max(problem.k, 1)
    # A unified core's results leave through UB, in fp32 and once more after the cast.
    room = min(chip.capacity("L0C"), chip.ub_bytes // 2) if chip.unified else chip.capacity("L0C")
    l1_room = chip.capacity("L1") - (8 * SIDES[0] if problem.bias else 0)
    # The bias table of any chip holds the widest of the usual tiles' bias.
    most_cols = SIDES[0] if problem.bias else max(most)
    for sides in sorted(itertools.product(most, most), key=lambda s: (-s[0] * s[1], s[0])):
        rows, cols = _even_side(problem.m, sides[0]), _even_side(problem.n, sides[1])
        panel = l1_room // (2 * size * (rows + cols))
        step = min(chip.capacity("L0A") // rows, chip.capacity("L0B") // cols) // (2 * size)
        base_k = min(step, panel, MAX_BASE_K, round_up(k, FRACTAL)) // FRACTAL * FRACTAL
        if base_k > 0 and 4 * rows * cols <= room and cols <= most_cols:
            k_l1 = base_k * min(panel // base_k, MAX_STEPS_IN_PANEL, ceil_div(k, base_k))
            yield Tiling(chip.cube_cores, rows, cols, base_k, k, k_l1, scheduler="data_parallel")


def _even_side(size: int, most: int) -> int:
    """The smallest side that covers `size` in as few tiles as a side of `most` does."""
    return round_up(ceil_div(size, ceil_div(size, most)), FRACTAL) if size else FRACTAL


def tile_count(problem: Problem, tiling: Tiling) -> int:
    return problem.batches * ceil_div(problem.m, tiling.base_m) * ceil_div(problem.n, tiling.base_n)


def _busiest_core_cycles(problem: Problem, tiling: Tiling, chip: Chip) -> float:
    """For each value of k: the cube's time plus the loads', which all cores compete for."""
    rows, cols, size = tiling.base_m, tiling.base_n, problem.element_bytes
    cube = rows * cols * size / (2 * FRACTAL**3)
    loads = (rows + cols) * size / float(chip["gm_to_l1_bytes_per_cycle"])
    return ceil_div(tile_count(problem, tiling), tiling.cores) * (cube + loads)


def host_tiling(problem: Problem, chip: Chip | str) -> Tiling | None:
    """The Stream-K tiling that the vendor's host code picks.

    It picks one for a long K with few tiles, or with a last round that fills at most half of
    the cores. The rules are those of MatMulV3 and BatchMatMulV3 in ops-nn.

    Args:
        problem: The sizes and types.
        chip: A chip or its name.

    Returns:
        The tiling, or None where the host declines: for other shapes, and on any chip but a
        950 with two vector cores for each cube core.

    Example:
        >>> host_tiling(Problem(256, 256, 16384, "float16"), "950PR").single_core_k
        512
        >>> host_tiling(Problem(256, 256, 1024, "float16"), "950PR") is None
        True
    """
    check_problem(problem)
    chip = get_chip(chip)
    cores = chip.cube_cores
    if chip.family != "950" or chip.vector_cores != 2 * cores:
        return None
    if not (_has_few_tiles(problem, cores) or _has_short_last_round(problem, cores)):
        return None
    base_m, base_n, slices, pad32 = _tile(problem, cores)
    single_core_k = ceil_div(problem.k, slices)
    if problem.b_nz and problem.batch is None:
        narrow = problem.element_bytes == 4 and problem.trans_b
        single_core_k = round_up(single_core_k, 8 if narrow else FRACTAL)
    unit = 128 // problem.element_bytes if _k_is_inner(problem) else FRACTAL
    deepest = HALF_L0_BYTES // problem.element_bytes // max(base_m, base_n) // unit * unit
    base_k = min(single_core_k, deepest)
    if problem.bias and _tiles(problem, TILE) > cores:
        steps = 3
    else:
        steps = _panel_steps(problem, base_m, base_n, base_k, chip.capacity("L1"))
    if not steps:
        return None
    split_k = problem.full_float32 and problem.batch is None and single_core_k >= LONG_FLOAT32_SLICE
    k_l1 = base_k * min(steps, 4)
    return Tiling(cores, base_m, base_n, base_k, single_core_k, k_l1, pad32, split_k)


def _tiles(problem: Problem, side: int) -> int:
    return ceil_div(problem.m, side) * ceil_div(problem.n, side)


def _k_is_inner(problem: Problem) -> bool:
    """Whether k is the contiguous axis of either operand."""
    return not problem.trans_a or problem.trans_b


def _has_few_tiles(problem: Problem, cores: int) -> bool:
    if problem.batch is not None and problem.full_float32 and problem.k > MAX_BATCHED_FLOAT32_K:
        return False
    tiles = problem.batches * _tiles(problem, 32 if problem.full_float32 else TILE)
    least_k = max(8192, 256 * cores) // problem.element_bytes
    return round_up(problem.k, 256) >= least_k and 1 <= tiles <= cores // 2


def _has_short_last_round(problem: Problem, cores: int) -> bool:
    if problem.batch is not None or problem.m % TILE or problem.n % TILE:
        return False
    tiles, least_k = _tiles(problem, TILE), max(8192, 128 * cores) // problem.element_bytes
    return problem.k >= least_k and tiles >= cores and 1 <= tiles % cores <= cores // 2


def _tile(problem: Problem, cores: int) -> tuple[int, int, int, bool]:
    """base_m, base_n, the number of K slices, and pad32."""
    m, n, tiles = problem.m, problem.n, _tiles(problem, TILE)
    if tiles > cores // 2:
        return TILE, TILE, cores // (tiles % cores), False
    share = cores // problem.batches
    down, across = (
        share // 2 if share // 3 < count < share // 2 else count
        for count in (ceil_div(m, TILE), ceil_div(n, TILE))
    )
    base_m, base_n = round_up(ceil_div(m, down), FRACTAL), round_up(ceil_div(n, across), FRACTAL)
    pad32 = n > 64 and n % FRACTAL != 0 and m > 2 and m * n >= 256
    return base_m, base_n, share // (down * across), pad32


def _panel_steps(problem: Problem, base_m: int, base_n: int, base_k: int, l1_bytes: int) -> int:
    """Mmads in an L1 panel: the fewest that make copies aligned and long. 0 if none fits."""
    size = problem.element_bytes
    unit = 512 // size if _k_is_inner(problem) else FRACTAL
    room = l1_bytes - (8 * base_n if problem.bias else 0)
    best = best_bytes = 0
    for depth in range(base_k, base_k * min(ceil_div(problem.k, base_k), 8) + 1, base_k):
        larger = max(base_m, base_n) * depth * size
        if 2 * (base_m + base_n) * depth * size > room or 4 * larger > l1_bytes:
            break
        small = best_bytes < SMALL_PANEL_BYTES
        if best % unit:
            better = small or depth % (256 // size) == 0
        else:
            better = not best or (small and depth % unit == 0)
        if better:
            best, best_bytes = depth, larger
    return best // base_k
