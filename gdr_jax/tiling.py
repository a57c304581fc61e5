"""The host side of the kernel: problem sizes, the tiling and the split of work over cores."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from npu_model.arguments import ceil_div, round_up, whole_number
from npu_model.chips import Chip, get_chip
from npu_model.kernel import Misfit

CHUNK = 64
BUCKETS = (64, 80, 96, 128)
# The kernel holds token offsets in int32.
MAX_TOKENS = 2**31 - 1
MAX_WORK_ITEMS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of one call: everything that the kernel's control flow depends on.

    Attributes:
        lengths: Tokens in each packed sequence. A length may be 0.
        key_heads: Query and key heads; must divide `value_heads`.
        value_heads: Value heads. Head `h` reads key head `h // (value_heads // key_heads)`.
        key_dim: Dk.
        value_dim: Dv.
        has_g: Whether log decays are given.
    """

    lengths: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    has_g: bool = True

    def __post_init__(self) -> None:
        try:
            given = list(self.lengths)
        except TypeError:
            raise TypeError(
                f"lengths must list the tokens of each sequence, such as (2048,); "
                f"got {self.lengths!r}"
            ) from None
        lengths = tuple(whole_number("each of lengths", n, least=0) for n in given)
        if sum(lengths) > MAX_TOKENS:
            raise ValueError(f"lengths add up to {sum(lengths)}; the limit is {MAX_TOKENS}")
        object.__setattr__(self, "lengths", lengths)
        for name in ("key_heads", "value_heads", "key_dim", "value_dim"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"value_heads must be a multiple of key_heads; got {self.value_heads} value "
                f"heads and {self.key_heads} key heads"
            )


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How the kernel cuts a problem. `align_k` and `v_step` decide the bits; `cores` does not.

    Attributes:
        align_k: P, the width that keys are padded to: 64, 80, 96, 128, or above that a multiple
            of 16.
        v_step: W, the width of a tile of V; a multiple of 16.
        cores: Cores launched.
    """

    align_k: int
    v_step: int
    cores: int = 8

    def __post_init__(self) -> None:
        for name in ("align_k", "v_step", "cores"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        if self.align_k != padded_key_dim(self.align_k):
            raise ValueError(
                f"align_k must be 64, 80, 96, 128 or a larger multiple of 16; got {self.align_k}"
            )
        if self.v_step % 16:
            raise ValueError(f"v_step must be a multiple of 16; got {self.v_step}")

    @property
    def bucket(self) -> int:
        """The width the launched kernel was compiled for. Wide keys run the 96 kernel."""
        return self.align_k if self.align_k in BUCKETS else 96

    @property
    def key(self) -> int:
        """The vendor's tiling key."""
        return BUCKETS.index(self.bucket)

    @property
    def buffer_bytes(self) -> dict[str, int]:
        """The kernel's UB buffers, in address order."""
        p, w = self.align_k, self.v_step
        return {
            "state_out_queue": 2 * w * max(p, CHUNK),
            "chunk_k": 4 * CHUNK * p,
            "k_cumdecay": 4 * CHUNK * p,
            "decay_mask": 4 * CHUNK * CHUNK,
            "chunk_v": 4 * CHUNK * w,
            "chunk_scores": 4 * max(CHUNK * CHUNK, p * w),
            "chunk_attn_out": 4 * CHUNK * w,
            "g_cumsum": 4 * CHUNK,
            "delta": 4 * max(p, CHUNK, w),
            "dot_product": 4 * max(p, CHUNK),
            "exp_g_cum": 4 * CHUNK,
            "chunk_beta": 4 * CHUNK,
        }

    @property
    def ub_bytes(self) -> int:
        return sum(self.buffer_bytes.values())


class Paths(NamedTuple):
    """Which of the kernel's alternatives one chunk takes."""

    cube: bool  # products on the cube, else row by row in fp32
    blocked: bool  # the 16/32/64 inverse, else row by row
    scan: bool  # the Hillis-Steele prefix sum, else serial
    beta_by_dma: bool  # the same values either way


class WorkItem(NamedTuple):
    sequence: int
    head: int
    v_tile: int
    core: int


def padded_key_dim(key_dim: int) -> int:
    return next((bucket for bucket in BUCKETS if bucket >= key_dim), round_up(key_dim, 16))


def chunk_paths(problem: Problem, tiling: Tiling, rows: int) -> Paths:
    """The paths of a chunk of `rows` tokens. A tail's depend on the number of heads."""
    full, slab = rows == CHUNK, rows * problem.value_heads
    slab_fits = slab <= CHUNK * tiling.v_step
    return Paths(
        cube=full and tiling.align_k in BUCKETS and tiling.v_step == tiling.align_k,
        # The 32x32 step needs five blocks of scratch, which a V tile has from 80 columns on.
        blocked=full and tiling.v_step >= max(80, tiling.bucket),
        scan=problem.has_g and slab_fits and slab % 8 == 0,
        beta_by_dma=slab_fits and slab % 16 == 0,
    )


def default_tiling(problem: Problem, chip: Chip | str = "310P3") -> Tiling:
    """The tiling that the vendor's host code picks.

    Raises:
        ValueError: If `key_dim` is too wide for the chip's UB.

    Example:
        >>> default_tiling(Problem((2048,), 16, 16, 128, 128), "310P3")
        Tiling(align_k=128, v_step=128, cores=8)
    """
    return next(tilings(problem, chip))


def tilings(problem: Problem, chip: Chip | str = "310P3") -> Iterator[Tiling]:
    """The tilings that fit UB, the vendor's choice first."""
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


def work_split(problem: Problem, tiling: Tiling) -> list[WorkItem]:
    """Deals the items to cores as the kernel does: by tokens, in order, never looking back."""
    v_tiles = ceil_div(problem.value_dim, tiling.v_step)
    if (count := len(problem.lengths) * problem.value_heads * v_tiles) > MAX_WORK_ITEMS:
        raise ValueError(
            f"sequences x value heads x V tiles may be at most {MAX_WORK_ITEMS:,}; got {count:,}"
        )
    quota = ceil_div(sum(problem.lengths) * problem.value_heads * v_tiles, tiling.cores)
    items, core, load = [], 0, 0
    for sequence, length in enumerate(problem.lengths):
        for index in range(problem.value_heads * v_tiles if length else 0):
            items.append(WorkItem(sequence, *divmod(index, v_tiles), core))
            load += length
            if load >= quota:
                core, load = core + 1, 0
    return items
