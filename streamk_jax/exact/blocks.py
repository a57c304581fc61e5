"""Turns a schedule into blocks of the result, and the ranges that the K split's loops run over.

The loops nest: blocks of the result, a block's items, an item's chunks, and a chunk's slabs. A
slab is a range of k, no longer than one fixed depth, that one `matmul_add` sums. Since all of this
is data, the compiled code is the same for any number of tiles.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from npu_model.arguments import ceil_div, round_up
from streamk_jax.definition import batch_shape
from streamk_jax.tiling.schedulers import Item, Span, chunks_of, deals_panels, mmads_of, sweeps_of
from streamk_jax.tiling.schedules import Schedule
from streamk_jax.tiling.tiles import Tiling

Int32s = NDArray[np.int32]
# An item's chunks, each as the ranges of k whose steps count from their own start.
Walk = tuple[tuple[Span, ...], ...]

# An ordered sum passes over its accumulator at every step, so that must stay in cache.
ORDERED_BLOCK_SIDE = 256
ORDERED_SLAB_DEPTH = 256
# What starting a slab costs, in values of k.
SLAB_OVERHEAD = 24


class Walks(NamedTuple):
    """Block i has items `items[i, 0]` up to `items[i, 1]`; `chunks` and `slabs` nest likewise.

    Blocks that sum alike share their rows of the inner tables.
    """

    block: tuple[int, int]
    depth: int
    items: Int32s
    chunks: Int32s
    slabs: Int32s
    spans: Int32s  # each slab's first k and length


class Range(NamedTuple):
    """A traced range of indices, with every length that it can have."""

    first: Any
    stop: Any
    lengths: frozenset[int]

    def fold(self, body: Callable[[Array, Array], Array], start: Array) -> Array:
        """`start`, passed through `body(index, value)` for each index in turn."""
        if self.lengths <= {0}:
            return start
        if self.lengths == {1}:
            return body(self.first, start)
        result: Array = lax.fori_loop(self.first, self.stop, body, start)
        return result


@dataclasses.dataclass(frozen=True)
class Block:
    """A tile of the result, or a part of the result whose tiles are all summed alike."""

    walks: Walks
    a: Array  # padded, with one batch axis
    b: Array
    padded_bias: Array
    index: Array
    corner: Array  # its matrix and first row in `a`, and its matrix and first column in `b`

    @property
    def shape(self) -> tuple[int, int]:
        return self.walks.block

    @property
    def items(self) -> Range:
        return _range(self.walks.items, self.index)

    def chunks(self, item: Array) -> Range:
        return _range(self.walks.chunks, item)

    def slabs(self, chunk: Array) -> Range:
        return _range(self.walks.slabs, chunk)

    @property
    def bias(self) -> Array:
        own = lax.dynamic_slice(self.padded_bias, (self.corner[3],), self.shape[1:])
        return jnp.broadcast_to(own[None], self.shape)

    def operands(self, slab: Array) -> tuple[Array, Array]:
        """The block's rows of A and its columns of B, over one slab's range of k."""
        (rows, cols), (from_a, row, from_b, col), depth = self.shape, self.corner, self.walks.depth
        start, length = jnp.asarray(self.walks.spans)[slab]
        at = jnp.minimum(start, self.a.shape[-1] - depth)
        left = lax.dynamic_slice(self.a, (from_a, row, at), (1, rows, depth))[0]
        right = lax.dynamic_slice(self.b, (from_b, at, col), (1, depth, cols))[0]
        if (self.walks.spans[:, 1] == depth).all():
            return left, right
        # Both sides are masked, since 0 times an infinity outside the slab would be NaN.
        k = at - start + jnp.arange(depth, dtype=jnp.int32)
        inside = (k >= 0) & (k < length)
        return jnp.where(inside[None], left, 0), jnp.where(inside[:, None], right, 0)


def _range(table: Int32s, row: Array) -> Range:
    first, stop = jnp.asarray(table)[row]
    return Range(first, stop, frozenset((table[:, 1] - table[:, 0]).tolist()))


def map_blocks(
    function: Callable[[Block], Array],
    plan: Schedule,
    step: int | None,
    arrays: tuple[Array, Array, Array],
) -> Array:
    """Joins each block's `function(block)`, which is [S, rows, cols], into [S, ..., M, N].

    Args:
        function: S is the same for every block.
        plan: It must have at least one tile.
        step: The cube's depth; None if the order of a product's sum is free.
        arrays: A, B and the bias.
    """
    (a, b, bias), walks = arrays, _walks_of(plan, step)
    leading, (rows, cols) = batch_shape(a, b), walks.block
    # A slice that is clamped at the end of K would shift the cube's steps.
    last_start = 0 if step is None else int(walks.spans[:, 0].max(initial=0))
    m, n, k = round_up(plan.m, rows), round_up(plan.n, cols), max(plan.k, last_start + walks.depth)
    (a, from_a), (b, from_b) = stacked(a, leading, m, k), stacked(b, leading, k, n)
    bias = jnp.pad(bias, (0, n - plan.n))
    batch, mi, ni = np.indices((plan.batches, m // rows, n // cols), np.int32).reshape(3, -1)
    corners = np.stack([from_a[batch], mi * rows, from_b[batch], ni * cols], axis=1)

    def run(index: Any) -> Array:
        return function(Block(walks, a, b, bias, index, jnp.asarray(corners)[index]))

    indices = jnp.arange(len(corners), dtype=jnp.int32)
    blocks = lax.map(run, indices) if len(corners) > 1 else run(np.int32(0))
    grid = blocks.reshape(plan.batches, m // rows, n // cols, -1, rows, cols)
    joined = grid.transpose(3, 0, 1, 4, 2, 5).reshape(-1, *leading, m, n)
    return joined[..., : plan.m, : plan.n]


def stacked(x: Array, leading: tuple[int, ...], rows: int, cols: int) -> tuple[Array, Int32s]:
    """`x` padded, with one batch axis, and which of its matrices each product reads."""
    count = int(np.prod(x.shape[:-2]))
    which = np.broadcast_to(np.arange(count, dtype=np.int32).reshape(x.shape[:-2]), leading)
    padding = (0, 0), (0, rows - x.shape[-2]), (0, cols - x.shape[-1])
    return jnp.pad(x.reshape(count, *x.shape[-2:]), padding), which.ravel()


@functools.lru_cache(maxsize=32)
def _walks_of(plan: Schedule, step: int | None) -> Walks:
    plan = _coarsened(plan, step)
    by_block: dict[tuple[int, int, int], list[Walk]] = collections.defaultdict(list)
    known: dict[tuple[int, int, int], Walk] = {}
    for item in plan.items:
        key = item.k_start, item.k_len, item.core * plan.tiling.shuffle_k
        if key not in known:
            known[key] = _walk(plan.tiling, item, step)
        by_block[item.batch_index, item.mi, item.ni].append(known[key])
    blocks = [tuple(by_block[place]) for place in sorted(by_block)]
    lengths = collections.Counter(
        span.length for block in blocks for walk in block for chunk in walk for span in chunk
    )
    depth = _slab_depth(lengths, step)
    distinct = {block: index for index, block in enumerate(dict.fromkeys(blocks))}
    items = [walk for block in distinct for walk in block]
    chunks = [[s for span in chunk for s in span.cut(depth)] for walk in items for chunk in walk]
    return Walks(
        block=(min(plan.tiling.base_m, plan.m), min(plan.tiling.base_n, plan.n)),
        depth=depth,
        items=_ranges(list(distinct))[[distinct[block] for block in blocks]],
        chunks=_ranges(items),
        slabs=_ranges(chunks),
        spans=np.array([slab for chunk in chunks for slab in chunk], np.int32).reshape(-1, 2),
    )


def _coarsened(plan: Schedule, step: int | None) -> Schedule:
    """Where every tile sums alike, the same sums in the blocks that a CPU runs fastest."""
    tiling = dataclasses.replace(plan.tiling, shuffle_k=plan.tiling.shuffle_k and step is not None)
    sliced = plan.tail_tiles > 0 and (deals_panels(plan.tiling) or plan.slices > 1)
    if not tiling.shuffle_k and not (sliced and (plan.whole_tiles or deals_panels(plan.tiling))):
        rows, cols = (
            size if step is None else ceil_div(size, ceil_div(size, ORDERED_BLOCK_SIDE))
            for size in (plan.m, plan.n)
        )
        scheduler = "fixed_split_k" if sliced else "data_parallel"
        tiling = dataclasses.replace(tiling, base_m=rows, base_n=cols, scheduler=scheduler)
    return dataclasses.replace(plan, tiling=tiling)


def _walk(tiling: Tiling, item: Item[int], step: int | None) -> Walk:
    # Mmads that end on whole steps sum as one long Mmad does.
    joined = step is None or tiling.base_k % step == tiling.k_l1 % step == 0
    ranges = sweeps_of if joined else mmads_of
    return tuple(tuple(ranges(chunk, item.core, tiling)) for chunk in chunks_of(item, tiling))


def _slab_depth(lengths: Mapping[int, int], step: int | None) -> int:
    """The depth that wastes least on padding and on starting slabs, given the ranges' lengths."""
    if step is None:
        depths = {*lengths, ORDERED_SLAB_DEPTH}
    else:
        even = (ceil_div(x, ceil_div(x, ORDERED_SLAB_DEPTH)) for x in lengths if x)
        depths = {step, *(round_up(x, step) for x in even)}

    def cost(depth: int) -> int:
        return (depth + SLAB_OVERHEAD) * sum(n * ceil_div(x, depth) for x, n in lengths.items())

    return min(sorted(depths - {0}), key=cost)


def _ranges(groups: Sequence[Sized]) -> Int32s:
    """Where each group starts and stops when they are laid end to end."""
    edges = np.cumsum([0, *map(len, groups)], dtype=np.int32)
    return np.stack([edges[:-1], edges[1:]], axis=1)
