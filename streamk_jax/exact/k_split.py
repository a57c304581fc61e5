"""K-split accumulation: every fp32 sum of a schedule, in the kernel's order.

A tile's K is cut into ranges, one for each of its items:

    P[s] = A[:, K_s] @ B[K_s, :]         in a cube's accumulator; P[0] starts from the bias
    sum  = ((P[0] + P[1]) + P[2]) + ...  rounded at each addition

With `split_k`, an item's range is cut again into chunks, and P[s] is such a sum of their products.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from npu_model.numerics import Arithmetic
from npu_model.numerics.mmad import STEP_DEPTHS
from streamk_jax.definition import batch_shape
from streamk_jax.exact.blocks import Block, Range, map_blocks
from streamk_jax.tiling.schedules import Schedule


class Split(NamedTuple):
    """All that the sums depend on, other than the arrays and the arithmetic."""

    plan: Schedule
    operands: str  # what the cube multiplies, as `Arithmetic.matmul_add` names it


def k_split_sum(
    ar: Arithmetic, split: Split, a: Array, b: Array, bias: Array
) -> Float[Array, "... M N"]:
    """Each tile's partials, added in order. Each is added as soon as it is made."""

    def total(block: Block) -> Array:
        return _sum_in_order(ar, lambda s: _partial(ar, split, block, s), block.items, block.shape)

    return _for_each_block(total, 1, ar, split, a, b, bias)[0]


def _partial(ar: Arithmetic, split: Split, block: Block, item: Array) -> Array:
    chunks = block.chunks(item)

    def mmad(slab: Array, c: Array) -> Array:
        return ar.matmul_add(c, *block.operands(slab), operands=split.operands)

    def accumulator(chunk: Array) -> Array:
        is_first = (item == block.items.first) & (chunk == chunks.first)
        return block.slabs(chunk).fold(mmad, jnp.where(is_first, block.bias, 0))

    return _sum_in_order(ar, accumulator, chunks, block.shape)


def _sum_in_order(
    ar: Arithmetic, term: Callable[[Array], Array], indices: Range, shape: tuple[int, ...]
) -> Array:
    """`((term(first) + term(first + 1)) + term(first + 2)) + ...`."""
    if indices.lengths == {1}:
        return term(indices.first)
    # -0 is the one start that changes no first term.
    start = jnp.full(shape, -0.0, ar.dtype)
    return indices.fold(lambda i, total: ar.add(total, term(i)), start)


def partials_and_sum(
    ar: Arithmetic, split: Split, a: Array, b: Array, bias: Array
) -> Float[Array, "S+1 ... M N"]:
    """`k_split_sum` for a caller who reads the partials: all S of them, and then their sum.

    A tile with fewer than S has zeros after its last.
    """
    count = most_partials(split.plan)

    def stored(block: Block) -> Array:
        def store(item: Array, stack: Array) -> Array:
            return stack.at[item - block.items.first].set(_partial(ar, split, block, item))

        partials = block.items.fold(store, jnp.zeros((count, *block.shape), ar.dtype))
        return jnp.concatenate([partials, add_partials(ar, partials)[None]])

    return _for_each_block(stored, count + 1, ar, split, a, b, bias)


def add_partials(ar: Arithmetic, partials: Float[Array, "S ... M N"]) -> Float[Array, "... M N"]:
    """The sum of `k_split_sum`, from stored partials."""
    indices = Range(0, len(partials), frozenset({len(partials)}))
    return _sum_in_order(ar, lambda s: partials[s], indices, partials.shape[1:])


def most_partials(plan: Schedule) -> int:
    """S: the most items that any tile has."""
    return max(map(len, plan.split_tiles), default=1)


def _for_each_block(
    function: Callable[[Block], Array],
    count: int,
    ar: Arithmetic,
    split: Split,
    a: Array,
    b: Array,
    bias: Array,
) -> Array:
    """[count, ..., M, N], from `count` matrices of each block."""
    if not split.plan.tiles:
        return jnp.zeros((count, *batch_shape(a, b), split.plan.m, split.plan.n), ar.dtype)
    step = None if ar.mmad == "native" else STEP_DEPTHS[split.operands]
    return map_blocks(function, split.plan, step, (a, b, bias))
