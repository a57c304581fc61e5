"""`Tiling`, and what follows from it: each chunk's paths and the split of work over cores."""

import dataclasses
from typing import NamedTuple

from gdr_jax.definition import Problem
from npu_model.arguments import ceil_div, round_up, whole_number

CHUNK = 64
BUCKETS = (64, 80, 96, 128)
MAX_WORK_ITEMS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How the kernel cuts a problem. `align_k` and `v_step` decide the bits; `cores` does not.

    Attributes:
        align_k: P, the width that keys are padded to: 64, 80, 96, 128, or above that a multiple
            of 16.
        v_step: W, the width of a tile of V; a multiple of 16.
        cores: Cores launched.

    Example:
        >>> Tiling(align_k=128, v_step=64).ub_bytes
        165632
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
        """The UB that one core needs."""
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


def work_split(problem: Problem, tiling: Tiling) -> list[WorkItem]:
    """Deals the items to cores as the kernel does: in order, until each has its share of tokens."""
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
