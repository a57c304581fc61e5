"""The host side of the kernel: which tilings fit a chip, and which one the vendor picks."""

import dataclasses
from collections.abc import Iterator

from gdr_jax.definition import Problem, check_problem
from gdr_jax.tiling.tiles import BUCKETS, CHUNK, Tiling, padded_key_dim
from npu_model.arguments import ceil_div, round_up
from npu_model.chips import Chip, get_chip
from npu_model.kernel import Misfit

DEFAULT_CHIP = "310P3"


def default_tiling(problem: Problem, chip: Chip | str = DEFAULT_CHIP) -> Tiling:
    """The tiling that the vendor's host code picks.

    Args:
        problem: The sizes.
        chip: A chip or its name. That code is for the 310P; on other chips it is a what-if.

    Returns:
        The tiling.

    Raises:
        ValueError: If `key_dim` is too wide for the chip's UB.

    Example:
        >>> default_tiling(Problem((2048,), 16, 16, 128, 128), "310P3")
        Tiling(align_k=128, v_step=128, cores=8)
    """
    return next(tilings(problem, chip))


def tilings(problem: Problem, chip: Chip | str = DEFAULT_CHIP) -> Iterator[Tiling]:
    """The tilings that fit UB, the vendor's choice first."""
    check_problem(problem)
    chip = get_chip(chip)
    fitting = [tiling for tiling in _by_width(problem, chip) if tiling.ub_bytes <= chip.ub_bytes]
    if not fitting:
        raise ValueError(_too_wide(problem, chip))
    for tiling in fitting:
        v_tiles = ceil_div(problem.value_dim, tiling.v_step)
        items = len(problem.lengths) * problem.value_heads * v_tiles
        yield dataclasses.replace(tiling, cores=max(1, min(chip.cube_cores, items)))


def misfits(problem: Problem, chip: Chip) -> Iterator[Misfit]:
    """The V tiles that UB cannot hold, up to all of V in one."""
    whole = Tiling(padded_key_dim(problem.key_dim), round_up(problem.value_dim, 16), 1)
    for tiling in sorted({*_by_width(problem, chip), whole}, key=lambda tiling: tiling.ub_bytes):
        try:
            check_tiling(problem, tiling, chip)
        except ValueError as error:
            yield Misfit({"align_k": tiling.align_k, "v_step": tiling.v_step}, str(error))


def _by_width(problem: Problem, chip: Chip) -> list[Tiling]:
    """The V tiles that the vendor tries, in its order, then those of wider kernels."""
    align_k = padded_key_dim(problem.key_dim)
    # No UB holds a tile wider than this, so a huge Dv costs no search.
    widest = min(round_up(problem.value_dim, 16), chip.ub_bytes // (8 * CHUNK * 16) * 16)
    widths = list(range(max(widest, 16), 0, -16))
    if align_k in BUCKETS:
        widths = [align_k, *(width for width in widths if width < align_k)]
    # Only a square tile runs on the cube, so padding the keys further can save whole V tiles.
    squares = [width for width in BUCKETS if align_k < width and align_k < problem.value_dim]
    return [Tiling(align_k, width, 1) for width in widths] + [Tiling(w, w, 1) for w in squares]


def _too_wide(problem: Problem, chip: Chip) -> str:
    widest = 0
    while Tiling(wider := padded_key_dim(widest + 1), 16).ub_bytes <= chip.ub_bytes:
        widest = wider
    needed = Tiling(padded_key_dim(problem.key_dim), 16).ub_bytes
    advice = f"use a key_dim of at most {widest}" if widest else "use a chip with a larger UB"
    return (
        f"key_dim (Dk) {problem.key_dim} needs {needed} bytes of UB and the {chip.name} has "
        f"{chip.ub_bytes}; {advice}"
    )


def check_tiling(problem: Problem, tiling: Tiling, chip: Chip | None = None) -> None:
    """Raises unless `tiling` suits the problem and, if one is given, the chip."""
    if not isinstance(tiling, Tiling):
        raise TypeError(f"tiling must be a gdr_jax.Tiling or None; got {tiling!r}")
    if tiling.align_k < problem.key_dim:
        raise ValueError(
            f"tiling.align_k must be at least key_dim {problem.key_dim}; got {tiling.align_k}"
        )
    if chip is None:
        return
    if tiling.ub_bytes > chip.ub_bytes:
        raise ValueError(
            f"align_k={tiling.align_k} with v_step={tiling.v_step} needs {tiling.ub_bytes} bytes "
            f"of UB and the {chip.name} has {chip.ub_bytes}; lower v_step"
        )
    if tiling.cores > chip.cube_cores:
        raise ValueError(
            f"tiling.cores must be at most the {chip.name}'s {chip.cube_cores}; got {tiling.cores}"
        )
