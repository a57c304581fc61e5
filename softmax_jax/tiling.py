"""The host side of the kernel: the tiling of each template, and the choice between them."""

import dataclasses
from collections.abc import Iterator

from npu_model.arguments import ceil_div, one_of, round_up, whole_number
from npu_model.chips import Chip, get_chip
from softmax_jax.problem import Problem
from softmax_jax.templates import BLOCK_BYTES, LANES, MAX_BIN, TEMPLATES, power_of_two_below
from softmax_jax.vendor_fields import vendor_fields

__all__ = ["Problem", "Tiling", "check_tiling", "default_tiling", "tilings"]

DEFAULT_CHIP = "950PR"
MAX_RANK = 8
# AR Recompute rounds its bin down to a multiple of this many values.
AR_BIN_STEP = 32


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How the kernel cuts one problem. Only `template` and `bin_size` decide the bits.

    Get one from `default_tiling`, and change its first four fields with `dataclasses.replace`.

    Attributes:
        template: A key of `TEMPLATES`.
        tile_len: The softmaxes that one tile holds side by side: columns of A0 in the ARA
            templates, rows in the AR ones.
        bin_size: The values along R that are in UB at once; R in a template without bins.
        cores: The vector cores that the work is dealt to.
        a1: The elements before the axis.
        r: The elements along it.
        a0: The elements after it. When R is 1, an ARA template counts all elements here and an
            AR template in `a1`.
        x_bytes: The size of one element of x.
        y_bytes: The size of one element of y.
    """

    template: str
    tile_len: int
    bin_size: int
    cores: int
    a1: int
    r: int
    a0: int
    x_bytes: int
    y_bytes: int

    def __post_init__(self) -> None:
        one_of("template", self.template, TEMPLATES)
        for name in list(vars(self))[1:]:
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        for name in ("x_bytes", "y_bytes"):
            one_of(name, getattr(self, name), (2, 4))
        if self.template in ("ara_recompute", "ara_online"):
            # Above this the kernel's sum of a bin writes nothing, without an error.
            whole_number(f"bin_size of {self.template}", self.bin_size, least=1, most=MAX_BIN)

    @property
    def key(self) -> int | None:
        """The vendor's tiling key. ARA Online has none: the production operator lacks it."""
        return TEMPLATES[self.template].key

    @property
    def block_dim(self) -> int:
        """Cores launched."""
        return ceil_div(self.work_items, self.items_per_core)

    def vendor_fields(self) -> dict[str, int]:
        """The record that the host hands to the kernel, under the vendor's names."""
        return vendor_fields(self)

    @property
    def by_rows(self) -> bool:
        """Whether this is an AR template, for an axis whose values lie side by side."""
        return TEMPLATES[self.template].by_rows

    @property
    def tile_step(self) -> int:
        """What `tile_len` is a multiple of."""
        return TEMPLATES[self.template].tile_step(self.x_bytes)

    @property
    def tiles_across(self) -> int:
        """Tiles along A0 in an ARA template, and along the rows in an AR one."""
        return ceil_div(self.a1 if self.by_rows else self.a0, self.tile_len)

    @property
    def tile_tail(self) -> int:
        """The width of the last of `tiles_across`."""
        return (self.a1 if self.by_rows else self.a0) - self.tile_len * (self.tiles_across - 1)

    @property
    def work_items(self) -> int:
        """What is dealt to the cores, in runs: rows in AR FullLoad, and otherwise tiles."""
        if self.template == "ar_full_load":
            return self.a1
        return self.tiles_across * (1 if self.by_rows else self.a1)

    @property
    def items_per_core(self) -> int:
        return ceil_div(self.work_items, self.cores)

    @property
    def bins(self) -> int:
        return ceil_div(self.r, self.bin_size)

    @property
    def bin_tail(self) -> int:
        """The length of the last bin, from 1 to `bin_size`."""
        return self.r - self.bin_size * (self.bins - 1)

    @property
    def main_bins(self) -> int:
        """The bins that the later ones are folded onto; 0 if there is one bin in all."""
        return power_of_two_below(self.bins)

    @property
    def cache_slots(self) -> int:
        """The levels of the tree over the main bins. The total ends in the last slot."""
        return max(1, self.main_bins.bit_length())

    @property
    def r_aligned(self) -> int:
        """A row's pitch in UB, in elements, in AR small R and AR FullLoad."""
        item = self.y_bytes if self.template == "ar_small_r" else self.x_bytes
        return round_up(self.r, BLOCK_BYTES // item)

    @property
    def buffer_bytes(self) -> dict[str, int]:
        """The kernel's UB buffers. A queue's figure covers all of its buffers."""
        return _row_buffers(self) if self.by_rows else _column_buffers(self)

    @property
    def ub_bytes(self) -> int:
        return sum(self.buffer_bytes.values())


def _column_buffers(tiling: Tiling) -> dict[str, int]:
    row = 4 * tiling.tile_len
    rows = tiling.r if tiling.template == "ara_full_load" else tiling.bin_size
    # The output queue is sized for fp32 whatever y is, because it doubles as scratch.
    queues = {"x_queue": 2 * rows * tiling.tile_len * tiling.x_bytes, "y_queue": 2 * rows * row}
    if tiling.template == "ara_full_load":
        return queues | {"work": (rows + 1) * row, "sum": row}
    if tiling.template == "ara_online":
        return queues | {"max": row, "sum": row}
    tree = {"cache": tiling.cache_slots * row, "temp": row, "group_sums": 8 * row}
    return queues | {"max": row, "sum": row} | tree


def _row_buffers(tiling: Tiling) -> dict[str, int]:
    if tiling.template == "ar_recompute":
        size = tiling.bin_size
        queues = {"x_queue": 3 * size * tiling.x_bytes, "y_queue": 2 * size * tiling.y_bytes}
        return queues | {"work": 4 * size, "max": 32, "sum": 32, "cache": 2048}
    size = tiling.tile_len * tiling.r_aligned
    queues = {"x_queue": 2 * size * tiling.x_bytes, "y_queue": 2 * size * tiling.y_bytes}
    if tiling.template == "ar_small_r":
        return queues | {"work": 8 * size, "sum": 4 * tiling.tile_len}
    registers = power_of_two_below(ceil_div(tiling.r, LANES)) if tiling.r > 2 * LANES else 0
    return queues | {
        "work": 4 * size,
        "register_sums": 4 * round_up(registers, 8) * tiling.tile_len,
    }


def default_tiling(
    problem: Problem, chip: Chip | str | None = None, *, template: str = "auto"
) -> Tiling:
    """The tiling that the vendor's host code picks.

    That code is for the 950. On other chips the choice is ARA Recompute for any axis, as a
    what-if.

    Args:
        problem: The sizes.
        chip: A chip or its name; None for a 950 with 64 vector cores.
        template: A key of `TEMPLATES`, to tile for it instead of choosing.

    Returns:
        The tiling.

    Raises:
        ValueError: If the tensor is empty or has over 8 axes, or the template cannot hold it.

    Example:
        >>> tiling = default_tiling(Problem((4, 8192, 128), 1, "float32"))
        >>> tiling.template, tiling.key, tiling.block_dim, tiling.vendor_fields()["tileA0Len"]
        ('ara_recompute', 20000, 64, 8)
    """
    chip = _chip(chip)
    _check_problem(problem)
    forced = one_of("template", template, ("auto", *TEMPLATES)) != "auto"
    for name in [template] if forced else _candidates(problem, chip):
        if not (obstacle := _obstacle(problem, name, chip)):
            return _widest(_narrowest(problem, name), chip)
    raise ValueError(obstacle)


def tilings(problem: Problem, chip: Chip | str | None = None) -> Iterator[Tiling]:
    """The vendor's choice, and then a tiling for each other template that can hold the problem.

    Example:
        >>> [tiling.template for tiling in tilings(Problem((64, 50257), -1, "float16"))]
        ['ar_recompute', 'ara_recompute', 'ara_online']
    """
    chip = _chip(chip)
    yield (default := default_tiling(problem, chip))
    for name in TEMPLATES:
        if name != default.template and not _obstacle(problem, name, chip):
            yield _widest(_narrowest(problem, name), chip)


def check_tiling(problem: Problem, tiling: Tiling, chip: Chip | None = None) -> None:
    """Raises unless `tiling` suits the problem and, if one is given, the chip."""
    if not isinstance(tiling, Tiling):
        raise TypeError(f"tiling must be a softmax_jax.Tiling or None; got {tiling!r}")
    _check_problem(problem)
    if obstacle := _obstacle(problem, tiling.template, chip):
        raise ValueError(obstacle)
    own = _narrowest(problem, tiling.template)
    for name in ("a1", "r", "a0", "x_bytes", "y_bytes"):
        if getattr(tiling, name) != getattr(own, name):
            raise ValueError(
                f"tiling.{name} must be {getattr(own, name)} for axis {problem.axis} of a "
                f"{problem.dtype} {problem.shape}; got {getattr(tiling, name)}"
            )
    _check_choices(tiling)
    if chip is None:
        return
    if (needed := _needed_bytes(tiling)) > chip.ub_bytes:
        raise ValueError(
            f"{tiling.template} with tile_len={tiling.tile_len} and bin_size={tiling.bin_size} "
            f"needs {needed} bytes of UB and the {chip.name} has {chip.ub_bytes}; lower "
            f"{'bin_size' if tiling.template == 'ar_recompute' else 'tile_len'}"
        )
    if tiling.cores > chip.vector_cores:
        raise ValueError(
            f"tiling.cores must be at most the {chip.name}'s {chip.vector_cores}; "
            f"got {tiling.cores}"
        )


def _check_choices(tiling: Tiling) -> None:
    name, size, r = tiling.template, tiling.bin_size, tiling.r
    if tiling.tile_len % tiling.tile_step:
        raise ValueError(
            f"tile_len of {name} must be a multiple of {tiling.tile_step}; got {tiling.tile_len}"
        )
    if not TEMPLATES[name].binned and size != r:
        raise ValueError(f"bin_size of {name}, which has no bins, must be R = {r}; got {size}")
    if name == "ar_recompute" and tiling.tile_len != 1:
        raise ValueError(f"tile_len of {name} must be 1; got {tiling.tile_len}")
    if name == "ar_recompute" and size != r and (size > r or size % AR_BIN_STEP):
        raise ValueError(
            f"bin_size of {name} must be R = {r} or a smaller multiple of {AR_BIN_STEP}; got {size}"
        )


def _chip(chip: Chip | str | None) -> Chip:
    return get_chip(DEFAULT_CHIP if chip is None else chip)


def _check_problem(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a softmax_jax.Problem; got {problem!r}")
    if 0 in problem.shape:
        raise ValueError(f"shape must have no size of 0 to be tiled; got {problem.shape}")
    if len(problem.shape) > MAX_RANK:
        raise ValueError(
            f"shape may have at most {MAX_RANK} axes to be tiled; got {len(problem.shape)}: "
            f"reshape to {problem.sizes}"
        )


def _candidates(problem: Problem, chip: Chip) -> list[str]:
    """The templates that the vendor tries, in its order."""
    if chip.family != "950":
        return ["ara_recompute"]
    a1, _, a0 = _sizes(problem, by_rows=False)
    is_last = problem.axis >= len(problem.shape) - 1
    names = ["ara_full_load", "ara_recompute"]
    if a0 == 1 and (is_last or not problem.batch_invariant):
        names = ["ar_full_load", "ar_recompute", *names]
    # The one rule that reads the number of rows, and so lets the batch change a row's bits.
    mid_sized = 5 * chip.vector_cores <= a1 <= 160 * chip.vector_cores
    if a0 == 1 and not mid_sized and not problem.batch_invariant:
        names = ["ar_small_r", *names]
    return names


def _sizes(problem: Problem, *, by_rows: bool) -> tuple[int, int, int]:
    a1, r, a0 = problem.sizes
    if r > 1:
        return a1, r, a0
    return (a1 * a0, 1, 1) if by_rows else (1, 1, a1 * a0)


def _narrowest(problem: Problem, name: str) -> Tiling:
    """The smallest of the vendor's tilings for a template, on one core."""
    template, x_bytes = TEMPLATES[name], problem.x_dtype.itemsize
    a1, r, a0 = _sizes(problem, by_rows=template.by_rows)
    bin_size = {
        "ara_recompute": MAX_BIN,
        "ara_online": min(MAX_BIN, r),
        "ar_recompute": min(AR_BIN_STEP, r),
    }.get(name, r)
    tile_len = template.tile_step(x_bytes)
    return Tiling(name, tile_len, bin_size, 1, a1, r, a0, x_bytes, problem.y_dtype.itemsize)


def _needed_bytes(tiling: Tiling) -> int:
    return tiling.ub_bytes + TEMPLATES[tiling.template].reserved_bytes


def _obstacle(problem: Problem, name: str, chip: Chip | None) -> str:
    """Why no tiling of a template holds the problem, or "" if one does."""
    template, tiling = TEMPLATES[name], _narrowest(problem, name)
    if template.by_rows and tiling.a0 > 1:
        return (
            f"template {name} needs the last axis; got axis {problem.axis} of {problem.shape}: "
            f"use an ara_ template"
        )
    other = "ar_recompute" if template.by_rows else "ara_recompute"
    if chip is not None and (needed := _needed_bytes(tiling)) > chip.ub_bytes:
        return (
            f"template {name} needs {needed} bytes of UB for R = {tiling.r} in {problem.dtype} and "
            f"the {chip.name} has {chip.ub_bytes}; use "
            f"{'a chip with a larger UB' if template.binned else other}"
        )
    if template.max_r is not None and tiling.r > template.max_r:
        return f"template {name} takes R up to {template.max_r}; got {tiling.r}: use {other}"
    return ""


def _widest(narrowest: Tiling, chip: Chip) -> Tiling:
    """Grows a tiling as far as the vendor does, and deals its work to the cores."""
    name, cores, step = narrowest.template, chip.vector_cores, narrowest.tile_step
    if name == "ar_recompute":
        per_value = 3 * narrowest.x_bytes + 2 * narrowest.y_bytes + 4
        room = narrowest.bin_size + (chip.ub_bytes - narrowest.ub_bytes) // per_value
        bin_size = min(narrowest.r, max(room - room % AR_BIN_STEP, narrowest.bin_size))
        tiling = dataclasses.replace(narrowest, bin_size=bin_size, cores=cores)
    else:
        fit = (chip.ub_bytes - TEMPLATES[name].reserved_bytes) // narrowest.ub_bytes
        steps = min(fit, narrowest.tiles_across)
        if name != "ar_small_r":  # the others narrow the tile until every core has work
            steps = min(steps, ceil_div(narrowest.work_items, cores))
        tiling = dataclasses.replace(narrowest, tile_len=steps * step, cores=cores)
    return dataclasses.replace(tiling, cores=tiling.block_dim)
