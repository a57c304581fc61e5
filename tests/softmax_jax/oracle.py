"""The kernels' loops in NumPy, one step at a time, for sizes that no recorded case has."""

import numpy as np

from npu_model.compare.metrics import differing_values

SMALLEST_NORMAL = np.float32(2.0**-126)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert differing_values(actual, expected) == 0


def logits(shape, dtype=np.float32, *, spread=2.0, seed=0):
    return np.random.default_rng(seed).normal(0, spread, shape).astype(dtype)


def flushed(values):
    return np.where(values < SMALLEST_NORMAL, np.float32(0), values)


def exp(values):
    return flushed(np.exp(values.astype(np.float64)).astype(np.float32))


def _half(count):
    size = 1
    while 2 * size < count:
        size *= 2
    return size


def _even_and_odd(rows):
    return rows[0] if len(rows) == 1 else _even_and_odd(rows[::2]) + _even_and_odd(rows[1::2])


def _added_onto(main, partner):
    main = main.copy()
    main[: len(partner)] += partner
    return main


def _bin_sum(rows):
    if len(rows) > 8:
        half = _half(len(rows))
        rows = _added_onto(rows[:half], rows[half:])
        rows = [_even_and_odd(rows[start : start + 8]) for start in range(0, half, 8)]
    return _even_and_odd(rows)


def cached_sum(rows, bin_size=128):
    """ARA Recompute's second pass over axis 0, with UpdateCache's slots."""
    bins = [rows[start : start + bin_size] for start in range(0, len(rows), bin_size)]
    main, cache = _half(len(bins)), {}
    for i in range(main):
        has_partner = main + i < len(bins)
        total = _bin_sum(_added_onto(bins[i], bins[main + i]) if has_partner else bins[i])
        slot = 0
        while i >> slot & 1:
            total, slot = total + cache[slot], slot + 1
        cache[slot] = total
    return total


def online_sum(x, bin_size=128):
    """ARA Online's formulas over axis 0, starting from a maximum of -inf."""
    peak, total = np.full_like(x[0], -np.inf), np.zeros_like(x[0])
    for start in range(0, len(x), bin_size):
        chunk = x[start : start + bin_size]
        higher = np.maximum(peak, chunk.max(axis=0))
        total = total * exp(peak - higher) + np.cumsum(exp(chunk - higher), axis=0)[-1]
        peak = higher
    return total


def softmax_with(sum_of, x):
    """Along axis 0, where `sum_of(x, e)` is the denominator."""
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float32)
        e = exp(wide - wide.max(axis=0))
        return flushed(e / sum_of(wide, e)).astype(x.dtype)
