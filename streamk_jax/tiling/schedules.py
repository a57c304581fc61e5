"""`Schedule`: which core sums which part of which tile, in what order, and into which slot."""

import dataclasses
import functools
import itertools
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int
from numpy.typing import NDArray

from npu_model.arguments import ceil_div, round_up, whole_number
from streamk_jax.definition import MAX_SIZE
from streamk_jax.tiling.schedulers import Item, Scheduler, chunks_of, item_of, sweeps_of
from streamk_jax.tiling.tiles import Tiling, as_tiling

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LISTED_ITEMS = 2**22


class Reduction(NamedTuple):
    """Rows of a split tile that one vector core sums, casts and writes.

    Attributes:
        vector_core: Its number on the chip.
        partials: The tile's items, in summing order.
        first_row: The first of its rows, counted within the tile.
        rows: How many it has; at least one.
    """

    vector_core: int
    partials: tuple[Item[int], ...]
    first_row: int
    rows: int


@dataclasses.dataclass(frozen=True, repr=False)
class Schedule(Scheduler):
    """The work of one call. Make one with `schedule`. It is hashable, so it can be static.

    A tile's items are neighbours in `items`, in summing order. Lists are built on first use.

    Attributes:
        m: Rows of the result.
        n: Its columns.
        k: The length of each sum.
        batches: The number of products.
        tiling: What it was made from.
    """

    def __repr__(self) -> str:
        return (
            f"<Schedule {self.tiling.scheduler}: {self.item_count} items for {self.tiles} tiles "
            f"on {self.tiling.cores} cores>"
        )

    def item_at(self, index: Int[ArrayLike, "..."]) -> Item[Array]:
        """`items[index]` as int32 arrays, for use under jit and vmap and in your own kernels.

        An index out of range, such as the -1 that pads `running_order`, gives an item with no
        work: its rows, cols and k_len are 0.

        Example:
            >>> plan = schedule(48, 16, 32, tiling=Tiling(2, 16, 16, 16, 16, 16))
            >>> jax.vmap(plan.item_at)(jnp.arange(5)).k_len.tolist()
            [32, 32, 16, 16, 0]
        """
        given = jnp.asarray(index)
        if not jnp.issubdtype(given.dtype, jnp.integer):
            raise TypeError(f"index must hold integers; got {given.dtype}")
        found: Item[Array] = self._item_at(given.astype(jnp.int32))
        return found

    @functools.partial(jax.jit, static_argnums=0)
    def _item_at(self, at: Array) -> Item[Array]:
        zero, valid = jnp.zeros_like(at), (at >= 0) & (at < self.item_count)
        idle = Item(*[zero] * len(Item._fields))._replace(is_sk=zero > 0, slot=zero - 1)
        if not self.item_count:
            return idle
        found = item_of(self, jnp.where(valid, at, 0), jnp)
        return Item(*(jnp.where(valid, *pair) for pair in zip(found, idle, strict=True)))

    @functools.cached_property
    def table(self) -> Item[NDArray[Any]]:
        """All items, as one NumPy array for each field."""
        if self.item_count > MAX_LISTED_ITEMS:
            raise ValueError(
                f"the tiling makes {self.item_count:,} items and at most {MAX_LISTED_ITEMS:,} "
                "can be listed; use larger tiles"
            )
        index: NDArray[Any] = np.arange(self.item_count)
        if len(index):
            return item_of(self, index, np)
        return Item(*[index] * len(Item._fields))._replace(is_sk=index > 0)

    @functools.cached_property
    def items(self) -> tuple[Item[int], ...]:
        """All items, in the vendor's index order."""
        return tuple(map(Item._make, zip(*(x.tolist() for x in self.table), strict=True)))

    @functools.cached_property
    def running_order(self) -> NDArray[np.int32]:
        """[cores, turns]: the indices of each core's items as it runs them, padded with -1."""
        turns: list[list[int]] = [[] for _ in range(self.tiling.cores)]
        for index, core in enumerate(self.table.core.tolist()):
            turns[core].append(index)
        order = np.full((len(turns), max(map(len, turns))), -1, np.int32)
        for row, own in zip(order, turns, strict=True):
            whole = [index for index in own if index < self.whole_tiles]
            # Split work comes before a whole tile, so that the reduction overlaps that tile.
            before = 0 if self.tiling.scheduler == "two_tile" else max(len(whole) - 1, 0)
            row[: len(own)] = whole[:before] + own[len(whole) :] + whole[before:]
        order.flags.writeable = False
        return order

    @functools.cached_property
    def by_core(self) -> tuple[tuple[Item[int], ...], ...]:
        """Each core's items, in running order."""
        order = self.running_order.tolist()
        return tuple(tuple(self.items[index] for index in row if index >= 0) for row in order)

    @functools.cached_property
    def split_tiles(self) -> tuple[tuple[Item[int], ...], ...]:
        """For each tile that goes through the workspace, its items in summing order."""
        partials = (item for item in self.items[self.whole_tiles :] if item.is_sk)
        by_tile = itertools.groupby(partials, lambda item: (item.batch_index, item.mi, item.ni))
        return tuple(tuple(items) for _, items in by_tile)

    @property
    def workspace_floats(self) -> int:
        """The size of the workspace. Slot s starts at `s * slot_floats`."""
        return (int(self.table.slot.max(initial=-1)) + 1) * self.slot_floats

    def reductions(self, *, vectors_per_core: int = 2) -> list[Reduction]:
        """Shares each split tile's rows among the vector cores of the cores that computed it."""
        pieces = []
        for partials in self.split_tiles:
            cores = dict.fromkeys(item.core for item in partials)
            workers = [c * vectors_per_core + v for c in cores for v in range(vectors_per_core)]
            rows, pitch = partials[0].rows, partials[0].pitch
            each = round_up(ceil_div(rows, len(workers)), ceil_div(32, pitch))
            for worker, first in zip(workers, range(0, rows, each), strict=False):
                pieces.append(Reduction(worker, partials, first, min(each, rows - first)))
        return pieces

    def summation_order(self, row: int, column: int, *, batch_index: int = 0) -> str:
        """How one value of the result is summed: a line for each partial, in the order of adding.

        Each pair of brackets is one fp32 accumulator, with its ranges of k as it walks them.

        Example:
            >>> plan = schedule(48, 16, 32, tiling=Tiling(2, 16, 16, 16, 16, 16))
            >>> print(plan.summation_order(40, 0))
            core 0: [0:16]
            core 1: [16:32]
        """
        tiling, items = self.tiling, self.table
        mi = whole_number("row", row, least=0, most=self.m - 1) // tiling.base_m
        ni = whole_number("column", column, least=0, most=self.n - 1) // tiling.base_n
        whole_number("batch_index", batch_index, least=0, most=self.batches - 1)
        own = (items.batch_index == batch_index) & (items.mi == mi) & (items.ni == ni)
        lines = []
        for item in (self.items[index] for index in np.flatnonzero(own)):
            walks = (sweeps_of(chunk, item.core, tiling) for chunk in chunks_of(item, tiling))
            sums = (", ".join(f"{at}:{at + length}" for at, length in walk) for walk in walks)
            lines.append(f"core {item.core}: " + " + ".join(f"[{ranges}]" for ranges in sums))
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws which core does which tile and K range, and saves that if given a file name."""
        from npu_model.plots import save_figure  # matplotlib is slow to import
        from streamk_jax.tiling.plot import draw

        figure = draw(self, self.items, self.by_core)
        if path is not None:
            save_figure(lambda: figure, path)
        return figure


def schedule(m: int, n: int, k: int, *, tiling: Tiling, batch: int | None = None) -> Schedule:
    """Deals the tiles of a product, and the K ranges of those that are split, to the cores.

    With T tiles on C cores, "stream_k" runs `T - T % C` tiles whole and cuts each of the other
    `R = T % C` into `S = ceil(k / single_core_k)` slices. The vendor's formulas lose or repeat
    work unless `R >= 1` and `R * S <= C`. Here `R = 0` is data-parallel and `R * S > C` raises.

    Args:
        m: Rows of the result.
        n: Columns of the result.
        k: The length of each sum. With 0, every tile is one item that sums nothing.
        tiling: The tile sizes, the cores and the scheduler.
        batch: The number of products. Their tiles are scheduled as one list.

    Returns:
        A schedule that covers each tile and k exactly once, with a slot for each partial.

    Raises:
        ValueError: If work would be lost, or a tile would overrun its slot.

    Example:
        >>> plan = schedule(48, 16, 32, tiling=Tiling(2, 16, 16, 16, 16, 16))
        >>> [(item.mi, item.k_start, item.k_len) for item in plan.by_core[1]]
        [(2, 16, 16), (1, 0, 32)]
    """
    sizes = {"m": m, "n": n, "k": k, "batch": 1 if batch is None else batch}
    m, n, k, batch = (whole_number(name, x, least=0, most=MAX_SIZE) for name, x in sizes.items())
    plan = Schedule(m, n, k, batch, as_tiling(tiling))
    if tiling.scheduler == "stream_k" and plan.tail_tiles:
        _check_last_round(plan)
    if plan.item_count > MAX_SIZE:
        raise ValueError(f"the tiling makes {plan.item_count:,} items; the limit is {MAX_SIZE:,}")
    return plan


def _check_last_round(plan: Schedule) -> None:
    tiling, tiles = plan.tiling, plan.tail_tiles
    if tiles * plan.slices > tiling.cores:
        raise ValueError(
            f"tiling.single_core_k must be at least {ceil_div(plan.k, tiling.cores // tiles)}; "
            f"got {tiling.single_core_k}, which cuts the last {tiles} tile(s) into {plan.slices} "
            f"slices each, more than one round of {tiling.cores} cores can run"
        )
    tail = item_of(plan, np.arange(plan.whole_tiles, plan.item_count), np)
    if (floats := int((tail.rows * tail.pitch).max())) > plan.slot_floats:
        raise ValueError(
            f"a split tile must fit a workspace slot of {plan.slot_floats} floats; base_m="
            f"{tiling.base_m} with base_n={tiling.base_n} needs {floats}: lower one of them"
        )
