"""The gated delta rule and its gradients in NumPy float64. It shares no code with the library.

Arrays are laid out as in the training calls: q, k [B, T, H, Dk]; v [B, T, Hv, Dv];
beta [B, T, Hv]; g [B, T, Hv] or [B, T, Hv, Dk]; states [N, Hv, Dk, Dv].
"""

from collections import namedtuple

import numpy as np

# Some tokens of one row, and the index of the state they start from and of the one they leave.
Document = namedtuple("Document", "row positions enters leaves")


def relative_rms(actual, expected):
    """rms(actual - expected) / rms(expected). Against all zeros, 0 if equal and else inf."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    return error / size if size else (0.0 if error == 0 else np.inf)


def _decay(g):
    """The factors of one token's state [Hv, Dk, Dv], from g of shape [Hv] or [Hv, Dk]."""
    return np.exp(g).reshape(len(g), -1, 1)


def sequence(q, k, v, g, beta, state):
    """One sequence, [T, Hv, ...], with q already scaled. Returns o and all T + 1 states."""
    out, states = np.zeros(v.shape), [state]
    for t in range(len(v)):
        decayed = _decay(g[t]) * states[-1]
        update = beta[t][:, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], decayed))
        states.append(decayed + np.einsum("hk,hv->hkv", k[t], update))
        out[t] = np.einsum("hk,hkv->hv", q[t], states[-1])
    return out, states


def sequence_gradients(q, k, v, g, beta, states, d_out, d_state):
    """The chain rule through `sequence`, line by line in reverse."""
    dq, dk, dv, dg, dbeta = (np.zeros(x.shape) for x in (q, k, v, g, beta))
    for t in reversed(range(len(v))):
        decayed = _decay(g[t]) * states[t]
        error = v[t] - np.einsum("hk,hkv->hv", k[t], decayed)
        dq[t] = np.einsum("hkv,hv->hk", states[t + 1], d_out[t])
        d_state = d_state + np.einsum("hk,hv->hkv", q[t], d_out[t])
        d_update = np.einsum("hk,hkv->hv", k[t], d_state)
        dbeta[t] = np.einsum("hv,hv->h", d_update, error)
        dv[t] = beta[t][:, None] * d_update
        dk[t] = np.einsum("hkv,hv->hk", d_state, beta[t][:, None] * error)
        dk[t] -= np.einsum("hkv,hv->hk", decayed, dv[t])
        d_decayed = d_state - np.einsum("hk,hv->hkv", k[t], dv[t])
        dg[t] = np.einsum("hkv,hkv->h" if g.ndim == 2 else "hkv,hkv->hk", d_decayed, decayed)
        d_state = _decay(g[t]) * d_decayed
    return (dq, dk, dv, dg, dbeta), d_state


def _documents(rows, length, cu_seqlens, segment_ids):
    if cu_seqlens is not None:
        for n in range(len(cu_seqlens) - 1):
            yield Document(0, np.arange(cu_seqlens[n], cu_seqlens[n + 1]), n, n)
        return
    for row, ids in enumerate(np.ones((rows, length)) if segment_ids is None else segment_ids):
        live = np.flatnonzero(ids)
        runs = np.split(live, np.flatnonzero(np.diff(np.asarray(ids)[live])) + 1)
        for n, run in enumerate(runs):
            yield Document(row, run, row if n == 0 else None, row if n == len(runs) - 1 else None)


def _normalizer(x, on):
    """x at unit length if `on`, and the function that takes a gradient back through that."""
    if not on:
        return x, lambda d: d
    length = np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6)
    return x / length, lambda d: d / length - x * (x * d).sum(-1, keepdims=True) / length**3


def gated_delta_rule(
    q, k, v, *, g, beta, initial_state=None, scale=None, use_qk_l2norm_in_kernel=False,
    cu_seqlens=None, segment_ids=None, d_out=None, d_state=None,
):  # fmt: skip
    """A dict with `o` and `final_state`.

    Given `d_out` and `d_state`, it also holds the gradients of
    `sum(o * d_out) + sum(final_state * d_state)` under the arguments' names.
    """
    g = np.zeros(beta.shape) if g is None else g
    q, k, v, g, beta = (np.asarray(x).astype(np.float64) for x in (q, k, v, g, beta))
    rows, length, heads, key_dim = q.shape
    if segment_ids is not None:  # padding may hold anything
        q, k = (np.where(np.asarray(segment_ids)[..., None, None], x, 0) for x in (q, k))
    scale = key_dim**-0.5 if scale is None else float(scale)
    count = rows if cu_seqlens is None else len(cu_seqlens) - 1
    zero = np.zeros((count, v.shape[2], key_dim, v.shape[3]))
    initial = zero if initial_state is None else np.asarray(initial_state).astype(np.float64)
    (q, back_q), (k, back_k) = (_normalizer(x, use_qk_l2norm_in_kernel) for x in (q, k))
    key_head = np.arange(v.shape[2]) // (v.shape[2] // heads)
    tokens = (scale * q[:, :, key_head], k[:, :, key_head], v, g, beta)

    out, final, d_initial = np.zeros(v.shape), zero.copy(), zero.copy()
    d_tokens = [np.zeros(x.shape) for x in tokens]
    for row, positions, enters, leaves in _documents(rows, length, cu_seqlens, segment_ids):
        own = [x[row, positions] for x in tokens]
        out[row, positions], states = sequence(*own, zero[0] if enters is None else initial[enters])
        if leaves is not None:
            final[leaves] = states[-1]
        if d_out is not None:
            d_last = zero[0] if leaves is None else np.float64(d_state[leaves])
            parts, d_first = sequence_gradients(*own, states, d_out[row, positions], d_last)
            for whole, part in zip(d_tokens, parts, strict=True):
                whole[row, positions] = part
            if enters is not None:
                d_initial[enters] = d_first
    if d_out is None:
        return {"o": out, "final_state": final}

    dq, dk = (np.einsum("btjd,jh->bthd", d, np.eye(heads)[key_head]) for d in d_tokens[:2])
    return {
        "o": out, "final_state": final, "q": back_q(scale * dq), "k": back_k(dk), "v": d_tokens[2],
        "g": d_tokens[3], "beta": d_tokens[4], "initial_state": d_initial, "scale": (dq * q).sum(),
    }  # fmt: skip
