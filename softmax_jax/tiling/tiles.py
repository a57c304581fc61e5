"""The six templates, and `Tiling`: one way to cut a problem, with the sizes that follow."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from npu_model.arguments import ceil_div, one_of, round_up, whole_number
from npu_model.isa.types import BLOCK_BYTES, REPEAT_BYTES

LANES = REPEAT_BYTES // 4  # fp32 values in a vector register
MAX_BIN = 128
GROUP = 8  # rows that the ARA templates add in one step
LIBRARY_GROUP = 16  # registers that the toolkit's ReduceSum adds in one step


class Template(NamedTuple):
    """What sets one template apart on the host.

    Attributes:
        key: The vendor's tiling key.
        by_rows: Whether the axis must be contiguous (AR), or may have columns after it (ARA).
        binned: Whether R is read in bins, so that any R fits.
        step_bytes: In an ARA template, a tile's row of x is a multiple of this.
        step_rows: In an AR template, a tile's rows are a multiple of this.
        max_r: A limit on R other than UB's.
        reserved_bytes: UB that the host leaves unused.
    """

    key: int | None
    by_rows: bool
    binned: bool
    step_bytes: int = BLOCK_BYTES
    step_rows: int = 1
    max_r: int | None = None
    reserved_bytes: int = 0

    def tile_step(self, x_bytes: int) -> int:
        return self.step_rows if self.by_rows else self.step_bytes // x_bytes


TEMPLATES: Mapping[str, Template] = MappingProxyType(
    {
        "ara_recompute": Template(20000, by_rows=False, binned=True),
        "ara_full_load": Template(10000, by_rows=False, binned=False, step_bytes=4 * LANES),
        "ara_online": Template(None, by_rows=False, binned=True),
        "ar_recompute": Template(2000, by_rows=True, binned=True),
        "ar_full_load": Template(
            1000, by_rows=True, binned=False, max_r=16384, reserved_bytes=1024
        ),
        "ar_small_r": Template(500, by_rows=True, binned=False, step_rows=LANES, max_r=16),
    }
)


def power_of_two_below(n: int) -> int:
    """The vendor's FindNearestPower2: the largest power of two strictly below `n`, or 0."""
    return 1 << ((n - 1).bit_length() - 1) if n > 1 else 0


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How the kernel cuts one problem. Only `template` and `bin_size` decide the bits.

    Get one from `default_tiling`, and change its first four fields with `dataclasses.replace`.

    Attributes:
        template: One of the six that `softmax` lists.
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
        return _vendor_fields(self)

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
    tree = {"cache": tiling.cache_slots * row, "temp": row, "group_sums": GROUP * row}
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


def _vendor_fields(tiling: Tiling) -> dict[str, int]:
    """Each template's tiling record, with the vendor's field names in the vendor's order."""
    return {
        "ara_recompute": _ara_recompute,
        "ara_full_load": _ara_full_load,
        "ara_online": _ara_online,
        "ar_recompute": _ar_recompute,
        "ar_full_load": _ar_full_load,
        "ar_small_r": _ar_small_r,
    }[tiling.template](tiling)


def _ara_totals(t: Tiling) -> dict[str, int]:
    return {
        "totalRLen": t.r,
        "totalA0Len": t.a0,
        "totalTiles": t.work_items,
        "tilesPerCore": t.items_per_core,
        "usedCoreNums": t.block_dim,
    }


def _tile_widths(t: Tiling) -> dict[str, int]:
    return {"tileA0Len": t.tile_len, "tileA0Tail": t.tile_tail}


def _ara_recompute(t: Tiling) -> dict[str, int]:
    return {
        **_ara_totals(t),
        "tileA0Outer": t.tiles_across,
        **_tile_widths(t),
        "binAddRFactor": t.bin_size,
        "binAddRLoop": t.r // t.bin_size,
        "binAddRTotalLoop": t.bins,
        "binAddRTail": t.bin_tail,
        "binAddBasicBlockLoop": t.main_bins,
        "binAddMainFoldCount": t.r // t.bin_size - t.main_bins,
        "binAddCacheBufferCount": t.cache_slots,
        "binAddResultCacheID": t.cache_slots - 1,
    }


def _ara_online(t: Tiling) -> dict[str, int]:
    return {
        **_ara_totals(t),
        "tileA0Outer": t.tiles_across,
        **_tile_widths(t),
        "rChunkFactor": t.bin_size,
        "rChunkTotalLoop": t.bins,
        "rChunkTail": t.bin_tail,
    }


def _ara_full_load(t: Tiling) -> dict[str, int]:
    return {
        "totalA1Len": t.a1,
        **_ara_totals(t),
        "a1Outer": t.a1,
        "tileA1Len": 1,
        "tileA1Tail": t.a1,
        "a0Outer": t.tiles_across,
        **_tile_widths(t),
        **(_full_load_tree(t.r, t.tile_len) if t.r > GROUP else {}),
    }


def _full_load_tree(r: int, width: int) -> dict[str, int]:
    """Loop counts, and offsets in elements, for folding the rows past a power of two."""
    main = power_of_two_below(r)
    levels = (main // GROUP).bit_length() - 1
    folded_groups = ceil_div(r - main, GROUP)
    last_group = GROUP * (folded_groups - 1)
    return {
        "binaryAddK": levels // 2,
        "binaryAddLast": levels % 2,
        "binaryAddInnerLoop": main // GROUP,
        "remainderLoopCount": folded_groups,
        "quotientLoopCount": main // GROUP - folded_groups,
        "remainderTailCount": r - main - last_group,
        "remainderOffset": main * width,
        "baseLineOffset": GROUP * width,
        "validNumInXUb": r * width,
        "quotientTailOffset": last_group * width,
        "remainderTailOffset": (main + last_group) * width,
        # A row past the end points at row R, which the kernel fills with zeros.
        **{f"remainderTailOffset{i}": min(main + last_group + i, r) * width for i in range(GROUP)},
    }


def _ar_recompute(t: Tiling) -> dict[str, int]:
    return {
        "a": t.a1,
        "r": t.r,
        "ubFactor": t.bin_size,
        "ubFactorTail": t.r % t.bin_size,
        "aBlockFactor": t.items_per_core,
        "aLoopCountCeil": t.bins,
        "basicBlockLoop": t.main_bins,
        "mainFoldCount": t.r // t.bin_size - t.main_bins,
    }


def _ar_full_load(t: Tiling) -> dict[str, int]:
    return {
        "a": t.a1,
        "r": t.r,
        "rAligned": t.r_aligned,
        "ubFactor": t.tile_len,
        "aBlockFactor": t.items_per_core,
        "rLoopCount": ceil_div(t.r_aligned, LANES),
        "binaryTmpSize": t.buffer_bytes["register_sums"],
    }


def _ar_small_r(t: Tiling) -> dict[str, int]:
    return {
        "totalA0Len": t.a1,
        "totalRLen": t.r,
        "totalTiles": t.work_items,
        "tilesPerCore": t.items_per_core,
        **_tile_widths(t),
        "rTileBase": BLOCK_BYTES // t.y_bytes,
        "rAligned": t.r_aligned,
    }
