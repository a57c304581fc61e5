"""The kernel in NumPy, loop by loop, with real V tiles, padded keys and unpadded tails.

It shares no code with the reference, and a test ties it to the goldens. Keep decays mild: NumPy
does not flush subnormals.
"""

import numpy as np

F = np.float32


def half(x):
    return x.astype(np.float16).astype(F)


def exp(x):
    return np.exp(np.float64(x)).astype(F)


def taylor_exp(x):
    r, halvings, y, term = abs(F(x)), 0, F(1), F(1)
    while r > 1:
        r, halvings = r * F(0.5), halvings + 1
    for i in range(1, 13):
        term = term * (r / F(i))
        y = y + term
    with np.errstate(over="ignore"):
        for _ in range(halvings):
            y = y * y
    return F(1) / y if x < 0 else y


def mmad(c, a, b):
    for k in range(0, len(b), 16):
        c = (c + np.float64(a[:, k : k + 16]) @ np.float64(b[k : k + 16])).astype(F)
    return c


def mm2(a, b, c=0):
    return mmad(mmad(c, half(a), half(b)), half(a - half(a)), half(b))


def mm4(a, b):
    return mm2(a, b - half(b), mm2(a, b))


def dots(x, y):
    products, total = x[:, None] * y, np.zeros((len(x), len(y)), F)
    while products.shape[-1]:
        width = 64 if products.shape[-1] >= 64 else 1
        group, products = products[..., :width], products[..., width:]
        while group.shape[-1] > 1:
            group = group[..., 0::2] + group[..., 1::2]
        total = total + group[..., 0]
    return total


def axpy(total, a, b, *, lower=False):
    total = total.copy()
    for k in range(len(b)):
        rows = slice(k if lower else 0, None)
        total[rows] += a[rows, k, None] * b[k]
    return total


def prefix_sum(g, scan):
    if not scan:
        return np.add.accumulate(np.append(F(0), g))[1:]
    sums, distance = g.copy(), 1
    while distance < len(g):
        sums[distance:], distance = sums[distance:] + sums[:-distance], 2 * distance
    return sums


def row_inverse(a):
    t = a.copy()
    for i in range(len(a)):
        for k in range(1, i):
            t[i, :k] += a[i, k] * t[k, :k]
    np.fill_diagonal(t, 1)
    return t


def block_inverse(a):
    t, mid = np.eye(len(a), dtype=F), len(a) // 2
    if len(a) == 16:
        for k in range(15):
            t[k + 1 :, : k + 1] += a[k + 1 :, k, None] * t[k, : k + 1]
        return t
    t[:mid, :mid], t[mid:, mid:] = block_inverse(a[:mid, :mid]), block_inverse(a[mid:, mid:])
    t[mid:, :mid] = mm4(t[mid:, mid:], mm4(a[mid:, :mid], t[:mid, :mid]))
    return t


def chunk(q, k, v, beta, g, scale, state, *, key_dim, cube, blocked, scan):
    sums, real = prefix_sum(g, scan), slice(key_dim)
    e, decay = exp(sums)[:, None], exp(np.tril(-sums + sums[:, None]))
    kb, qs, vb = k * beta[:, None], q * scale, v * beta[:, None]
    a, m = (mm2(x, k.T) if cube else dots(x[:, real], k[:, real]) for x in (kb, qs))
    a, m = np.tril(-(a * decay), -1), np.tril(m * decay)
    t = block_inverse(a) if blocked else row_inverse(a)
    if cube:
        vn = mm2(-mm2(t, kb * e), state, mm2(t, vb))
        o = mm2(m, vn, mm2(q * (scale * e), state))
        return o, state * e[-1] + mm2((k * exp(sums[-1] - sums)[:, None]).T, vn)
    zero = np.zeros_like(v)
    kc = axpy(np.zeros_like(k), t, kb * e, lower=True)
    vn = -axpy(zero, kc, state[real]) + axpy(zero, t, vb, lower=True)
    o = axpy(axpy(zero, qs * e, state[real]), m, vn, lower=True)
    return o, axpy(state * e[-1], k.T * F([taylor_exp(x) for x in sums[-1] - sums]), vn)


def pad(x, *shape):
    extra = [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)]
    return np.pad(F(x), extra)


def kernel(inputs, p, w, *, vector_only=False):
    """`out` and the fp32 state, for keys padded to `p` and V tiles of `w`."""
    value, lengths, key_dim = inputs["value"], inputs["actual_seq_lengths"], inputs["key"].shape[2]
    heads, value_dim = value.shape[1:]
    g = inputs.get("g", np.zeros(value.shape[:2], F))
    out, final = np.zeros_like(value), np.zeros(inputs["initial_state"].shape, F)
    for sequence, head, tile in np.ndindex(len(lengths), heads, -(-value_dim // w)):
        columns, width = slice(tile * w, tile * w + w), min(w, value_dim - tile * w)
        key_head, end = head // (heads // inputs["key"].shape[1]), sum(lengths[: sequence + 1])
        state = pad(inputs["initial_state"][sequence, head, columns].T, p, w)
        for start in range(end - lengths[sequence], end, 64):
            n = min(64, end - start)
            rows, modern = slice(start, start + n), not vector_only
            o, state = chunk(
                *(pad(inputs[name][rows, key_head], n, p) for name in ("query", "key")),
                pad(value[rows, head, columns], n, w),
                *(F(x) for x in (inputs["beta"][rows, head], g[rows, head], inputs["scale"])),
                state,
                key_dim=key_dim,
                cube=modern and n == 64 and p <= 128 and w == p,
                blocked=modern and n == 64 and w >= max(80, p if p <= 128 else 96),
                scan=modern and n * heads <= 64 * w and n * heads % 8 == 0,
            )
            out[rows, head, columns] = o[:, :width]
            final[sequence, head, columns] = state[:key_dim, :width].T
    return {"out": out, "state_f32": final}
