"""The kernel's arithmetic in plain NumPy, one item and one Mmad at a time.

Only the items come from the library; `test_vendor_schedules.py` ties those to the vendor's code.
"""

import functools
import operator

import numpy as np

from streamk_jax import schedule


def hf32(x, fraction_bits):
    """To nearest with ties away from zero, by scaling rather than on the bits."""
    fraction, exponent = np.frexp(np.float64(x))
    units = np.floor(np.abs(fraction) * 2 ** (fraction_bits + 1) + 0.5)
    return np.float32(np.ldexp(np.copysign(units, fraction), exponent - fraction_bits - 1))


def mmad(c, a, b, rule, depth):
    depth = depth if rule == "step16" else 1
    for at in range(0, a.shape[1], depth):
        steps = zip(a.T[at : at + depth], b[at : at + depth], strict=True)
        products = sum(np.outer(np.float64(x), y) for x, y in steps)
        c = np.float32(c + (products if rule == "step16" else np.float32(products)))
    return c


def accumulator(start, a, b, tiling, core, rule, depth):
    k = a.shape[1]
    panels = list(range(0, k, tiling.k_l1))
    if tiling.shuffle_k:
        panels = [panels[(core + i) % len(panels)] for i in range(len(panels))]
    for panel in panels:
        end = min(panel + tiling.k_l1, k)
        for at in range(panel, end, tiling.base_k):
            step = slice(at, min(at + tiling.base_k, end))
            start = mmad(start, a[:, step], b[step], rule, depth)
    return start


def float32_sums(a, b, bias, tiling, rule="step16"):
    """[M, N], or [batch, M, N] for operands with a batch axis."""
    depth, (m, k), n = 32 // a.dtype.itemsize, a.shape[-2:], b.shape[-1]
    batch = len(a) if a.ndim == 3 else None
    a, b = np.float32(a).reshape(-1, m, k), np.float32(b).reshape(-1, k, n)
    c = np.full((len(a), m, n), np.nan, np.float32)
    items = schedule(m, n, k, tiling=tiling, batch=batch).items
    for item in sorted(items, key=operator.attrgetter("k_start")):
        rows = slice(item.row_start, item.row_start + item.rows)
        cols = slice(item.col_start, item.col_start + item.cols)
        starts = range(0, max(item.k_len - 1023, 1), 1024) if tiling.split_k else [0]
        edges = [item.k_start + at for at in (*starts, item.k_len)]
        chunks = []
        for ks in map(slice, edges, edges[1:]):
            start = np.float32(0 if bias is None or ks.start else bias[cols])
            left, right = a[item.batch_index, rows, ks], b[item.batch_index, ks, cols]
            chunks.append(accumulator(start, left, right, tiling, item.core, rule, depth))
        partial, tile = functools.reduce(np.add, chunks), c[item.batch_index, rows, cols]
        tile[:] = tile + partial if item.k_start else partial
    return c if batch else c[0]
