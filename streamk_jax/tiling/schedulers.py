"""Each scheduler's map from an item's index to its work, and how a core walks an item's K.

The formulas take `xp`, NumPy or jax.numpy, so the host's tables and a kernel's own lookups
cannot differ. Tiles are numbered in scan order, one batch after another.
"""

import dataclasses
import functools
from typing import Any, Generic, NamedTuple, TypeVar

from npu_model.arguments import ceil_div
from streamk_jax.tiling.tiles import Tiling

# An int, or an array of them from NumPy or JAX.
T = TypeVar("T")

NO_SLOT = -1
VENDOR_SLOT_FLOATS = 65536
CHUNK = 1024


class Item(NamedTuple, Generic[T]):
    """One tile's share of K, on one core.

    Attributes:
        is_sk: Whether the result is a partial sum, which goes to the workspace in fp32.
        mi: The tile's row among the tiles.
        ni: Its column.
        k_index: The item's place in its tile's sum. Item 0 starts from the bias.
        rows: The tile's real height.
        cols: Its real width.
        k_len: How many values of k the item sums.
        batch_index: Which product of the batch.
        row_start: The tile's first row in the result.
        col_start: Its first column.
        k_start: The item's first k.
        core: The cube core that runs it.
        slot: Its workspace slot, or -1.
        pitch: Floats from one row of that slot to the next, or 0.
    """

    is_sk: T
    mi: T
    ni: T
    k_index: T
    rows: T
    cols: T
    k_len: T
    batch_index: T
    row_start: T
    col_start: T
    k_start: T
    core: T
    slot: T
    pitch: T


class Share(NamedTuple, Generic[T]):
    """The part of an item that its scheduler decides."""

    tile: T
    k_index: T
    k_start: T
    k_len: T
    core: T
    slot: T


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """Whole tiles, dealt to the cores in turn, then the items of the tiles that are split."""

    m: int
    n: int
    k: int
    batches: int
    tiling: Tiling

    @property
    def grid(self) -> tuple[int, int]:
        """Tiles down and across one result."""
        return ceil_div(self.m, self.tiling.base_m), ceil_div(self.n, self.tiling.base_n)

    @property
    def tiles(self) -> int:
        """How many tiles all results have together."""
        return self.batches * self.grid[0] * self.grid[1]

    @property
    def slices(self) -> int:
        """How many slices of `single_core_k` cover K."""
        return ceil_div(self.k, self.tiling.single_core_k)

    @property
    def tail_tiles(self) -> int:
        """How many tiles, the last in scan order, are not simply dealt out whole."""
        name, cores = self.tiling.scheduler, self.tiling.cores
        last_round = self.tiles % cores
        if name == "data_parallel" or not self.k:
            return 0
        if name == "fixed_split_k":
            return self.tiles if self.slices > 1 else 0
        if name == "two_tile" and last_round:
            return min(self.tiles, last_round + cores)
        # With no last round the vendor's formulas lose tiles. This is then data-parallel.
        return last_round

    @property
    def whole_tiles(self) -> int:
        """How many tiles, the first in scan order, are each one item."""
        return self.tiles - self.tail_tiles

    @property
    def item_count(self) -> int:
        """The length of `items`, found without listing them."""
        tail = (
            len(self._dealt_panels) if deals_panels(self.tiling) else self.tail_tiles * self.slices
        )
        return self.whole_tiles + tail

    @property
    def slot_floats(self) -> int:
        """The size of one slot of the workspace."""
        if self.tiling.scheduler == "stream_k":
            return VENDOR_SLOT_FLOATS
        return self.tiling.base_m * self.tiling.base_n

    @functools.cached_property
    def _dealt_panels(self) -> list[Share[int]]:
        """The tail's panels in even runs, one for each core, cut where a run crosses a tile."""
        panel, cores = self.tiling.k_l1, self.tiling.cores
        in_tile = ceil_div(self.k, panel)
        each, spare = divmod(self.tail_tiles * in_tile, cores)
        shares: list[Share[int]] = []
        at = 0
        for core in range(cores):
            stop, slot = at + each + (core < spare), 2 * core
            while at < stop:
                tile, first = divmod(at, in_tile)
                count = min(stop - at, in_tile - first)
                # CATLASS sends a tile through the workspace even when one core has all of it.
                is_sk = count < in_tile or self.tiling.scheduler == "catlass"
                k_index, k_start = shares[-1].k_index + 1 if first else 0, first * panel
                k_len = min(count * panel, self.k - k_start)
                where = slot if is_sk else NO_SLOT
                shares.append(Share(self.whole_tiles + tile, k_index, k_start, k_len, core, where))
                at, slot = at + count, slot + is_sk
        return shares


def deals_panels(tiling: Tiling) -> bool:
    """Whether split tiles are shared out by panels, rather than cut into equal slices."""
    return tiling.scheduler in ("catlass", "two_tile")


