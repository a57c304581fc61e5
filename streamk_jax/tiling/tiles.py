"""`Tiling`: how a product is cut into tiles and K ranges, and whether that fits a chip."""

import dataclasses

from npu_model.arguments import one_of, round_up, whole_number
from npu_model.chips import Chip
from npu_model.isa.types import FRACTAL
from npu_model.kernel.operands import true_or_false
from streamk_jax.definition import MAX_SIZE, Problem, check_types

SCHEDULERS = ("stream_k", "catlass", "data_parallel", "fixed_split_k", "two_tile")
MAX_CORES = 2**16


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel cuts a product. The first eight fields are the vendor's.

    Attributes:
        cores: Cube cores launched.
        base_m: Rows of a tile.
        base_n: Columns of a tile.
        base_k: Values of k in one Mmad.
        single_core_k: The length of a K slice under "stream_k" and "fixed_split_k". The other
            schedulers ignore it.
        k_l1: Values of k in one L1 panel. "catlass" and "two_tile" deal out whole panels.
        pad32: Under "stream_k", pad the rows of a workspace slot to a multiple of 32 floats.
        split_k: The vendor's kernel for long fp32 sums: an item starts a fresh accumulator for
            each 1024 values of k. It does not spread work over cores.
        scheduler: Which tiles are split along K. "stream_k": those of the last round, in equal
            slices. "catlass": the same tiles, their panels dealt evenly to all cores.
            "two_tile": likewise, with one more round of tiles. "fixed_split_k": every tile.
            "data_parallel": none.
        shuffle_k: CATLASS's ShuffleK: core c starts an item at its panel c, and wraps around.

    Example:
        >>> Tiling(32, 256, 256, 64, 512, 256).scheduler
        'stream_k'
    """

    cores: int
    base_m: int
    base_n: int
    base_k: int
    single_core_k: int
    k_l1: int
    pad32: bool = False
    split_k: bool = False
    _: dataclasses.KW_ONLY
    scheduler: str = "stream_k"
    shuffle_k: bool = False

    def __post_init__(self) -> None:
        for name in ("cores", "base_m", "base_n", "base_k", "single_core_k", "k_l1"):
            most = MAX_CORES if name == "cores" else MAX_SIZE
            size = whole_number(name, getattr(self, name), least=1, most=most)
            object.__setattr__(self, name, size)
        for name in ("pad32", "split_k", "shuffle_k"):
            object.__setattr__(self, name, true_or_false(name, getattr(self, name)))
        one_of("scheduler", self.scheduler, SCHEDULERS)


@dataclasses.dataclass(frozen=True)
class SampleTiling(Tiling):
    """For timing one tile of a larger product, whose rows in GM are less well aligned than its own.

    Attributes:
        padding: The values added to each row of an operand that runs along m, and along n.
    """

    padding: tuple[int, int] = (0, 0)


_FIELDS_BY_MEMORY = {
    "L0A": ("base_m", "base_k"),
    "L0B": ("base_n", "base_k"),
    "L0C": ("base_m", "base_n"),
    "L1": ("base_m", "base_n", "k_l1"),
}


def as_tiling(tiling: Tiling) -> Tiling:
    if not isinstance(tiling, Tiling):
        raise TypeError(f"tiling must be a streamk_jax.Tiling; got {tiling!r}")
    return tiling


def buffer_bytes(tiling: Tiling, element_bytes: int) -> dict[str, int]:
    """What one buffer takes in each memory. Double buffering needs twice as much."""
    rows, cols = round_up(tiling.base_m, FRACTAL), round_up(tiling.base_n, FRACTAL)
    step, panel = (round_up(k * element_bytes, 32) for k in (tiling.base_k, tiling.k_l1))
    return {
        "L0A": rows * step,
        "L0B": cols * step,
        "L0C": rows * cols * 4,
        "L1": (rows + cols) * panel,
    }


def overflow(problem: Problem, tiling: Tiling, chip: Chip) -> str | None:
    """Says which memory cannot hold even one buffer, if there is one."""
    for memory, needed in buffer_bytes(tiling, problem.element_bytes).items():
        if needed > chip.capacity(memory):
            sizes = ", ".join(f"{f}={getattr(tiling, f)}" for f in _FIELDS_BY_MEMORY[memory])
            return (
                f"tiling with {sizes} needs {needed} bytes of {memory} for {problem.dtype} and "
                f"the {chip.name} has {chip.capacity(memory)}; lower one of them"
            )
    return None


def check_tiling(problem: Problem, tiling: Tiling, chip: Chip) -> None:
    """Raises unless the chip has the types, cores and memory. `schedule` checks the K split."""
    check_types(problem, chip)
    if as_tiling(tiling).cores > chip.cube_cores:
        raise ValueError(
            f"tiling.cores must be at most the {chip.name}'s {chip.cube_cores}; got {tiling.cores}"
        )
    for name in ("base_m", "base_n"):
        if (size := getattr(tiling, name)) % FRACTAL:
            raise ValueError(f"tiling.{name} must be a multiple of 16 on a chip; got {size}")
    if message := overflow(problem, tiling, chip):
        raise ValueError(message)
