"""Right and wrong outputs with their goldens, computed in plain NumPy."""

import functools

import numpy as np


def softmax(dtype, seed=0, *, summed=None):
    """An fp32 softmax of 32,768 logits rounded to `dtype`, and the golden."""
    x = np.random.default_rng(seed).normal(size=32768).astype(dtype)
    powers = np.exp(x.astype(np.float32) - np.float32(x.max()))
    wide = np.exp(x.astype(np.float64))
    return (powers / powers[:summed].sum()).astype(dtype), wide / wide.sum()


@functools.cache
def delta_rule(dtype, seed=0, *, forgets_every=None):
    """An fp32 gated delta rule of 512 tokens rounded to `dtype`, and the golden."""
    rng = np.random.default_rng(seed)
    q, k, v = rng.normal(size=(3, 512, 128))
    q, k = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (q, k))
    inputs = [x.astype(dtype) for x in (q, k, v, rng.uniform(size=512))]
    decay = np.exp(-rng.uniform(size=512)).astype(np.float32)

    def run(working, period):
        state, rows = np.zeros((128, 128), working), []
        steps = zip(*(x.astype(working) for x in (*inputs, decay)), strict=True)
        for token, (q, k, v, beta, kept) in enumerate(steps):
            state *= 0 if period and token % period == 0 else kept
            state += np.outer(k, beta * (v - k @ state))
            rows.append(q @ state * 128**-0.5)
        return np.array(rows)

    return run(np.float32, forgets_every).astype(dtype), run(np.float64, None)


def matmul(seed=0, *, splits=1):
    """An fp32 product that adds 16 terms at a time within each split of K, and the golden."""
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(size=shape).astype(np.float32) for shape in ((64, 1024), (1024, 64)))
    steps = np.einsum("mjk,jkn->jmn", a.reshape(64, -1, 16), b.reshape(-1, 16, 64))
    return sum(sum(part) for part in np.split(steps, splits)), a.astype(float) @ b.astype(float)