def item_of(plan: Scheduler, index: Any, xp: Any) -> Item[Any]:
    """The items at an array of valid indices."""
    tiling, (down, across) = plan.tiling, plan.grid
    share = _share(plan, index, xp)
    scan = _swizzle if tiling.scheduler == "catlass" else _z_scan
    mi, ni = scan(share.tile % (down * across), down, across, xp)
    row_start, col_start = mi * tiling.base_m, ni * tiling.base_n
    cols = xp.minimum(plan.n - col_start, tiling.base_n)
    if tiling.scheduler == "stream_k":
        pitch = (cols + 31) // 32 * 32 if tiling.pad32 else cols
    else:
        pitch = xp.full_like(cols, tiling.base_n)
    return Item(
        is_sk=share.slot != NO_SLOT,
        mi=mi,
        ni=ni,
        k_index=share.k_index,
        rows=xp.minimum(plan.m - row_start, tiling.base_m),
        cols=cols,
        k_len=share.k_len,
        batch_index=share.tile // (down * across),
        row_start=row_start,
        col_start=col_start,
        k_start=share.k_start,
        core=share.core,
        slot=share.slot,
        pitch=xp.where(share.slot != NO_SLOT, pitch, 0),
    )


def _share(plan: Scheduler, index: Any, xp: Any) -> Share[Any]:
    zero = xp.zeros_like(index)
    whole = Share(index, zero, zero, zero + plan.k, index % plan.tiling.cores, zero + NO_SLOT)
    if not plan.tail_tiles:
        return whole
    place = xp.maximum(index - plan.whole_tiles, 0)
    if deals_panels(plan.tiling):
        tail = Share(*xp.asarray(plan._dealt_panels, index.dtype).T[:, place])
    else:
        tile, k_index = plan.whole_tiles + place // plan.slices, place % plan.slices
        k_start = k_index * plan.tiling.single_core_k
        k_len = xp.minimum(plan.k - k_start, plan.tiling.single_core_k)
        tail = Share(tile, k_index, k_start, k_len, whole.core, place)
    is_whole = index < plan.whole_tiles
    return Share(*(xp.where(is_whole, *pair) for pair in zip(whole, tail, strict=True)))


def _z_scan(tile: Any, down: int, across: int, xp: Any) -> tuple[Any, Any]:
    """The 950's order: bands of 4 rows of tiles, the last of which takes the leftover rows."""
    height = min(4, down)
    return _in_bands(tile, down, across, height, down // height, xp)


def _swizzle(tile: Any, down: int, across: int, xp: Any) -> tuple[Any, Any]:
    """CATLASS's order: bands of 3, with the leftover rows in a short band of their own."""
    return _in_bands(tile, down, across, 3, ceil_div(down, 3), xp)


def _in_bands(
    tile: Any, down: int, across: int, height: int, bands: int, xp: Any
) -> tuple[Any, Any]:
    """Down each column of a band, then across. Odd bands run from right to left."""
    band = xp.minimum(tile // (height * across), bands - 1)
    own_height = xp.where(band < bands - 1, height, down - band * height)
    inside = tile - band * height * across
    column = inside // own_height
    return band * height + inside % own_height, xp.where(band % 2, across - 1 - column, column)


class Span(NamedTuple):
    """A range of k."""

    start: int
    length: int

    def cut(self, step: int) -> tuple["Span", ...]:
        """This range in pieces of `step`, the last of which may be short."""
        stop = self.start + self.length
        return tuple(Span(at, min(step, stop - at)) for at in range(self.start, stop, step))


def chunks_of(item: Item[int], tiling: Tiling) -> tuple[Span, ...]:
    """The item's K range by accumulator: one, or with `split_k` one for each 1024 values.

    The last takes the remainder. Their sums are added in order, in fp32.
    """
    count = max(item.k_len // CHUNK, 1) if tiling.split_k else 1
    last = Span(item.k_start + (count - 1) * CHUNK, item.k_len - (count - 1) * CHUNK)
    return (*Span(item.k_start, last.start - item.k_start).cut(CHUNK), last)


def sweeps_of(chunk: Span, core: int, tiling: Tiling) -> tuple[Span, ...]:
    """A chunk as the ranges that a core walks upwards: one, or with `shuffle_k` up to two."""
    turn = core % max(ceil_div(chunk.length, tiling.k_l1), 1) if tiling.shuffle_k else 0
    if not turn:
        return (chunk,)
    skipped = turn * tiling.k_l1
    return Span(chunk.start + skipped, chunk.length - skipped), Span(chunk.start, skipped)


def mmads_of(chunk: Span, core: int, tiling: Tiling) -> list[Span]:
    """The K range of each Mmad into one accumulator, in order."""
    panels = (p for sweep in sweeps_of(chunk, core, tiling) for p in sweep.cut(tiling.k_l1))
    return [step for panel in panels for step in panel.cut(tiling.base_k)]
