"""The bin-fold tree, and the order in which each template sums one bin.

Arrays are [..., rows, columns], and rows are summed. An order adds them with the `add` that it is
handed. It uses only slices and additions, since `jnp.sum` promises no order, and it treats all bins
at once, since a loop over bins is slow.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_model.arguments import ceil_div, round_up
from npu_model.isa.types import BLOCK_BYTES
from npu_model.kernel.stages import Recorder
from npu_model.numerics import Arithmetic
from npu_model.numerics.unguarded import Add, summed
from softmax_jax.tiling.tiles import GROUP, LANES, LIBRARY_GROUP, power_of_two_below

Order = Callable[[Add, Array], Array]
"""Sums [..., rows, columns] to [..., columns]."""


def bin_fold_sum(
    x: Array,
    bin_size: int,
    order: Order,
    in_bins: Arithmetic,
    across_bins: Arithmetic,
    record: Recorder,
) -> Array:
    """The sum of every template but ARA Online. One without bins has a single bin.

    With B the largest power of two strictly below the number of bins:
    `p[i] = order(bin[i] + bin[B + i]);  sum = ((p[0] + p[1]) + (p[2] + p[3])) + ...`.

    The two arithmetics round alike, and differ only in the names of their sites.
    """
    with jax.named_scope("bin_sums"):
        sum_bins = functools.partial(_bin_sums, bin_size=bin_size, order=order)
        p = record("bin_sums", summed(in_bins, sum_bins, x))
    with jax.named_scope("sum"):
        # The kernel's UpdateCache counts in binary, and so pairs the bins' sums as neighbours.
        return record("sum", summed(across_bins, neighbours, p))


def _bin_sums(add: Add, x: Array, bin_size: int, order: Order) -> Array:
    main_bins = power_of_two_below(ceil_div(_count(x), bin_size))
    if not main_bins:
        return order(add, x)[..., None, :]
    return _fold_and_sum(add, x, main_bins * bin_size, bin_size, order)


def _fold_and_sum(add: Add, v: Array, main: int, run: int, order: Order) -> Array:
    """Adds row `main + i` to row `i`, and then sums each run of the first `main` rows.

    That is `order(add, _runs(_fold(add, v, main), run))`. Here the runs with a whole partner, a
    short one and none are summed apart, so that no large array is copied.
    """
    extra = _count(v) - main
    whole, touched = extra // run * run, round_up(extra, run)
    parts = []
    for start, stop in ((0, whole), (whole, touched), (touched, main)):
        if start < stop:
            partners = _rows(v, min(main + start, _count(v)), min(main + stop, _count(v)))
            parts.append(order(add, _runs(_add_onto(add, _rows(v, start, stop), partners), run)))
    return _join(parts)


def far_pairs(add: Add, v: Array) -> Array:
    """((0+4)+(2+6)) + ((1+5)+(3+7)). A row without a partner moves up unchanged."""
    while _count(v) > 1:
        v = _fold(add, v, power_of_two_below(_count(v)))
    return v[..., 0, :]


def neighbours(add: Add, v: Array) -> Array:
    """((0+1)+(2+3)) + ((4+5)+(6+7)). A row without a partner moves up unchanged."""
    while (count := _count(v)) > 1:
        paired = count - count % 2
        pairs = _runs(_rows(v, 0, paired), 2)
        v = _join([add(pairs[..., 0, :], pairs[..., 1, :]), _rows(v, paired, count)])
    return v[..., 0, :]


def row_by_row(add: Add, v: Array) -> Array:
    """((0+1)+2)+3."""

    def step(row: Array, total: Array) -> Array:
        return add(total, lax.dynamic_index_in_dim(v, row, v.ndim - 2, keepdims=False))

    total: Array = lax.fori_loop(1, _count(v), step, v[..., 0, :])
    return total


def nlast(add: Add, v: Array) -> Array:
    """NlastReduceSum, for at most 128 rows."""
    if _count(v) > GROUP:
        v = _fold_and_sum(add, v, power_of_two_below(_count(v)), GROUP, far_pairs)
    return far_pairs(add, v)


def ara_full_load(add: Add, v: Array) -> Array:
    """One fold, and then neighbours first."""
    return neighbours(add, _fold(add, v, max(1, power_of_two_below(_count(v)))))


def ar_full_load(add: Add, v: Array) -> Array:
    """One fold, neighbours first within each register, and then over the registers."""
    if _count(v) > LANES:
        v = _fold_and_sum(add, v, power_of_two_below(_count(v)), LANES, neighbours)
    # Above 8192 values the registers' sums fill two registers.
    return neighbours(add, _fold(add, v, min(LANES, _count(v))))


def library(add: Add, v: Array) -> Array:
    """The toolkit's ReduceSum of one contiguous row."""
    count, columns = v.shape[-2:]
    if count <= LANES:
        return neighbours(add, v)
    main = 1 << (count.bit_length() - 1)
    registers = _fold(add, v, main).reshape(*v.shape[:-2], main // LANES, LANES * columns)
    whole_blocks = 4 * count % BLOCK_BYTES == 0
    while whole_blocks and _count(registers) >= LIBRARY_GROUP:
        registers = far_pairs(add, _runs(registers, LIBRARY_GROUP))
    return neighbours(add, far_pairs(add, registers).reshape(*v.shape[:-2], LANES, columns))


ORDER_IN_BIN: dict[str, Order] = {
    "ara_recompute": nlast,
    "ara_full_load": ara_full_load,
    "ar_recompute": library,
    "ar_full_load": ar_full_load,
    "ar_small_r": far_pairs,
}
"""How a template sums one bin."""


def _fold(add: Add, v: Array, main: int) -> Array:
    """The first `main` rows, with row `main + i` added to row `i`."""
    return _add_onto(add, _rows(v, 0, main), _rows(v, main, _count(v)))


def _add_onto(add: Add, v: Array, partners: Array) -> Array:
    """`v` with `partners` added to its first rows."""
    if not (count := _count(partners)):
        return v
    return _join([add(_rows(v, 0, count), partners), _rows(v, count, _count(v))])


def _count(v: Array) -> int:
    return v.shape[-2]


def _rows(v: Array, start: int, stop: int) -> Array:
    return lax.slice_in_dim(v, start, stop, axis=v.ndim - 2)


def _runs(v: Array, length: int) -> Array:
    return v.reshape(*v.shape[:-2], _count(v) // length, length, v.shape[-1])


def _join(parts: list[Array]) -> Array:
    return jnp.concatenate([part for part in parts if _count(part)], axis=-2)
